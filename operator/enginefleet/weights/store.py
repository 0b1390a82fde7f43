"""Checkpoints on a pod's disk, each in one canonical form and in a folder named for its digest."""

import errno
import logging
import os
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import msgspec

from enginefleet.api.errors import CorruptCheckpointError, DiskFullError
from enginefleet.weights.folder import WEIGHTS_FILE, read_folder, read_range
from enginefleet.weights.outline import Outline

log = logging.getLogger(__name__)

_FORMAT_FOLDER = "v1"
_SCRATCH_PREFIX = "scratch-"


@dataclass(frozen=True)
class Checkpoint:
    """A folder that engines can load: the side files, and all tensors in one safetensors file."""

    path: Path
    outline: Outline
    digest: str

    def data(self) -> Iterator[bytes]:
        return _data(self.path / WEIGHTS_FILE, self.outline)


@contextmanager
def reporting_full_disk() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise DiskFullError("the pod's staging volume is full; raise spec.bundle.disk") from error


class Draft:
    """A checkpoint whose tensors are still arriving. They go into `file` from `start` on."""

    def __init__(self, folder: Path, outline: Outline) -> None:
        self.folder = folder
        self.outline = outline
        self.file = folder / WEIGHTS_FILE
        header = _header(outline)
        self.start = len(header)
        if outline.nbytes > (free := shutil.disk_usage(folder).free):
            raise DiskFullError(
                f"the checkpoint needs {outline.nbytes} bytes and the pod's staging volume has {free} free; "
                "raise spec.bundle.disk"
            )
        for name, content in outline.files.items():
            (folder / name).write_bytes(content)
        self.file.write_bytes(header)
        self._hasher, self._appended = outline.hasher(), 0

    def append(self, data: bytes) -> None:
        with self.file.open("ab") as file:
            file.write(data)
        self._hasher.update(data)
        self._appended += len(data)

    def digest(self) -> str:
        if (size := self.file.stat().st_size - self.start) != self.outline.nbytes:
            raise CorruptCheckpointError(f"{size} bytes of weights arrived, not {self.outline.nbytes}")
        if self._appended == size:
            return self._hasher.hexdigest()
        return self.outline.digest(_data(self.file, self.outline))  # Other processes wrote it.


class Store:
    def __init__(self, root: Path) -> None:
        """Open the store, keeping whatever an earlier run left whole."""
        self._root = root / _FORMAT_FOLDER
        self._root.mkdir(parents=True, exist_ok=True)
        self.checkpoints: dict[str, Checkpoint] = {}
        for path in list(self._root.iterdir()):
            try:
                folder = read_folder(path)
                if folder.outline.digest(folder.data()) != path.name:
                    raise CorruptCheckpointError("its content does not match its name")
            except CorruptCheckpointError as error:
                log.warning("dropping %s: %s", path, error)
                shutil.rmtree(path)
            else:
                self.checkpoints[path.name] = Checkpoint(path, folder.outline, path.name)

    def scratch(self) -> Path:
        """A new empty folder on the store's volume, for the caller to remove."""
        return Path(tempfile.mkdtemp(prefix=_SCRATCH_PREFIX, dir=self._root))

    def adopt(self, folder: Path, outline: Outline, digest: str) -> Checkpoint:
        """Take over a finished draft's folder, unless the store has that content already."""
        if digest not in self.checkpoints:
            self.checkpoints[digest] = Checkpoint(folder.rename(self._root / digest), outline, digest)
        return self.checkpoints[digest]

    def evict(self, *, keep: Collection[str | None]) -> list[Path]:
        """Forget all other checkpoints at once, and return their folders, which are slow to remove.

        A transfer that has the weights open reads on undisturbed.
        """
        unwanted = [self.checkpoints.pop(digest) for digest in self.checkpoints.keys() - set(keep)]
        return [checkpoint.path.replace(self.scratch()) for checkpoint in unwanted]


def link_files(checkpoint: Checkpoint, folder: Path) -> None:
    """Make `folder` a second name for the checkpoint, which outlasts its eviction."""
    shutil.copytree(checkpoint.path, folder, copy_function=os.link, dirs_exist_ok=True)


def _header(outline: Outline) -> bytes:
    entries = {
        tensor.name: {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": (start, end)}
        for tensor, start, end in outline.placed()
    }
    header = msgspec.json.encode({"__metadata__": {"format": "pt"}, **entries})
    header += b" " * (-(8 + len(header)) % 64)
    return len(header).to_bytes(8, "little") + header


def _data(file: Path, outline: Outline) -> Iterator[bytes]:
    return read_range(file, file.stat().st_size - outline.nbytes, outline.nbytes)
