import json
import time

import openai
import pytest
import torch
from yarl import URL

from enginefleet import AsyncFleet, Fleet
from enginefleet.api import agent, errors
from enginefleet.api.generation import GENERATE_PATH
from tests.support.cluster import eventually, process_of
from tests.support.models import PROMPT, SMOL, assert_made_by
from tests.support.stock import http


@pytest.fixture(autouse=True)
def _same_weights_in_every_run(served):
    served.serve(served.models.model(3))


def test_generate_returns_groups_of_experiences_in_order(served):
    prompts = [[5, 6, 7], torch.tensor([8, 9])]
    groups = served.client.generate(prompts, n=3, max_tokens=8, temperature=0.7, ignore_eos=True)
    assert [len(group) for group in groups] == [3, 3]
    for prompt, group in zip(([5, 6, 7], [8, 9]), groups, strict=True):
        assert len({tuple(sample.tokens) for sample in group}) == 3
        for sample in group:
            assert sample.tokens[: sample.prompt_length] == prompt
            assert (sample.action_mask, sample.finish_reason) == ([1] * 8, "length")
            assert sample.versions == [served.client.version] * 8
            assert_made_by(sample, served.by_version, greedy=False)


def test_text_goes_through_the_models_tokenizer(served):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    ((sample,),) = served.client.generate(["Grüß dich, world"], max_tokens=5, temperature=0)
    assert sample.tokens[: sample.prompt_length] == tokenizer.encode("Grüß dich, world")
    assert sample.text == tokenizer.decode(sample.tokens[sample.prompt_length :], skip_special_tokens=True)


def test_a_stop_token_ends_the_sample_and_is_part_of_it(served):
    ((free,),) = served.client.generate([[5]], max_tokens=6, temperature=0)
    ((stopped,),) = served.client.generate(
        [[5]], max_tokens=6, temperature=0, stop_token_ids=[free.tokens[3]]
    )
    assert (stopped.tokens, stopped.finish_reason) == (
        free.tokens[: free.tokens.index(free.tokens[3]) + 1],
        "stop",
    )


def test_engines_do_not_draw_the_same_samples(served):
    samples = []
    for url in served.agent_urls():
        with Fleet(url, token=served.cluster.token("internal")) as engine:
            samples.append(engine.generate([[5]], max_tokens=8)[0][0].tokens)
    assert samples[0] != samples[1]


async def test_the_async_client(served):
    async with AsyncFleet(f"{served.url}/v1/", token=served.cluster.token("inference") + "\n") as fleet:
        ((sample,),) = await fleet.generate([PROMPT], max_tokens=3, temperature=0)
        assert sample.versions == [await fleet.version()] * 3
    assert_made_by(sample, served.by_version)


def test_completions_stream_and_name_their_weights(served):
    client, request = (
        served.openai(),
        {"model": "policy", "prompt": "Hello", "max_tokens": 64, "temperature": 0},
    )
    whole = client.completions.create(**request)
    chunks = list(client.completions.create(**request, stream=True))
    assert len(chunks) > 1
    assert "".join(chunk.choices[0].text for chunk in chunks if chunk.choices) == whole.choices[0].text != ""
    for reply in (whole, *chunks):
        assert [each["version"] for each in reply.weight_versions] == [served.client.version]


def test_chat_streams_and_names_its_weights(served):
    served.serve(served.models.model(4))  # After a reload, SGLang calls the model by the checkpoint's path.
    client = served.openai()
    request = {
        "model": "policy",
        "messages": [{"role": "user", "content": "Hi"}],
        "max_tokens": 64,
        "temperature": 0,
    }
    whole = client.chat.completions.create(**request)
    chunks = list(client.chat.completions.create(**request, stream=True))
    assert (
        "".join(c.choices[0].delta.content or "" for c in chunks if c.choices)
        == whole.choices[0].message.content
    )
    for reply in (whole, *chunks):
        assert (reply.model, reply.weight_versions[0]["version"]) == ("policy", served.client.version)
    assert [model.id for model in client.models.list()] == ["policy"]


def test_sampling_options_of_the_openai_api_work(served):
    before = served.processes()
    options = {"top_p": 0.9, "frequency_penalty": 0.5, "presence_penalty": 0.5, "seed": 1, "logprobs": 2}
    reply = served.openai().completions.create(
        model="policy", prompt="Hello", max_tokens=3, logit_bias={"1378": 100}, **options
    )
    assert reply.choices[0].text == " report" * 3
    assert served.processes() == before


