"""The `enginefleet` command. Each subcommand imports what it needs, so that none requires another's extra."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, BinaryIO, NoReturn

import typer

from enginefleet.api.errors import FleetError
from enginefleet.api.names import DEFAULT_IMAGE_PREFIX
from enginefleet.cli import flags, rollout, shipped
from enginefleet.cli.text import printable
from enginefleet.local.home import Home, LocalError
from enginefleet.manifests.errors import ManifestError

app = typer.Typer(
    cls=flags.Commands,
    help="Fleets of inference engines on Kubernetes.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
local = typer.Typer(help="A cluster on this machine, with no root, Docker or GPU.", no_args_is_help=True)
app.add_typer(local, name="local")
weights = typer.Typer(help="Lossless patches between checkpoints.", no_args_is_help=True)
app.add_typer(weights, name="weights")
app.add_typer(rollout.app, name="rollout")
imports = typer.Typer(help="Manifests from other tools' configs.", no_args_is_help=True)
app.add_typer(imports, name="import")
app.add_typer(shipped.app)

_NAME = r"[a-z0-9](?:[-a-z0-9.]*[a-z0-9])?"

Checkpoint = Annotated[Path, typer.Argument(exists=True, help="A safetensors file or a checkpoint folder.")]
Output = Annotated[Path, typer.Option("--output", "-o", help="It appears only once it is whole.")]
Input = Annotated[str, typer.Argument(metavar="FILE", help="A YAML file, or - for standard input.")]


def _tell(kind: str, message: object) -> None:
    typer.echo(f"{kind}: {printable(message)}", err=True)


def _fail(message: object) -> NoReturn:
    typer.echo(f"error: {message}", err=True)
    raise typer.Exit(1)


def _is_json(output: str) -> bool:
    if output not in ("table", "json"):
        _fail("--output must be table or json")
    return output == "json"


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


@contextmanager
def _reading(path: str) -> Iterator[BinaryIO]:
    try:
        with nullcontext(sys.stdin.buffer) if path == "-" else Path(path).open("rb") as file:
            yield file
    except (ManifestError, OSError) as error:
        _tell("error", error)
        raise typer.Exit(1) from None


def _matched(option: str, text: str, pattern: str, form: str) -> re.Match[str]:
    return re.fullmatch(pattern, text) or _fail(f"{option} must be {form}, not {text!r}")


@app.command()
def operator(
    namespace: Annotated[
        list[str] | None, typer.Option("--namespace", "-n", help="Watch only these. Repeatable.")
    ] = None,
    image_prefix: Annotated[
        str, typer.Option(help="Where the operator and engine images are.")
    ] = DEFAULT_IMAGE_PREFIX,
    image_tag: Annotated[str | None, typer.Option(help="Their tag. By default, this release.")] = None,
    image_pull_policy: Annotated[str | None, typer.Option(help="Always, IfNotPresent or Never.")] = None,
    image_pull_secret: Annotated[
        list[str] | None, typer.Option(help="A Secret in each fleet's namespace. Repeatable.")
    ] = None,
    lease: Annotated[
        str | None, typer.Option(metavar="NAMESPACE/NAME", help="Act only while holding this Lease.")
    ] = None,
    listen: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Serve probes and metrics here.")
    ] = None,
) -> None:
    """Run the operator. Outside a cluster it uses kubeconfig."""
    with _needing("operator"):
        from enginefleet.controller import process
        from enginefleet.controller.render.images import ImageSource
        from enginefleet.kube.client import KubeError
        from enginefleet.transport import serving

    def names(option: str, given: list[str] | None) -> tuple[str, ...]:
        return tuple(dict.fromkeys(_matched(option, each, _NAME, "a name")[0] for each in given or ()))

    if image_pull_policy not in (None, "Always", "IfNotPresent", "Never"):
        _fail("--image-pull-policy must be Always, IfNotPresent or Never")
    tag = _matched("--image-tag", image_tag or version("enginefleet"), r"\w[\w.-]{0,127}", "a tag")[0]
    held = lease and _matched("--lease", lease, f"({_NAME})/({_NAME})", "NAMESPACE/NAME")
    address = listen and _matched("--listen", listen, r"\[?(.*?)\]?:(\d{1,5})", "HOST:PORT")
    if address and int(address[2]) > 65535:
        _fail(f"--listen: there is no port {address[2]}")
    options = process.Options(
        ImageSource(
            image_prefix.rstrip("/"), tag, image_pull_policy, names("--image-pull-secret", image_pull_secret)
        ),
        names("--namespace", namespace),
        (held[1], held[2]) if held else None,
        (address[1], int(address[2])) if address else None,
    )
    try:
        serving.run(partial(process.main, options))
    except (KubeError, OSError) as error:
        _fail(error)


@app.command("status")
def show_status(
    name: Annotated[str | None, typer.Argument(help="One fleet. By default, all.")] = None,
    watch: Annotated[
        bool, typer.Option("--watch", "-w", help="Show each change, until interrupted.")
    ] = False,
    output: Annotated[str, typer.Option("--output", "-o", help="table or json.")] = "table",
    namespace: flags.Namespace = None,
    everywhere: flags.AllNamespaces = False,
    kubeconfig: flags.Kubeconfig = None,
    context: flags.Context = None,
) -> None:
    """Show fleets' engines, nodes, versions, load and rollouts."""
    from enginefleet.cli.status import show

    as_json = _is_json(output)
    target = flags.Target(namespace, everywhere, kubeconfig, context)
    target.run(lambda kube, where: show(kube, where, name, as_json=as_json, watch=watch))


