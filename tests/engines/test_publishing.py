import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from enginefleet import Fleet
from enginefleet.api import errors
from tests.support.cluster import eventually, process_of, resource
from tests.support.serving import START_SECONDS


@pytest.fixture
def uploads(caplog):
    """What the client had to send over HTTP, for want of a group."""
    caplog.set_level("INFO", "enginefleet.client")
    return lambda: [message for message in caplog.messages if message.startswith("uploaded")]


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


def test_each_token_of_a_kept_request_names_the_weights_that_made_it(served):
    with served.traffic(threads=4, max_tokens=400) as samples:
        while sum(len(set(sample.versions)) > 1 for _, sample in samples) < 6:
            served.publish()
    assert all(sample.serials == sorted(sample.serials) for _, sample in samples)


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


def test_state_dicts_pairs_and_wrapped_names_are_taken(served):
    version = served.next_version()
    served.client.publish(served.by_version[version].state_dict(), version=version)
    served.assert_serves(version)
    version = served.next_version()
    pairs = (
        (f"module._orig_mod.{name}", p.double()) for name, p in served.by_version[version].named_parameters()
    )
    served.client.publish(pairs, version=version)
    served.assert_serves(version)


def test_the_same_number_and_weights_again_change_nothing(served):
    version = served.next_version()
    first = served.client.publish(served.by_version[version], version=version)
    assert served.client.publish(served.by_version[version], version=version) == first
    relabelled = served.next_version(served.by_version[version])
    second = served.client.publish(served.by_version[version], version=relabelled)
    assert (second.digest, second.serial) == (first.digest, first.serial + 1)
    served.assert_serves(relabelled)


def test_bad_publishes_leave_the_served_version_alone(served):
    version = served.publish()
    other = served.models.model(0).state_dict()
    for number in (version, version - 1):
        with pytest.raises(errors.VersionConflictError, match="rewind=True"):
            served.client.publish(other, version=number)
    with pytest.raises(errors.InvalidWeightsError, match=r"model\.norm\.weight holds NaN"):
        served.client.publish(
            other | {"model.norm.weight": torch.full([128], torch.nan)}, version=version + 1
        )
    with (
        Fleet(served.url, token=served.cluster.token("inference")) as reader,
        pytest.raises(errors.ForbiddenError),
    ):
        reader.publish(other, version=version + 1)
    served.assert_serves(version)


def test_a_declared_rollout_takes_no_publish(served):
    version = served.roll_out()
    with pytest.raises(errors.PublishRefusedError, match="ModelRollout policy declares"):
        served.client.publish(served.models.model(0), version=version + 1)


def test_a_rewind_fences_the_old_trainer_and_ends_its_generations(served):
    earlier = served.publish()
    served.publish()
    with ThreadPoolExecutor() as pool, served.connect() as resumed:
        abandoned = pool.submit(served.client.generate, [[5]], n=16, max_tokens=4000, ignore_eos=True)
        time.sleep(2)
        published = resumed.publish(served.by_version[earlier], version=earlier, rewind=True)
        with pytest.raises(errors.GenerationAbortedError, match="rewound"):
            abandoned.result()
        served.assert_serves(earlier)
        assert resumed.generate([[5]], max_tokens=1)[0][0].serials == [published.serial]
        with pytest.raises(errors.TrainerFencedError):
            served.publish()
        served.assert_serves(served.publish(resumed))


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


def test_a_publish_and_requests_outlast_the_gateway(served):
    (gateway,) = served.cluster.list("pods", "-l", "enginefleet.io/gateway=policy")
    with served.traffic(), ThreadPoolExecutor() as pool:
        publishing = pool.submit(served.publish)
        eventually(lambda: served.cluster.get("rollout", "policy"))
        process_of(gateway).kill()
        version = publishing.result()
    served.assert_serves(version)


def test_a_silent_engine_costs_its_own_capacity_and_comes_back_at_the_new_version(served):
    frozen = process_of(served.cluster.engines()[0])
    url, token = served.agent_urls()[0], served.cluster.token("internal")
    served.publish()
    with served.traffic() as samples:
        frozen.suspend()
        try:
            version = served.publish()
            completed = time.monotonic()
        finally:
            frozen.resume()
        eventually(lambda: served.ask_agent(url, token) == [version])
    assert {each for began, sample in samples if began > completed for each in sample.versions} == {version}
    served.wait_until_ready()
    served.assert_serves(served.publish())
