"""What the agent decides about tokens, text and progress, with no engine."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from enginefleet.api import errors
from enginefleet.api.agent import Delivery, Goal
from enginefleet.api.fleet import Sync
from enginefleet.api.generation import OPENAI_PATHS, Chat, GenerateRequest
from enginefleet.api.revision import Revision
from enginefleet.weights.folder import read_folder
from enginefleet_engine.agent import progress, screening
from enginefleet_engine.agent.endings import Endings
from enginefleet_engine.agent.progress import FORMAT, Leg, Said, Start
from enginefleet_engine.agent.resuming import equivalent, unsent
from enginefleet_engine.agent.sampling import Sampling
from enginefleet_engine.drivers.jobs import Chunk, Labelled, array_of, finish_of, values_of
from enginefleet_engine.drivers.lexicon import Lexicon
from tests.support.drivers import driver

COMPLETIONS, CHAT = OPENAI_PATHS
TEMPLATE = "{{ tools | tojson }}{{ mood }}{% for each in messages %}{{ each.content }}{% endfor %}"
PIXEL = "data:image/png;base64,AAAA"


@pytest.fixture(scope="module")
def outline(models):
    """Its tokenizer adds a BOS, and it has sampling defaults and a vision encoder."""
    outline = read_folder(models.save(0)).outline
    tokenizer = json.loads(outline.files["tokenizer.json"])
    bos, text = (
        {"SpecialToken": {"id": "<|im_start|>", "type_id": 0}},
        {"Sequence": {"id": "A", "type_id": 0}},
    )
    known = {"<|im_start|>": {"id": "<|im_start|>", "ids": [1], "tokens": ["<|im_start|>"]}}
    tokenizer["post_processor"] = {
        "type": "TemplateProcessing",
        "single": [bos, text],
        "pair": [text],
        "special_tokens": known,
    }
    files = {
        "tokenizer.json": json.dumps(tokenizer),
        "config.json": json.dumps(outline.config | {"vision_config": {}}),
        "generation_config.json": json.dumps({"eos_token_id": [0, 7], "temperature": 0.6, "top_k": 20}),
        "chat_template.jinja": TEMPLATE,
    }
    return type(outline)(
        files=outline.files | {k: v.encode() for k, v in files.items()}, tensors=outline.tensors
    )


@pytest.fixture(scope="module")
def lexicon(outline):
    return Lexicon(outline)


def test_text_gets_one_bos_and_every_named_end_counts(lexicon):
    plain = lexicon.encode("Hi")
    assert [lexicon.encode(text, special_tokens=True) for text in ("Hi", "<|im_start|>Hi")] == [
        [1, *plain]
    ] * 2
    assert lexicon.eos == [0, 2, 7]


def test_a_template_gets_tools_as_they_are_and_no_other_template(lexicon):
    chat = Chat(
        messages=[{"role": "user", "content": "Hi"}], tools=[{"b": 1, "a": 2}], template_options={"mood": "!"}
    )
    assert lexicon.render(chat) == lexicon.encode('[{"b": 1, "a": 2}]!Hi')
    with pytest.raises(errors.InvalidRequestError, match="chat_template is not a variable"):
        lexicon.render(chat.replace(template_options={"chat_template": "{{ 1 }}"}))


@given(
    st.text("ab \n🦊", max_size=90),
    st.lists(st.text("ab \n🦊", min_size=1, max_size=5), max_size=3),
    st.integers(1, 40),
)
def test_a_sample_ends_with_its_first_word_however_its_tokens_arrive(lexicon, text, words, step):
    tokens, endings = lexicon.encode(text), Endings(lexicon, [5], words=words)
    prefixes = (lexicon.decode(tokens[:end]) for end in range(len(tokens) + 1))
    expected = next((end for end, start in enumerate(prefixes) if any(word in start for word in words)), None)
    ends = (endings.find(tokens[: known + step], known) for known in range(0, len(tokens), step))
    assert next(filter(None, ends), None) == expected
    if expected:
        kept = endings.text(tokens[:expected], has_stopped=True)
        assert any(text.startswith(kept + word) for word in words)
        assert not any(word in kept for word in words)


async def sampled(outline, lexicon, chunks, **options):
    async def generate(job, take):
        for chunk in chunks:
            take(chunk)

    async def known():
        return lexicon

    own = driver("vllm", outline=outline, args=["--enable-return-routed-experts"])
    own.generate, own.lexicon, own._context_length = generate, known, 999
    sampling = await Sampling.prepare(own, GenerateRequest(prompt=[5], **options), [5], "salt")
    await sampling.run()
    return sampling.samples()[0]


async def test_a_stop_cuts_tokens_versions_and_experts_alike(outline, lexicon):
    labels = [Labelled("3:7", 1), Labelled("4:8", 4)]
    chunks = [
        Chunk(0, [20, 1, 21], [-1.0] * 3, labels, None),
        Chunk(0, [22], [-1.0], labels, "length", routed_experts=array_of(np.arange(8).reshape(4, 2, 1))),
    ]
    sample = await sampled(outline, lexicon, chunks, stop=["<|im_start|>"], routed_experts=True)
    assert (sample.tokens, sample.text, sample.finish_reason) == ([20, 1], lexicon.decode([20]), "stop")
    assert [(span.serial, span.version, span.length) for span in sample.spans] == [(3, 7, 1), (4, 8, 1)]
    assert values_of(sample.routed_experts).tolist() == [[[0], [1]], [[2], [3]]]


async def test_a_sample_that_is_cut_off_or_unlabelled_is_no_sample(outline, lexicon):
    labels = [Labelled("3:7", 1)]
    with pytest.raises(errors.EngineFailedError, match="broke off"):
        await sampled(outline, lexicon, [Chunk(0, [20], [-1.0], labels, None)])
    with pytest.raises(errors.EngineFailedError, match="differ in number"):
        await sampled(outline, lexicon, [Chunk(0, [20, 21], [-1.0] * 2, labels, "length")])
    with pytest.raises(errors.EngineFailedError, match="abort"):
        finish_of("abort")


def leg(serial=5, **changes):
    facts = {"format": FORMAT, "version": serial, "adapter": None, "lexicon": 1, "is_on_trial": False}
    return Leg(serial=serial, **facts | changes)


@pytest.mark.parametrize(
    ("there", "here", "in_flight", "rewound_at", "whole", "streamed"),
    [
        (leg(), leg(), "abort", 5, True, True),
        (leg(), leg(7), "keep", 0, True, True),
        (leg(), leg(7), "keep", 6, False, "rewound"),
        (leg(), leg(6), "drain", 0, False, "inFlight: drain"),
        (leg(), leg(6), "abort", 0, False, "inFlight: abort"),
        (leg(adapter=2), leg(adapter=3), "keep", 0, False, "adapter"),
        (leg(), leg(6, lexicon=2), "keep", 0, False, "tokenizer"),
        (leg(format=FORMAT + 1), leg(), "keep", 0, False, "releases"),
        (leg(), leg(4), "keep", 0, False, "behind"),
        (leg(is_on_trial=True), leg(4), "keep", 0, False, True),
        (leg(), leg(6, is_on_trial=True), "keep", 0, False, True),
    ],
)
def test_when_a_request_goes_on(there, here, in_flight, rewound_at, whole, streamed):
    revision = Revision(version=1, origin="trainer", serial=here.serial, rewound_at=rewound_at)
    goal = Goal(serve=Delivery(revision=revision), sync=Sync(in_flight=in_flight))
    lines = [Start([1], {}), Said(0, [2], "a"), there]
    left = progress.write([Start([9], {}), leg(1)]) + progress.write(lines)
    assert progress.read(left, here, goal, has_streamed=False) == (lines if whole else ())
    if streamed is True:
        assert progress.read(left, here, goal, has_streamed=True) == lines
    else:
        kind = errors.UnavailableError if streamed == "behind" else errors.GenerationAbortedError
        with pytest.raises(kind, match=streamed):
            progress.read(left, here, goal, has_streamed=True)


def test_a_stream_goes_on_with_the_defaults_that_it_began_with(outline):
    def options(engine, path, args=(), **body):
        found = equivalent(path, {"stream": True} | body, driver(engine, outline=outline, args=args), 2**17)
        return found and (found.temperature, found.top_k, found.max_tokens)

    assert options("vllm", COMPLETIONS) == (0.6, 20, 16)
    assert options("sglang", COMPLETIONS) == (1, None, 16)
    assert options("sglang", CHAT, top_k=-1, frequency_penalty=0, seed=None) == (0.6, None, None)
    assert options("vllm", CHAT, ["--generation_config", "vllm"]) is None
    assert options("trtllm", CHAT) is None
    for tying in [
        {"response_format": {"type": "json_object"}},
        {"tool_choice": "required"},
        {"tools": [{"function": {"strict": True}}]},
        {"skip_special_tokens": False},
        {"prompt": ["a", "b"]},
        {"n": "many"},
        {"temperature": 0.005},
        {"n": 4, "logprobs": True, "top_logprobs": 20},
    ]:
        assert options("vllm", CHAT, **tying) is None


def test_what_is_left_to_say_does_not_depend_on_spacing():
    assert unsent('{"a": 1, "b": 2}', '{"a":1,') == ' "b": 2}'
    assert unsent("Hello there", "\nHello ") == "there"
    assert unsent("Hello", "Help") is None


async def test_an_image_is_cached_for_one_serial_and_never_fetched(outline):
    def chat(part):
        return {"messages": [{"role": "user", "content": [part]}]}

    image = {"type": "image_url", "image_url": {"url": PIXEL}}
    own = driver("vllm", outline=outline)
    screening.check_openai(chat(image), own)
    keys = [
        (await own.adapt(CHAT, chat(dict(image)), salt))["messages"][0]["content"][0]["uuid"]
        for salt in "112"
    ]
    assert keys[0] == keys[1] != keys[2]
    elsewhere = {"url": "file:///a.png"}
    for part in [
        image | {"image_url": elsewhere},
        image | {"uuid": "mine"},
        {"type": "text", "image_url": elsewhere},
        {"type": "video_url", "video_url": elsewhere},
    ]:
        with pytest.raises(errors.InvalidRequestError):
            screening.check_openai(chat(part), own)
    with pytest.raises(errors.UnsupportedError, match="images"):
        screening.check_openai(chat(image), driver("sglang", outline=outline))
