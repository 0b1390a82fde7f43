import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from enginefleet.api.errors import InvalidWeightsError
from enginefleet.client import comparing
from enginefleet.client.snapshot import Snapshot
from enginefleet.weights.folder import read_folder
from enginefleet.weights.naming import match, pairs_of
from enginefleet.weights.outline import BLOCK_ELEMENTS, Outline, TensorSpec
from tests.support.devices import DEVICES
from tests.support.models import MOE, nudged


def capture(weights, outline, convert=None):
    return Snapshot(outline, match(pairs_of(weights), outline, convert))


@pytest.fixture(scope="module", params=[False, True], ids=["untied", "tied"])
def saved(request, models):
    settings = {"tie_word_embeddings": request.param, "vocab_size": 64}
    return models.model(1, **settings), read_folder(models.save(1, **settings))


def test_a_captured_model_has_the_digest_of_its_saved_checkpoint(saved):
    model, folder = saved
    for weights in (model, model.named_parameters(), torch.compile(model, backend="eager")):
        assert capture(weights, folder.outline).digest == folder.outline.digest(folder.data())


def test_a_snapshot_does_not_follow_the_trainers_later_steps(saved):
    weights = {name: tensor.clone() for name, tensor in saved[0].state_dict().items()}
    snapshot = capture(weights, saved[1].outline)
    weights["model.norm.weight"].add_(1)
    assert snapshot.outline.digest(snapshot.chunks()) == snapshot.digest


def test_half_precision_is_published_in_the_served_type(saved):
    model, outline = saved[0], saved[1].outline
    half = type(outline)(files=outline.files, tensors=[t.replace(dtype="BF16") for t in outline.tensors])
    assert half.for_publishing("auto") == half
    assert half.for_publishing("float32") == outline
    assert {(len(t.shape), t.dtype) for t in outline.for_publishing("bfloat16").tensors} == {
        (1, "F32"),
        (2, "BF16"),
    }
    assert capture(model, half).data.numel() == outline.nbytes // 2
    with pytest.raises(InvalidWeightsError, match=r"infinity as torch\.float16"):
        capture(
            model.state_dict() | {"model.norm.weight": torch.full([128], 1e6)}, half.for_publishing("float16")
        )


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model.norm.weight": None}, "lack tensor model.norm.weight"),
        ({"value_head.weight": torch.zeros(1)}, "value_head.weight is not in the served checkpoint"),
        ({"model.norm.weight": torch.zeros(1)}, r"has shape \[1\], not \[128\]"),
        ({"model.norm.weight": torch.zeros(128, dtype=torch.int8)}, "is torch.int8"),
        ({"model.norm.weight": torch.zeros(128, device="meta")}, "not a whole tensor"),
        ({"model.norm.weight": torch.zeros(128).index_fill(0, torch.tensor(77), torch.nan)}, "NaN"),
        ({"module.model.norm.weight": torch.zeros(128)}, "given twice"),
    ],
)
def test_bad_weights_are_refused_by_name(saved, change, cause):
    weights = {
        name: tensor for name, tensor in (saved[0].state_dict() | change).items() if tensor is not None
    }
    with pytest.raises(InvalidWeightsError, match=cause):
        capture(weights, saved[1].outline)


def test_a_head_that_the_engine_would_ignore_is_refused(models):
    outline = read_folder(models.save(1, tie_word_embeddings=True, vocab_size=64)).outline
    with pytest.raises(InvalidWeightsError, match="the served model ties them"):
        capture(models.model(1, tie_word_embeddings=False, vocab_size=64), outline)
    with pytest.raises(InvalidWeightsError, match="expected a module"):
        capture("path/to/model", outline)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("share", [0.01, 3], ids=["sparse", "dense"])
@pytest.mark.parametrize("given", [iter, list])
def test_advancing_in_place_equals_a_fresh_capture_and_can_be_undone(models, device, share, given):
    model, outline = models.model(1), read_folder(models.save(1)).outline.for_publishing("bfloat16")
    snapshot = Snapshot(outline, match(pairs_of(model), outline), pinned=device != "cpu")
    before, stepped = snapshot.digest, nudged(model, share)
    snapshot.advance(given(match(pairs_of(stepped.to(device)), outline)))
    assert before != snapshot.digest == capture(stepped, outline).digest
    snapshot.undo()
    assert snapshot.digest == outline.digest(snapshot.chunks()) == before


