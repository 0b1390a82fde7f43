import re
import subprocess
import tomllib

import pytest
import yaml

from enginefleet.api.fleet import EngineFleet
from enginefleet.controller.render.engine import choose_images, engine_pods
from enginefleet.controller.render.gateway import gateway_objects
from enginefleet.controller.render.images import ImageSource
from enginefleet_engine.drivers import DRIVERS
from tests.support.cluster import gpu_fleet
from tests.support.helm import CHART, ROOT, helm_program


def run(*command):
    return subprocess.run(command, capture_output=True, text=True, check=False)


def template(*options, release="enginefleet"):
    return run(helm_program(), "template", release, CHART, "--set=crds.install=false", *options)


def rendered(*options, **release):
    result = template(*options, **release)
    assert result.returncode == 0, result.stderr
    return [each for each in yaml.safe_load_all(result.stdout) if each]


def of_kind(kind, objects):
    return [each for each in objects if each["kind"] == kind]


def test_the_chart_passes_the_linter():
    result = run(helm_program(), "lint", "--strict", CHART)
    assert result.returncode == 0, result.stdout


def test_package_chart_and_changelog_have_one_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == version
    assert re.search(r"^## (\S+)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[1] == version


@pytest.mark.parametrize(
    ("value", "named"),
    [
        ("replicaCount=3", "replicaCount"),
        ("replicas=-1", "replicas"),
        ("image.repository=a", "repository"),
        ("image.prefix=https://registry.example.com/a", "image/prefix"),
        ("image.tag=a:b", "image/tag"),
        ("image.pullPolicy=Sometimes", "image/pullPolicy"),
        ("image.pullSecrets[0].name=a", "image/pullSecrets"),
        ("namespaces=a", "namespaces"),
        ("namespaces={a,Team_B}", "namespaces/1"),
        ("resources.limits.memory=1GB", "resources/limits/memory"),
        ("serviceMonitor.interval=often", "serviceMonitor/interval"),
        (r"podLabels.enginefleet\.io/operator=no", "podLabels: enginefleet.io/operator"),
    ],
)
def test_a_wrong_value_fails_by_name(value, named):
    result = template(f"--set={value}")
    assert result.returncode
    assert named in result.stderr


def test_values_that_look_like_numbers_stay_text(tmp_path):
    (tmp_path / "values.yaml").write_text(
        '{image: {tag: 20270102, pullSecrets: ["1e3"]}, namespaces: ["007"]}'
    )
    objects = rendered("--values", tmp_path / "values.yaml", "--namespace=123", release="1.5")
    pod = of_kind("Deployment", objects)[0]["spec"]["template"]["spec"]
    assert pod["containers"][0]["image"].endswith("/operator:20270102")
    assert pod["imagePullSecrets"] == [{"name": "1e3"}]
    assert {each["metadata"].get("namespace") for each in objects} == {None, "123", "007"}
    assert of_kind("Service", objects)[0]["metadata"]["name"] == "enginefleet-1-5"


def test_with_chosen_namespaces_the_operator_may_only_read_its_crds_elsewhere():
    objects = rendered("--set=namespaces={a,b}", "--set=rbac.aggregate=false")
    ((rule,),) = (role["rules"] for role in of_kind("ClusterRole", objects))
    assert (rule["resources"], rule["verbs"]) == (["customresourcedefinitions"], ["get"])


def test_the_monitors_select_ports_that_exist():

    objects = rendered("--set=serviceMonitor.enabled=true,serviceMonitor.labels.release=prometheus")
    ((monitor,), (service,)) = (of_kind(kind, objects) for kind in ("ServiceMonitor", "Service"))
    assert monitor["metadata"]["labels"]["release"] == "prometheus"
    assert monitor["spec"]["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    assert monitor["spec"]["endpoints"][0]["port"] == service["spec"]["ports"][0]["name"]
    fleet = EngineFleet.model_validate(gpu_fleet())
    images = choose_images(fleet, ImageSource())
    gateway = of_kind("Deployment", gateway_objects(fleet, images))[0]["spec"]["template"]
    pods = next(engine_pods(fleet, images, 0, "instance")), gateway
    for monitor, pod in zip(of_kind("PodMonitor", objects), pods, strict=True):
        assert monitor["spec"]["selector"]["matchExpressions"][0]["key"] in pod["metadata"]["labels"]
        ports = [port["name"] for port in pod["spec"]["containers"][0]["ports"]]
        assert monitor["spec"]["podMetricsEndpoints"][0]["port"] in ports


def test_make_images_builds_and_pushes_each_on_a_supported_release():
    def make(*variables):
        return run("make", "--silent", "--directory", ROOT, "images", "BUILDER=echo", *variables)

    lines = make("PREFIX=r.example.com/a", "TAG=7").stdout.splitlines()
    assert lines[1::2] == [
        f"push r.example.com/a/{name}:7" for name in ("operator", "vllm", "sglang", "trtllm")
    ]
    for name, line in zip(("vllm", "sglang", "trtllm"), lines[2::2], strict=True):
        assert re.search(rf" BASE=\S+:v?{DRIVERS[name].supported}\.", line)
    assert "Say where" in make().stdout
    assert "not tgi" in make("PREFIX=a", "ENGINES=tgi").stdout
