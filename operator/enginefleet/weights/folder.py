"""Reading a Hugging Face checkpoint folder, as users save it."""

import codecs
import json
import os
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from io import FileIO
from pathlib import Path

import msgspec
from pydantic import ValidationError

from enginefleet.api.base import describe
from enginefleet.api.errors import CorruptCheckpointError
from enginefleet.weights.changes import Values, new_buffer, raw
from enginefleet.weights.outline import MAX_SIDE_BYTES, SIDE_FILE_PATTERN, Block, Outline, TensorSpec

WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"

_MAX_HEADER_BYTES = 100_000_000  # The limit of the safetensors format.
_TRAINING_RECORDS = re.compile(r"trainer_state\.json|\w+_results\.json|.*\.index\.json")
_TOKENIZER = re.compile(r"tokenizer\.json|tekken\.json|vocab\.(json|txt)|.*\.(model|tiktoken)")


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


@dataclass(frozen=True)
class Folder:
    outline: Outline
    places: dict[str, tuple[Path, int]]
    """Each tensor's file, and its offset there."""

    def read(self, block: Block) -> Values:
        path, offset = self.places[block.tensor.name]
        with path.open("rb", buffering=0) as file:
            return read_values(file, offset + block.first * block.width, block, new_buffer(block.nbytes))

    def data(self) -> Iterator[memoryview]:
        """The tensors' bytes in the outline's order."""
        return (raw(self.read(block)) for block in self.outline.blocks)


def read_values(file: FileIO, offset: int, block: Block, buffer: Values) -> Values:
    values = buffer[: block.nbytes].view(f"<u{block.width}")
    if os.preadv(file.fileno(), [raw(values)], offset) != block.nbytes:
        raise CorruptCheckpointError(f"{Path(str(file.name)).name} was cut short while it was being read")
    return values


def side_files(names: Collection[str]) -> list[str]:
    """Config, tokenizer and chat template. Code and pickles are never taken."""
    return sorted(n for n in names if re.match(SIDE_FILE_PATTERN, n) and not _TRAINING_RECORDS.fullmatch(n))


def weight_files(names: Collection[str], folder: Path) -> list[str]:
    """Which of a checkpoint's files hold its weights. The index, if it has one, must be in `folder`."""
    if INDEX_FILE in names:
        shards = sorted(set(_read_index(folder).values()))
        if WEIGHTS_FILE in names and shards != [WEIGHTS_FILE]:
            raise CorruptCheckpointError(f"it has both {WEIGHTS_FILE} and {INDEX_FILE}; remove the stale one")
        if missing := [shard for shard in shards if shard not in names]:
            raise CorruptCheckpointError(f"{INDEX_FILE} names {missing[0]}, which is not in the folder")
        return shards
    if WEIGHTS_FILE in names:
        return [WEIGHTS_FILE]
    if ADAPTER_CONFIG in names:
        raise CorruptCheckpointError("it is a LoRA adapter, not a whole model")
    if any(name.endswith(".safetensors") for name in names):
        raise CorruptCheckpointError(f"it has neither {WEIGHTS_FILE} nor {INDEX_FILE}")
    if any(name.endswith((".bin", ".pt", ".pth")) for name in names):
        raise CorruptCheckpointError("it has no safetensors files, and pickled weights are never loaded")
    raise CorruptCheckpointError("it has no safetensors files")


def file_names(folder: Path) -> set[str]:
    return {path.name for path in folder.iterdir() if path.is_file()}


def read_folder(folder: Path) -> Folder:
    names = file_names(folder)
    shards = weight_files(names, folder)
    found = gather([folder / shard for shard in shards], read_side_files(folder, names))
    if INDEX_FILE in names and (missing := _read_index(folder).keys() - found.places.keys()):
        raise CorruptCheckpointError(f"{INDEX_FILE} names tensor {min(missing)}, which no shard holds")
    return found


def read_file(path: Path) -> Folder:
    """A lone safetensors file, as a checkpoint without side files."""
    return gather([path], {})