@pytest.mark.parametrize("device", DEVICES)
def test_a_devices_way_of_comparing_gives_the_hosts_patch(device, monkeypatch):
    """One tensor has several runs of blocks: untouched, sparse, with one dense block, and dense."""
    monkeypatch.setattr(comparing, "_RUN_BLOCKS", 3)
    torch.manual_seed(0)
    shares = torch.tensor([0, 0, 0, 0, 0.01, 0.2, 0.01, 1, 0, 0.9, 0.9, 0.9, 0.01, 0])
    shares = torch.cat([shares.repeat_interleave(BLOCK_ELEMENTS), torch.ones(5)])
    old = {"long": torch.rand(len(shares)).bfloat16(), "flags": torch.zeros(9, dtype=torch.uint8)}
    new = {"long": old["long"] + (torch.rand(len(shares)) < shares) / 3, "flags": torch.eye(9)[2].byte()}
    specs = [
        TensorSpec(name="long", dtype="BF16", shape=shares.shape),
        TensorSpec(name="flags", dtype="U8", shape=[9]),
    ]
    outline = Outline(files={}, tensors=specs)
    ours, hosts = (Snapshot(outline, match(old.items(), outline), pinned=device != "cpu") for _ in range(2))
    hosts.advance(match(new.items(), outline))

    def reused(weights):
        for name, tensor in weights.items():
            yield name, (buffer := tensor.to(device, copy=True))
            buffer.zero_()

    monkeypatch.setattr(comparing.Comparer, "compare", comparing.Comparer.on_device)
    spoiled = new["long"].index_fill(0, torch.tensor(4 * BLOCK_ELEMENTS), torch.nan)
    with pytest.raises(InvalidWeightsError, match="NaN"):
        ours.advance(match(reused(new | {"long": spoiled}), outline))
    ours.advance(match(reused(new), outline))
    assert torch.equal(ours.data, hosts.data)
    assert list(ours.patch[1].patch(ours.patch[0])) == list(hosts.patch[1].patch(hosts.patch[0]))


def test_weights_that_are_refused_halfway_leave_the_snapshot_as_it_was(saved):
    model, outline = saved[0], saved[1].outline
    snapshot = capture(model, outline)
    for last in (torch.full([128], torch.inf), torch.zeros(1)):
        with pytest.raises(InvalidWeightsError, match=r"model\.norm\.weight"):
            snapshot.advance(
                match((nudged(model).state_dict() | {"model.norm.weight": last}).items(), outline)
            )
        assert outline.digest(snapshot.chunks()) == snapshot.digest


def test_a_stream_may_reuse_its_tensor(saved):
    model, outline = saved[0], saved[1].outline
    snapshot, stepped = capture(model, outline), nudged(model)

    def reused():
        for name, tensor in stepped.named_parameters():
            yield name, (buffer := tensor.detach().clone())
            buffer.zero_()

    snapshot.advance(match(reused(), outline))
    assert snapshot.digest == capture(stepped, outline).digest


@pytest.mark.parametrize("at_once", [1, 1000, 1 << 30])
def test_a_patch_that_finds_no_room_leaves_the_snapshot_as_it_was(saved, at_once, monkeypatch):
    model, outline = saved[0], saved[1].outline
    snapshot, pwrite = capture(model, outline), os.pwrite
    before = snapshot.digest
    monkeypatch.setattr("enginefleet.weights.patch._ENCODED_AT_ONCE", at_once)
    monkeypatch.setattr(
        os, "pwrite", lambda file, data, start: pwrite(file, data[: max(0, 2000 - start)], start)
    )
    with pytest.raises(OSError, match="No space"):
        snapshot.advance(list(match(pairs_of(nudged(model)), outline)))
    assert outline.digest(snapshot.chunks()) == snapshot.digest == before
    snapshot.advance(match(pairs_of(model), outline))
    assert snapshot.digest == before


def test_advancing_leaves_the_trainer_its_threads(saved):
    model, outline, threads = saved[0], saved[1].outline, torch.get_num_threads()
    capture(model, outline).advance(list(match(pairs_of(nudged(model)), outline)))
    with ThreadPoolExecutor(1) as later:
        assert torch.get_num_threads() == later.submit(torch.get_num_threads).result() == threads


def test_a_vision_models_parts_find_their_published_names_unless_two_would_fit():
    def stored(names, given):
        outline = Outline(
            files={}, tensors=[TensorSpec(name=n, dtype="F32", shape=(1,)) for n in sorted(names)]
        )
        return [each.spec.name for each in match(((name, torch.zeros(1)) for name in given), outline)]

    qwen = ["model.norm.weight", "visual.norm.weight"]
    assert stored(qwen, ["model.language_model.norm.weight", "model.visual.norm.weight"]) == qwen
    with pytest.raises(InvalidWeightsError, match="not in the served checkpoint"):
        stored(["language_model.norm.weight", "vision_model.norm.weight"], ["model.norm.weight"])


def test_fused_experts_and_a_hook_lead_to_the_checkpoints_names(models):
    model, folder = models.model(1, **MOE), read_folder(models.save(1, **MOE))
    assert "model.layers.0.mlp.experts.gate_up_proj" in model.state_dict()
    wrapped = {f"policy.{name}": tensor for name, tensor in model.state_dict().items()} | {
        "value": torch.zeros(1)
    }

    def convert(name, tensor):
        return [(name.removeprefix("policy."), tensor)] if name != "value" else []

    assert capture(wrapped, folder.outline, convert).digest == folder.outline.digest(folder.data())


def test_a_quantised_fleet_refuses_what_is_not_quantised():
    files = {"config.json": b'{"quantization_config": {"quant_method": "fp8"}}'}
    outline = Outline(files=files, tensors=[{"name": "w", "dtype": "F8_E4M3", "shape": [2]}])
    with pytest.raises(InvalidWeightsError, match="the fleet serves quantised weights"):
        capture({"w": torch.ones(2)}, outline)
    assert capture({"w": torch.ones(2).to(torch.float8_e4m3fn)}, outline).data.tolist() == [0x38, 0x38]
