"""The plug-in's swap, against a loader that fuses, shards and transposes as the engines' loaders do."""

import threading

import pytest
import torch
from safetensors.torch import load_file, save_file

from enginefleet.api.errors import CannotSwapError, WeightsDivergedError
from enginefleet.weights.folder import WEIGHTS_FILE, read_file
from enginefleet.weights.store import Draft
from enginefleet_engine.plugin import regions
from enginefleet_engine.plugin.orders import Order, Stage
from enginefleet_engine.plugin.swap import Swapper
from enginefleet_engine.plugin.worker import obey
from tests.support.devices import DEVICES


class SecondRank(torch.nn.Module):
    def __init__(self, weights, device):
        super().__init__()
        self.fused = torch.nn.Parameter(
            torch.zeros(64, 48, dtype=torch.bfloat16, device=device), requires_grad=False
        )
        self.columns = torch.nn.Parameter(torch.zeros(2, 24, 64, device=device), requires_grad=False)
        self.load_weights(weights.items())

    def load_weights(self, weights):
        for name, tensor in weights:
            if name in ("q", "k"):
                self.fused.data.narrow(0, 32 * (name == "k"), 32).copy_(tensor.narrow(0, 32, 32))
            elif name == "o":
                self.columns.data[1].copy_(tensor[:, 24:].t())


def checkpoint(folder, weights):
    folder.mkdir()
    save_file(weights, folder.with_suffix(".source"))
    source = read_file(folder.with_suffix(".source"))
    draft = Draft(folder, source.outline)
    for chunk in source.data():
        draft.append(chunk)
    return draft.finish()


@pytest.fixture(params=[1, 1 << 20], ids=["a run for each tensor", "one run"])
def runs(request, monkeypatch):
    monkeypatch.setattr("enginefleet.weights.edits._RUN_ELEMENTS", request.param)


@pytest.fixture(params=DEVICES)
def setting(request, tmp_path, runs):
    torch.manual_seed(0)
    old = {name: torch.randn(64, 48).bfloat16() for name in ("q", "k", "o", "unused")}
    new = {name: torch.where(torch.rand(64, 48) < 0.03, -tensor, tensor) for name, tensor in old.items()}
    before, model = checkpoint(tmp_path / "old", old), SecondRank(old, request.param)
    swapper = Swapper(model, model.fused.device, enabled=True)
    swapper.trace(before.outline.tensors)
    return (
        model,
        swapper,
        checkpoint(tmp_path / "new", new).edits_from(before),
        SecondRank(new, request.param),
    )


def same(first, second):
    return all(map(torch.equal, first.parameters(), second.parameters()))


def test_a_swap_equals_a_reload_and_keeps_every_address(setting):
    model, swapper, edits, reloaded = setting
    addresses, untouched = [each.data_ptr() for each in model.parameters()], swapper.fingerprint(buffers=True)
    swapper.stage("2:1", edits)
    swapper.commit("another label")
    assert swapper.fingerprint(buffers=True) == untouched
    threading.Timer(0.2, swapper.commit, ["2:1"]).start()  # This rank is behind the one that answered.
    assert swapper.confirm("2:1") > 0
    with pytest.raises(WeightsDivergedError, match="without its weights"):
        swapper.confirm("3:2")
    assert same(model, reloaded)
    assert [each.data_ptr() for each in model.parameters()] == addresses
    swapper.compare(edits)


def test_places_are_staged_as_a_gpu_takes_them(setting, tmp_path):
    model, swapper, edits, reloaded = setting
    swapper._index = torch.int32
    swapper.trace(read_file(tmp_path / "old" / WEIGHTS_FILE).outline.tensors)
    swapper.stage("2:1", edits)
    swapper.commit("2:1")
    assert same(model, reloaded)


@pytest.mark.parametrize("traced", ["F16", "F32"])
def test_the_map_holds_for_versions_of_another_type_than_the_first(setting, tmp_path, traced):
    model, swapper, edits, reloaded = setting
    first = read_file(tmp_path / "old" / WEIGHTS_FILE).outline.tensors
    swapper.trace([each.replace(dtype=traced) for each in first])
    swapper.stage("2:1", edits)
    swapper.commit("2:1")
    assert same(model, reloaded)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("reach", [1, 5000, 2**31 - 1, 2**63 - 1])
