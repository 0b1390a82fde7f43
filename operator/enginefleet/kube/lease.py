"""Electing one leader through a Lease. Each candidate measures time on its own clock alone."""

import asyncio
import logging
import secrets
import socket
import time
from contextlib import suppress
from datetime import UTC, datetime

from enginefleet.api.base import Json
from enginefleet.kube.client import Kind, Kube, KubeError

log = logging.getLogger(__name__)

DURATION_SECONDS = 10
"""A standby takes a Lease that it has seen unchanged for this long."""
_TENURE_SECONDS = 8
"""A leader stops this long after it last asked for a renewal that it got."""
_RENEW_SECONDS = 1
_ATTEMPT_SECONDS = 5
_POLL_SECONDS = 0.5
_LEASES = Kind("coordination.k8s.io/v1", "leases")


class Lease:
    def __init__(self, kube: Kube, namespace: str, name: str) -> None:
        self.identity = f"{socket.gethostname()}_{secrets.token_hex(4)}"
        self.term = 0
        """Higher than that of every earlier leader that this Lease, or this process, remembers."""
        self._kube = kube
        self._meta = {"namespace": namespace, "name": name}
        self._path = _LEASES.path(namespace, name)
        self._renewed = 0.0
        self._written: Json | None = None

    async def acquire(self) -> None:
        seen: Json | None = None
        expires, failing = 0.0, False
        while True:
            try:
                async with asyncio.timeout(_ATTEMPT_SECONDS):
                    body = await self._kube.get(self._path)
                    if (spec := body["spec"] if body else None) != seen:
                        # One that has been deleted also runs out first: its holder may not know yet.
                        seconds = (spec or {}).get("leaseDurationSeconds", DURATION_SECONDS)
                        seen, expires = spec, time.monotonic() + seconds
                        self.term = max(self.term, (spec or {}).get("leaseTransitions", 0))
                    if (body and self._is_free(body)) or time.monotonic() >= expires:
                        await self._write(body, leaseTransitions=self.term + 1, acquireTime=_now())
                        self.term += 1
                        return
                failing = False
            except (KubeError, TimeoutError) as error:
                if not failing and getattr(error, "status", 0) != 409:
                    log.warning("cannot take the Lease: %s", str(error) or "timed out")
                failing = True
            await asyncio.sleep(_POLL_SECONDS)

    async def keep(self) -> None:
        """Returns when the Lease is another's, or before it could become so."""
        with suppress(TimeoutError):
            async with asyncio.timeout(self._seconds_left()) as tenure:
                while True:
                    await asyncio.sleep(_RENEW_SECONDS)
                    with suppress(KubeError, TimeoutError):
                        async with asyncio.timeout(_ATTEMPT_SECONDS):
                            # One request will do, unless the last one failed.
                            known, self._written = self._written, None
                            body = known or await self._kube.get(self._path)
                            if body and not self._is_free(body):
                                log.warning("the Lease has gone to %s", body["spec"]["holderIdentity"])
                                return
                            await self._write(body, leaseTransitions=self.term)
                        tenure.reschedule(asyncio.get_running_loop().time() + self._seconds_left())
        log.warning("the Lease could not be renewed for %d s", _TENURE_SECONDS)

    async def is_held(self) -> bool:
        """As the API server has it now."""
        body = await self._kube.get(self._path)
        return body is not None and body["spec"].get("holderIdentity") == self.identity

    async def release(self) -> None:
        """So that a standby need not wait. If this fails, the Lease runs out."""
        with suppress(KubeError, TimeoutError):
            async with asyncio.timeout(_ATTEMPT_SECONDS):
                if (body := await self._kube.get(self._path)) and self._is_free(body):
                    await self._write(body, holderIdentity="")

    def _is_free(self, body: Json) -> bool:
        return body["spec"].get("holderIdentity", "") in ("", self.identity)

    def _seconds_left(self) -> float:
        return self._renewed + _TENURE_SECONDS - time.monotonic()

    async def _write(self, read: Json | None, **fields: object) -> None:
        """Fails with 409 if somebody else has written since it was read."""
        asked = time.monotonic()
        body = read or {
            "apiVersion": _LEASES.api_version,
            "kind": "Lease",
            "metadata": self._meta,
            "spec": {},
        }
        own = {"holderIdentity": self.identity, "leaseDurationSeconds": DURATION_SECONDS, "renewTime": _now()}
        body = body | {"spec": body["spec"] | own | fields}
        self._written = await (
            self._kube.request("PUT", self._path, body) if read else self._kube.create(body)
        )
        self._renewed = asked


def _now() -> str:
    """For people, and to make each renewal differ. Nobody compares it with a clock."""
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
