"""Installing the control plane and the engines into the cache, once."""

import asyncio
import fcntl
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import rattler
import uv
import xxhash

from enginefleet.local.home import Home, LocalError

KUBERNETES = ("kubernetes-server=1.34.3", "kubernetes-client=1.34.3", "etcd=3.4.16")
HELM = ("kubernetes-helm=4.2.0",)
ENGINE_PYTHON = "3.12"
"""As in the makers' images. SGLang has no build for the Python that runs everything else."""


@contextmanager
def installing(folder: Path, recipe: str) -> Iterator[bool]:
    """Yields whether the folder has to be built. Another cluster may be building it at the same moment."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    stamp, wanted = folder / ".complete", xxhash.xxh3_64_hexdigest(recipe.encode())
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        needed = not (stamp.exists() and stamp.read_text() == wanted)
        if needed:
            shutil.rmtree(folder, ignore_errors=True)
        yield needed
        stamp.write_text(wanted)


async def install_control_plane(home: Home) -> None:
    await install_from_conda_forge(home, home.programs.parent, KUBERNETES)


async def install_helm(home: Home) -> Path:
    await install_from_conda_forge(home, home.cache / "helm", HELM)
    return home.cache / "helm" / "bin" / "helm"


async def install_from_conda_forge(home: Home, folder: Path, packages: Sequence[str]) -> None:
    with installing(folder, " ".join(packages)) as needed:
        if not needed:
            return
        cache = home.cache / "conda"
        try:
            records = await rattler.solve(
                ["conda-forge"],
                packages,
                gateway=rattler.Gateway(cache_dir=cache),
                virtual_packages=rattler.VirtualPackage.detect(),
            )
            await rattler.install(records, folder, cache_dir=cache, show_progress=False)
        except Exception as error:  # rattler's errors share no base class.
            raise LocalError(f"cannot fetch {', '.join(packages)} from conda-forge: {error}") from error


def engine_recipe(engine: str) -> Path:
    return Path(__file__).parent / "engines" / f"{engine}.txt"


async def install_python(home: Home, version: str) -> Path:
    folder = home.cache / f"python{version.replace('.', '')}"
    await install_from_conda_forge(home, folder, [f"python={version}"])
    return folder / "bin" / "python"


def install_engine(home: Home, engine: str) -> Path:
    """A virtual environment with the maker's wheel. Returns the folder of its programs."""
    folder, wheels = home.cache / "engines" / engine, home.cache / "wheels" / engine
    pins = engine_recipe(engine).read_text()
    (torch,) = (pin for pin in pins.splitlines() if pin.startswith("torch=="))
    with installing(folder, f"{ENGINE_PYTHON} {pins}") as needed:
        if needed:
            tool, interpreter = uv.find_uv_bin(), asyncio.run(install_python(home, ENGINE_PYTHON))
            install = (tool, "pip", "install", "--quiet", "--no-config", "--python", folder)
            _run(tool, "venv", "--quiet", "--no-config", "--python", interpreter, folder)
            # pip picks torch, because pip's settings are where people name an index with its small CPU build.
            pip = (sys.executable, "-m", "pip", "--python", folder)
            _run(*pip, "download", "--quiet", "--no-deps", "--dest", wheels, torch)
            _run(*install, "--find-links", wheels, torch)
            _run(*install, "--no-deps", "--requirement", engine_recipe(engine))
            shutil.rmtree(wheels)
    return folder / "bin"


def _run(*command: str | Path) -> None:
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        raise LocalError(f"{' '.join(map(str, command))} failed: {result.stderr.strip()[-1000:]}")
