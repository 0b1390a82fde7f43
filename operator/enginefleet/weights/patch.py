"""A patch: the lossless difference between two checkpoints. docs/patch-format.md describes the bytes."""

import errno
import os
import struct
import tempfile
import threading
from collections.abc import Iterator
from itertools import chain
from typing import IO, Annotated

import numpy as np
import xxhash
from pydantic import ConfigDict, Field, ValidationError

from enginefleet.api.base import Model, describe
from enginefleet.api.errors import CorruptPatchError
from enginefleet.api.revision import Digest
from enginefleet.weights import changes
from enginefleet.weights.changes import Change, Values
from enginefleet.weights.outline import SIDE_FILE_PATTERN, Block, Outline, TensorSpec
from enginefleet.weights.packing import MAX_HEADER_BYTES, pack, unpack

MAGIC, FORMAT = b"EFPATCH", 1

_START = struct.Struct("<7sBI")
_FRAME = struct.Struct("<III")
_END = 0xFFFFFFFF
_CHECKSUM_BYTES = 16
_ENCODED_AT_ONCE = 1 << 16


class Header(Model):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    base: Digest
    result: Digest
    files: dict[Annotated[str, Field(pattern=SIDE_FILE_PATTERN)], bytes | None] = Field(default_factory=dict)
    """Side files that change; None removes one."""
    tensors: tuple[TensorSpec, ...] | None = None
    """The result's tensors, if they are not the base's. Those that the base lacks start as zeros."""
    packaging: dict[Annotated[str, Field(pattern=r"^[\w-][\w.-]{0,200}\.safetensors$")], bytes] = Field(
        default_factory=dict
    )
    """The safetensors header of each of the result's files, so that they can be written byte for byte."""
    index: bytes | None = None

    def outline(self, base: Outline) -> Outline:
        if not self.files and self.tensors is None:
            return base
        files = {name: content for name, content in (base.files | self.files).items() if content is not None}
        try:
            return Outline(files=files, tensors=base.tensors if self.tensors is None else self.tensors)
        except ValidationError as error:
            raise CorruptPatchError(f"the patch's header is damaged: {describe(error)}") from None


class Frames:
    """A patch being made. Blocks may come in any order and from any thread; they wait in a temporary file."""

    def __init__(self) -> None:
        self.changed = 0
        self._spool = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (it lives as long as this object)
        self._frames: dict[int, tuple[int, int, int]] = {}
        self._waiting: list[tuple[Block, Change]] = []
        self._lock = threading.Lock()
        self._end = self._waiting_size = 0

    def close(self) -> None:
        self._spool.close()

    def add(self, block: Block, change: Change) -> None:
        """Keep a change that begins in this block. It is encoded by a later `spool`."""
        if len(change.steps):
            with self._lock:
                self._waiting.append((block, change))
                self._waiting_size += len(change.steps)

    def spool(self, *, whole: bool = False) -> None:
        """Encode what waits, if it is much or the patch is whole. After an error it waits on."""
        with self._lock:
            if not whole and self._waiting_size < _ENCODED_AT_ONCE:
                return
            taken, self._waiting, self._waiting_size = self._waiting, [], 0
        try:
            frames = changes.encode(taken)
            data = b"".join(frame.payload for frame in frames)
            changed = sum(int(np.count_nonzero(change.steps)) for _, change in taken)
            with self._lock:
                if os.pwrite(self._spool.fileno(), data, self._end) != len(data):
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                for number, count, payload in frames:
                    self._frames[number] = count, self._end, len(payload)
                    self._end += len(payload)
                self.changed += changed
        except BaseException:
            for block, change in taken:
                self.add(block, change)
            raise

    def changes(self, outline: Outline) -> Iterator[tuple[Block, Change]]:
        for number, count, payload in self._in_order():
            yield outline.blocks[number], changes.decode(payload, count, outline.blocks[number])
        yield from self._waiting

    def size(self, header: Header) -> int:
        return len(_start(header)) + self._end + _FRAME.size * (len(self._frames) + 1) + _CHECKSUM_BYTES

    def patch(self, header: Header) -> Iterator[bytes]:
        checksum = xxhash.xxh3_128()
        frames = (
            _FRAME.pack(number, count, len(payload)) + payload for number, count, payload in self._in_order()
        )
        for piece in chain([_start(header)], frames, [_FRAME.pack(_END, 0, _CHECKSUM_BYTES)]):
            checksum.update(piece)
            yield piece
        yield checksum.digest()

    def _in_order(self) -> Iterator[tuple[int, int, bytes]]:
        for number, (count, offset, length) in sorted(self._frames.items()):
            yield number, count, os.pread(self._spool.fileno(), length, offset)


def _start(header: Header) -> bytes:
    packed = pack(header)
    return _START.pack(MAGIC, FORMAT, len(packed)) + packed


class Reader:
    """Reads a patch once, from front to back."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._checksum = xxhash.xxh3_128()
        magic, version, length = _START.unpack(self._read(_START.size))
        if magic != MAGIC:
            raise CorruptPatchError("this is not an enginefleet patch")
        if version != FORMAT:
            raise CorruptPatchError(f"the patch has format {version}, and this release reads format {FORMAT}")
        if length > MAX_HEADER_BYTES:
            raise CorruptPatchError(f"the patch's header claims {length} bytes")
        try:
            self.header = unpack(self._read(length), Header)
        except ValueError as error:
            raise CorruptPatchError(f"the patch's header is damaged: {error}") from None
        self._next: tuple[int, int, int] = _FRAME.unpack(self._read(_FRAME.size))

    def change(self, block: Block) -> Change | None:
        """The block's change, if it has one. Every block has to be asked for or skipped, in order."""
        frame = self._take(block)
        return changes.decode(*frame, block) if frame else None

    def apply(self, block: Block, values: Values) -> None:
        if change := self.change(block):
            change.apply(values)

    def skip(self, block: Block) -> None:
        self._take(block)

    def finish(self) -> None:
        if self._next != (_END, 0, _CHECKSUM_BYTES):
            raise CorruptPatchError(f"the patch is damaged: block {self._next[0]} is unknown or out of order")
        if self._checksum.digest() != self._read(_CHECKSUM_BYTES) or self._file.read(1):
            raise CorruptPatchError("the patch is damaged: its checksum does not match")

    def _take(self, block: Block) -> tuple[bytes, int] | None:
        number, count, length = self._next
        if number != block.number:
            return None
        if not 0 < count <= block.size or length > 4 * block.nbytes + 1024:
            raise CorruptPatchError(f"the patch claims more of tensor {block.tensor.name} than there is")
        payload = self._read(length)
        self._next = _FRAME.unpack(self._read(_FRAME.size))
        return payload, count

    def _read(self, length: int) -> bytes:
        if len(data := self._file.read(length)) != length:
            raise CorruptPatchError("the patch is cut short")
        self._checksum.update(data)
        return data
