"""What the operator says of a cluster that is not ready for it."""

import pytest
from typer.testing import CliRunner

from enginefleet.api import crd
from enginefleet.api.fleet import EngineFleet
from enginefleet.cli import app
from enginefleet.controller import permissions
from tests.support.cluster import eventually, gpu_fleet
from tests.support.operators import install


def test_each_lack_is_one_line_and_a_failing_probe_until_it_is_made_good(operators):
    cluster = operators.cluster

    def complains(words):
        eventually(lambda: operator.said(words), what=words)
        assert (operator.probe("livez"), operator.probe("readyz")) == (200, 503)

    cluster.kubectl("delete", "crd", "weightgroups.enginefleet.io", "--ignore-not-found")
    operator = operators.start("--namespace=absent")
    complains("RBAC does not let the operator get customresourcedefinitions")
    operators.allow()
    complains(".enginefleet.io is not installed")

    old = crd.definition(EngineFleet)
    fields = old["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]
    del fields["status"]["properties"]["engines"]["items"]["properties"]["nodes"]
    install(cluster, old, *map(crd.definition, crd.RESOURCES[1:]))
    complains("the CRD enginefleets.enginefleet.io is too old: it lacks status.engines[].nodes;")
    cluster.apply(gpu_fleet())
    assert cluster.list("pods") == []

    install(cluster)
    complains("in namespace absent")
    cluster.wait_for_engines(1)  # One namespace's missing Role stops no other.
    assert (
        len(operator.said("RBAC does not let the operator get custom")) == len(operator.said("too old")) == 1
    )
    assert operator.said("Traceback") == []


def test_it_becomes_ready_when_the_last_right_is_granted(operators):
    install(operators.cluster)
    operators.allow([rule for rule in permissions.NAMESPACED if rule["resources"] != ["events"]])
    operator = operators.start()
    eventually(lambda: operator.said(f"operator create events in namespace {operators.cluster.namespace};"))
    assert operator.probe("readyz") == 503
    operators.allow()
    eventually(lambda: operator.probe("readyz") == 200)


@pytest.mark.parametrize(
    "option",
    [
        "--lease=leader",
        "--listen=8080",
        "--listen=:70000",
        "--namespace=team-*",
        "--image-pull-policy=always",
        "--image-pull-secret=",
        "--image-tag=a:b",
    ],
)
def test_a_wrong_option_is_named(option):
    result = CliRunner().invoke(app, ["operator", option], env={"KUBECONFIG": "/dev/null"})
    assert result.exit_code == 1
    assert option.partition("=")[0] in result.output
