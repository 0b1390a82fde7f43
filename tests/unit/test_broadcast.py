"""The trainer's channel against the plug-in's receiver, each rank in a process of its own."""

import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import torch

from enginefleet.api.agent import Epoch
from enginefleet.api.errors import GroupFailedError
from enginefleet.api.group import Rendezvous
from enginefleet.weights.broadcast import Channel
from enginefleet.weights.outline import Outline
from enginefleet.weights.reserves import BUCKET_BYTES
from enginefleet_engine.plugin import handover
from enginefleet_engine.plugin.orders import Order, Receive
from tests.support.cluster import eventually
from tests.support.devices import NEEDS_GPU
from tests.support.workers import share_one_gpu, worker

HOST = "127.0.0.1"
NBYTES = 2 * BUCKET_BYTES + 5
OUTLINE = Outline(files={}, tensors=[{"name": "all", "dtype": "U8", "shape": (NBYTES,)}])


class Engine:
    """Two ranks, the socket of their agent, and the store of the trainer that they listen to."""

    def __init__(self, backend, agent):
        self.device, self.agent, self.epochs = "cuda:0" if backend == "nccl" else "cpu", agent, 0
        server = socket.create_server((HOST, 0))
        port = server.getsockname()[1]
        self.store = torch.distributed.TCPStore(
            HOST, port, is_master=True, wait_for_workers=False, master_listen_fd=server.detach()
        )
        self.rendezvous = Rendezvous(
            master_address=HOST, master_port=port, backend=backend, timeout_seconds=5
        )

    def rank(self, rank):
        return worker(rank, self.device)

    def new_epoch(self):
        self.epochs += 1
        epoch = Epoch(key=str(self.epochs), trainer="t", rendezvous=self.rendezvous, world_size=3)
        return Channel(epoch, 0, HOST, torch.device(self.device))

    def order(self, channel, *ranks):
        """Returns the future of what the agent gets."""
        receive = Receive(
            epoch=channel.epoch, rank_offset=1, address=HOST, agent=self.agent.getsockname(), nbytes=NBYTES
        )
        for _, pipe in ranks:
            pipe.send(Order(receive=receive).model_dump_json())
        return ThreadPoolExecutor(1).submit(self._take)

    def _take(self):
        with self.agent.accept()[0] as connection:
            return b"".join(values.tobytes() for _, values in handover.arriving(connection, OUTLINE))

    def assert_delivers(self, channel, *ranks):
        data = torch.randint(256, [NBYTES], dtype=torch.uint8)
        taken = self.order(channel, *ranks)
        channel.send(data)
        assert [pipe.recv() for _, pipe in ranks] == [{}, {}]
        assert taken.result() == data.numpy().tobytes()


@pytest.fixture(params=["gloo", pytest.param("nccl", marks=NEEDS_GPU)])
def engine(request, tmp_path_factory, monkeypatch):
    for name, value in share_one_gpu("trainer").items():
        monkeypatch.setenv(name, value)
    with socket.create_server(str(tmp_path_factory.mktemp("pod") / "agent"), family=socket.AF_UNIX) as agent:
        agent.settimeout(60)
        yield Engine(request.param, agent)


def test_a_dead_rank_fails_the_epoch_for_all_and_the_next_one_works(engine):
    with ExitStack() as stack:
        first, second = (stack.enter_context(engine.rank(rank)) for rank in range(2))
        channel = engine.new_epoch()
        for _ in range(2):
            engine.assert_delivers(channel, first, second)

        # It dies after saying that it is there, so the others enter the collective without it.
        taken = engine.order(channel, first, second)
        arrived = torch.distributed.PrefixStore(channel.epoch.key, engine.store)
        eventually(lambda: arrived.add("arrived", 0) == 2 * 3 + 2)
        second[0].kill()
        with pytest.raises(GroupFailedError, match="rank 0 could not finish the broadcast"):
            channel.send(torch.zeros(NBYTES, dtype=torch.uint8))
        assert first[1].recv()["failure"]["reason"] == "GroupFailed"
        assert isinstance(taken.exception(), ConnectionError)

        channel = engine.new_epoch()
        engine.assert_delivers(channel, first, stack.enter_context(engine.rank(1)))
        channel.abort()


def test_waiting_for_absent_ranks_can_be_aborted_and_has_a_deadline(engine):
    data = torch.zeros(1, dtype=torch.uint8)
    engine.rendezvous = engine.rendezvous.replace(timeout_seconds=600)
    channel, began = engine.new_epoch(), time.monotonic()
    threading.Timer(0.2, channel.abort).start()
    with pytest.raises(GroupFailedError, match="it was aborted"):
        channel.send(data)
    assert time.monotonic() - began < 300

    engine.rendezvous = engine.rendezvous.replace(timeout_seconds=1)
    with pytest.raises(GroupFailedError, match="not all ranks arrived within 1 s"):
        engine.new_epoch().send(data)


def test_a_rank_whose_buckets_have_another_size_does_not_join(engine):
    channel = engine.new_epoch()
    torch.distributed.PrefixStore(channel.epoch.key, engine.store).set("bucket", "1024")
    with pytest.raises(GroupFailedError, match="another rank's 1024; give the trainer and the engines"):
        channel.send(torch.zeros(1, dtype=torch.uint8))
