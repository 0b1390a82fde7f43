"""Trainers that take the gateway for one engine. Both engines' control routes work on any fleet."""

import asyncio
import base64
import copy
import json
import math
import types
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from functools import partial

import pytest
import torch

from enginefleet.api.stock import Packing
from enginefleet_engine.plugin.layouts import layout_of
from tests.support import clients
from tests.support.by_hand import ByHand, assert_refused
from tests.support.cluster import process_of
from tests.support.models import PROMPT, assert_made_by
from tests.support.senders import HOST, SglangSender, VllmSender, aligned, columns, joined
from tests.support.stock import http

GIB = 1 << 30


@pytest.fixture
def folder(home, monkeypatch):
    folder = clients.install(home)
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("no_proxy", "*")
    return folder


def engine_of(served):
    return served.cluster.get("fleet", "policy")["spec"]["engine"]["type"]


def pairs_of(served, version):
    return list(served.by_version[version].state_dict().items())


def assert_greedy(served, version, tokens, logprobs):
    sample = types.SimpleNamespace(
        tokens=PROMPT + tokens,
        prompt_length=len(PROMPT),
        logprobs=logprobs,
        versions=[version] * 4,
        resumed_at=[],
    )
    assert len(tokens) == 4
    assert_made_by(sample, served.by_version)


@pytest.fixture
def trainer(served):
    with ExitStack() as stack:
        yield ByHand(served, stack)


def test_trinitys_client_drives_the_fleet(served, folder):
    client = clients.trinity_client(folder, served.url, served.cluster.token("admin"))
    before = served.processes()

    async def assert_generates(version):
        served.assert_serves(version)
        generating = client.generate(PROMPT, n=2, max_tokens=4, temperature=0, return_logprob=True)
        if engine_of(served) == "vllm":
            with pytest.raises(RuntimeError, match="404"):
                await generating
            return
        first, _ = await generating
        meta = first["meta_info"]
        assert (meta["weight_version"], meta["prompt_tokens"]) == (str(version), len(PROMPT))
        assert [span["version"] for span in meta["weight_versions"]] == [str(version)]
        assert_greedy(served, version, first["output_ids"], [row[0] for row in meta["output_token_logprobs"]])

    async def train(sender):
        assert await client.health_check()
        joining = client.init_weights_update_group(HOST, sender.port, 1, 3, sender.name, "gloo")
        assert (await asyncio.gather(joining, asyncio.to_thread(sender.join, 3)))[0]
        for _ in range(2):
            old, version = served.client.version, served.next_version()
            pairs = pairs_of(served, version)
            # Its trainer sends all tensors in a row, while its explorer asks for them in buckets.
            sending = asyncio.get_running_loop().run_in_executor(None, sender.send, dict(pairs).values())
            assert await client.flush_cache()
            for bucket in (pairs[:1], pairs[1:9], pairs[9:]):
                assert served.client.version == old
                described = list(zip(*columns(bucket), strict=True))
                assert await client.update_weights_from_distributed(
                    described, sender.name, weight_version=str(version)
                )
            await sending
            await assert_generates(version)

        version = served.next_version()
        saved = served.models.save(served.seed(version))
        assert await client.update_weights_from_disk(str(saved), weight_version=str(version))
        await assert_generates(version)
        assert not await client.update_weights_from_disk(str(saved / "missing"), weight_version="999999")
        served.assert_serves(version)
        assert await client.destroy_weights_update_group(sender.name)
        assert not await client.destroy_weights_update_group(sender.name)

    with closing(SglangSender()) as sender:
        asyncio.run(train(sender))
    assert served.processes() == before


def trl_client(served, sender, release, pack):
    """TRL's own HTTP calls, in its own order. vLLM's NCCL functions are replaced by gloo."""

    def trainer_init(info):
        sender.join(info["world_size"])
        return types.SimpleNamespace(group=types.SimpleNamespace())

    def produce(iterator, **_):
        sender.send(pack([tensor for _, tensor in iterator], GIB))

    module = clients.trl_module(
        "vllm_client",
        release,
        get_ip=lambda: HOST,
        trainer_init=trainer_init,
        packed_nccl_broadcast_producer=produce,
        NCCLTrainerSendWeightsArgs=dict,
        NCCLWeightTransferEngine=types.SimpleNamespace(
            trainer_init=trainer_init, trainer_send_weights=produce
        ),
    )
    url = served.url.replace("://", f"://vllm-{release}:{served.cluster.token('admin')}@")
    client = module.VLLMClient(url, group_port=sender.port)
    client.init_communicator("cuda")  # It takes no other device, and touches none that has no index.
    return client, url


