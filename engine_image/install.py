"""Add enginefleet to an engine's environment, and change nothing that is there: install.py PIP WHEEL.

What is missing comes at its locked version. If what is there will not do, pip fails and names it.
"""

import re
import subprocess
import sys
import tempfile
import tomllib
from importlib import metadata, util
from pathlib import Path

ROOT = Path(__file__).parent.parent
# For the API server, the command line and trainers. They may want newer packages than an engine has.
UNUSED = {"kubernetes", "pyyaml", "rich", "threadpoolctl", "typer"}


def name_of(requirement: str) -> str:
    return re.sub(r"[-_.]+", "-", re.split(r"[^\w.-]", requirement)[0]).lower()


def open_kernel_folders() -> None:
    """FlashInfer writes links and locks beside its kernels, and the engine does not run as root."""
    spec = util.find_spec("flashinfer_cubin")
    for root in (spec and spec.submodule_search_locations) or ():
        for folder in Path(root).glob("cubins/**/"):
            folder.chmod(0o777)


def main(pip: str, wheel: str) -> int:
    open_kernel_folders()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = project["dependencies"] + project["optional-dependencies"]["engine"]
    needed = [each for each in declared if name_of(each) not in UNUSED]
    locked = (ROOT / "requirements.lock").read_text().split()
    # Of two copies of a package, the first on the path counts.
    present = [f"{each.name}==={each.version}" for each in metadata.distributions() if each.name][::-1]
    pins = {name_of(pin): pin for pin in locked + present}
    install = [sys.executable, pip, "install", "--quiet", "--no-cache-dir", "--break-system-packages"]
    with tempfile.NamedTemporaryFile("w") as constraints:
        print(*pins.values(), sep="\n", file=constraints, flush=True)
        failed = subprocess.call([*install, "--constraint", constraints.name, *needed])
    return failed or subprocess.call([*install, "--no-deps", wheel])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
