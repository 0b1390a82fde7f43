"""kubectl's flags for choosing a cluster and a namespace, which may come before or after the subcommand."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer
from typer.core import TyperGroup

from enginefleet.api.base import API_VERSION
from enginefleet.api.errors import FleetError, NotFoundError
from enginefleet.api.fleet import EngineFleet
from enginefleet.cli.text import printable

if TYPE_CHECKING:
    from enginefleet.kube.client import Kube

Namespace = Annotated[str | None, typer.Option("--namespace", "-n", help="By default, the context's.")]
AllNamespaces = Annotated[bool, typer.Option("--all-namespaces", "-A", help="Look in every namespace.")]
Kubeconfig = Annotated[Path | None, typer.Option(help="By default, KUBECONFIG or ~/.kube/config.")]
Context = Annotated[str | None, typer.Option(help="By default, the current one.")]

_WITH_VALUE = ("-n", "--namespace", "--kubeconfig", "--context")
_WHOLE = re.compile(r"-A|--all-namespaces|-n.+|--(namespace|kubeconfig|context)=.*")


class Commands(TyperGroup):
    """Hands the flags that come before a subcommand on to it."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        place = 0
        while place < len(args) and (args[place] in _WITH_VALUE or _WHOLE.fullmatch(args[place])):
            place += 2 if args[place] in _WITH_VALUE else 1
        if place >= len(args) or args[place].startswith("-"):
            return super().parse_args(ctx, args[place:])
        # kubectl reads `-n=x` as `-n x`.
        flags = [re.sub("^(-[no])=(?=.)", r"\1", word) for word in args]
        return super().parse_args(ctx, [args[place], *flags[:place], *flags[place + 1 :]])


class Target(NamedTuple):
    namespace: str | None
    everywhere: bool
    kubeconfig: Path | None
    context: str | None

    def run(self, work: Callable[["Kube", str | None], Awaitable[None]]) -> None:
        """`work` gets the namespace, or None for all."""
        from enginefleet.kube.client import Kube, KubeError

        async def connected() -> None:
            async with aclosing(await Kube.connect(self.kubeconfig, self.context)) as kube:
                await work(kube, None if self.everywhere else self.namespace or kube.namespace)

        try:
            asyncio.run(connected())
        except (FleetError, KubeError) as error:
            typer.echo(f"error: {printable(error)}", err=True)
            raise typer.Exit(1) from None


async def find_fleets(kube: "Kube", namespace: str | None, name: str | None) -> list[EngineFleet]:
    """With no namespace, in all of them. A name must be found."""
    from enginefleet.kube.client import Kind

    if namespace and name:
        found = list(filter(None, [await kube.read(EngineFleet, namespace, name)]))
    else:
        bodies = (await kube.get(Kind.of(EngineFleet).path(namespace)) or {}).get("items", ())
        found = [EngineFleet.model_validate(b) for b in bodies if name in (None, b["metadata"]["name"])]
    if not found and await kube.get(f"/apis/{API_VERSION}") is None:
        raise NotFoundError(f"the cluster at {kube.server} lacks enginefleet's CRDs; install them")
    if name and not found:
        where = f"namespace {namespace}" if namespace else "any namespace"
        raise NotFoundError(f"there is no EngineFleet {name} in {where}")
    return found