def following(served):
    """TRL names no version, so its weights become the one after the fleet's."""
    version = served.client.version + 1
    served.by_version[version] = served.models.model(served.seed(version))
    served.skip_versions(version)
    return version


@pytest.mark.parametrize(("release", "pack"), [("0.23.0", joined), ("0.35.0", aligned)])
def test_trls_client_updates_the_fleet(served, folder, release, pack):
    with closing(VllmSender()) as sender:
        client, _ = trl_client(served, sender, release, pack)
        assert (client.model, client.get_world_size()) == ("policy", 2)
        version = following(served)
        client.update_model_params(served.by_version[version])
        client.reset_prefix_cache()
        client.reset_encoder_cache()
        served.assert_serves(version)

        # A stock engine would serve this one tensor with the old rest.
        with pytest.raises(Exception, match=r"422.*lack tensor"):
            client.update_named_param("model.norm.weight", torch.ones(128))
        served.assert_serves(version)


def test_the_rest_of_trls_calls(served, folder, home):
    with closing(VllmSender()) as sender:
        client, url = trl_client(served, sender, "0.35.0", aligned)
        other = clients.trl_module("async_vllm_client", "0.35.0").AsyncVLLMClient(url)
        other.wait_for_server_ready()
        assert (other.get_max_model_len(), other.get_dtype()) == (4096, "torch.float32")
        info = other.get_server_info()
        assert (info["lora_config"], info["parallel_config"]["data_parallel_size"]) == (None, 1)
        assert (info["model_config"]["logprobs_mode"], info["model_config"]["return_sampling_mask"]) == (
            "raw_logprobs",
            False,
        )
        for is_first in (True, False):
            version = following(served)
            pairs = pairs_of(served, version)
            # vLLM's own sender leaves the lists out once they are known.
            described = dict(zip(("names", "dtype_names", "shapes"), columns(pairs), strict=True))
            other.pause()
            other.start_weight_update()
            with ThreadPoolExecutor(1) as pool:
                call = pool.submit(other.update_weights, described if is_first else {})
                sender.send(aligned([tensor for _, tensor in pairs], GIB))
                call.result()
            assert served.client.version == version - 1
            other.finish_weight_update()
            other.resume()
        served.assert_serves(version)
    if engine_of(served) != "vllm":
        return

    ask = partial(client.generate, [PROMPT], max_tokens=4, temperature=0)
    for reply in (ask(), ask(features=[None])):  # By /v1/completions, and by /inference/v1/generate.
        assert reply["prompt_ids"] == [PROMPT]
        assert_greedy(served, version, reply["completion_ids"][0], [row[0] for row in reply["logprobs"][0]])
    tokens = reply["completion_ids"][0]
    scored = client.get_sequence_logprobs([PROMPT + tokens], [len(PROMPT)], top_logprobs=2)
    assert_greedy(served, version, tokens, [row[0] for row in scored["actual_logprobs"][0]])
    chatted = client.chat([[{"role": "user", "content": "Hello"}]], max_tokens=3, temperature=0)
    assert len(chatted["completion_ids"][0]) == len(chatted["logprobs"][0]) > 0

    sizes = [3, 0, 5000, 1008, 17, 2016, 1]
    theirs = clients.vllm_packing(home).chunks([((size,), torch.uint8) for size in sizes], 1030)
    ours = layout_of(sizes, Packing(kind="aligned", nbytes=1030)).broadcasts
    assert [chunk.nbytes for chunk in theirs if chunk.sent] == list(map(len, ours))