def check_side_names(names: Collection[str]) -> None:
    if "config.json" not in names:
        raise CorruptCheckpointError("config.json is missing")
    if not any(map(_TOKENIZER.fullmatch, names)):
        raise CorruptCheckpointError("it has no tokenizer; save the tokenizer into the same folder")


def check_servable(outline: Outline) -> None:
    check_side_names(outline.files)
    if not isinstance(json.loads(outline.files["config.json"]), dict):
        raise CorruptCheckpointError("config.json is not a JSON object")


def gather(shards: list[Path], files: dict[str, bytes]) -> Folder:
    found = [(tensor, shard, offset) for shard in shards for tensor, offset in read_header(shard)]
    try:
        outline = Outline(files=files, tensors=tuple(tensor for tensor, _, _ in found))
    except ValidationError as error:
        raise CorruptCheckpointError(describe(error)) from None
    return Folder(outline, {tensor.name: (shard, offset) for tensor, shard, offset in found})


def read_header(path: Path) -> list[tuple[TensorSpec, int]]:
    """The tensors of a safetensors file with their offsets in it, if they fill the file exactly."""
    size = path.stat().st_size
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > min(size - 8, _MAX_HEADER_BYTES):
            raise CorruptCheckpointError(f"{path.name} is not a safetensors file, or its header is cut short")
        header = file.read(length)
    return parse_header(path.name, header, size)


def parse_header(file: str, header: bytes, size: int | None = None) -> list[tuple[TensorSpec, int]]:
    length = len(header)
    try:
        fields = msgspec.json.decode(header, type=dict[str, msgspec.Raw])
        fields.pop("__metadata__", None)
        entries = [(name, msgspec.json.decode(entry, type=_Entry)) for name, entry in fields.items()]
        entries.sort(key=lambda pair: pair[1].data_offsets)
        tensors = [TensorSpec(name=name, dtype=entry.dtype, shape=entry.shape) for name, entry in entries]
    except (ValueError, RecursionError) as error:
        cause = describe(error) if isinstance(error, ValidationError) else error
        raise CorruptCheckpointError(f"{file} has a damaged header: {cause}") from None
    found, end = [], 0
    for tensor, (_, entry) in zip(tensors, entries, strict=True):
        if entry.data_offsets != (end, end + tensor.nbytes):
            raise CorruptCheckpointError(f"{file}: the offsets of {tensor.name} do not fit its shape")
        found.append((tensor, 8 + length + end))
        end += tensor.nbytes
    if size not in (None, 8 + length + end):
        raise CorruptCheckpointError(f"{file} has {size} bytes, but its header says {8 + length + end}")
    return found


def _read_index(folder: Path) -> dict[str, str]:
    if (folder / INDEX_FILE).stat().st_size > _MAX_HEADER_BYTES:
        raise CorruptCheckpointError(f"{INDEX_FILE} is over {_MAX_HEADER_BYTES} bytes")
    try:
        return msgspec.json.decode((folder / INDEX_FILE).read_text("utf-8-sig"), type=_Index).weight_map
    except (ValueError, RecursionError) as error:
        raise CorruptCheckpointError(f"{INDEX_FILE} is damaged: {error}") from None


def read_side_files(folder: Path, names: Collection[str]) -> dict[str, bytes]:
    paths = [folder / name for name in side_files(names)]
    if sum(path.stat().st_size for path in paths) > MAX_SIDE_BYTES:
        raise CorruptCheckpointError(f"its config and tokenizer files are over {MAX_SIDE_BYTES >> 20} MiB")
    # transformers fails on a byte-order mark in JSON, and would put one from a template into every prompt.
    files = {path.name: path.read_bytes().removeprefix(codecs.BOM_UTF8) for path in paths}
    for name, content in files.items():
        try:
            if name.endswith(".json"):
                json.loads(content)
        except (ValueError, RecursionError) as error:
            raise CorruptCheckpointError(f"{name} is not valid JSON: {error}") from None
    return files
