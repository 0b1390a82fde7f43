"""A checkpoint without its numbers, and the digest that binds the two together."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import xxhash
from pydantic import AfterValidator, ConfigDict, Field

from enginefleet.api.base import Model
from enginefleet.api.errors import IncompatibleCheckpointError

MAX_SIDE_BYTES = 128 << 20
"""Config, tokenizer and chat template together."""
SIDE_FILE_PATTERN = r"^[\w-][\w.-]{0,200}\.(json|jinja|txt|model|tiktoken)$"
BLOCK_ELEMENTS = 1 << 20
OUTPUT_HEAD = "lm_head.weight"


class Element(NamedTuple):
    size: int
    torch_name: str


ELEMENTS = {
    "BOOL": Element(1, "bool"),
    "U8": Element(1, "uint8"),
    "I8": Element(1, "int8"),
    "F8_E4M3": Element(1, "float8_e4m3fn"),
    "F8_E5M2": Element(1, "float8_e5m2"),
    "F8_E8M0": Element(1, "float8_e8m0fnu"),
    "I16": Element(2, "int16"),
    "U16": Element(2, "uint16"),
    "F16": Element(2, "float16"),
    "BF16": Element(2, "bfloat16"),
    "I32": Element(4, "int32"),
    "U32": Element(4, "uint32"),
    "F32": Element(4, "float32"),
    "I64": Element(8, "int64"),
    "U64": Element(8, "uint64"),
    "F64": Element(8, "float64"),
}
"""By their names in safetensors."""


def _known(dtype: str) -> str:
    if dtype not in ELEMENTS:
        raise ValueError(f"unknown dtype {dtype[:20]!r}")
    return dtype


class TensorSpec(Model):
    name: str
    dtype: Annotated[str, AfterValidator(_known)]
    shape: tuple[Annotated[int, Field(ge=0, lt=2**48)], ...] = Field(max_length=16)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ELEMENTS[self.dtype].size


class Block(NamedTuple):
    """A run of one tensor's elements: the unit of patches, and small enough to stay in a CPU's cache."""

    number: int
    tensor: TensorSpec
    first: int
    size: int
    """In elements, as is `first`."""
    start: int
    """In bytes, within the whole checkpoint."""

    @property
    def width(self) -> int:
        return ELEMENTS[self.tensor.dtype].size

    @property
    def nbytes(self) -> int:
        return self.size * self.width


def _storage_order(tensors: tuple[TensorSpec, ...]) -> tuple[TensorSpec, ...]:
    """Widest elements first, which aligns every tensor without padding; then by name."""
    if repeated := [name for name, count in Counter(tensor.name for tensor in tensors).items() if count > 1]:
        raise ValueError(f"tensor {repeated[0]} appears twice")
    return tuple(sorted(tensors, key=lambda tensor: (-ELEMENTS[tensor.dtype].size, tensor.name)))


class Outline(Model):
    """The side files, and the tensors in the order in which their bytes follow each other."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    format: Literal[1] = 1
    files: dict[Annotated[str, Field(pattern=SIDE_FILE_PATTERN)], bytes]
    tensors: Annotated[tuple[TensorSpec, ...], Field(min_length=1), AfterValidator(_storage_order)]

    @cached_property
    def config(self) -> dict[str, Any]:
        # Python's own parser, as in transformers: some configs hold Infinity.
        return dict(json.loads(self.files.get("config.json", b"{}")))

    @property
    def vocabulary(self) -> int:
        """The number of token ids, if the config says."""
        parts = self.config.get("text_config"), self.config.get("llm_config"), self.config
        sizes = (part.get("vocab_size") for part in parts if isinstance(part, dict))
        return next((size for size in sizes if isinstance(size, int) and size > 0), 2**31)

    @cached_property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    @cached_property
    def files_digest(self) -> str:
        return xxhash.xxh3_128_hexdigest(msgspec.msgpack.encode(sorted(self.files.items())))

    def placed(self) -> Iterator[tuple[TensorSpec, int, int]]:
        """Each tensor with the start and the end of its bytes."""
        start = 0
        for tensor in self.tensors:
            yield tensor, start, start + tensor.nbytes
            start += tensor.nbytes

    @cached_property
    def blocks(self) -> list[Block]:
        blocks: list[Block] = []
        for tensor, start, _ in self.placed():
            count, width = math.prod(tensor.shape), ELEMENTS[tensor.dtype].size
            for first in range(0, count, BLOCK_ELEMENTS):
                size = min(BLOCK_ELEMENTS, count - first)
                blocks.append(Block(len(blocks), tensor, first, size, start + first * width))
        return blocks

    def digest_of(self, block_hashes: Iterable[bytes]) -> str:
        """A hash of hashes, so that blocks can be hashed on many threads, and only when they change."""
        shapes = [(tensor.name, tensor.dtype, tensor.shape) for tensor in self.tensors]
        head = msgspec.msgpack.encode([self.files_digest, shapes])
        return xxhash.xxh3_128_hexdigest(b"".join([head, *block_hashes]))

    def digest(self, data: Iterable[bytes | memoryview]) -> str:
        hasher = Hasher(self)
        for piece in data:
            hasher.update(piece)
        return hasher.hexdigest()

    def for_publishing(self, served: str) -> "Outline":
        """The outline of a version published on top of this one.

        Half-precision tensors take the served type, or a trainer's update would be rounded twice. So do the
        matrices of a checkpoint that is all float32. Its vectors and routers stay: engines may keep those so.
        """
        dtype = next((name for name, element in ELEMENTS.items() if element.torch_name == served), None)
        all_wide = not any(tensor.dtype in ("F16", "BF16") for tensor in self.tensors)

        def follows(tensor: TensorSpec) -> bool:
            matrix = len(tensor.shape) > 1 and not re.search(r"\.gate\.|router|scale", tensor.name)
            return tensor.dtype in ("F16", "BF16") or (tensor.dtype == "F32" and all_wide and matrix)

        tensors = (each.replace(dtype=dtype) if dtype and follows(each) else each for each in self.tensors)
        return Outline(files=self.files, tensors=tuple(tensors))

    def check_follows(self, served: "Outline") -> None:
        """Refuse a checkpoint of another model than the one being served."""
        for key in ("architectures", "model_type"):
            if self.config.get(key) != served.config.get(key):
                raise IncompatibleCheckpointError(
                    f"another architecture: {key} is {self.config.get(key)}, "
                    f"but the fleet serves {served.config.get(key)}"
                )
        # Quantisation renames and repacks tensors; it is a setting, and the engine's start checks it.
        if self.config.get("quantization_config") != served.config.get("quantization_config"):
            return
        new, old = self._shapes(), served._shapes()
        lacking = [outline for outline, shapes in ((self, new), (served, old)) if OUTPUT_HEAD not in shapes]
        # A tied output head may be stored or left out. transformers omits the setting when it is the default.
        if lacking and lacking[0].config.get("tie_word_embeddings") is not False:
            new.pop(OUTPUT_HEAD, None)
            old.pop(OUTPUT_HEAD, None)
        for name in sorted(new.keys() | old.keys()):
            if new.get(name) != old.get(name):
                raise IncompatibleCheckpointError(
                    f"another architecture: tensor {name} is {new.get(name, 'missing')}, "
                    f"but in the served model it is {old.get(name, 'missing')}"
                )

    def _shapes(self) -> dict[str, list[int]]:
        # Old checkpoints store rotary frequencies, which engines compute for themselves.
        return {t.name: list(t.shape) for t in self.tensors if not t.name.endswith("rotary_emb.inv_freq")}


def block_hash(data: bytes | memoryview) -> bytes:
    return xxhash.xxh3_128_digest(data)


class Hasher:
    """Fed with the tensors' bytes, in pieces of any size, it gives the checkpoint's content digest."""

    def __init__(self, outline: Outline) -> None:
        self._outline = outline
        self._sizes = (block.nbytes for block in outline.blocks)
        self._left = next(self._sizes, 0)
        self._block = xxhash.xxh3_128()
        self._hashes: list[bytes] = []

    def update(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        while rest and self._left:
            part, rest = rest[: self._left], rest[self._left :]
            self._block.update(part)
            self._left -= len(part)
            if not self._left:
                self._hashes.append(self._block.digest())
                self._block.reset()
                self._left = next(self._sizes, 0)

    def hexdigest(self) -> str:
        return self._outline.digest_of(self._hashes)