@pytest.mark.parametrize(
    ("user", "pack"), [("vllm-0.34.1", joined), ("vllm-0.36", aligned)], ids=["old", "new"]
)
def test_the_user_name_says_how_a_stream_is_packed(served, user, pack):
    """With a buffer smaller than the model, where the two ways differ."""
    version, size = served.next_version(), 1_000_003
    pairs, url = pairs_of(served, version), served.url
    basic = base64.b64encode(f"{user}:{served.cluster.token('admin')}".encode()).decode()

    def post(path, **body):
        assert http("POST", url + path, None, body, Authorization=f"Basic {basic}")[0] == 200

    with closing(VllmSender()) as sender, ThreadPoolExecutor(1) as pool:
        info = {"master_address": HOST, "master_port": sender.port, "rank_offset": 1, "world_size": 3}
        info |= {"packed": True, "packed_buffer_size_bytes": size}
        call = pool.submit(post, "/init_weight_transfer_engine", init_info=info)
        sender.join(3)
        call.result()
        post("/start_weight_update")
        described = dict(zip(("names", "dtype_names", "shapes"), columns(pairs), strict=True))
        call = pool.submit(post, "/update_weights", update_info=described)
        sender.send(pack([tensor for _, tensor in pairs], size))
        call.result()
        post("/finish_weight_update", weight_version=str(version))
        post("/shutdown_weight_transfer_engine")
    served.assert_serves(version)


def test_only_a_whole_and_sound_update_is_served(served, trainer):
    old = served.client.version
    trainer.join(2)  # One engine fills this group, and the other gets the weights from it.
    version = served.next_version()
    pairs = pairs_of(served, version)
    front, back = pairs[:5], pairs[5:]

    assert trainer.send(front[1:])["success"]
    assert_refused(trainer.post("/continue_generation"), "InvalidWeights", "lack tensor")
    assert trainer.send(front[1:], weight_version="7")["success"]
    assert_refused(trainer.send(back[:1], weight_version="8"), "InvalidWeights", "never served")
    assert trainer.post("/begin_weight_update")["success"]
    assert trainer.send(front[1:])["success"]
    assert_refused(trainer.post("/end_weight_update"), "InvalidWeights", "lack tensor")

    # The calls after a refused one must not become a draft that the next version's first call completes.
    spoiled = copy.deepcopy(front)
    spoiled[1][1][0, 0] = math.inf
    assert_refused(trainer.send(spoiled), "InvalidWeights", "NaN or infinity")
    assert_refused(trainer.send([(name, tensor + 1) for name, tensor in back]), "InvalidWeights", "NaN")
    assert trainer.send(front)["success"]
    served.assert_serves(old)
    flattened = {"pack": partial(joined, limit=math.inf), "load_format": "flattened_bucket"}
    assert trainer.send(back, weight_version=str(version), **flattened)["success"]
    served.assert_serves(version)

    renamed = served.next_version(served.by_version[version])
    assert trainer.post("/update_weight_version", new_version=str(renamed))["success"]
    assert trainer.get("/model_info")["weight_version"] == str(renamed)

    # As after a restart from a checkpoint.
    assert trainer.send(pairs, weight_version=str(version))["success"]
    assert served.cluster.get("rollout", "policy")["spec"]["published"]["rewind"]
    served.assert_serves(version)

    served.reconnect()
    newer = served.publish()
    assert_refused(trainer.send(pairs, weight_version=str(newer + 1)), "TrainerFenced", "another trainer")
    served.assert_serves(newer)


def test_a_group_that_cannot_work_is_refused_or_ended(served, trainer):
    assert_refused(trainer.ask_to_join(4).result(), "InvalidRequest", "whole engines cannot fill")
    assert_refused(trainer.ask_to_join(3, backend="nccl").result(), "InvalidRequest", "must be gloo")
    assert_refused(trainer.post("/update_weights_from_disk", model_path="here"), "InvalidRequest", "absolute")
    assert_refused(trainer.post("/collective_rpc", method="other", kwargs={}), "InvalidRequest", "method")
    old, pairs = served.client.version, pairs_of(served, served.next_version())
    assert_refused(trainer.announce(pairs).result(), "InvalidRequest", "there is no group")

    trainer.join()
    assert_refused(trainer.announce(pairs[:1], dtypes=["float7"]).result(), "InvalidRequest", "float7")
    with pytest.raises(RuntimeError):  # The engines have hung up, so the sender does not wait for them.
        trainer.sender.send(tensor for _, tensor in pairs)

    trainer.join()
    call = trainer.announce(pairs)
    trainer.sender.send(tensor for _, tensor in pairs[:3])
    trainer.sender.close()  # The trainer dies halfway.
    assert_refused(call.result(), "GroupFailed", "make a new group")
    served.assert_serves(old)

    served.declare(old + 1, "file:///nowhere")
    assert_refused(trainer.ask_to_join(3).result(), "PublishRefused", "declares the version")


