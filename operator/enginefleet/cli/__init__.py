"""The `enginefleet` command. Each subcommand imports what it needs, so that none requires another's extra."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from enginefleet.api.errors import FleetError
from enginefleet.api.names import DEFAULT_IMAGE_PREFIX
from enginefleet.local.home import Home, LocalError

app = typer.Typer(
    help="Fleets of inference engines on Kubernetes.", no_args_is_help=True, pretty_exceptions_enable=False
)
local = typer.Typer(help="A cluster on this machine, with no root, Docker or GPU.", no_args_is_help=True)
app.add_typer(local, name="local")
weights = typer.Typer(help="Lossless patches between checkpoints.", no_args_is_help=True)
app.add_typer(weights, name="weights")

Checkpoint = Annotated[Path, typer.Argument(exists=True, help="A safetensors file or a checkpoint folder.")]
Output = Annotated[Path, typer.Option("--output", "-o", help="It appears only once it is whole.")]


def _fail(message: object) -> NoReturn:
    typer.echo(f"error: {message}", err=True)
    raise typer.Exit(1)


@contextmanager
def _needing(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        _fail(f"{error.name} is not installed; install enginefleet with its [{extra}] extra")


@contextmanager
def _reporting() -> Iterator[None]:
    try:
        yield
    except FleetError as error:
        _fail(f"{error.code()}: {error}")
    except (LocalError, OSError) as error:
        _fail(error)


@app.command()
def operator(
    namespace: Annotated[
        list[str] | None, typer.Option("--namespace", "-n", help="Watch only these. Repeatable.")
    ] = None,
    image_prefix: Annotated[
        str, typer.Option(help="Where the operator and engine images are.")
    ] = DEFAULT_IMAGE_PREFIX,
) -> None:
    """Run the operator. Outside a cluster it uses kubeconfig."""
    with _needing("operator"):
        import uvloop

        from enginefleet.controller import watching
        from enginefleet.kube.client import KubeError

    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    try:
        uvloop.run(watching.run(image_prefix.rstrip("/"), namespace or []))
    except KubeError as error:
        _fail(error)


@local.command()
def up() -> None:
    """Start a control plane, a node and the operator, and print the shell lines that point at them."""
    home = Home.default()
    with _needing("local"), _reporting():
        from enginefleet.local import cluster

        typer.echo("Starting the local cluster. The first start downloads Kubernetes.", err=True)
        cluster.up(home)
    typer.echo(home.exports())


@local.command()
def down(purge: Annotated[bool, typer.Option("--purge", help="Remove the downloads too.")] = False) -> None:
    """Stop the cluster and all its pods, and remove its files."""
    with _needing("local"), _reporting():
        from enginefleet.local import cluster

        cluster.down(Home.default(), purge=purge)


@local.command()
def kubeconfig() -> None:
    """Print the path of the cluster's kubeconfig."""
    home = Home.default()
    with _needing("local"), _reporting():
        from enginefleet.local import cluster

    if not cluster.is_up(home):
        _fail("the local cluster is not running; start it with `enginefleet local up`")
    typer.echo(home.kubeconfig)


@weights.command()
def diff(old: Checkpoint, new: Checkpoint, output: Output) -> None:
    """Write the patch that turns OLD into NEW."""
    from enginefleet.weights import files

    with _reporting():
        changed, elements, size = files.diff(old, new, output)
    typer.echo(f"{changed:,} of {elements:,} elements changed; the patch has {size:,} bytes")


@weights.command()
def apply(
    old: Checkpoint, patch: Annotated[Path, typer.Argument(exists=True, dir_okay=False)], output: Output
) -> None:
    """Write the checkpoint that PATCH turns OLD into."""
    from enginefleet.weights import files

    with _reporting():
        files.apply(old, patch, output)
