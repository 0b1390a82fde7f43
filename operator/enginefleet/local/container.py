"""One container of a pod, as a process: its starts and restarts, its probes, and its stop."""

import asyncio
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import aiohttp

from enginefleet.api.base import Json
from enginefleet.kube.client import KubeError, now
from enginefleet.local.home import LocalError
from enginefleet.local.images import Images
from enginefleet.local.processes import Processes, exit_code
from enginefleet.local.volumes import Volumes
from enginefleet.transport.calls import http_url, limit
from enginefleet.transport.waiting import cancel

_FIRST_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS, _FORGIVEN_AFTER_SECONDS = 10, 300, 600
_PROBES = ("startupProbe", "livenessProbe", "readinessProbe")


@dataclass(frozen=True)
class Sandbox:
    """What the containers of one pod share."""

    spec: Json
    address: str
    folder: Path
    temporary: Path
    volumes: Volumes
    images: Images
    processes: Processes
    session: aiohttp.ClientSession
    on_change: Callable[[], None]


class Container:
    def __init__(self, spec: Json, sandbox: Sandbox) -> None:
        self._spec = spec
        self._sandbox = sandbox
        self._process: subprocess.Popen[bytes] | None = None
        self._stopping = False
        self.finished = False
        self.status: Json = {
            "name": spec["name"],
            "image": spec["image"],
            "imageID": "",
            "ready": False,
            "started": False,
            "restartCount": 0,
            "state": {"waiting": {"reason": "ContainerCreating"}},
        }

    @property
    def is_running(self) -> bool:
        return self._process is not None

    def log(self, *, previous: bool = False) -> Path:
        return self._sandbox.folder / f"{self._spec['name']}.{self.status['restartCount'] - previous}.log"

    async def run(self) -> None:
        """Run and restart the container for as long as the pod's restart policy says."""
        backoff, restarts = 0, 0
        while True:
            command, variables = await self._prepare()
            self._update(restartCount=restarts)
            began, started_at = time.monotonic(), now()
            code = await self._run_once(command, variables, started_at)
            reason = "Error" if code else "Completed"
            ended = {
                "terminated": {
                    "exitCode": code,
                    "reason": reason,
                    "startedAt": started_at,
                    "finishedAt": now(),
                }
            }
            policy = self._sandbox.spec["restartPolicy"]
            if self._stopping or policy == "Never" or (policy == "OnFailure" and code == 0):
                self.finished = True
                self._update(state=ended, ready=False, started=False)
                return
            backoff = 0 if time.monotonic() - began > _FORGIVEN_AFTER_SECONDS else backoff
            waiting = {
                "reason": "CrashLoopBackOff",
                "message": f"back-off {backoff}s restarting the container",
            }
            self._update(
                state={"waiting": waiting} if backoff else ended, lastState=ended, ready=False, started=False
            )
            await asyncio.sleep(backoff)
            backoff, restarts = min(2 * backoff or _FIRST_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS), restarts + 1

    async def stop(self, grace_seconds: float) -> None:
        self._stopping = True
        if self.is_running and (pause := self._spec.get("lifecycle", {}).get("preStop")):
            await asyncio.sleep(seconds := min(pause["sleep"]["seconds"], grace_seconds))
            grace_seconds -= seconds
        await self._terminate(grace_seconds)

    async def _terminate(self, grace_seconds: float) -> None:
        if process := self._process:
            process.terminate()
            with suppress(TimeoutError):
                await asyncio.wait_for(exit_code(process), grace_seconds)
            process.kill()

    async def _prepare(self) -> tuple[list[str], dict[str, str]]:
        sandbox = self._sandbox
        while True:
            reason = "ErrImagePull"
            try:
                base = await sandbox.images.environment(self._spec["image"])
                reason = "CreateContainerConfigError"
                self._check_supported()
                await sandbox.volumes.sync()
                command, variables = await sandbox.volumes.resolve(self._spec)
                # The image's home is kept, for what engines cache there.
                return command, base | {"TMPDIR": str(sandbox.temporary)} | variables | {"HOME": base["HOME"]}
            except (LocalError, KubeError) as error:
                self._update(state={"waiting": {"reason": reason, "message": str(error)}})
                await asyncio.sleep(_FIRST_BACKOFF_SECONDS if reason == "ErrImagePull" else 1)

    def _check_supported(self) -> None:
        used = self._spec.keys() | self._sandbox.spec.keys()
        used |= {kind for probe in _PROBES for kind in self._spec.get(probe, {})}
        lacking = used & {"initContainers", "envFrom", "exec", "tcpSocket", "grpc"}
        hooks = self._spec.get("lifecycle", {})
        if lacking := lacking | {
            f"lifecycle.{hook}" for hook in hooks if hook != "preStop" or "sleep" not in hooks[hook]
        }:
            raise LocalError(f"the local cluster does not support {', '.join(sorted(lacking))}")
        if "command" not in self._spec:
            raise LocalError("the local cluster's images have no default command")

    async def _run_once(self, command: list[str], variables: dict[str, str], started_at: str) -> int:
        sandbox = self._sandbox
        try:
            process = self._process = sandbox.processes.start(
                command, self.log(), variables, sandbox.temporary
            )
        except OSError as error:
            self.log().write_text(f"{error}\n")
            return 128
        self._update(state={"running": {"startedAt": started_at}}, containerID=f"process://{process.pid}")
        tending = (
            asyncio.create_task(self._probe()),
            asyncio.create_task(self._track_shared_memory(process.pid)),
        )
        try:
            return await exit_code(process)
        finally:
            self._process = None
            await cancel(*tending)
            await asyncio.to_thread(sandbox.processes.end, process.pid)  # Nothing outlives a container.
            process.poll()

    async def _track_shared_memory(self, pid: int) -> None:
        """All along, because the processes that made it may be gone before the container is."""
        while True:
            await asyncio.sleep(2)
            self._sandbox.processes.note_shared_memory(pid)

    async def _probe(self) -> None:
        startup, liveness, readiness = (self._spec.get(name) for name in _PROBES)
        if not startup or await self._settle(startup, None):
            self._update(started=True, ready=not readiness)
            async with asyncio.TaskGroup() as group:
                watching = group.create_task(self._track_readiness(readiness))
                await (self._settle(liveness, True) if liveness else asyncio.Future())
                watching.cancel()
        self._update(ready=False)
        await self._terminate(self._sandbox.spec["terminationGracePeriodSeconds"])

    async def _track_readiness(self, probe: Json | None) -> None:
        while probe:
            self._update(ready=await self._settle(probe, self.status["ready"]))

    async def _settle(self, probe: Json, present: bool | None) -> bool:
        """Probe until the verdict is another than `present`."""
        await asyncio.sleep(probe.get("initialDelaySeconds", 0))
        last, streak = None, 0
        while True:
            result = await self._ask(probe)
            last, streak = result, streak + 1 if result == last else 1
            if result != present and streak >= probe["successThreshold" if result else "failureThreshold"]:
                return result
            await asyncio.sleep(probe["periodSeconds"])

    async def _ask(self, probe: Json) -> bool:
        target = probe["httpGet"]
        named = {port.get("name"): port["containerPort"] for port in self._spec.get("ports", ())}
        url = http_url(self._sandbox.address, named.get(target["port"], target["port"])) + target.get(
            "path", "/"
        )
        url = target["scheme"].lower() + url.removeprefix("http")
        try:
            # A kubelet checks no certificate either.
            async with self._sandbox.session.get(
                url, ssl=False, timeout=limit(probe["timeoutSeconds"])
            ) as response:
                return response.status < 400
        except (aiohttp.ClientError, TimeoutError):
            return False

    def _update(self, **fields: object) -> None:
        self.status = self.status | fields
        self._sandbox.on_change()
