"""The TensorRT-LLM driver. That server cannot run without a GPU, so this checks only our side of the wire."""

import json

import aiohttp
import pytest
import yaml
from aiohttp import web
from aiohttp.test_utils import TestServer

from enginefleet.api.errors import InvalidRequestError, UnsupportedError
from enginefleet.api.generation import GenerateRequest
from enginefleet.api.revision import Stamp
from enginefleet.weights.folder import read_folder
from enginefleet_engine.agent.sampling import Sampling
from enginefleet_engine.drivers.jobs import values_of
from tests.support.drivers import driver

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
SETTINGS = {
    "maxBatchSize": 4,
    "maxInputLen": 3,
    "beamWidth": 3,
    "chunkedContext": True,
    "kvCacheTokens": 4096,
}


@pytest.fixture(scope="module")
def outline(models):
    return read_folder(models.save(0)).outline


def test_the_spec_becomes_flags_and_options(tmp_path):
    own = driver(
        "trtllm",
        trtllm=SETTINGS,
        bundle={"tensorParallel": 2},
        lora_rank=8,
        dtype="bfloat16",
        max_model_len=99,
    )
    assert own.command("/model", tmp_path) == [
        *(
            "-m",
            "tensorrt_llm.commands.serve",
            "serve",
            "/model",
            "--served_model_name=policy",
            "--host=127.0.0.1",
        ),
        *(
            "--port=8000",
            "--tp_size=2",
            "--pp_size=1",
            "--gpus_per_node=2",
            "--max_seq_len=99",
            "--max_batch_size=4",
        ),
        *(
            "--max_beam_width=3",
            f"--config={tmp_path}/options.yaml",
            "--enable_chunked_prefill",
            "--no-telemetry",
        ),
    ]
    options = yaml.safe_load((tmp_path / "options.yaml").read_text())
    assert (options["dtype"], options["kv_cache_config"]) == ("bfloat16", {"max_tokens": 4096})
    assert (options["lora_config"]["max_lora_rank"], options["lora_config"]["max_loras"]) == (8, 4)


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"prompt": ["a"] * 5}, "5 prompts exceed maxBatchSize, 4"),
        ({"prompt": [[1], [1, 2, 3, 4]]}, "4 prompt tokens exceed maxInputLen, 3"),
        ({"prompt": "one two three four"}, "exceed maxInputLen"),
        ({"prompt": []}, "empty"),
        ({"best_of": 2}, "searches 3 beams"),
        ({"n": 4}, "searches 3 beams"),
        ({"lora_request": {"lora_path": "/etc"}}, "lora_request is not supported"),
        ({"cache_salt": "mine"}, "cache_salt is not supported"),
    ],
)
async def test_what_the_server_would_ignore_is_refused(outline, fields, complaint):
    own = driver("trtllm", trtllm=SETTINGS, outline=outline)
    with pytest.raises(InvalidRequestError, match=complaint):
        await own.adapt(COMPLETIONS, {"model": "policy", "prompt": "a"} | fields, "salt")


async def test_a_request_at_the_limits_gets_its_beams_its_adapter_and_nothing_of_ours(outline):
    own, asked = (
        driver("trtllm", trtllm=SETTINGS, outline=outline),
        {"prompt": [[1, 2, 3]] * 4, "n": 3, "seed": 0},
    )
    await own.load_adapter(2, "/lora/y")
    assert await own.adapt(COMPLETIONS, asked | {"model": own.model_name(2)}, "salt") == asked | {
        "model": "policy",
        "use_beam_search": True,
        "best_of": 3,
        "lora_request": {"lora_name": "Adapter2", "lora_int_id": 2, "lora_path": "/lora/y"},
    }
    first, second = [await own.adapt(CHAT, {"model": "policy"}, "salt") for _ in range(2)]
    assert ("lora_request" in first, first["seed"] == second["seed"]) == (False, False)


async def generate(own, **options):
    sampling = await Sampling.prepare(own, GenerateRequest(prompt=[5], **options), [5], "salt")
    await sampling.run()
    return sampling.samples()


async def test_what_generate_cannot_do_there_is_refused_by_name(outline):
    own = driver("trtllm", outline=outline)
    for name, value in {
        "beams": 2,
        "bad_words": [[5, 6]],
        "logits": "reply",
        "top_logprobs": 1,
        "regex": "a",
        "allowed_token_ids": [5],
        "routed_experts": True,
    }.items():
        with pytest.raises(UnsupportedError, match=name):
            await generate(own, **{name: value})
    with pytest.raises(UnsupportedError, match="scoring"):
        await own.score([5, 6], "salt", None)


async def test_beams_of_unequal_length_come_back_whole_with_text_and_versions(outline):
    async def complete(request):
        body = json.loads(await request.read())
        if body["max_tokens"] == 1:
            return web.json_response({"error": "a field is wrong"}, status=400)
        assert (body["detokenize"], body["logprobs"], body["prompt"]) == (False, 1, [5])
        choices = [
            {"token_ids": ids, "logprobs": {"token_logprobs": [-1.0] * len(ids)}, "finish_reason": "length"}
            for ids in [await own.encode(text) for text in texts]
        ]
        assert (body["best_of"], body["n"], body["return_context_logits"]) == (3, 2, True)
        return web.json_response({"choices": [each | {"context_logits": [[0.5, 2]]} for each in choices]})

    app, texts = web.Application(), ["a", "café au lait"]
    app.add_routes([web.post(COMPLETIONS, complete)])
    async with TestServer(app) as server, aiohttp.ClientSession() as session:
        own = driver("trtllm", trtllm=SETTINGS, outline=outline, session=session, port=server.port)
        await own.label(Stamp(version=7, serial=3))
        samples = await generate(own, n=2, beams=3, logits="prompt")
        with pytest.raises(InvalidRequestError, match="a field is wrong"):
            await generate(own, beams=3, max_tokens=1)
    assert values_of(samples[0].logits).tolist() == [[0.5, 2]]
    assert [each.text for each in samples] == texts
    assert [[(span.version, span.length) for span in each.spans] for each in samples] == [
        [(7, len(each.tokens))] for each in samples
    ]
