import base64
import io

import numpy as np
import pytest
import torch

from enginefleet import AsyncFleet, Experience, Fleet, GenerateRequest, PerPrompt, pad, word_lists
from enginefleet.api import errors, scheduling
from enginefleet.api.generation import Array
from enginefleet.client.addressing import default_tag
from enginefleet.client.options import Sampling
from tests.unit.client.scripted import BOS, URL, Gateway, marks, ok, sizes


async def test_a_sample_has_all_that_a_trainer_needs():
    (group,) = await Gateway().client().generate([[1, 2, 3, 4, 5]], n=3)
    assert len(group) == 3
    assert group[0] == Experience(
        tokens=[1, 2, 3, 4, 5, 1000, 7, 8, 9],
        prompt_length=5,
        logprobs=[-1000, -1, -2, -3],
        action_mask=[1] * 4,
        versions=[3, 4, 4, 4],
        serials=[5, 6, 6, 6],
        text="text",
        finish_reason="length",
    )


async def test_extras_arrive_as_arrays_and_can_be_padded():
    def packed(array):
        return Array(
            dtype=array.dtype.name, shape=array.shape, data=base64.b64encode(array.tobytes()).decode()
        )

    experts, logits = np.arange(30, dtype=np.int32).reshape(5, 2, 3), np.eye(4, 6, dtype=np.float32)
    extras = {"routed_experts": packed(experts), "logits": packed(logits), "top_logprobs": [{7: -1.0}] * 4}
    gateway = Gateway(lambda request: ok(gateway.reply(request, resumed_at=[2], **extras)))
    ((sample,),) = await gateway.client().generate([[5, 6]])
    assert (sample.resumed_at, sample.top_logprobs) == ([2], [{7: -1.0}] * 4)
    assert sample.logits.tolist() == logits.tolist()

    batch = pad([[sample], Experience.of([4, 4, 4], [3])], pad_id=0)
    assert batch.tokens.tolist() == [[0, 5, 6, 1000, 7, 8, 9], [4, 4, 4, 3, 0, 0, 0]]
    assert batch.attention_mask.tolist() == [[0, 1, 1, 1, 1, 1, 1], [1, 1, 1, 1, 0, 0, 0]]
    assert (batch.prompt_length, batch.action_mask.tolist()) == (3, [[1, 1, 1, 1], [1, 0, 0, 0]])
    assert batch.logprobs.nan_to_num(9).tolist() == [[-1000, -1, -2, -3], [9, 0, 0, 0]]
    assert batch.versions.tolist() == [[3, 4, 4, 4], [-1] * 4]
    assert batch.routed_experts[0, 1:].tolist() == experts.tolist()
    assert {*batch.routed_experts[0, 0].flatten().tolist(), *batch.routed_experts[1].flatten().tolist()} == {
        -1
    }


def test_the_options_are_the_requests_fields():
    assert Sampling.__annotations__.keys() == GenerateRequest.model_fields.keys() - {"prompt"}


async def test_only_chosen_fields_are_sent_and_a_call_overrides_defaults():
    gateway = Gateway()
    fleet = gateway.client(defaults={"temperature": 0.5, "top_k": 3})
    await fleet.generate(torch.tensor([[5, 6]]), temperature=1, max_tokens=None, encoder_prompt="e")
    assert gateway.bodies == [{"prompt": [5, 6], "maxTokens": None, "topK": 3, "encoderPrompt": "e"}]


async def test_equal_prompts_are_asked_for_once_and_share_no_sample():
    gateway = Gateway()
    groups = await gateway.client().generate(["a", "b", "a"], n=[2, 1, 3])
    assert (gateway.asked, sizes(groups), len(set(marks(groups)))) == ([("a", 5), ("b", 1)], [2, 1, 3], 6)


async def test_equal_prompts_share_samples_on_request():
    gateway = Gateway()
    groups = await gateway.client().generate(["a", "b", "a"], n=[2, 1, 3], share_samples=True)
    assert (gateway.asked, sizes(groups)) == ([("a", 3), ("b", 1)], [2, 1, 3])
    assert groups[0] == groups[2][:2]


async def test_a_count_of_zero_asks_for_nothing():
    gateway = Gateway()
    assert sizes(await gateway.client().generate(["a", "b"], n=np.array([0, 2]))) == [0, 2]
    assert gateway.asked == [("b", 2)]


async def test_many_samples_are_spread_over_requests_and_no_seed_repeats():
    gateway = Gateway()
    assert sizes(await gateway.client().generate(["a", "a"], n=20, seed=100, request_id="r")) == [20, 20]
    assert [(body["seed"] - (100 << 20), body["n"]) for body in gateway.bodies] == [
        (0, 13),
        (13, 13),
        (26, 14),
    ]
    assert gateway.header(scheduling.ID_HEADER) == ["r/0", "r/1", "r/2"]


async def test_large_samples_go_in_smaller_requests():
    gateway = Gateway()
    await gateway.client().generate(["a"], n=16, max_tokens=8000, top_logprobs=128)
    assert gateway.asked == [("a", 4)] * 4


async def test_beams_are_one_search():
    gateway = Gateway()
    groups = await gateway.client().generate(["a", "a"], n=20, beams=20)
    assert (gateway.asked, groups[0]) == ([("a", 20)], groups[1])