def test_the_control_routes_need_the_admin_token(served):
    url, token = served.url, served.cluster.token("inference")
    for method, paths in {
        "GET": "server_info get_world_size weight_info flush_cache",
        "POST": "init_weights_update_group update_weights_from_disk update_weight_version pause",
    }.items():
        for path in paths.split():
            assert [http(method, f"{url}/{path}", each)[0] for each in (None, token)] == [401, 403], path
    assert [http("GET", f"{url}/health", each)[0] for each in (None, token)] == [401, 200]
    for basic in ("Basic dXNlcjp3cm9uZw==", "Basic ???", "Basic /w=="):
        assert http("GET", f"{url}/health", Authorization=basic)[0] == 401


def test_native_generation_passes_only_known_fields_and_plain_versions(served):
    url, token, is_vllm = served.url, served.cluster.token("inference"), engine_of(served) == "vllm"
    path, ids, limit = (
        ("/inference/v1/generate", "token_ids", "max_tokens")
        if is_vllm
        else ("/generate", "input_ids", "max_new_tokens")
    )

    def ask(path, **body):
        status, reply = http("POST", url + path, token, body)
        return status, reply.decode()

    good = {ids: [5, 6], "sampling_params": {limit: 2}}
    for stream in (False, True):
        status, reply = ask(path, **good, stream=stream)
        assert status == 200
        assert f'"version":"{served.client.version}"' in reply
    for cause, change in {
        "from 0 to 49151": {ids: [49152]},
        "token ids must be": {"sampling_params": {"logit_bias": {"49152": 1}}},
        ids: {ids: [[5], 6]},
        "rid is not": {"rid": "1"},
        "0 to 128": {"sampling_params": {"logprobs": 129}} if is_vllm else {"top_logprobs_num": 129},
        "session_params is not": {"session_params": {"id": "a"}},
        "custom_params is not": {"sampling_params": {"custom_params": {"a": 1}}},
        "$.sampling_params": {"sampling_params": [{}]},
        "top_k: Expected `int`": {"sampling_params": {"top_k": 1.5}},
    }.items():
        status, reply = ask(path, **good | change)
        assert (status, cause in reply) == (400, True), reply
    assert ask(path, **good | {ids: []})[0] == 400

    tokens = json.loads(ask("/tokenize", prompt="Hello there")[1])["tokens"]
    assert "Hello there" in ask("/detokenize", tokens=tokens)[1]
    status, reply = ask("/v1/chat/completions/render", messages=[{"role": "user", "content": "Hi"}])
    assert (status, "token_ids" in reply) == ((200, True) if is_vllm else (404, False))


def test_a_packed_stream_of_an_unknown_release_is_refused(served):
    info = {
        "master_address": "127.0.0.1",
        "master_port": 1,
        "rank_offset": 1,
        "world_size": 3,
        "packed": True,
    }
    status, reply = http(
        "POST",
        f"{served.url}/init_weight_transfer_engine",
        served.cluster.token("admin"),
        {"init_info": info},
    )
    assert (status, b"vllm-0.33:TOKEN" in reply) == (400, True)


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_losing_a_member_fails_the_update_and_a_new_group_works(served, trainer):
    old, version = served.client.version, served.next_version()
    pairs = pairs_of(served, version)
    trainer.join()
    call = trainer.announce(pairs, weight_version=str(version))
    trainer.sender.send(tensor for _, tensor in pairs[:3])
    victim = served.cluster.engines()[0]
    for process in process_of(victim).children(recursive=True):
        process.kill()
    assert_refused(call.result(), "GroupFailed", victim["metadata"]["name"])
    with suppress(RuntimeError):
        trainer.sender.send(tensor for _, tensor in pairs[3:])
    assert_refused(trainer.announce(pairs).result(), "GroupFailed", "make a new group")
    ((sample,),) = served.client.generate([PROMPT], max_tokens=4, temperature=0, ignore_eos=True)
    assert sample.versions == [old] * 4
    assert_made_by(sample, served.by_version)

    trainer.join(1 + trainer.get("/get_world_size")["world_size"])
    assert trainer.send(pairs, weight_version=str(version))["success"]
    served.wait_until_ready()
    served.assert_serves(version)
