"""Getting one request answered: its headers, its turn, and its retries."""

import asyncio
import math
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from pydantic import ValidationError

from enginefleet.api import errors, scheduling
from enginefleet.api.base import Model, describe
from enginefleet.client.experience import Experience
from enginefleet.client.pacing import Clock, Gate, Retry
from enginefleet.client.sending import HttpRequest, Transport
from enginefleet.transport.calls import ConnectionLost, error_in

_MAX_IN_FLIGHT = 8192
_GRACE_SECONDS = 5
"""The gateway's deadline comes first, because its error can name the cause."""
_LAST_MOMENT_SECONDS = 0.01
_REFUSALS = {
    kind.status: kind
    for kind in (
        errors.UnauthorizedError,
        errors.ForbiddenError,
        errors.NotFoundError,
        errors.TooLargeError,
        errors.OverloadedError,
    )
}


@dataclass
class Counters:
    """Since the client was made."""

    requests: int = 0
    retries: int = 0
    failures: int = 0
    foreign_replies: int = 0
    last_error: str | None = None
    seconds: float = 0.0
    samples: int = 0
    tokens: int = 0
    excess: int = 0
    backfilled: int = 0
    placeholders: int = 0
    missing: int = 0
    with_logprobs: int = 0
    without_logprobs: int = 0
    without_logprobs_streak: int = 0

    def count(self, sample: Experience) -> None:
        self.samples += 1
        self.tokens += len(sample.tokens) - sample.prompt_length
        self.backfilled += sample.fallback
        absent = sample.logprobs is None
        self.with_logprobs += not absent
        self.without_logprobs += absent
        self.without_logprobs_streak = self.without_logprobs_streak + 1 if absent else 0


@dataclass
class Call:
    """What the requests of one call share."""

    id: str
    began: float
    seconds: float
    headers: Mapping[str, str] = field(default_factory=dict)
    requests: int = 0

    def part(self, number: int, count: int) -> str:
        """The id of one of its `count` requests."""
        return self.id if count == 1 else f"{self.id}/{number}"


