"""Which engines have seen the beginning of a prompt. It works on a request's bytes, and tokenises nothing."""

from collections.abc import Hashable, Iterator

from xxhash import xxh3_64_intdigest

_CUTS = [int(128 * 1.25**power) for power in range(57)]
"""The lengths at which prompts are compared. A match is thus found to four fifths of its length at least."""
_REMEMBERED = 1 << 16
_MAX_HOLDERS = 32


class Prefixes[E: Hashable]:
    def __init__(self) -> None:
        self._recent: dict[int, tuple[E, ...]] = {}
        self._older: dict[int, tuple[E, ...]] = {}

    def longest(self, keys: list[tuple[int, int]]) -> tuple[int, tuple[E, ...]]:
        """The length of the longest known prefix, and the engines that have had it."""
        for length, key in reversed(keys):
            if holders := self._recent.get(key) or self._older.get(key):
                return length, holders
        return 0, ()

    def remember(self, keys: list[tuple[int, int]], engine: E) -> None:
        recent = self._recent
        for _, key in reversed(keys):
            holders = recent.get(key, ())
            if engine in holders:
                break  # So it holds the shorter ones too.
            recent[key] = (engine, *holders[: _MAX_HOLDERS - 1])
        if len(recent) > _REMEMBERED:
            self._recent, self._older = {}, recent


def keys_of(prompt: memoryview) -> list[tuple[int, int]]:
    """Lengths and hashes of the prompt's prefixes, the shortest first. Each byte is hashed once."""
    keys, start, key = [], 0, 0
    for end in _ends(len(prompt)):
        key = xxh3_64_intdigest(prompt[start:end], key)
        keys.append((end, key))
        start = end
    return keys


def _ends(length: int) -> Iterator[int]:
    for cut in _CUTS:
        if cut >= length:
            break
        yield cut
    if length >= _CUTS[0]:
        yield length