def test_a_stream_reports_an_update_that_it_meets(served):
    old = served.client.version
    stream = served.openai().completions.create(
        model="policy", prompt="Hello", max_tokens=4000, stream=True, extra_body={"ignore_eos": True}
    )
    with stream:
        assert [each["version"] for each in next(stream).weight_versions] == [old]
        new = served.publish()
        assert any([each["version"] for each in chunk.weight_versions] == [old, new] for chunk in stream)


def test_a_client_that_leaves_stops_the_engines_work(served):
    def busy_seconds():
        before = engine_time()
        time.sleep(1)
        return engine_time() - before

    def engine_time():
        trees = [process_of(pod).children(recursive=True) for pod in served.cluster.engines()]
        return sum(sum(process.cpu_times()[:2]) for tree in trees for process in tree)

    with pytest.raises(errors.DeadlineExceededError, match="did not finish"):
        served.client.generate([[5]], n=64, max_tokens=4000, ignore_eos=True, timeout=2)
    eventually(lambda: busy_seconds() < 0.3, seconds=20)


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"{not json", 400, "JSON"),
        (b"[]", 400, "JSON object"),
        (b"[" * 100_000, 400, "JSON"),
        ({"model": "other", "prompt": "Hi"}, 404, "this fleet serves 'policy'"),
        ({"prompt": "Hi", "max_tokens": 100_000}, 400, "4096"),
        ({"prompt": "Hi", "session_params": {"id": "a"}}, 400, "session_params"),
        ({"prompt": [[5], [49152]]}, 400, "from 0 to 49151"),
        ({"prompt": [5, "49152"]}, 400, "mixes"),
        ({"messages": [{"content": [{"type": "video_url"}]}]}, 400, "text only"),
        (b" " * (33 << 20), 413, "over"),
    ],
    ids=[
        "malformed",
        "array",
        "nested",
        "model",
        "too long",
        "session",
        "token id",
        "mixed",
        "image",
        "too large",
    ],
)
def test_a_bad_completion_request_gets_an_openai_error(served, body, status, cause):
    found, reply = http("POST", f"{served.url}/v1/completions", served.cluster.token("inference"), body)
    assert found == status
    assert cause in json.loads(reply)["error"]["message"]


def test_bad_generate_requests_harm_no_engine(served):
    before = served.processes()
    for prompts, options in [([[10**8]], {}), ([[5] * 5000], {}), ([[5]], {"max_tokens": 5000}), ([[]], {})]:
        with pytest.raises(errors.InvalidRequestError):
            served.client.generate(prompts, **options)
    with pytest.raises(errors.InvalidRequestError, match="temprature"):
        served.client.generate([[5]], temprature=0)
    assert served.processes() == before


def test_the_engines_own_routes_cannot_be_reached_from_another_pod(served):
    tokens = {kind: served.cluster.token(kind) for kind in ("admin", "internal")}
    gateway, engine, pod = served.url, served.agent_urls()[0], served.cluster.engines()[0]
    port = URL(served.behind_the_agent()[0].url).port
    processes = process_of(pod).children(recursive=True)
    sockets = [
        each.laddr for process in processes for each in process.net_connections() if each.status == "LISTEN"
    ]
    assert {address.ip for address in sockets if address.port == port} == {"127.0.0.1"}
    with pytest.raises(OSError, match="refused"):
        http("GET", f"http://{pod['status']['podIP']}:{port}/health")
    for path in ("/sleep", "/invocations", "/update_weights_from_tensor", "/weights_checker"):
        assert http("POST", gateway + path, tokens["admin"])[0] == 404
    for path in ("/pause", "/collective_rpc", "/update_weights_from_disk", "/server_info"):
        assert http("POST", engine + path, tokens["internal"])[0] == 404
    with pytest.raises(openai.AuthenticationError):
        served.openai().with_options(api_key="wrong").models.list()


def test_an_engine_refuses_a_request_that_demands_a_later_serial(served):
    url, token = served.agent_urls()[0] + GENERATE_PATH, served.cluster.token("internal")
    serial, body = served.agent_states()[0]["live"]["serial"], {"prompt": [5], "maxTokens": 1}
    assert http("POST", url, token, body, **{agent.MIN_SERIAL_HEADER: str(serial)})[0] == 200
    assert http("POST", url, token, body, **{agent.MIN_SERIAL_HEADER: str(serial + 1)})[0] == 503


def test_no_token_appears_in_a_log_or_a_resource(served):
    cluster = served.cluster
    logs = [cluster.kubectl("logs", pod["metadata"]["name"]) for pod in cluster.list("pods")]
    visible = [
        *logs,
        cluster.home.log("operator").read_text(),
        cluster.kubectl("get", "enginefleet-all,pods,events", "-oyaml"),
    ]
    for kind in ("inference", "admin", "internal"):
        assert cluster.token(kind) not in "".join(visible)
