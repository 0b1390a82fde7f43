"""A checkpoint that arrives whole is stored as edits, or whole if those are too many."""

import asyncio
import os
import socket
import struct
import threading
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from enginefleet.api.errors import CorruptCheckpointError, DiskFullError, GroupFailedError
from enginefleet.transport.waiting import cancel
from enginefleet.weights import intake
from enginefleet.weights.checkpoint import FOLD_DEPTH
from enginefleet.weights.edits import EditsReader, EditsWriter
from enginefleet.weights.folder import WEIGHTS_FILE
from enginefleet.weights.outline import BLOCK_ELEMENTS, Outline
from enginefleet.weights.reserves import BUCKET_BYTES
from enginefleet.weights.store import Store
from enginefleet_engine.agent.transfers import from_broadcast
from enginefleet_engine.plugin.handover import Buckets
from tests.support.cluster import eventually

# Three buckets, with blocks that straddle them and end at odd places.
SIZES = {"a": ("F32", 1001), "b": ("BF16", 8 * BLOCK_ELEMENTS + 3), "c": ("BF16", 7), "d": ("U8", 5)}
OUTLINE = Outline(
    files={"config.json": b"{}"},
    tensors=[{"name": name, "dtype": dtype, "shape": (size,)} for name, (dtype, size) in SIZES.items()],
)


def changed(data, every, start=0):
    result = data.copy()
    result[start::every] += 1
    result[-1] += 1
    return result


class Pod:
    """An agent's store, and a thread in place of the worker."""

    def __init__(self, root):
        self.root, self.store, self.socket = root, Store(root), root / "socket"
        self.data = np.random.default_rng(0).integers(0, 256, OUTLINE.nbytes, np.uint8)
        self.worker_failures = []

    def _work(self, data):
        buckets = Buckets()
        try:
            with buckets.handing_over(self.socket) as hand_over:
                for index, start in enumerate(range(0, len(data), BUCKET_BYTES)):
                    part = data[start : start + BUCKET_BYTES]
                    buckets.both[index % 2][: len(part)] = part
                    hand_over()
        except GroupFailedError as error:
            self.worker_failures.append(error)

    async def receive(self, data, base, sent=None):
        digest = OUTLINE.digest([data.data])
        worker = threading.Thread(target=self._work, args=[data if sent is None else sent])
        with socket.create_server(str(self.socket), family=socket.AF_UNIX) as listener:
            listener.setblocking(False)
            worker.start()
            try:
                await from_broadcast(self.store, listener, OUTLINE, digest, base)
            finally:
                await asyncio.to_thread(worker.join)
                self.socket.unlink()
        return self.store.checkpoints.get(digest)


@pytest.fixture
async def pod(tmp_path_factory):
    pod = Pod(tmp_path_factory.mktemp("pod"))
    pod.base = await pod.receive(pod.data, None)
    return pod


async def test_close_versions_are_kept_as_edits_until_too_many_lie_on_top(pod, monkeypatch):
    monkeypatch.setattr("enginefleet.weights.edits._RUN_ELEMENTS", 20_000)
    base, data, depths = pod.base, pod.data, []
    for number in range(FOLD_DEPTH + 2):
        old, data = data, changed(data, 199, number)
        checkpoint = await pod.receive(data, base)
        assert b"".join(checkpoint.data()) == data.tobytes()
        assert (checkpoint.edits is None) == (checkpoint.depth == 0)
        runs = checkpoint.edits_from(base).runs
        assert sum(sum(run.counts.values()) for run in runs) == np.count_nonzero(old != data)
        depths.append((base := checkpoint).depth)
    assert (depths, pod.worker_failures) == ([1, 2, 3, 0], [])

    reopened = await asyncio.to_thread(Store, pod.root)
    assert sorted(each.depth for each in reopened.checkpoints.values()) == [0, 0, 1, 2, 3]
    for each in reopened.checkpoints.values():
        each.fold()
        assert each.is_intact()


