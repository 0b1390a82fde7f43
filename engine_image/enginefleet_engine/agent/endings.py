"""Where a sample ends, and what its text is. Pure, and the same whatever the engine."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from enginefleet_engine.drivers.lexicon import Lexicon

BROKEN = "\ufffd"
"""What the first bytes of a character decode to."""
_AT_ONCE = 32


@dataclass(frozen=True)
class Endings:
    lexicon: Lexicon
    prompt: Sequence[int]
    ids: frozenset[int] = frozenset()
    runs: Sequence[list[int]] = ()
    words: Sequence[str] = ()
    min_tokens: int = 0

    @cached_property
    def _reach(self) -> int:
        """No word lies across more tokens. Special ones have no text, and a few may lie between."""
        return max(len(word.encode()) for word in self.words) + 8

    def find(self, tokens: list[int], known: int) -> int | None:
        """The length at which these end, given that the first `known` of them did not."""
        for first in range(max(known, self.min_tokens), len(tokens), _AT_ONCE):
            last = min(first + _AT_ONCE, len(tokens))
            start = max(first - self._reach, 0) if self.words else 0
            has_word = self.words and self._has_word(self.decode(tokens, start, last))
            if has_word or self.runs or not self.ids.isdisjoint(tokens[first:last]):
                for end in range(first + 1, last + 1):
                    if self._ending_run(tokens, end) or (
                        has_word and self._cut(tokens, start, end) is not None
                    ):
                        return end
        return None

    def text(self, tokens: list[int], *, has_stopped: bool) -> str:
        end = len(tokens)
        if has_stopped and self.words and (cut := self._cut(tokens, 0, end)) is not None:
            return cut
        return self.decode(tokens, 0, end - (self._ending_run(tokens, end) if has_stopped else 0))

    def _ending_run(self, tokens: list[int], end: int) -> int:
        """The length of the longest run that ends there."""
        found = (len(run) for run in self.runs if tokens[max(end - len(run), 0) : end] == run)
        return max(found, default=int(end > 0 and tokens[end - 1] in self.ids))

    def _has_word(self, text: str) -> bool:
        return any(word in text for word in self.words)

    def _cut(self, tokens: list[int], start: int, end: int) -> str | None:
        """The text before a word that the last token completes."""
        old, text = len(self.decode(tokens, start, end - 1).rstrip(BROKEN)), self.decode(tokens, start, end)
        places = ((text.find(word, max(old - len(word) + 1, 0)), len(word)) for word in self.words)
        found = [(place + length, place) for place, length in places if place >= 0]
        return text[: min(found)[1]] if found else None

    def decode(self, tokens: list[int], start: int, end: int) -> str:
        return self.lexicon.decode(tokens[start:end], tokens[max(start - 8, 0) : start] or self.prompt)