async def test_each_prompt_has_its_adapter_and_words():
    gateway = Gateway()
    groups = await gateway.client().generate(
        ["a"] * 3, adapter=["x", None, "y"], stop=word_lists(["p,q", "", "r"]), top_k=PerPrompt([1, 2, 3])
    )
    assert [(body.get("adapter"), body.get("stop"), body["topK"]) for body in gateway.bodies] == [
        ("x", ["p", "q"], 1),
        (None, None, 2),
        ("y", ["r"], 3),
    ]
    assert marks(groups) == [1000, 1001, 1002]


@pytest.mark.parametrize(
    ("prompts", "options", "cause"),
    [
        (["a", "b"], {"n": [1]}, "n has 1 values for 2 prompts"),
        (["a"], {"n": [-1]}, "whole number"),
        (["a"], {"adapter": ["x", "y"]}, "adapter has 2 values"),
        (["a"] * 5, {"max_prompts": 4}, "1 to 4 prompts"),
        ([], {"max_prompts": 4}, "1 to 4 prompts"),
        (["a", []], {}, "prompt 1"),
        ([[1] * 9], {"max_prompt_tokens": 8, "overlong": "refuse"}, "9 tokens, and max_prompt_tokens is 8"),
        (["a"], {"n": 4, "beams": 3}, "3 beams"),
        (["a"], {"stop": "word"}, "stop"),
        (["a"], {"temprature": 0}, "temprature"),
        (["a"], {"top_p": 2, "partial": True}, "top_p"),
        (["a"], {"request_id": "a\r\nb: c"}, "request_id"),
        (["a"], {"timeout": -1}, "timeout"),
        (["a"], {"version": 3, "min_version": 4}, "4 or later"),
        (["a"], {"images": [b"text"]}, "none of png"),
        (["a"], {"images": ["/no/such.png"]}, "such.png"),
        (["a"], {"json_schema": {"a": object()}}, "no JSON"),
    ],
)
async def test_a_mistake_is_refused_before_any_request(prompts, options, cause):
    gateway = Gateway()
    with pytest.raises(errors.InvalidRequestError, match=cause):
        await gateway.client().generate(prompts, **options)
    assert gateway.calls == []


async def test_limits_can_be_reached_and_count_the_bos():
    fleet = Gateway().client(defaults={"max_prompts": 4, "max_prompt_tokens": 8, "overlong": "refuse"})
    assert sizes(await fleet.generate([[1] * 8, "7 chars"] * 2)) == [1] * 4
    with pytest.raises(errors.InvalidRequestError, match="9 tokens"):
        await fleet.generate(["8 chars."])


async def test_an_overlong_prompt_keeps_its_group_with_placeholders():
    gateway = Gateway()
    ids, text = await gateway.client().generate([list(range(12)), "x" * 11], n=2, max_prompt_tokens=8)
    assert gateway.asked == [("x" * 11, 2)]
    assert ids == [Experience(list(range(9)), 8, [0], [0], [-1], [-1], "", "overlong")] * 2
    assert [(sample.tokens, sample.finish_reason) for sample in text] == [([BOS, *b"x" * 8], "overlong")] * 2


async def test_images_become_data_urls(tmp_path):
    class Drawing:
        def save(self, file: io.BytesIO, kind):
            file.write(b"\x89" + kind.encode())

    (tmp_path / "a").write_bytes(b"\xff\xd8\xff")
    gateway = Gateway()
    await gateway.client().generate(["a"], images=[b"GIF8", tmp_path / "a", Drawing(), "data:,"])
    assert gateway.bodies[0]["images"] == [
        "data:image/gif;base64,R0lGOA==",
        "data:image/jpeg;base64,/9j/",
        "data:image/png;base64,iVBORw==",
        "data:,",
    ]


@pytest.mark.parametrize(
    "ending", ["", "/", "/v1/", "/generate", "/generate/ \n", "/enginefleet/v1/generate"]
)
def test_urls_of_other_clients_lead_to_the_gateway(ending):
    assert AsyncFleet(URL + ending, token="t").url == URL


def test_a_path_is_a_prefix_only_before_a_route():
    assert AsyncFleet(f"{URL}/team/v1", token="t").url == f"{URL}/team"
    for url in (f"{URL}/foo", f"{URL}?a=1", "", "http://u:secret@127.0.0.1", "http://[1"):
        with pytest.raises(errors.InvalidRequestError) as refusal:
            AsyncFleet(url, token="t")
        assert "secret" not in str(refusal.value)


@pytest.mark.parametrize(
    ("environment", "tag"),
    [
        ({}, None),
        ({"RANK": "3", "LOCAL_RANK": "1", "WORLD_SIZE": "8"}, "rank-3-of-8"),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "2"}, "rank-0-of-2"),
        ({"RANK": "", "LOCAL_RANK": "1"}, "rank-1"),
        ({"ENGINEFLEET_TAG": "eval", "RANK": "3"}, "eval"),
    ],
)
def test_the_tag_comes_from_the_environment(environment, tag):
    assert default_tag(environment) == tag


def test_the_blocking_client_reports_progress(capsys, monkeypatch):
    monkeypatch.setenv("RANK", "2")
    gateway, seen = Gateway(), []
    with Fleet(URL, token="t", transport=gateway) as fleet:
        fleet.generate(["a", "b"], n=2, progress=lambda *counts: seen.append(counts))
        fleet.generate(["a", "b"], n=2, progress=True)
        assert (fleet.counters.samples, fleet.counters.tokens) == (8, 32)
    assert seen == [(2, 4), (4, 4)]
    assert "4/4" in capsys.readouterr().err
    assert gateway.header(scheduling.TAG_HEADER)[0].startswith("rank-2")