@app.command()
def plan(
    path: Input,
    size: Annotated[
        list[str] | None,
        typer.Option(help="The checkpoint's size, as 140GB. For one fleet, as policy=140GB. Repeatable."),
    ] = None,
    output: Annotated[str, typer.Option("--output", "-o", help="table or json.")] = "table",
) -> None:
    """Check the fleets in FILE, and show their pods, ranks and resources. It needs no cluster."""
    with _needing("manifests"):
        from enginefleet.cli.plan_text import plan_text
        from enginefleet.manifests import documents, fleets
        from enginefleet.manifests.plan import plan_fleets

    as_json = _is_json(output)
    with _reading(path) as file:
        planned = plan_fleets(fleets.fleets_in(documents.read_objects(file)), size or [])
    typer.echo(planned.model_dump_json(indent=2) if as_json else plan_text(planned))
    for warning in planned.warnings:
        _tell("warning", warning)


@imports.command()
def trinity(
    path: Input,
    name: Annotated[str | None, typer.Option(help="The policy's fleet. By default, the run's name.")] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="By default, standard output.")
    ] = None,
) -> None:
    """Turn a Trinity-RFT config into fleets, and list what was left out."""
    with _needing("manifests"):
        from enginefleet.manifests.documents import write_objects
        from enginefleet.manifests.trinity.convert import import_trinity

    with _reading(path) as file:
        imported = import_trinity(file, name)
        text = write_objects(imported.manifests)
        if output is None or str(output) == "-":
            typer.echo(text, nl=False)
        elif path != "-" and output.exists() and output.samefile(path):
            raise ManifestError("--output is the config itself; name another file")
        else:
            output.write_text(text)
    for line in imported.left_out:
        _tell("left out", line)
    for note in imported.notes:
        _tell("note", note)


@local.command()
def up(
    bare: Annotated[
        bool, typer.Option("--bare", help="Without the operator and the CRDs, for trying the Helm chart.")
    ] = False,
) -> None:
    """Start a control plane, a node and the operator, and print the shell lines that point at them."""
    home = Home.default()
    with _needing("local"), _reporting():
        from enginefleet.local import cluster

        typer.echo("Starting the local cluster. The first start downloads Kubernetes.", err=True)
        cluster.up(home, bare=bare)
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
