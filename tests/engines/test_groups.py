import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch.distributed as dist

from enginefleet.api import errors
from enginefleet.transport.ports import free_port
from enginefleet.weights.broadcast import Channel
from tests.support.cluster import eventually, process_of, resource
from tests.support.models import assert_made_by
from tests.support.serving import START_SECONDS


@pytest.fixture
def served(broadcasting):
    return broadcasting


def test_a_publish_is_broadcast_with_no_restart_and_no_failed_request(served, uploads):
    served.assert_serves(served.client.version)
    served.publish()
    before, epoch = served.processes(), served.cluster.get("weightgroup", "policy")["status"]["epoch"]
    with served.traffic() as samples:
        for _ in range(2):
            version = served.publish()
            completed = time.monotonic()
            served.assert_serves(version)
    assert served.processes() == before
    assert {each for began, sample in samples if began > completed for each in sample.versions} == {version}
    assert uploads() == []

    group = served.cluster.get("weightgroup", "policy")
    pods = [pod["metadata"]["name"] for pod in served.cluster.engines()]
    assert (group["spec"]["backend"], group["status"]["epoch"], group["status"]["worldSize"]) == (
        "gloo",
        epoch,
        3,
    )
    assert [(m["pod"], m["rankOffset"]) for m in group["status"]["members"]] == [(pods[0], 1), (pods[1], 2)]


def test_close_versions_are_swapped_and_a_distant_one_between_them_is_reloaded(served):
    for _ in range(2):
        assert [served.step().commit.method for _ in range(3)] == ["Swap"] * 3
        served.assert_serves(served.client.version)
        assert len(served.client.verify()) == 2
        assert served.step(share=0.1).commit.method == "Reload"
    served.assert_serves(served.client.version)


def test_deleting_the_group_frees_the_engines_connections(served):
    def connections():
        workers = [
            each for pod in served.cluster.engines() for each in process_of(pod).children(recursive=True)
        ]
        return sum(
            bool(link.raddr) and link.raddr.port == port
            for each in workers
            for link in each.net_connections()
        )

    served.publish()
    port = served.cluster.get("weightgroup", "policy")["spec"]["masterPort"]
    assert connections() == 2
    served.cluster.kubectl("delete", "weightgroup", "policy")
    eventually(lambda: not connections())
    served.assert_serves(served.publish())


@pytest.mark.slow
def test_a_deleted_pods_replacement_never_answers_at_an_old_version(served):
    cluster = served.cluster
    token, victim = cluster.token("internal"), cluster.engines()[0]["metadata"]["name"]
    floor, answers, done = [served.publish()], [], threading.Event()
    known = set(served.agent_urls())

    def pester(url):
        while not done.wait(0.02):
            completed = floor[0]
            if versions := served.ask_agent(url, token):
                answers.append((completed, versions[0]))

    with served.traffic(threads=1, max_tokens=8), ThreadPoolExecutor() as pool:
        cluster.kubectl("delete", "pod", victim, "--wait=false")
        (url,) = eventually(lambda: set(served.agent_urls()) - known)
        pestering = pool.submit(pester, url)
        try:
            deadline = time.monotonic() + START_SECONDS
            while len(answers) < 20 and time.monotonic() < deadline:
                floor[0] = served.publish()  # The new engine starts with weights that are outdated by then.
                time.sleep(2)
        finally:
            done.set()
        pestering.result()
    assert len(answers) >= 20
    assert all(answered >= completed for completed, answered in answers)
    served.wait_until_ready()
    served.assert_serves(served.publish())
    assert cluster.get("weightgroup", "policy")["status"]["worldSize"] == 3


def test_a_declared_group_says_where_the_trainer_listens(served, uploads):
    port = free_port("127.0.0.1")
    spec = {"fleet": "policy", "masterAddress": "localhost", "masterPort": port, "backend": "gloo"}
    served.cluster.apply(resource("WeightGroup", "declared", **spec))
    assert "3 ranks" in served.cluster.wait("weightgroup", "declared", "Ready")["message"]
    for _ in ("a trainer", "and the same one after a restart"):
        with served.connect(master_address="127.0.0.1") as trainer:
            served.assert_serves(served.publish(trainer))
    assert [group["metadata"]["name"] for group in served.cluster.list("weightgroups")] == ["declared"]
    assert uploads() == []


