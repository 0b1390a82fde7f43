"""Getting at the files that travel with the package."""

import shutil
from importlib import resources
from pathlib import Path
from typing import Annotated

import typer

from enginefleet.api import crd

app = typer.Typer()


@app.command()
def crds() -> None:
    """Print the CustomResourceDefinitions of this release, for `kubectl apply -f -`."""
    typer.echo(crd.manifests(), nl=False)


@app.command()
def examples(folder: Annotated[Path, typer.Argument(help="It must not exist yet.")]) -> None:
    """Copy the example manifests and scripts into FOLDER."""
    with resources.as_file(resources.files("enginefleet_examples") / "fleet.yaml") as example:
        try:
            shutil.copytree(example.parent, folder, ignore=shutil.ignore_patterns("__pycache__"))
        except OSError as error:
            raise typer.BadParameter(str(error), param_hint="FOLDER") from None
    typer.echo("\n".join(map(str, sorted(folder.iterdir()))))
