"""`enginefleet rollout`: following and steering the rollout of a fleet."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

import typer

from enginefleet.api.base import Json
from enginefleet.api.errors import InvalidRequestError, NotFoundError
from enginefleet.api.fleet import EngineFleet
from enginefleet.api.pairing import in_force
from enginefleet.api.rollout import ModelRollout
from enginefleet.api.strategy import ABORT_ANNOTATION, PROMOTE_ANNOTATION
from enginefleet.cli.flags import AllNamespaces, Commands, Context, Kubeconfig, Namespace, Target, find_fleets

if TYPE_CHECKING:
    from enginefleet.kube.client import Kube

app = typer.Typer(cls=Commands, help="Follow and steer a fleet's rollout.", no_args_is_help=True)

FleetName = Annotated[str, typer.Argument(metavar="FLEET")]

_POLL_SECONDS = 0.5


@dataclass
class _Subject:
    kube: "Kube"
    namespace: str
    name: str

    async def read(self) -> tuple[EngineFleet, ModelRollout]:
        rollouts = await self.kube.of_fleet(ModelRollout, self.namespace, self.name)
        (fleet,) = await find_fleets(self.kube, self.namespace, self.name)
        if not rollouts:
            raise NotFoundError(f"fleet {self.name} has no ModelRollout")
        return fleet, in_force(fleet, rollouts)

    async def merge(self, rollout: ModelRollout, patch: Json) -> None:
        from enginefleet.kube.client import Kind

        path = Kind.of(ModelRollout).path(self.namespace, rollout.metadata.name)
        await self.kube.request("PATCH", path, patch, content_type="application/merge-patch+json")


def _run(work: Callable[[_Subject], Awaitable[None]], name: str, target: Target) -> None:
    async def on_subject(kube: "Kube", namespace: str | None) -> None:
        found = [each.metadata.namespace for each in await find_fleets(kube, namespace, name)]
        if len(found) > 1:
            raise InvalidRequestError(f"there is a fleet {name} in {' and in '.join(found)}; choose with -n")
        await work(_Subject(kube, found[0], name))

    target.run(on_subject)


@app.command()
def status(
    fleet: FleetName,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Go on until it is ready or stalled.")] = False,
    namespace: Namespace = None,
    everywhere: AllNamespaces = False,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Say how far the rollout has come. The exit status is 1 if it has stalled."""

    async def work(subject: _Subject) -> None:
        said = None
        while True:
            _, rollout = await subject.read()
            holding = rollout.status.holding(rollout.metadata.generation)
            line = f"{holding.reason}: {holding.message}" if holding else "Waiting for the operator"
            if line != said:
                typer.echo(said := line)
            if holding and holding.type == "Stalled":
                raise typer.Exit(1)
            if not watch or (holding and holding.type == "Ready"):
                return
            await asyncio.sleep(_POLL_SECONDS)

    _run(work, fleet, Target(namespace, everywhere, kubeconfig, context))


@app.command()
def history(
    fleet: FleetName,
    namespace: Namespace = None,
    everywhere: AllNamespaces = False,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """List the revisions that the fleet has served, newest first."""

    async def work(subject: _Subject) -> None:
        typer.echo(f"{'SERIAL':8}{'VERSION':10}{'DIGEST':34}SOURCE")
        for each in (await subject.read())[1].status.history:
            source = each.pinned_source or each.source or "sent by a trainer"
            typer.echo(f"{each.serial:<7} {each.version:<9} {each.digest}  {source}")

    _run(work, fleet, Target(namespace, everywhere, kubeconfig, context))


@app.command()
def undo(
    fleet: FleetName,
    to_version: Annotated[
        int | None, typer.Option(help="By default, the last that is not the spec's.")
    ] = None,
    namespace: Namespace = None,
    everywhere: AllNamespaces = False,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Set the spec to a version in the history. If git owns the spec, revert it there instead."""

    async def work(subject: _Subject) -> None:
        _, rollout = await subject.read()
        if rollout.spec.published:
            raise InvalidRequestError("a trainer owns this rollout; it can go back with publish(rewind=True)")
        earlier = [
            each
            for each in rollout.status.history
            if (each.version == to_version if to_version is not None else not rollout.spec.intent.means(each))
        ]
        if not earlier or earlier[0].source is None:
            raise NotFoundError("the history has no such version with a source to go back to")
        await subject.merge(rollout, {"spec": {"version": earlier[0].version, "source": earlier[0].source}})
        typer.echo(f"Going back to version {earlier[0].version}")

    _run(work, fleet, Target(namespace, everywhere, kubeconfig, context))


@app.command()
def promote(
    fleet: FleetName,
    full: Annotated[bool, typer.Option("--full", help="Skip all further steps.")] = False,
    namespace: Namespace = None,
    everywhere: AllNamespaces = False,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """End the pause of a canary's present step."""

    async def work(subject: _Subject) -> None:
        own, rollout = await subject.read()
        target, spread = own.status.weights.target, own.status.weights.spread
        if not (target and spread and rollout.spec.strategy.trial):
            raise InvalidRequestError(f"fleet {fleet} has no canary, so there is nothing to promote")
        note = f"{own.metadata.uid}/{target.serial}/{'all' if full else spread.step}"
        await subject.merge(rollout, {"metadata": {"annotations": {PROMOTE_ANNOTATION: note}}})
        typer.echo(f"Promoting version {target.version}")

    _run(work, fleet, Target(namespace, everywhere, kubeconfig, context))


@app.command()
def abort(
    fleet: FleetName,
    namespace: Namespace = None,
    everywhere: AllNamespaces = False,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Give the version in flight up, until the spec changes."""

    async def work(subject: _Subject) -> None:
        own, rollout = await subject.read()
        if (target := own.status.weights.abortable) is None:
            raise InvalidRequestError(
                f"fleet {fleet} has no version that can be aborted; "
                "try again if one was asked for just now, or else use undo"
            )
        await subject.merge(
            rollout,
            {"metadata": {"annotations": {ABORT_ANNOTATION: f"{own.metadata.uid}/{target.serial}"}}},
        )
        typer.echo(f"Aborting version {target.version}")

    _run(work, fleet, Target(namespace, everywhere, kubeconfig, context))