def test_a_trainer_that_the_engines_cannot_reach_is_told_so(served):
    old = served.client.version
    port = free_port("127.0.0.1")
    spec = {"masterAddress": "127.0.0.2", "masterPort": port, "backend": "gloo"}
    served.cluster.apply(resource("WeightGroup", "declared", fleet="policy", **spec))
    with served.connect(master_address="127.0.0.1") as trainer:
        with pytest.raises(errors.TrainerUnreachableError, match="refused"):
            served.publish(trainer)
        assert f"127.0.0.2:{port}" in served.cluster.wait("weightgroup", "declared", "Stalled")["message"]
        served.assert_serves(old)


@contextmanager
def halfway_through_a_broadcast(monkeypatch, interruption):
    """The tests' model takes several buckets. This strikes once, when the trainer has sent the first."""
    finish, struck = Channel._finish, []

    def finish_and_strike(channel, work):
        finish(channel, work)
        if not struck:
            struck.append(interruption())

    with monkeypatch.context() as patch:
        patch.setattr(Channel, "_finish", finish_and_strike)
        yield
    assert struck


@pytest.mark.slow
@pytest.mark.parametrize("fate", ["kill", "suspend"])
def test_an_engine_that_dies_or_hangs_mid_broadcast_is_dropped(served, monkeypatch, tmp_path, fate):
    victims = process_of(served.cluster.engines()[0]).children(recursive=True)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", init_method=f"file://{tmp_path}/group", rank=0, world_size=1)
    try:
        with served.traffic(threads=1):
            with halfway_through_a_broadcast(
                monkeypatch, lambda: [getattr(each, fate)() for each in victims]
            ):
                version = served.publish()
            served.wait_until_ready()
        dist.barrier()
    finally:
        dist.destroy_process_group()
    served.assert_serves(version)


def test_a_trainer_that_is_killed_mid_broadcast_leaves_the_old_version_whole(served, tmp_path):
    old, doomed = served.step().version, served.next_version()
    served.by_version[doomed].save_pretrained(tmp_path)
    arguments = [tmp_path, served.url, served.cluster.token("admin"), str(doomed)]
    with served.traffic(threads=1) as samples:
        trainer = subprocess.run(
            [sys.executable, "-m", "tests.support.dying_trainer", *arguments], check=False
        )
        assert trainer.returncode == -signal.SIGKILL
        stalled = served.cluster.wait("rollout", "policy", "Stalled", seconds=120)
        assert "trainer" in stalled["message"]
        served.assert_serves(old)
    assert {version for _, sample in samples for version in sample.versions} == {old}
    served.reconnect()
    served.assert_serves(served.publish())


@pytest.mark.slow
def test_scaling_up_and_down_during_a_publish_loop_fails_no_publish(served):
    with served.traffic(threads=1):
        for replicas in (3, 1, 2):
            served.cluster.kubectl("scale", "fleet", "policy", f"--replicas={replicas}")

            def publishes_to_all(count=replicas):
                served.publish()
                time.sleep(1)
                return served.cluster.get("weightgroup", "policy")["status"]["worldSize"] == count + 1

            eventually(publishes_to_all, START_SECONDS)
            served.assert_serves(served.publish())


@pytest.mark.slow
def test_with_every_engine_lost_the_waiting_trainer_supplies_their_successors(served):
    version = served.publish()
    with ThreadPoolExecutor() as pool:
        options = {"max_tokens": 600, "ignore_eos": True, "timeout": START_SECONDS}
        waiting = pool.submit(served.client.generate, [[5, 6]], **options)
        eventually(lambda: served.client.pending().active)
        for pod in served.cluster.engines():
            for process in process_of(pod).children(recursive=True):
                process.suspend()  # So that none ends the sample before it is gone.
        assert not waiting.done()
        served.cluster.kubectl("delete", "pods", "-l", "enginefleet.io/agent=policy", "--force")
        ((sample,),) = waiting.result()
    assert sample.versions == [version] * 600
    assert_made_by(sample, served.by_version, greedy=False)
