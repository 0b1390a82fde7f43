"""A checkpoint in a store: whole, or as an earlier one with patches on top."""

import os
import shutil
import threading
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

from enginefleet.api.errors import CorruptCheckpointError, CorruptPatchError, FleetError, WrongBaseError
from enginefleet.weights.changes import Values, new_buffer, raw
from enginefleet.weights.edits import MAGIC, Edits, EditsReader, EditsWriter
from enginefleet.weights.folder import WEIGHTS_FILE, read_file, read_side_files, read_values
from enginefleet.weights.outline import BLOCK_ELEMENTS, Block, Outline, block_hash
from enginefleet.weights.patch import Reader

FOLD_DEPTH = 2
"""Each patch on top of a checkpoint slows the next update a little, and folding them rewrites it whole."""
EDITS_FILE = "edits"


class Checkpoint:
    """A folder with the side files, one safetensors file and any number of patches, or edits in their place.

    Checkpoints share files by hard links, and no file is ever changed. So one can be folded or removed at any
    time: a reader that has begun keeps the files that it opened. All methods block.
    """

    def __init__(self, path: Path, outline: Outline, digest: str, depth: int = 0) -> None:
        self.path = path
        self.outline = outline
        self.digest = digest
        self.depth = depth
        """The number of patches. Only with none is the folder one that engines can load."""
        self.edits: tuple[str, Edits | None] | None = None
        """What a swap from the checkpoint with that digest has to write, once it is known."""
        self._files = threading.Lock()
        self._folding = threading.Lock()
        self._editing = threading.Lock()

    @classmethod
    def reopen(cls, path: Path) -> Self:
        """Raises unless the folder's content has the digest that is its name."""
        whole = (path / WEIGHTS_FILE).exists()
        depth = 0 if whole else len(list(path.glob("*.patch")))
        tensors = read_file(path / _names(depth)[0]).outline.tensors
        files = read_side_files(path, [each.name for each in path.iterdir()])
        checkpoint = cls(path, Outline(files=files, tensors=tensors), path.name, depth)
        if not checkpoint.is_intact():
            raise CorruptCheckpointError("its content does not match its name")
        return checkpoint

    def is_intact(self) -> bool:
        with suppress(OSError, FleetError):
            return self.read_digest() == self.digest
        return False

    def read_digest(self) -> str:
        return self.outline.digest_of(block_hash(raw(values)) for _, values in self.values())

    def values(self, first: int = 0) -> Generator[tuple[Block, Values]]:
        """Each block's elements, from block number `first` on. Each array is good until the next comes."""
        with ExitStack() as stack:
            with self._files:
                names = _names(self.depth)
                weights = stack.enter_context((self.path / names[0]).open("rb", buffering=0))
                patches = [stack.enter_context((self.path / name).open("rb")) for name in names[1:]]
            readers = [(EditsReader if file.peek().startswith(MAGIC) else Reader)(file) for file in patches]
            start = os.fstat(weights.fileno()).st_size - self.outline.nbytes
            buffer = new_buffer(8 * BLOCK_ELEMENTS)
            for block in self.outline.blocks:
                if block.number < first:
                    for reader in readers:
                        reader.skip(block)
                    continue
                values = read_values(weights, start + block.start, block, buffer)
                for reader in readers:
                    reader.apply(block, values)
                yield block, values

    def data(self) -> Iterator[bytes]:
        return (values.tobytes() for _, values in self.values())

    def stack(self, patches: Sequence[Path], folder: Path, digest: str) -> "Checkpoint":
        """Put this checkpoint with more patches into `folder`, and read none of them."""
        with self._files:
            depth = self.depth + len(patches)
            sources = [*(self.path / name for name in _names(self.depth)), *patches]
            for source, name in zip(sources, _names(depth), strict=True):
                (folder / name).hardlink_to(source)
            for name in self.outline.files:
                (folder / name).hardlink_to(self.path / name)
        return Checkpoint(folder, self.outline, digest, depth)

    def derive(self, patches: Sequence[Path], folder: Path, digest: str, *, edits: bool) -> "Checkpoint":
        """`stack`, if the patches do lead to `digest`."""
        derived = self.stack(patches, folder, digest)
        writer = EditsWriter(folder / EDITS_FILE, self.outline) if edits and len(patches) == 1 else None
        hashes = []
        with ExitStack() as stack:
            readers = [Reader(stack.enter_context(path.open("rb"))) for path in patches]
            if readers[0].header.base != self.digest:
                raise WrongBaseError(
                    f"the patch was made from digest {readers[0].header.base}, not {self.digest}"
                )
            for block, values in self.values():
                for change in filter(None, (reader.change(block) for reader in readers)):
                    old, new = change.apply(values)
                    if writer:
                        writer.add(block, change.positions, old, new)
                hashes.append(block_hash(raw(values)))
            for reader in readers:
                reader.finish()
        if (found := self.outline.digest_of(hashes)) != digest:
            raise CorruptPatchError(f"the patch leads to digest {found}, not {digest}")
        derived.edits = (self.digest, writer.finish()) if writer else None
        return derived

    def edits_from(self, base: "Checkpoint") -> Edits | None:
        """None if there are too many to swap. The two must have the same tensors."""
        with self._editing:
            if self.edits is None or self.edits[0] != base.digest:
                self.edits, writer = None, EditsWriter(self.path / EDITS_FILE, self.outline)
                for (block, old), (_, new) in zip(base.values(), self.values(), strict=True):
                    writer.compare(block, old, new)
                    if writer.overflowed:
                        break
                self.edits = base.digest, writer.finish()
            edits = self.edits[1]
            return edits.replace(file=self.path / EDITS_FILE) if edits else None

    def fold(self) -> None:
        """Write the weights out whole, and let go of the patches."""
        with self._folding:
            if not self.depth:
                return
            names, folding = _names(self.depth), self.path / "folding"
            try:
                with (self.path / names[0]).open("rb") as anchor, folding.open("wb") as file:
                    file.write(anchor.read(os.fstat(anchor.fileno()).st_size - self.outline.nbytes))
                    hashes = []
                    for _, values in self.values():
                        hashes.append(block_hash(raw(values)))
                        file.write(raw(values))
                    if self.outline.digest_of(hashes) != self.digest:
                        raise CorruptCheckpointError(f"the files of {self.digest} have been damaged on disk")
                with self._files:
                    folding.replace(self.path / WEIGHTS_FILE)
                    self.depth = 0
                    for name in names:
                        (self.path / name).unlink()
            finally:
                folding.unlink(missing_ok=True)

    def link_into(self, folder: Path) -> None:
        """Make `folder` a second name for the checkpoint, which engines load and which outlasts eviction."""
        self.fold()
        shutil.copytree(
            self.path, folder, copy_function=os.link, dirs_exist_ok=True, ignore=lambda *_: [EDITS_FILE]
        )


def _names(depth: int) -> list[str]:
    """The weights, then the patches in order. Under patches the weights have a name that no engine loads."""
    return ["anchor", *(f"{number}.patch" for number in range(1, depth + 1))] if depth else [WEIGHTS_FILE]