def test_a_region_shows_each_of_its_tensors_where_it_is(device, reach):
    kinds = [torch.bfloat16, torch.float32, torch.float16] * 4
    wholes = [torch.randn(1000 + number, device=device).to(kind) for number, kind in enumerate(kinds)]
    tensors = [*wholes, wholes[0][7:], torch.randn(1 << 24, device=device).bfloat16()]
    places = regions.place(tensors, reach)
    for tensor, (region, start) in zip(tensors, places, strict=True):
        assert region[start:].data_ptr() == tensor.data_ptr()
        assert torch.equal(region[start:][: len(tensor)].view(tensor.dtype), tensor)
        assert len(region) <= max(reach, tensor.untyped_storage().nbytes() // tensor.itemsize)
    count = len({id(each.region) for each in places})
    assert count == {1: 13, 2**63 - 1: 3}.get(reach, count)


def test_live_weights_that_are_not_the_base_are_noticed(setting):
    model, swapper, edits, _ = setting
    with pytest.raises(WeightsDivergedError):
        swapper.compare(edits)
    model.columns.data.zero_()
    with pytest.raises(WeightsDivergedError, match="live values of o"):
        swapper.stage("2:1", edits)


def test_the_tensor_that_differs_is_named_among_those_checked_with_it(setting):
    model, swapper, edits, _ = setting
    model.fused.data[:32].zero_()
    with pytest.raises(WeightsDivergedError, match="live values of q"):  # It comes after k.
        swapper.stage("2:1", edits)


def test_a_tensor_with_a_single_edit_is_checked_too(setting, tmp_path):
    model, swapper, _, _ = setting
    old = load_file(tmp_path / "old" / WEIGHTS_FILE)
    new = {name: tensor.clone() for name, tensor in old.items()}
    new["k"][40, :3] += 1
    new["q"][40, 0] += 1
    model.fused.data[:32].zero_()
    with pytest.raises(WeightsDivergedError, match="live values of q"):
        swapper.stage("2:1", checkpoint(tmp_path / "b", new).edits_from(checkpoint(tmp_path / "a", old)))


def test_edits_past_the_end_of_a_tensor_are_written_nowhere(tmp_path):
    model, old = torch.nn.Linear(100, 1, bias=False).requires_grad_(False), torch.zeros(200)
    model.weight.data, before = old[None, :100], checkpoint(tmp_path / "old", {"w": old})
    model.load_weights = lambda weights: [model.weight.copy_(each.view(1, 100)) for _, each in weights]
    swapper = Swapper(model, old.device, enabled=True)
    swapper.trace([before.outline.tensors[0].replace(shape=(100,))])
    new = old.index_fill(0, torch.tensor([99, 100]), 1)
    swapper.stage("2:1", checkpoint(tmp_path / "new", {"w": new}).edits_from(before))
    swapper.commit("2:1")
    assert old.nonzero().tolist() == [[99]]


def test_what_was_staged_for_tensors_that_have_moved_is_not_written(setting):
    model, swapper, edits, _ = setting
    swapper.stage("2:1", edits)
    left, model.fused.data = model.fused.data, model.fused.data.clone()
    with pytest.raises(CannotSwapError, match="moves its tensors"):
        swapper.compare(edits)
    swapper.commit("2:1")
    assert torch.equal(left, model.fused)


def test_a_device_that_runs_out_of_memory_while_staging_stays_as_it_was(setting, monkeypatch):
    def full(*_, **__):
        raise torch.OutOfMemoryError

    _, swapper, edits, _ = setting
    untouched = swapper.fingerprint(buffers=True)
    monkeypatch.setattr(torch.Tensor, "gather", full)
    outcome = obey(Order(stage=Stage(label="2:1", edits=edits)), None, swapper, None)
    assert isinstance(outcome.failure.to_error(), CannotSwapError)  # So the version is reloaded.
    swapper.commit("2:1")
    assert swapper.fingerprint(buffers=True) == untouched


def test_what_cannot_be_swapped_is_said_so(setting, tmp_path):
    model, swapper, edits, _ = setting
    unreserved = Swapper(model, model.fused.device, enabled=False)
    unreserved.trace(read_file(tmp_path / "old" / WEIGHTS_FILE).outline.tensors)
    with pytest.raises(CannotSwapError, match="reserve"):
        unreserved.stage("2:1", edits)

    model.fused.data = model.fused.data.clone()
    with pytest.raises(CannotSwapError, match="moves its tensors"):
        swapper.stage("2:1", edits)

    model.load_weights = lambda weights: [model.fused.data.copy_(tensor * 2) for _, tensor in weights]
    with pytest.raises(CannotSwapError, match="computes new tensors"):
        swapper.trace(read_file(tmp_path / "old" / WEIGHTS_FILE).outline.tensors)
