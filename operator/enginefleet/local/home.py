"""Where a local cluster keeps its files."""

import os
from dataclasses import dataclass
from pathlib import Path
from shlex import quote
from typing import Self


class LocalError(Exception):
    """The local cluster cannot do what was asked."""


@dataclass(frozen=True)
class Home:
    state: Path
    """One cluster's certificates, data, volumes and logs. `down` removes it."""
    cache: Path
    """Downloaded programs and engines, shared by all clusters."""

    @classmethod
    def default(cls) -> Self:
        def folder(own: str, standard: str, usual: str) -> Path:
            fallback = Path(os.environ.get(standard) or Path.home() / usual) / "enginefleet"
            return Path(os.environ.get(own) or fallback).absolute()

        # Always a subfolder, because these are removed whole and the variables may name any folder.
        return cls(
            state=folder("ENGINEFLEET_STATE", "XDG_STATE_HOME", ".local/state") / "local-cluster",
            cache=folder("ENGINEFLEET_CACHE", "XDG_CACHE_HOME", ".cache") / "local-cluster-downloads",
        )

    @property
    def kubeconfig(self) -> Path:
        return self.state / "kubeconfig"

    @property
    def ready_file(self) -> Path:
        return self.state / "ready"

    @property
    def temporary(self) -> Path:
        """A link to the pods' TMPDIR. The folder itself has a short path, as Unix sockets need."""
        return self.state / "tmp"

    @property
    def programs(self) -> Path:
        return self.cache / "kubernetes" / "bin"

    def exports(self) -> str:
        """Shell lines that select this cluster, and put its kubectl behind any other on the PATH."""
        kubeconfig, programs = quote(str(self.kubeconfig)), quote(str(self.programs))
        return f'export KUBECONFIG={kubeconfig}\nexport PATH="$PATH":{programs}'

    def log(self, name: str) -> Path:
        return self.state / f"{name}.log"
