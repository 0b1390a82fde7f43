"""The faults. Each runs until its target is back, and is noted only if it hit a live one."""

import asyncio
import signal
import time
from contextlib import contextmanager, suppress

import psutil

from benchmarks.chaos import links
from benchmarks.chaos.journal import Fault

_LONGEST_SECONDS = 15
"""Longer than the 10 s after which an agent counts as silent."""
_EVICTION_SECONDS = 15


class Faults:
    """A kind is a method's name and its roles, such as `cut gateway agent`."""

    def __init__(self, targets, noted, random):
        self._targets, self._noted, self._random = targets, noted, random
        self._links = links.Links()
        self._began = time.monotonic()

    async def strike(self, kind):
        """Returns whether it hit."""
        verb, *roles = kind.split()
        try:
            if verb == "vanish":
                return await self._vanish(kind)
            live = [self._targets.live(role) for role in roles]
            return all(live) and await getattr(self, f"_{verb}")(kind, *map(self._random.choice, live))
        except psutil.NoSuchProcess:  # Another fault was first.
            return False

    async def _kill(self, kind, target):
        role = kind.split()[1]
        others = self._targets.pod_names() - {target.name}
        with self._noting(kind, target.name):
            _signal(target.processes, signal.SIGKILL)
            # A kubelet's back-off would keep a container that has been killed before down for minutes.
            if (
                role != "engine"
                and target.pod
                and target.pod["status"]["containerStatuses"][0]["restartCount"]
            ):
                await self._targets.remove(target.pod)
            while all(each.name in others or each.life == target.life for each in self._targets.live(role)):
                await asyncio.sleep(1)
        return True

    async def _freeze(self, kind, target):
        with self._noting(kind, target.name):
            try:
                _signal(target.processes, signal.SIGSTOP)
                await self._hold()
            finally:
                _signal(target.processes, signal.SIGCONT)
        return True

    async def _isolate(self, kind, target):
        return await self._drop(kind, target.name, links.all_of(target.address))

    async def _cut(self, kind, caller, target):
        connections = links.open_between(caller.processes[0], target.address)
        name = f"{caller.name} to {target.name}"
        return connections and await self._drop(kind, name, connections + links.new_to(target.address))

    async def _sever(self, kind, caller, target):
        """The open connections never come back, as when the node behind a Service has gone."""
        connections = links.open_between(caller.processes[0], target.address)
        name = f"{caller.name} to {target.name}"
        return connections and await self._drop(kind, name, connections, mend=False)

    async def _drop(self, kind, name, matches, *, mend=True):
        cut = self._links.cut(matches)
        with self._noting(kind, name) as fault:
            try:
                await self._hold()
            finally:
                if mend:
                    cut.mend()
        if not (dropped := cut.dropped):
            self._noted.remove(fault)
        return dropped

    async def _vanish(self, kind):
        """Nodes fall silent, and their pods are removed later, volumes and all."""
        targets = self._targets
        if not (serving := targets.live("agent")):
            return False
        lost = targets.live("agent", starting=True)
        if "half" in kind:
            lost = self._random.sample(serving, min(len(serving), max(len(lost) // 2, 1)))
        elif sum(fault.kind == kind for fault in self._noted) % 2:
            lost += targets.live("store", starting=True)
        processes = [each for target in lost for each in _with_children(target.processes[0])]
        with self._noting(kind, " ".join(target.name for target in lost)):
            _signal(processes, signal.SIGSTOP)
            self._links.cut([match for target in lost for match in links.all_of(target.address)])
            await asyncio.sleep(_EVICTION_SECONDS)
            await asyncio.gather(*(targets.remove(target.pod) for target in lost))
            while not targets.live("agent"):
                await asyncio.sleep(1)
        return True

    async def _hold(self):
        await asyncio.sleep(self._random.uniform(1, _LONGEST_SECONDS))

    @contextmanager
    def _noting(self, kind, name):
        self._noted.append(fault := Fault(kind=kind, target=name, began=time.monotonic()))
        yield fault
        fault.ended = time.monotonic()
        print(
            f"{fault.began - self._began:6.1f} to {fault.ended - self._began:6.1f} s  {kind}: {name}",
            flush=True,
        )


def _with_children(process):
    return [process, *process.children(recursive=True)]


def _signal(processes, number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)
