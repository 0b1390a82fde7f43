"""A checkpoint without its numbers, and the digest that binds the two together."""

import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple, Self

import msgspec
import xxhash
from pydantic import AfterValidator, ConfigDict, Field, model_validator

from enginefleet.api.base import Model
from enginefleet.api.errors import IncompatibleCheckpointError
from enginefleet.api.fleet import Dtype

MAX_SIDE_BYTES = 128 << 20
"""Config, tokenizer and chat template together."""
MAX_OUTLINE_BYTES = 256 << 20
SIDE_FILE_PATTERN = r"^[\w-][\w.-]{0,200}\.(json|jinja|txt|model|tiktoken)$"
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

    @model_validator(mode="after")
    def _has_config(self) -> Self:
        if not isinstance(json.loads(self.files.get("config.json", b"null")), dict):
            raise ValueError("config.json is missing or is not a JSON object")
        return self

    @cached_property
    def config(self) -> dict[str, Any]:
        # Python's own parser, as in transformers: some configs hold Infinity.
        return dict(json.loads(self.files["config.json"]))

    @property
    def vocabulary(self) -> int:
        """The number of token ids, if the config says."""
        text = self.config.get("text_config") or self.config.get("llm_config") or {}
        return int(text.get("vocab_size") or self.config.get("vocab_size") or 2**31)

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

    def hasher(self) -> xxhash.xxh3_128:
        """Fed with the tensors' bytes, it gives the checkpoint's content digest."""
        shapes = [(tensor.name, tensor.dtype, tensor.shape) for tensor in self.tensors]
        return xxhash.xxh3_128(msgspec.msgpack.encode([self.files_digest, shapes]))

    def digest(self, data: Iterable[bytes | memoryview]) -> str:
        hasher = self.hasher()
        for piece in data:
            hasher.update(piece)
        return hasher.hexdigest()

    def for_publishing(self, served: Dtype) -> "Outline":
        """The outline of a version published on top of this one.

        Half-precision tensors take the served type, or a trainer's update would be rounded twice.
        """
        dtype = next((name for name, element in ELEMENTS.items() if element.torch_name == served), None)
        tensors = (
            tensor.replace(dtype=dtype) if dtype and tensor.dtype in ("F16", "BF16") else tensor
            for tensor in self.tensors
        )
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
