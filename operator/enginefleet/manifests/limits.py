"""Refusing YAML that is too large, too deep or ambiguous, before anything is built from it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import BinaryIO

import yaml
from yaml.reader import ReaderError

from enginefleet.manifests.errors import ManifestError

MAX_BYTES = 1 << 20
MAX_DEPTH = 64
MAX_VALUES = 50_000
_NO_BREAK_SPACE = re.compile(rb"(:|^[ -]*)\xc2\xa0", re.MULTILINE)
"""Where a space belongs, as in text that was copied from a web page."""


@dataclass
class _Extent:
    """Of a value, with its aliases expanded."""

    anchor: str | None = None
    values: int = 1
    characters: int = 0
    depth: int = 0
    children: int = 0
    is_mapping: bool = False
    keys: set[str] = field(default_factory=set)


def read_limited(file: BinaryIO) -> bytes:
    content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise ManifestError(f"the file is over {MAX_BYTES >> 20} MiB")
    try:
        with explaining_yaml():
            _measure(content)
    except ManifestError as error:
        if pasted := _NO_BREAK_SPACE.search(content):
            line = content.count(b"\n", 0, pasted.end()) + 1
            raise ManifestError(
                f"{error}; line {line} has a no-break space, which YAML takes for text"
            ) from None
        raise
    return content


@contextmanager
def explaining_yaml() -> Iterator[None]:
    try:
        yield
    except ReaderError as error:
        where = f"{error.reason} at byte {error.position}"
        raise ManifestError(f"the file is neither UTF-8 nor UTF-16 with a byte-order mark: {where}") from None
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        cause = ", ".join(filter(None, [error.context, error.problem]))
        if "cannot start any token" in cause:  # libyaml does not say which character.
            cause = "YAML allows no tab as indentation, and no `, @ or % at the start of unquoted text"
        raise ManifestError(line + cause) from None
    except (ValueError, TypeError, LookupError, AttributeError):
        # PyYAML lets these through from its conversions, as of `!!int many`.
        raise ManifestError("a value does not fit its YAML tag, or a number is too long") from None


def _measure(content: bytes) -> None:
    """Works on events, because building nodes already recurses and merge keys already multiply."""
    whole = _Extent()
    parents, anchors = [whole], dict[str, _Extent]()
    for event in yaml.parse(content, yaml.CSafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            anchors.pop(event.anchor or "", None)
            parents.append(_Extent(event.anchor, is_mapping=isinstance(event, yaml.MappingStartEvent)))
            if len(parents) - 1 > MAX_DEPTH:
                raise _refusal(event, f"it is nested more than {MAX_DEPTH} levels deep")
            continue
        if isinstance(event, yaml.CollectionEndEvent):
            value = parents.pop()
            value.depth += 1
        elif isinstance(event, yaml.ScalarEvent):
            value = _Extent(event.anchor, characters=len(event.value))
            _note_key(parents[-1], event)
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchors:
                raise _refusal(event, "an alias has no anchor before it, or is inside its own")
            value = anchors[event.anchor]
        else:
            continue
        if value.anchor:
            anchors[value.anchor] = value
        _add(parents, value, event)


def _note_key(parent: _Extent, event: yaml.ScalarEvent) -> None:
    if parent.is_mapping and parent.children % 2 == 0:
        if event.value in parent.keys:
            raise _refusal(event, f"duplicate key {event.value}")
        parent.keys.add(event.value)


def _add(parents: list[_Extent], value: _Extent, event: yaml.Event) -> None:
    parent = parents[-1]
    parent.children += 1
    parent.values += value.values
    parent.characters += value.characters
    parent.depth = max(parent.depth, value.depth)
    if parent.values > MAX_VALUES:
        raise _refusal(event, f"with its aliases expanded, the file has over {MAX_VALUES:,} values")
    if parent.characters > MAX_BYTES:
        raise _refusal(event, f"with its aliases expanded, the file is over {MAX_BYTES >> 20} MiB")
    if len(parents) - 1 + value.depth > MAX_DEPTH:
        raise _refusal(event, f"with its aliases expanded, it is nested more than {MAX_DEPTH} levels deep")


def _refusal(event: yaml.Event, cause: str) -> ManifestError:
    return ManifestError(f"line {event.start_mark.line + 1}: {cause}" if event.start_mark else cause)