def room_for_requests() -> int:
    """Each takes a socket. Half of the file descriptors are left to the trainer."""
    files = os.sysconf("SC_OPEN_MAX")
    return min(files // 2, _MAX_IN_FLIGHT) if files > 0 else _MAX_IN_FLIGHT


class Caller:
    def __init__(
        self,
        url: str,
        token: Callable[[], str],
        tag: str | None,
        transport: Transport,
        retry: Retry,
        clock: Clock,
    ) -> None:
        self.url = url
        self.tag = tag
        self.retry = retry
        self.clock = clock
        self.counters = Counters()
        self.slots = asyncio.Semaphore(room_for_requests())
        self.gate = Gate(retry, clock)
        self._headers = {"Content-Type": "application/json"}
        self._headers |= {scheduling.TAG_HEADER: tag} if tag else {}
        self._token = token
        self._transport = transport

    async def ask[M: Model](self, call: Call, name: str, path: str, body: bytes, reply: type[M]) -> M:
        """Requests to engines change nothing, so it is safe to send one again."""
        faults, lost, own_aborts = 0, False, 0
        cause: errors.FleetError | None = None
        while True:
            try:
                async with asyncio.timeout(self._left(call)):
                    await self.slots.acquire()
            except TimeoutError:
                raise self._late(call, cause) from None
            try:
                await self._pass_gate(call, cause)
                self.counters.retries += cause is not None
                try:
                    answer = await self._attempt(call, name, path, body, reply)
                except errors.FleetError as error:
                    cause = error
                else:
                    self.gate.succeeded()
                    return answer
            finally:
                self.slots.release()
            self.counters.failures += 1
            self.counters.last_error = str(cause)
            if self._left(call) < _LAST_MOMENT_SECONDS:
                raise cause
            if isinstance(cause, errors.UnavailableError | errors.OverloadedError):
                lost = lost or isinstance(cause, ConnectionLost)
                self.gate.refused(cause)
                continue
            # The abort of an orphan may come late, or by way of another gateway, and hit its successor.
            if own_aborts and str(cause) == f"request {name} was aborted":
                own_aborts -= 1
                continue
            faults += 1
            orphaned = lost and isinstance(cause, errors.DuplicateRequestError)
            if faults >= self.retry.attempts + orphaned or not (orphaned or self._is_fault(cause)):
                raise cause
            if orphaned:  # The gateway has not noticed that the connection of an earlier attempt broke.
                own_aborts += 1
                with suppress(errors.FleetError):
                    await self.abort([name], self._left(call))
            await self.pause(call, faults - 1, cause)

    async def pause(self, call: Call, earlier: int, cause: errors.FleetError) -> None:
        seconds = self.retry.pause(earlier, cause.retry_after)
        if seconds >= self._left(call):
            raise cause
        await self.clock.sleep(seconds)

    async def read[M: Model](self, path: str, reply: type[M], seconds: float) -> M:
        """At once, however many requests wait."""
        return self._parse(await self._exchange("GET", path, None, {}, seconds), reply)

    async def abort(self, names: list[str], seconds: float) -> None:
        body = scheduling.AbortRequest(ids=names).model_dump_json().encode()
        await self._exchange("POST", scheduling.ABORT_PATH, body, {}, seconds)

    def _is_fault(self, error: errors.FleetError) -> bool:
        """Not EngineFailedError: the gateway has tried several engines, which the request may be killing."""
        if isinstance(error, errors.ForeignReplyError):
            return self.retry.foreign
        return type(error) in (errors.FleetError, errors.BadReplyError)

    def _left(self, call: Call) -> float:
        return call.began + call.seconds - self.clock.now()

    def _late(self, call: Call, cause: errors.FleetError | None) -> errors.FleetError:
        cause = cause or self.gate.cause
        if cause is None:
            return errors.DeadlineExceededError(f"earlier requests did not finish within {call.seconds:g} s")
        return type(cause)(*cause.args)

    async def _pass_gate(self, call: Call, cause: errors.FleetError | None) -> None:
        def left() -> float:
            if self.retry.patience is None or self.gate.cause is None:
                return self._left(call)
            return min(
                self._left(call), max(self.gate.since, call.began) + self.retry.patience - self.clock.now()
            )

        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(left()):
                    await self.gate.enter()
                # Even with no patience, a new request finds out whether the gateway is back.
                if (left() if cause else self._left(call)) > 0:
                    return
            if left() <= 0:
                raise self._late(call, cause)

    async def _attempt[M: Model](self, call: Call, name: str, path: str, body: bytes, reply: type[M]) -> M:
        left, began = min(max(self._left(call), 0.001), scheduling.MAX_TIMEOUT_SECONDS), self.clock.now()
        headers = {**call.headers, scheduling.ID_HEADER: name, scheduling.TIMEOUT_HEADER: f"{left:.3f}"}
        call.requests += 1
        self.counters.requests += 1
        try:
            return self._parse(
                await self._exchange("POST", path, body, headers, left + _GRACE_SECONDS), reply
            )
        finally:
            self.counters.seconds += self.clock.now() - began

    async def _exchange(
        self, method: str, path: str, body: bytes | None, headers: dict[str, str], seconds: float
    ) -> bytes:
        headers = {"Authorization": f"Bearer {self._token()}"} | self._headers | headers
        try:
            reply = await self._transport(HttpRequest(method, self.url + path, headers, body, seconds))
        except OSError as error:
            raise ConnectionLost(f"no answer from {self.url}: {str(error) or 'timed out'}") from error
        echoed = {name.lower(): value for name, value in reply.headers.items()}
        if reply.status >= 300:
            failure = error_in(self.url, reply.status, reply.body)
            if type(failure) is errors.FleetError and reply.status < 500:  # A proxy's refusal.
                failure = _REFUSALS.get(reply.status, errors.InvalidRequestError)(*failure.args)
            with suppress(KeyError, ValueError):
                if math.isfinite(wait := float(echoed["retry-after"])):
                    failure.retry_after = min(wait, seconds)  # It also holds up later calls.
            raise failure
        # Not the id: proxies write their own into that header.
        if self.tag and (tag := echoed.get(scheduling.TAG_HEADER.lower(), self.tag)) != self.tag:
            self.counters.foreign_replies += 1
            raise errors.ForeignReplyError(f"{self.url} gave {self.tag} a reply that is meant for {tag}")
        return reply.body

    def _parse[M: Model](self, body: bytes, reply: type[M]) -> M:
        try:
            return reply.model_validate_json(body)
        except ValidationError as error:
            raise errors.BadReplyError(f"{self.url} gave no {reply.__name__}: {describe(error)}") from None
