"""Checkpoints on a pod's disk, each in a folder named for its digest."""

import errno
import logging
import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from enginefleet.api.errors import CorruptCheckpointError, DiskFullError, FleetError
from enginefleet.weights.checkpoint import Checkpoint
from enginefleet.weights.folder import WEIGHTS_FILE
from enginefleet.weights.outline import Hasher, Outline
from enginefleet.weights.patch import Reader
from enginefleet.weights.stream import MAX_PATCHES

log = logging.getLogger(__name__)

_FORMAT_FOLDER = "v1"
_SCRATCH_PREFIX = "scratch-"


@contextmanager
def reporting_full_disk(
    message: str = "the pod's staging volume is full; raise spec.bundle.disk",
) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise DiskFullError(message) from error


def check_room(folder: Path, nbytes: int) -> None:
    if nbytes > (free := shutil.disk_usage(folder).free):
        raise DiskFullError(
            f"{nbytes} bytes are needed and the staging volume has {free} free; raise spec.bundle.disk"
        )


def append(path: Path, data: bytes | memoryview) -> None:
    with path.open("ab") as file:
        file.write(data)


class Draft:
    """A checkpoint whose tensors are still arriving. They go into `file` from `start` on."""

    def __init__(self, folder: Path, outline: Outline) -> None:
        self.folder = folder
        self.outline = outline
        self.file = folder / WEIGHTS_FILE
        header = safetensors_header(outline)
        self.start = len(header)
        check_room(folder, outline.nbytes)
        for name, content in outline.files.items():
            (folder / name).write_bytes(content)
        self.file.write_bytes(header)
        self._hasher, self._appended = Hasher(outline), 0

    def append(self, data: bytes | memoryview) -> None:
        append(self.file, data)
        self._hasher.update(data)
        self._appended += len(data)

    def finish(self) -> Checkpoint:
        """If other processes wrote it, it is read once more."""
        if (size := self.file.stat().st_size - self.start) != self.outline.nbytes:
            raise CorruptCheckpointError(f"{size} bytes of weights arrived, not {self.outline.nbytes}")
        checkpoint = Checkpoint(self.folder, self.outline, self._hasher.hexdigest())
        if self._appended != size:
            checkpoint.digest = checkpoint.read_digest()
        return checkpoint


class Store:
    def __init__(self, root: Path) -> None:
        """Open the store, keeping whatever an earlier run left whole."""
        self._root = root / _FORMAT_FOLDER
        self._root.mkdir(parents=True, exist_ok=True)
        self.checkpoints: dict[str, Checkpoint] = {}
        for path in list(self._root.iterdir()):
            try:
                self.checkpoints[path.name] = Checkpoint.reopen(path)
            except (FleetError, OSError, ValueError) as error:
                log.info("dropping %s: %s", path, error)
                shutil.rmtree(path)
        self._patches = self.scratch()
        self._bases: dict[str, str] = {}

    def scratch(self) -> Path:
        """A new empty folder on the store's volume, for the caller to remove."""
        return Path(tempfile.mkdtemp(prefix=_SCRATCH_PREFIX, dir=self._root))

    def adopt(self, checkpoint: Checkpoint) -> Checkpoint:
        """Take over a checkpoint in a scratch folder, unless the store has that content already."""
        if checkpoint.digest not in self.checkpoints:
            checkpoint.path = checkpoint.path.rename(self._root / checkpoint.digest)
            self.checkpoints[checkpoint.digest] = checkpoint
        return self.checkpoints[checkpoint.digest]

    def remember(self, patches: Iterable[Path], outline: Outline) -> None:
        """Keep the latest patches for peers that lag, as long as they are well smaller than the weights."""
        for path in patches:
            with path.open("rb") as file:
                header = Reader(file).header
            self._forget(header.result)
            (self._patches / header.result).hardlink_to(path)
            self._bases[header.result] = header.base
        sizes = {result: (self._patches / result).stat().st_size for result in self._bases}
        for oldest in list(sizes):
            if len(sizes) > MAX_PATCHES or sum(sizes.values()) > outline.nbytes / 2:
                self._forget(oldest)
                del sizes[oldest]

    def route(self, held: Collection[str], digest: str) -> tuple[str, list[Path]] | None:
        """A base among `held`, and the patches that lead from it to the digest."""
        patches: list[Path] = []
        while digest in self._bases and len(patches) < MAX_PATCHES:
            patches.insert(0, self._patches / digest)
            if (digest := self._bases[digest]) in held:
                return digest, patches
        return None

    def _forget(self, result: str) -> None:
        if self._bases.pop(result, None):
            (self._patches / result).unlink()

    def evict(self, *, keep: Collection[str | None]) -> list[Path]:
        """Forget all other checkpoints at once, and return their folders, which are slow to remove.

        A transfer that has the weights open reads on undisturbed.
        """
        unwanted = [self.checkpoints.pop(digest) for digest in self.checkpoints.keys() - set(keep)]
        return [checkpoint.path.replace(self.scratch()) for checkpoint in unwanted]


def safetensors_header(outline: Outline) -> bytes:
    entries = {
        tensor.name: {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": (start, end)}
        for tensor, start, end in outline.placed()
    }
    header = msgspec.json.encode({"__metadata__": {"format": "pt"}, **entries})
    header += b" " * (-(8 + len(header)) % 64)
    return len(header).to_bytes(8, "little") + header
