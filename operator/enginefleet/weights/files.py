"""`enginefleet weights diff` and `apply`: patches between safetensors files or checkpoint folders."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from enginefleet.api import errors
from enginefleet.weights import folder as folders
from enginefleet.weights.changes import Change, Values, differing, pick, raw
from enginefleet.weights.folder import INDEX_FILE, WEIGHTS_FILE, Folder
from enginefleet.weights.outline import Block, Hasher, Outline
from enginefleet.weights.patch import Frames, Header, Reader
from enginefleet.weights.store import safetensors_header


class Summary(NamedTuple):
    changed: int
    elements: int
    patch_bytes: int


def diff(old: Path, new: Path, output: Path) -> Summary:
    base, result = _open(old), _open(new)
    if old.is_dir() != new.is_dir():
        raise errors.InvalidRequestError("OLD and NEW must both be files or both be folders")
    before, after = base.outline, result.outline
    read_base, hasher = _base_reader(base), Hasher(after)
    # With the same tensors, the base's digest comes from the same pass.
    base_hasher = Hasher(before) if before.tensors == after.tensors else None
    with _replacing(output, inputs=(old, new)) as temporary, closing(Frames()) as frames:
        for block in after.blocks:
            previous, values = read_base(block), result.read(block)
            hasher.update(raw(values))
            if base_hasher:
                base_hasher.update(raw(previous))
            positions = differing(previous, values)
            frames.add(block, Change(positions, pick(values, positions) - pick(previous, positions)))
            frames.spool()
        frames.spool(whole=True)
        names = sorted(before.files.keys() | after.files.keys())
        index = new / INDEX_FILE
        header = Header(
            base=base_hasher.hexdigest() if base_hasher else before.digest(base.data()),
            result=hasher.hexdigest(),
            files={
                name: after.files.get(name)
                for name in names
                if before.files.get(name) != after.files.get(name)
            },
            tensors=None if base_hasher else after.tensors,
            packaging=_packaging(result, lone=new.is_file()),
            index=index.read_bytes() if index.is_file() else None,
        )
        with temporary.open("wb") as file:
            file.writelines(frames.patch(header))
        return Summary(frames.changed, sum(block.size for block in after.blocks), temporary.stat().st_size)


def apply(old: Path, patch: Path, output: Path) -> None:
    base = _open(old)
    with patch.open("rb") as file, _replacing(output, inputs=(old, patch)) as temporary:
        reader = Reader(file)
        header = reader.header
        if (found := base.outline.digest(base.data())) != header.base:
            raise errors.WrongBaseError(
                f"the patch was made from digest {header.base}, but {old} has {found}"
            )
        outline = header.outline(base.outline)
        if outline.nbytes > (free := shutil.disk_usage(temporary.parent).free):
            raise errors.DiskFullError(f"the result needs {outline.nbytes} bytes, and {free} are free")
        places = _lay_out(header, outline, temporary, lone=old.is_file())
        read_base, hasher = _base_reader(base), Hasher(outline)
        for block in outline.blocks:
            values = read_base(block)
            reader.apply(block, values)
            hasher.update(raw(values))
            path, offset = places[block.tensor.name]
            with path.open("r+b") as shard:
                shard.seek(offset + block.first * block.width)
                shard.write(raw(values))
        reader.finish()
        if hasher.hexdigest() != header.result:
            raise errors.CorruptPatchError(
                f"the patch leads to digest {hasher.hexdigest()}, not {header.result}"
            )


def _open(path: Path) -> Folder:
    try:
        return folders.read_folder(path) if path.is_dir() else folders.read_file(path)
    except errors.CorruptCheckpointError as error:
        raise errors.CorruptCheckpointError(f"{path}: {error}") from None


def _base_reader(base: Folder) -> Callable[[Block], Values]:
    known = set(base.outline.tensors)
    return lambda block: (
        base.read(block) if block.tensor in known else np.zeros(block.size, f"<u{block.width}")
    )


def _packaging(result: Folder, *, lone: bool) -> dict[str, bytes]:
    headers = {}
    for path in sorted({path for path, _ in result.places.values()}):
        with path.open("rb") as file:
            headers[WEIGHTS_FILE if lone else path.name] = file.read(int.from_bytes(file.read(8), "little"))
    return headers


def _lay_out(header: Header, outline: Outline, output: Path, *, lone: bool) -> dict[str, tuple[Path, int]]:
    """Write all but the tensors' bytes, and return where each tensor goes."""
    packaging = header.packaging or {WEIGHTS_FILE: safetensors_header(outline)[8:]}
    if lone and (len(packaging) > 1 or outline.files):
        raise errors.InvalidRequestError("the patch leads to a folder, so OLD must be a folder too")
    placed = [(name, *each) for name, text in packaging.items() for each in folders.parse_header(name, text)]
    if sorted((tensor for _, tensor, _ in placed), key=str) != sorted(outline.tensors, key=str):
        raise errors.CorruptPatchError("the patch's header is damaged: its files do not hold its tensors")
    if not lone:
        output.mkdir()
        for name, content in (outline.files | ({INDEX_FILE: header.index} if header.index else {})).items():
            (output / name).write_bytes(content)
    paths = {name: output if lone else output / name for name in packaging}
    for name, text in packaging.items():
        paths[name].write_bytes(len(text).to_bytes(8, "little") + text)
    return {tensor.name: (paths[name], offset) for name, tensor, offset in placed}


@contextmanager
def _replacing(output: Path, *, inputs: tuple[Path, ...]) -> Iterator[Path]:
    """A path to build the output at. It takes the output's place only when it is whole."""
    if output.exists() and any(map(output.samefile, inputs)):
        raise errors.InvalidRequestError(f"{output} is an input; choose another output")
    if output.is_dir() and any(output.iterdir()):
        raise errors.InvalidRequestError(f"{output} is a folder that is not empty; choose another output")
    with tempfile.TemporaryDirectory(prefix=".enginefleet-", dir=output.parent) as scratch:
        yield Path(scratch) / "output"
        (Path(scratch) / "output").replace(output)