@pytest.mark.parametrize("start", [0, OUTLINE.nbytes // 2, OUTLINE.nbytes - 2 * BLOCK_ELEMENTS])
async def test_a_version_that_turns_out_dense_is_stored_whole(pod, start):
    data = changed(changed(pod.data, 199), 1, start)
    checkpoint = await pod.receive(data, pod.base)
    assert (checkpoint.depth, checkpoint.edits, pod.worker_failures) == (0, (pod.base.digest, None), [])
    assert (checkpoint.path / WEIGHTS_FILE).read_bytes().endswith(data.tobytes())
    assert pod.base.is_intact()


async def test_a_damaged_base_does_not_spoil_what_arrives(pod):
    second = await pod.receive(changed(pod.data, 199), pod.base)
    os.truncate(second.path / "1.patch", 1000)
    assert not second.is_intact()
    assert (await pod.receive(changed(pod.data, 101), second)).is_intact()
    (pod.base.path / "config.json").unlink()
    assert (await pod.receive(changed(pod.data, 103), pod.base)).is_intact()


async def test_a_cancelled_broadcast_leaves_no_file_behind(pod, monkeypatch):
    store_against, began = intake.store_against, threading.Event()

    def late(*arguments):
        began.set()
        time.sleep(0.1)
        arguments[-1].mkdir(exist_ok=True)
        return store_against(*arguments)

    monkeypatch.setattr(intake, "store_against", late)
    before = set(pod.base.path.parent.iterdir())
    receiving = asyncio.create_task(pod.receive(changed(pod.data, 199), pod.base))
    await asyncio.to_thread(began.wait)
    await cancel(receiving)
    await asyncio.sleep(0.2)
    await asyncio.to_thread(eventually, lambda: set(pod.base.path.parent.iterdir()) <= before)


async def test_nothing_is_kept_of_a_broadcast_that_breaks_off_or_has_other_content(pod):
    data = changed(pod.data, 199)
    for base in (None, pod.base):
        assert await pod.receive(data, base, sent=data[:BUCKET_BYTES]) is None
        with pytest.raises(CorruptCheckpointError, match="the weights that arrived have digest"):
            await pod.receive(data, base, sent=changed(data, 1009))
    assert list(pod.store.checkpoints) == [pod.base.digest]


async def test_an_agent_that_fails_lets_its_worker_go(pod, monkeypatch):
    def fail(blocks, *_):
        next(blocks)
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(intake, "store_whole", fail)
    with pytest.raises(DiskFullError):
        await pod.receive(changed(pod.data, 199), None)
    assert "the agent has stopped" in str(*pod.worker_failures)


@given(st.lists(st.booleans(), min_size=1, max_size=200))
def test_comparing_finds_exactly_the_changed_elements(tmp_path_factory, flags):
    tensors = [{"name": "a", "dtype": "BF16", "shape": (len(flags),)}]
    room = {"name": "b", "dtype": "BF16", "shape": (100 * len(flags),)}
    outline, new = Outline(files={}, tensors=[*tensors, room]), np.array(flags, np.uint16) * 256
    writer = EditsWriter(tmp_path_factory.getbasetemp() / "edits", outline)
    writer.compare(outline.blocks[0], np.zeros_like(new), new)
    found = [int(each) for _, positions, _, _ in writer.finish().read() for each in positions]
    assert found == [index for index, flag in enumerate(flags) if flag]


def test_edits_of_format_1_still_apply(tmp_path):
    stored = b"EFEDITS\x01" + struct.pack("<2q4H", 1, 6, 0, 0, 9, 65535) + b'[["BF16",8,{"c":2},null]]'
    (tmp_path / "1.patch").write_bytes(stored + struct.pack("<Q", 32))
    values = np.zeros(7, np.uint16)
    with (tmp_path / "1.patch").open("rb") as file:
        EditsReader(file).apply(next(each for each in OUTLINE.blocks if each.tensor.name == "c"), values)
    assert values.tolist() == [0, 9, 0, 0, 0, 0, 65535]
