"""Why an engine's process ended, from its output and its status."""

import re
import signal
from collections import deque

from enginefleet.api.errors import EngineFailedError

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_EXCEPTION = re.compile(r"\b(?:\w+(?:Error|Exception)|error|Error|Value error)[:,] .*|\bMemoryError$")
_NO_MEMORY = re.compile(
    r"OutOfMemoryError|\bMemoryError|[Oo]ut of memory|can(no|')t allocate memory|Cannot allocate memory"
    # What vLLM and SGLang say when the weights leave no room for the KV cache.
    r"|Free memory on device|Available memory on node|No available memory|To serve at least one request"
    r"|Not enough memory|leave no GPU memory"
)
_SIGNALS = {
    signal.SIGBUS: "a full /dev/shm does that; see spec.bundle.sharedMemory",
    signal.SIGILL: "the image needs instructions that this CPU lacks",
}
_SHOWN = 3


class Causes:
    def __init__(self) -> None:
        self._exceptions: deque[str] = deque(maxlen=50)
        self._memory: str | None = None
        self._last = ""

    def note(self, line: str) -> None:
        line = _COLOUR.sub("", line).strip()
        self._last = line[:500] or self._last
        if "WARNING" not in line and (found := _EXCEPTION.search(line)):
            cause = found[0][:500]
            self._memory = self._memory or (cause if _NO_MEMORY.search(cause) else None)
            # Every rank says the same, and the first exception must not be pushed out by its echoes.
            if cause not in self._exceptions:
                self._exceptions.append(cause)

    def lack_of_memory(self, *, oom_killed: bool) -> str | None:
        """`oom_killed`: the kernel has killed one of the container's processes for memory."""
        return self._memory or (
            "the kernel killed it for memory; see spec.bundle.memory" if oom_killed else None
        )

    def exceptions(self) -> list[str]:
        return list(self._exceptions)[:_SHOWN]

    def error(self, name: str, status: int) -> EngineFailedError:
        ended = f"{name} ended with status {status}"
        if status < 0:
            ended = f"{name} was ended by signal {-status} ({signal.strsignal(-status)})"
        causes = self.exceptions() + [hint for n, hint in _SIGNALS.items() if n == -status]
        last = f"its last line was: {self._last}" if self._last and status >= 0 else "see the pod's log"
        return EngineFailedError(f"{ended}: {'; '.join(causes) or last}")
