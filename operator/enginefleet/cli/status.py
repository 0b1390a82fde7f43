"""`enginefleet status`: reading what the caller's rights allow, once or again and again."""

import asyncio
import sys
import time
from collections import defaultdict
from collections.abc import Sequence

import aiohttp
import typer

from enginefleet.api import names
from enginefleet.api.base import Json
from enginefleet.api.errors import FleetError, NotFoundError
from enginefleet.api.fleet import EngineFleet
from enginefleet.api.rollout import ModelRollout
from enginefleet.api.scheduling import PENDING_PATH, Pending
from enginefleet.cli.flags import find_fleets
from enginefleet.cli.status_report import Report, Seen, report
from enginefleet.cli.status_text import status_text
from enginefleet.cli.text import printable
from enginefleet.client.tunnel import Access, tunnel
from enginefleet.kube.client import PODS, SECRETS, Kind, Kube, KubeError, is_ready, oldest_first
from enginefleet.transport.calls import ConnectionLost, Peer, limit, new_session
from enginefleet.transport.waiting import together

_WATCH_SECONDS = 1.0
_CLEAR = "\x1b[H\x1b[2J"
_LOAD_SECONDS = 5.0
_FLEETS_AT_ONCE = 16


async def show(kube: Kube, namespace: str | None, name: str | None, *, as_json: bool, watch: bool) -> None:
    """With no namespace, for all of them."""
    shown = None
    while True:
        began = time.monotonic()
        try:
            found = await _read(kube, namespace, name)
        except (KubeError, NotFoundError) as error:
            if shown is None:
                raise
            # A watch outlasts the API server's restart, and a fleet that is made anew.
            if shown != (shown := f"error: {printable(error)}"):
                typer.echo(shown, err=True)
        else:
            text = found.model_dump_json(indent=None if watch else 2) if as_json else status_text(found)
            if text != shown:
                if watch and not as_json:
                    typer.echo(_CLEAR if sys.stdout.isatty() else "\n" if shown else "", nl=False)
                typer.echo(shown := text)
        if not watch:
            return
        await asyncio.sleep(max(_WATCH_SECONDS, 2 * (time.monotonic() - began)))


async def _read(kube: Kube, namespace: str | None, name: str | None) -> Report:
    fleets, notes = await find_fleets(kube, namespace, name), []

    async def permitted(kind: Kind, **query: str) -> list[Json]:
        try:
            return await kube.items(kind.path(namespace), **query)
        except KubeError as error:
            if error.status != 403:
                raise
            notes.append(f"{kind.plural}, which you may not list")
            return []

    async def pods(label: str) -> dict[tuple[str, str], list[Json]]:
        found = defaultdict(list)
        selector = f"{label}={names.Names(name).stem}" if name else label
        for pod in await permitted(PODS, labelSelector=selector):
            found[pod["metadata"]["namespace"], pod["metadata"]["labels"][label]].append(pod)
        return found

    bodies, agents, gateways = await asyncio.gather(
        permitted(Kind.of(ModelRollout)), pods(names.AGENT_LABEL), pods(names.GATEWAY_LABEL)
    )
    rollouts = defaultdict(list)
    for rollout in oldest_first(map(ModelRollout.model_validate, bodies)):
        rollouts[rollout.metadata.namespace, rollout.spec.fleet].append(rollout)
    turns = asyncio.Semaphore(_FLEETS_AT_ONCE)

    async def see(fleet: EngineFleet, session: aiohttp.ClientSession) -> Seen:
        meta = fleet.metadata
        key = meta.namespace, names.Names(meta.name).stem
        async with turns:
            loads, note = await _loads(kube, session, fleet, [*filter(is_ready, gateways[key])])
        own = [pod for pod in agents[key] if fleet.owns(pod)]
        said = [*sorted(set(notes)), *([f"load, since {note}"] if note else [])]
        return Seen(fleet, rollouts[meta.namespace, meta.name], own, gateways[key], loads, said)

    async with new_session() as session:
        return Report(fleets=tuple(map(report, await asyncio.gather(*(see(f, session) for f in fleets)))))


async def _loads(
    kube: Kube, session: aiohttp.ClientSession, fleet: EngineFleet, gateways: Sequence[Json]
) -> tuple[Sequence[Pending], str | None]:
    """What each gateway has pending, or why that is not known."""
    if not gateways:
        return (), "no ready gateway was found"
    namespace, secret = fleet.metadata.namespace, names.Names(fleet.metadata.name).tokens
    try:
        tokens = await kube.request("GET", SECRETS.path(namespace, secret))
    except KubeError as error:
        return (), f"you may not read Secret {secret}" if error.status == 403 else str(error)

    async def ask(pod: Json) -> Pending:
        async def choose() -> str:
            return str(pod["metadata"]["name"])

        async with tunnel(kube, namespace, choose) as url:
            access = Access(url, fleet, tokens)
            gateway = Peer(session, access.url, lambda: access.token)
            return await gateway.call(
                "GET", PENDING_PATH, Pending, timeout=limit(_LOAD_SECONDS), ssl=access.trust or True
            )

    try:
        return await together(*map(ask, gateways)), None
    except ConnectionLost:
        return (), "a gateway does not answer, or you may not port-forward to it"
    except FleetError as error:
        return (), f"a gateway refused: {error}"
