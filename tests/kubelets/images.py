"""Building our images as a user does, with `make images`, on local bases."""

import asyncio
import subprocess
import sys
import tomllib

from enginefleet.local.downloads import (
    ENGINE_PYTHON,
    engine_recipe,
    install_engine,
    install_python,
    installing,
)
from tests.kubelets import debian
from tests.kubelets.airgap import HERE, REGISTRY

ROOT = HERE.parents[1]
PYTHONS = (ROOT / ".python-version").read_text().strip(), ENGINE_PYTHON
PREFIX = f"{REGISTRY}/team"

_DEBIAN = ("base-files", "coreutils", "dash", "libc-bin", "libstdc++6", "zlib1g", "util-linux")
_ADDED_TO_ENGINES = ("obstore", "xxhash", "zstandard")
# Compressing gigabytes for a registry on this very machine would only take time.
_PUSH = ("--quiet", "--tls-verify=false", "--compression-format=gzip", "--compression-level=0")


def build_bases(site):
    script, engine = HERE / "bases.sh", install_engine(site.home, "vllm").parent
    system = debian.unpack(site.cache / "system", _DEBIAN, whole=True)
    pythons = [asyncio.run(install_python(site.home, version)).parents[1] for version in PYTHONS]
    recipe = f"{_DEBIAN} {PYTHONS} {script.read_text()} {engine_recipe('vllm').read_text()}"
    with installing(site.pause.parent, recipe) as needed:
        if needed:
            site.pause.parent.mkdir()
            site.run("bash", script, system, *pythons, *engine.glob("lib/*/site-packages"), site.pause)


def build_and_push(site, tag):
    site.run("buildah", "rmi", "--prune")  # Earlier runs' images, whose tags this one has taken.
    site.run(
        *("make", "--directory", ROOT, "images", f"PREFIX={PREFIX}", f"TAG={tag}", "ENGINES=vllm"),
        *("BUILDER=buildah", "PYTHON_BASE=localhost/python", "vllm_BASE=localhost/vllm"),
        f"BUILD_ARGS=--pull-never --volume {_wheels(site)}:/wheels:ro",
        f"PUSH_ARGS={' '.join(_PUSH)}",
    )


def push_again(site, name, tag, new_tag):
    site.run("buildah", "push", *_PUSH, f"{PREFIX}/{name}:{tag}", f"docker://{PREFIX}/{name}:{new_tag}")


def packages_in(site, image):
    container = site.run("buildah", "from", "--pull-never", image).strip()
    script = "from importlib.metadata import *; print(*(f'{d.name}=={d.version}' for d in distributions()))"
    try:
        return set(
            site.run("buildah", "run", container, "python3", "-c", script).lower().replace("_", "-").split()
        )
    finally:
        site.run("buildah", "rm", container)


def _wheels(site):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras, lock = project["optional-dependencies"], ROOT / "requirements.lock"
    wanted = [*project["dependencies"], *extras["operator"], *extras["engine"], "hatchling", "pip"]
    with installing(folder := site.cache / "wheels", f"{wanted} {PYTHONS} {lock.read_text()}") as needed:
        if needed:
            download = [sys.executable, "-m", "pip", "download", "--quiet", "--dest", folder]
            download += ["--only-binary=:all:", "--constraint", lock]
            for version, packages in zip(PYTHONS, (wanted, _ADDED_TO_ENGINES), strict=True):
                subprocess.run([*download, "--python-version", version, *packages], check=True)
    return folder
