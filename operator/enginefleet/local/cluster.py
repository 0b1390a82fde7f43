"""Bringing a local cluster up and down."""

import asyncio
import shutil
import sys
import tempfile
import time
from contextlib import suppress

from enginefleet.local.downloads import install_control_plane
from enginefleet.local.home import Home, LocalError
from enginefleet.local.processes import Processes

_START_SECONDS = 120


def is_up(home: Home) -> bool:
    with suppress(FileNotFoundError, ValueError):
        return home.ready_file.exists() and Processes(home.state).is_running(_daemon(home))
    return False


def up(home: Home, *, bare: bool = False) -> None:
    """Start the cluster, unless it is running. A bare one has neither the operator nor the CRDs."""
    if sys.platform != "linux":
        raise LocalError("the local cluster needs Linux")
    if is_up(home):
        return
    down(home)
    asyncio.run(install_control_plane(home))
    home.state.mkdir(mode=0o700, parents=True)
    try:
        home.temporary.symlink_to(tempfile.mkdtemp(prefix="enginefleet-", dir="/tmp"))
        command = [sys.executable, "-m", "enginefleet.local.daemon", str(home.state), str(home.cache)]
        command += ["--bare"] if bare else []
        daemon = Processes(home.state).start(command, home.log("node"), cwd=home.state)
        (home.state / "node.pid").write_text(str(daemon.pid))
        deadline = time.monotonic() + _START_SECONDS
        while not home.ready_file.exists():
            if daemon.poll() is not None or time.monotonic() > deadline:
                raise LocalError(f"the local cluster did not start:\n{_last_words(home)}")
            time.sleep(0.1)
    except BaseException:
        down(home)
        raise


def down(home: Home, *, purge: bool = False) -> None:
    """End every process of the cluster and remove its files. The downloads stay, unless purged."""
    processes = Processes(home.state)
    with suppress(FileNotFoundError, ValueError):
        processes.end(_daemon(home))  # First, or it would restart the others.
    processes.end_all()
    if home.temporary.is_symlink():
        shutil.rmtree(home.temporary.resolve(), ignore_errors=True)
    for folder in (home.state, home.cache) if purge else (home.state,):
        if folder.exists():
            shutil.rmtree(folder)


def _daemon(home: Home) -> int:
    return int((home.state / "node.pid").read_text())


def _last_words(home: Home) -> str:
    tails = (
        (log.stem, log.read_text(errors="replace").splitlines()[-12:])
        for log in sorted(home.state.glob("*.log"))
    )
    return "\n".join(f"{name}: {line}" for name, lines in tails for line in lines)
