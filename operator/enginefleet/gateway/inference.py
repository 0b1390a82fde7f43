"""Binding each request to an engine, as late as possible, and to another one if that engine fails."""

import math
import random
from contextlib import suppress

from aiohttp import web

from enginefleet.api import errors
from enginefleet.api.agent import MIN_SERIAL_HEADER
from enginefleet.api.generation import (
    GENERATE_PATH,
    NATIVE_PATHS,
    OPENAI_PATHS,
)
from enginefleet.api.publishing import FLEET_PATH, FleetInfo
from enginefleet.api.scheduling import DEFAULT_TIMEOUT_SECONDS, TIMEOUT_HEADER
from enginefleet.gateway.external import External
from enginefleet.gateway.stock.facts import describe
from enginefleet.gateway.view import View
from enginefleet.transport import serving
from enginefleet.transport.agents import AgentLink
from enginefleet.transport.waiting import deadline

_ATTEMPTS = 3
"""Engines that one request may fail on. It might be the request that kills them."""
_PAUSE_SECONDS = 0.25
_MAX_TIMEOUT_SECONDS = 86400


class Inference:
    def __init__(self, view: View, external: External | None) -> None:
        self._view = view
        self._external = external

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get(FLEET_PATH, self._info),
            web.get("/v1/models", self._models),
            *(web.post(path, self._forward) for path in (GENERATE_PATH, *OPENAI_PATHS, *NATIVE_PATHS)),
        ]

    async def _info(self, _: web.Request) -> web.Response:
        view = self._view
        active = view.fleet and view.fleet.status.weights.active
        stamp = dict(active.stamp) if active else {}
        return serving.reply(FleetInfo(name=view.name, engines=len(view.serving()), **stamp))

    async def _models(self, _: web.Request) -> web.Response:
        adapters = self._view.fleet.status.adapters if self._view.fleet else ()
        facts: dict[str, object] = {"object": "model", "created": 0, "owned_by": "enginefleet"}
        with suppress(errors.FleetError):  # The list is given with no engine serving too.
            facts["max_model_len"] = (await describe(self._view)).context_length
        models = [
            {"id": name, **facts}
            for name in (self._view.name, *(each.name for each in adapters if each.active))
        ]
        return web.json_response({"object": "list", "data": models})

    async def _forward(self, request: web.Request) -> web.StreamResponse:
        view, seconds = self._view, _timeout(request)
        if self._external:
            message = f"the external model did not finish within {seconds:g} s"
            async with deadline(seconds, lambda: errors.DeadlineExceededError(message)):
                return await self._external.forward(request)
        tried: set[AgentLink] = set()
        link: AgentLink | None = None
        failures = 0

        def late() -> errors.FleetError:
            if link:
                return errors.DeadlineExceededError(f"engine {link.name} did not finish within {seconds:g} s")
            return errors.UnavailableError(
                f"no engine took the request in {seconds:g} s: {view.why_not_serving()}"
            )

        async with deadline(seconds, late):
            body = await request.read()
            while True:
                link = choose(await view.changes.until(view.routable), tried)
                try:
                    return await self._attempt(request, body, link)
                except errors.LoadFailedError:  # Another engine may have the adapter.
                    if set(view.routable()) <= tried | {link}:
                        raise
                except (errors.UnavailableError, errors.EngineFailedError, errors.UnauthorizedError) as error:
                    # A refusal or a vanished pod is not the request's doing, so only failures count.
                    failures += isinstance(error, errors.EngineFailedError)
                    if serving.has_replied(request) or failures == _ATTEMPTS:
                        raise errors.EngineFailedError(f"engine {link.name}: {error}") from error
                tried.add(link)
                link = None
                await view.changes.within(_PAUSE_SECONDS, lambda: set(view.routable()) - tried)

    async def _attempt(self, request: web.Request, body: bytes, link: AgentLink) -> web.StreamResponse:
        headers = {MIN_SERIAL_HEADER: str(self._view.floor)}
        async with (
            link.requests.track(),
            link.peer.open("POST", request.path, data=body, headers=headers) as upstream,
        ):
            return await serving.relay(request, upstream)


def choose(links: list[AgentLink], tried: set[AgentLink]) -> AgentLink:
    """The least busy engine. While there are canaries, chance first decides between them and the others."""
    shares = {link: link.state.share if link.state else None for link in links}
    for_canaries = 100 * random.random() < max(share or 0 for share in shares.values())
    return min(
        links,
        key=lambda each: (
            each in tried,
            bool(shares[each]) != for_canaries,
            len(each.requests),
            random.random(),
        ),
    )


def _timeout(request: web.Request) -> float:
    try:
        seconds = float(request.headers.get(TIMEOUT_HEADER, DEFAULT_TIMEOUT_SECONDS))
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= _MAX_TIMEOUT_SECONDS:
        raise errors.InvalidRequestError(
            f"{TIMEOUT_HEADER} must be in seconds, above 0 and up to {_MAX_TIMEOUT_SECONDS}"
        )
    return seconds
