"""Starting processes so that all they leave behind can be found and ended, even after a crash."""

import asyncio
import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

_SHARED_MEMORY = Path("/dev/shm")


class Processes:
    """Each process leads a session of its own, and is on record in a folder until that session is empty."""

    def __init__(self, state: Path) -> None:
        self._records = state / "processes"
        self._notes = state / "shared-memory"

    def start(
        self,
        command: Sequence[str | Path],
        log: Path,
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
    ) -> "subprocess.Popen[bytes]":
        with log.open("ab") as output:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=env,
                cwd=cwd,
                start_new_session=True,
            )
        self._records.mkdir(exist_ok=True)
        (self._records / str(process.pid)).write_text(_identity(process.pid) or "")
        return process

    def is_running(self, pid: int) -> bool:
        record = self._records / str(pid)
        with suppress(FileNotFoundError, psutil.NoSuchProcess):
            return (
                record.read_text() == _identity(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
            )
        return False

    def end(self, pid: int) -> None:
        """Kill the process and all its descendants."""
        record = self._records / str(pid)
        with suppress(FileNotFoundError):
            recorded, present = record.read_text(), _identity(pid)
            # A session's id is not given to a new process while the session has members.
            ours = recorded == present if present else recorded.startswith(_boot())
            if ours:
                self.note_shared_memory(pid)
            deadline = time.monotonic() + 10
            while ours and (members := _session(pid)) and time.monotonic() < deadline:
                for member in members:
                    with suppress(ProcessLookupError):
                        os.kill(member, signal.SIGKILL)
                time.sleep(0.02)
            for note in self._notes.glob(f"{pid}-*"):
                with suppress(FileNotFoundError):
                    if note.name == f"{pid}-{note.stat().st_ino}":
                        note.resolve().unlink()
                note.unlink()
            record.unlink()

    def note_shared_memory(self, pid: int) -> None:
        """Record what a session has made in /dev/shm, which in a real pod would vanish with the pod."""
        began, used = (self._records / str(pid)).stat().st_mtime, _shared_inodes(_session(pid))
        self._notes.mkdir(exist_ok=True)
        for path in _SHARED_MEMORY.iterdir():
            with suppress(FileNotFoundError, FileExistsError):
                status = path.lstat()
                if status.st_ino in used and status.st_uid == os.getuid() and status.st_ctime >= began:
                    (self._notes / f"{pid}-{status.st_ino}").symlink_to(path)

    def end_all(self) -> None:
        for record in list(self._records.glob("*")):
            self.end(int(record.name))


async def exit_code(process: "subprocess.Popen[bytes]") -> int:
    """As a shell or a kubelet reports it: 128 plus the signal's number for a killed process."""
    while (code := process.poll()) is None:
        await asyncio.sleep(0.05)
    return code if code >= 0 else 128 - code


def _boot() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def _identity(pid: int) -> str | None:
    """Tells a process from a later one with the same id, even if the clock has been set meanwhile."""
    with suppress(FileNotFoundError, ProcessLookupError):
        started = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[19]
        return f"{_boot()} {started}"
    return None


def _session(leader: int) -> list[int]:
    members = []
    for pid in psutil.pids():
        with suppress(ProcessLookupError, psutil.NoSuchProcess):
            if os.getsid(pid) == leader and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                members.append(pid)
    return members


def _shared_inodes(pids: list[int]) -> set[int]:
    """By inode, because a semaphore is mapped under a temporary name."""
    inodes = set()
    for pid in pids:
        with suppress(OSError, psutil.Error):
            mapped = (
                line.split()
                for line in Path(f"/proc/{pid}/maps").read_text().splitlines()
                if "/dev/shm/" in line
            )
            inodes |= {int(fields[4]) for fields in mapped}
            opened = (Path(file.path) for file in psutil.Process(pid).open_files())
            inodes |= {path.stat().st_ino for path in opened if path.parent == _SHARED_MEMORY}
    return inodes
