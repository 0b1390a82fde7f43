"""The package as users get it, far from the checkout."""

import asyncio
import json
import os
import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import yaml
from uv import find_uv_bin

from enginefleet.local.downloads import install_python
from enginefleet.local.home import Home
from tests.support.cluster import Cluster, resource
from tests.support.helm import ROOT
from tests.support.models import assert_made_by
from tests.support.serving import START_SECONDS

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

TRAINER = ROOT / "tests" / "kubelets" / "in_pods" / "trainer.py"


def uv(*arguments):
    subprocess.run([find_uv_bin(), "--quiet", *arguments], check=True)


class Environment:
    def __init__(self, folder, python):
        self.folder = folder
        uv("venv", "--seed", "--python", python, folder)

    def run(self, program, *arguments, **variables):
        variables = os.environ | {"PYTHONPATH": "", "ENGINEFLEET_STATE": str(self.folder)} | variables
        command = [self.folder / "bin" / program, *arguments]
        return subprocess.check_output(command, cwd=self.folder, env=variables, text=True)

    def install(self, *requirements):
        """Returns all that it then holds."""
        self.run("pip", "install", "--quiet", "--no-compile", *requirements)
        return {
            each["name"].replace("_", "-"): each["version"]
            for each in json.loads(self.run("pip", "list", "--format=json"))
        }

    @contextmanager
    def local_cluster(self):
        try:
            self.run("enginefleet", "local", "up")
            yield Cluster(Home(self.folder / "local-cluster", Home.default().cache), "default")
        finally:
            self.run("enginefleet", "local", "down")

    def sample(self, cluster, *published):
        output = self.run("python", TRAINER, *published, KUBECONFIG=str(cluster.home.kubeconfig))
        return SimpleNamespace(**json.loads(output))


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=ROOT, check=True
    )
    return next(folder.iterdir()).as_uri()


@pytest.fixture(scope="module")
def older_pythons(tmp_path_factory, wheel):
    environments = []
    for version in ("3.12", "3.13"):
        python = asyncio.run(install_python(Home.default(), version))
        environments.append(Environment(tmp_path_factory.mktemp(version), python))
        uv("pip", "install", "--python", environments[-1].folder, f"enginefleet[local] @ {wheel}")
    return environments


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_it_joins_a_trainer_and_runs_a_fleet(route, wheel, older_pythons, models, tmp_path):
    source = wheel if route == "wheel" else f"git+{ROOT.as_uri()}"
    trainer = Environment(tmp_path / "trainer", sys.executable)
    before, after = trainer.install("torch", "safetensors"), trainer.install(source)
    assert before.items() <= after.items()
    assert not {"kopf", "obstore", "uvloop", "transformers"} & after.keys()

    assert {"obstore", "huggingface-hub"} <= trainer.install(f"enginefleet[local] @ {source}").keys()
    trainer.run("enginefleet", "examples", "examples")
    fleet = yaml.safe_load((trainer.folder / "examples" / "fleet.yaml").read_text())
    fleet["spec"] |= {"replicas": 1, "model": {"source": models.source(0), "dtype": "float32"}}
    with trainer.local_cluster() as cluster:
        cluster.kubectl("apply", "--server-side", "-f", "-", stdin=trainer.run("enginefleet", "crds"))
        cluster.apply(fleet)
        cluster.wait("fleet", "policy", "Ready", seconds=START_SECONDS)
        published = trainer.sample(cluster, "1", models.save(1))
        for sample in (published, *(python.sample(cluster) for python in older_pythons)):
            assert_made_by(sample, {1: models.model(1)})


def test_operator_gateway_and_agent_run_on_older_pythons(older_pythons, models):
    """With no engine, which has a Python of its own. The store is an agent too."""
    spec = {"replicas": 0, "model": {"source": models.source(0)}, "engine": {"type": "vllm"}}
    for python in older_pythons:
        with python.local_cluster() as cluster:
            cluster.apply(resource("EngineFleet", "policy", **spec))
            cluster.wait("fleet", "policy", "Ready", seconds=START_SECONDS)
            assert len(cluster.list("pods")) == 2
        old, new = models.save(0), models.save(1)
        python.run("enginefleet", "weights", "diff", old, new, "-o", "patch")
        python.run("enginefleet", "weights", "apply", old, "patch", "-o", "new")
        assert python.run("enginefleet", "weights", "diff", new, "new", "-o", "none").startswith("0 of")
