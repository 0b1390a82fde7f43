"""A tiny LLaVA, beside what transformers makes of the same pictures."""

import io
import random

import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from enginefleet import PerPrompt
from enginefleet.api import errors
from enginefleet.client.images import data_urls
from tests.support.models import SMOL, TOLERANCE
from tests.support.serving import Served

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

SIDE, PATCH = 64, 4
PLACES = (SIDE // PATCH) ** 2
"""Of each image. They fill whole blocks of the prefix cache."""
GREEDY = {"max_tokens": 4, "temperature": 0, "ignore_eos": True}
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}{% endif %}"
    "<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
LOOK = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What is this?"}]}
CAT, DOG = (
    Image.frombytes("RGB", (SIDE, SIDE), random.Random(seed).randbytes(3 * SIDE**2)) for seed in (0, 1)
)


@pytest.fixture(scope="module")
def processor():
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        SMOL, extra_special_tokens={"image_token": "<image>"}
    )
    tokenizer.chat_template = TEMPLATE
    return transformers.LlavaProcessor(
        transformers.CLIPImageProcessorPil(size={"shortest_edge": SIDE}, crop_size=SIDE),
        tokenizer,
        patch_size=PATCH,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=TEMPLATE,
    )


@pytest.fixture(scope="module")
def served(home, models, processor, tmp_path_factory):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(
            image_size=SIDE, patch_size=PATCH, hidden_act="relu", **sizes
        ),
        text_config=models.model(0, vocab_size=49216).config,
        image_token_index=processor.image_token_id,
        image_seq_length=PLACES,
        vision_feature_layer=-1,
        projector_hidden_act="relu",  # The CPU shims have no kernels for the usual ones.
    )
    model, folder = (
        transformers.LlavaForConditionalGeneration(config).eval(),
        tmp_path_factory.mktemp("llava"),
    )
    for each in (model, processor):
        each.save_pretrained(folder)
    # As in the published checkpoints. The trainer's module has other names for all its tensors.
    tensors = load_file(weights := folder / "model.safetensors")
    save_file(
        {name.replace("tower.", "tower.vision_model."): each.clone() for name, each in tensors.items()},
        weights,
    )
    with Served.start(home, models, "vllm", replicas=1, source=f"file://{folder}") as served:
        served.by_version[0] = model
        yield served


@pytest.fixture
def logprobs(served, processor):
    """Of each token after the first, under the served version."""

    @torch.no_grad()
    def compute(tokens, images):
        pixels = processor.image_processor(images, return_tensors="pt")["pixel_values"]
        logits = served.by_version[served.client.version](torch.tensor([tokens]), pixel_values=pixels).logits
        return logits[0].log_softmax(-1)[range(len(tokens) - 1), tokens[1:]].tolist()

    return compute


def distance(sample, logprobs):
    pairs = zip(sample.logprobs, logprobs[sample.prompt_length - 1 :], sample.action_mask, strict=True)
    return max(abs(ours - theirs) for ours, theirs, is_sampled in pairs if is_sampled)


def test_ids_beside_an_image_stay_as_they_are(served, processor, logprobs):
    letters, place = [processor.tokenizer.encode(letter)[0] for letter in "Hello"], processor.image_token_id
    assert processor.tokenizer.encode("Hello") != letters
    groups = served.client.generate(
        [[*letters, place, *letters]] * 2, images=PerPrompt([[CAT], [DOG]]), **GREEDY
    )
    for (sample,), own, other in zip(groups, (CAT, DOG), (DOG, CAT), strict=True):
        assert sample.prompt == [*letters, *[place] * PLACES, *letters]
        assert distance(sample, logprobs(sample.tokens, [own])) < TOLERANCE
        assert distance(sample, logprobs(sample.tokens, [other])) > 10 * TOLERANCE


def test_nothing_that_was_made_of_an_image_outlasts_an_update(served, logprobs):
    part = {"type": "image_url", "image_url": {"url": data_urls([CAT])[0]}}
    messages = [LOOK | {"content": [part, LOOK["content"][1]]}]
    for _ in range(3):
        ((sample,),) = served.client.chat([LOOK], images=[CAT], **GREEDY)
        assert distance(sample, logprobs(sample.tokens, [CAT])) < TOLERANCE
        reply = served.openai().chat.completions.create(
            model="policy", messages=messages, max_tokens=1, temperature=0, logprobs=True
        )
        assert reply.choices[0].logprobs.content[0].logprob == pytest.approx(
            sample.logprobs[0], abs=TOLERANCE
        )
        assert served.step().commit.method == "Swap"


def test_a_conversation_takes_images_at_any_turn(served, processor, logprobs, tmp_path):
    CAT.save(screenshot := tmp_path / "screen.png")
    conversation = served.client.conversation([LOOK], images=[screenshot], **GREEDY)
    first = conversation.generate()
    DOG.save(screenshot)
    conversation.add({"role": "user", "content": "Sure?"})
    conversation.generate()
    conversation.add(LOOK)
    conversation.generate(images=[screenshot])
    conversation.generate()
    sample = conversation.experience()
    assert (sample.prompt, sum(sample.action_mask)) == (first.prompt, 16)
    assert sample.tokens.count(processor.image_token_id) == 2 * PLACES
    assert distance(sample, logprobs(sample.tokens, [CAT, DOG])) < TOLERANCE


def test_an_images_places_count_against_the_limits(served, processor):
    place = processor.image_token_id
    ((capped,),) = served.client.generate([[5, place]], images=[CAT], max_prompt_tokens=PLACES, **GREEDY)
    assert capped.finish_reason == "overlong"
    nearly_full = [*[5] * (4096 - PLACES - 2), place]
    for most in (None, 4):
        ((sample,),) = served.client.generate([nearly_full], images=[CAT], **GREEDY | {"max_tokens": most})
        assert (len(sample.tokens), sample.finish_reason) == (4096, "length")
    with pytest.raises(errors.InvalidRequestError, match="4096"):
        served.client.generate([[5] * 9 + nearly_full], images=[CAT], **GREEDY)


def test_bad_images_are_refused_and_harm_no_engine(served, processor):
    before, place = served.processes(), processor.image_token_id
    CAT.save(png := io.BytesIO(), "PNG")
    cut = png.getvalue()[:99]
    for prompt, images in ([5], [CAT]), ([place], [CAT, DOG]), ([place] * 2, [CAT]), ([place], [cut]):
        with pytest.raises(errors.InvalidRequestError, match=r"(?i)image"):
            served.client.generate([prompt], images=images, **GREEDY)
    served.client.generate([[place]], images=[CAT], **GREEDY)
    assert served.processes() == before
