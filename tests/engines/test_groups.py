import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from enginefleet.api import errors
from tests.support.cluster import eventually, resource
from tests.support.serving import START_SECONDS


@pytest.fixture
def served(broadcasting):
    return broadcasting


def test_a_publish_is_broadcast_with_no_restart_and_no_failed_request(served, uploads):
    served.assert_serves(served.client.version)
    before = served.processes()
    with served.traffic() as samples:
        for _ in range(3):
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
        1,
        3,
    )
    assert [(m["pod"], m["rankOffset"]) for m in group["status"]["members"]] == [(pods[0], 1), (pods[1], 2)]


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
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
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
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    spec = {"masterAddress": "127.0.0.2", "masterPort": port, "backend": "gloo"}
    served.cluster.apply(resource("WeightGroup", "declared", fleet="policy", **spec))
    with served.connect(master_address="127.0.0.1") as trainer:
        with pytest.raises(errors.TrainerUnreachableError, match="refused"):
            served.publish(trainer)
        assert f"127.0.0.2:{port}" in served.cluster.wait("weightgroup", "declared", "Stalled")["message"]
        served.assert_serves(old)
