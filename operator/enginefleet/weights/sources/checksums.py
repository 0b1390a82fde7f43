"""Comparing files with the checksums that a store or a writer gives for them."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal, NamedTuple

from enginefleet.api.errors import CorruptCheckpointError
from enginefleet.weights.folder import side_files
from enginefleet.weights.sources.origin import Origin

SUMS_FILE = "SHA256SUMS"

_MAX_SUMS_BYTES = 16 << 20
_LINE = re.compile(r"^([0-9a-fA-F]{64}) [ *]?(?:\./)?(.*\S)", re.MULTILINE)


class Checksum(NamedTuple):
    algorithm: Literal["md5", "sha1", "sha256"]
    value: str
    prefix: bytes = b""
    """Hashed before the content, as git does."""


def mismatches(folder: Path, checksums: Mapping[str, Checksum]) -> list[str]:
    def differs(name: str) -> bool:
        algorithm, value, prefix = checksums[name]
        hasher = hashlib.new(algorithm, prefix, usedforsecurity=False)
        with (folder / name).open("rb") as file:
            return hashlib.file_digest(file, lambda: hasher).hexdigest() != value.lower()

    with ThreadPoolExecutor(8) as pool:
        return [name for name, wrong in zip(checksums, pool.map(differs, checksums), strict=True) if wrong]


def check_sums(origin: Origin, folder: Path, names: Sequence[str]) -> None:
    """Against the output of `sha256sum`. Nothing else can prove that files belong to one save."""
    with (folder / SUMS_FILE).open(encoding="utf-8-sig", errors="replace") as file:
        sums = {name: Checksum("sha256", value) for value, name in _LINE.findall(file.read(_MAX_SUMS_BYTES))}
    if unlisted := [name for name in names if name not in sums]:
        raise CorruptCheckpointError(f"{SUMS_FILE} has no line for {unlisted[0]}, as sha256sum writes one")
    # A file that has not arrived yet may be one that a checkpoint can do without, such as its chat template.
    present = origin.entries()
    if missing := [name for name in side_files(sums) if name not in present]:
        raise CorruptCheckpointError(f"{SUMS_FILE} names {missing[0]}, which is not in the folder")
    if wrong := mismatches(folder, {name: sums[name] for name in names}):
        for name in wrong:
            origin.discard(name)
        raise CorruptCheckpointError(f"{wrong[0]} does not match {SUMS_FILE}")
