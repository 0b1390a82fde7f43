"""NeMo's and Triton's word lists: the stop words or bad words of each prompt in a batch."""

import csv
import io
import logging
import operator
from collections.abc import Awaitable, Callable, Iterable, Sequence
from itertools import accumulate, chain, pairwise
from typing import TYPE_CHECKING, Any

from enginefleet.api.errors import InvalidRequestError
from enginefleet.client.options import PerPrompt, Words, plain

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

log = logging.getLogger(__name__)

type Rows = Sequence[str | bytes | Sequence[str | bytes]] | NDArray[Any]

_LEAD = "\n"
"""Some tokenizers give a text's first word other ids than it has further on."""


def word_lists(rows: Rows) -> PerPrompt[Words]:
    """From lines of CSV, one or several a prompt, or from an array of [batch, 2, width] ids and ends."""
    listed = plain(rows)
    if not isinstance(listed, list | tuple):
        raise InvalidRequestError("word lists need a row for each prompt")
    return PerPrompt(map(_row, listed))


async def word_array(
    lists: PerPrompt[Words], encode: Callable[[list[str]], Awaitable[list[list[int]]]]
) -> "NDArray[np.int32]":
    import numpy as np

    texts = list(dict.fromkeys(word for row in lists.values for word in row if isinstance(word, str)))
    lead, *encoded = await encode([_LEAD, *chain.from_iterable((_LEAD + text, text) for text in texts)])
    known = {}
    for text, led, alone in zip(texts, encoded[::2], encoded[1::2], strict=True):
        if led[: len(lead)] != lead:
            log.warning(
                "%r is encoded as at the start of a text, since it merges with what precedes it", text
            )
        known[text] = led[len(lead) :] if led[: len(lead)] == lead else alone
    rows = [[known[word] if isinstance(word, str) else word for word in row] for row in lists.values]
    array = np.zeros((len(rows), 2, max([1, *(sum(map(len, row)) for row in rows)])), np.int32)
    array[:, 1] = -1
    for (ids, ends), row in zip(array, rows, strict=True):
        ids[: sum(map(len, row))] = list(chain.from_iterable(row))
        ends[: len(row)] = list(accumulate(map(len, row)))
    return array


def _row(row: Any) -> Words:
    lines: Any = [row] if isinstance(row, str | bytes) else row
    try:
        if all(isinstance(line, str | bytes) for line in lines):
            return [word for line in lines for word in _words(line) if word]
        ids, ends = ([operator.index(number) for number in line] for line in lines)
        bounds = [0, *(end for end in ends if end != -1)]
        if bounds != sorted(bounds) or bounds[-1] > len(ids):
            raise ValueError("its ends must rise, and lie within its ids")
        return [ids[start:end] for start, end in pairwise(bounds) if start < end]
    except (ValueError, TypeError, csv.Error) as error:
        raise InvalidRequestError(f"a row of word lists is neither CSV nor ids and ends: {error}") from error


def _words(line: str | bytes) -> Iterable[str]:
    text = line.decode() if isinstance(line, bytes) else line
    lines = io.StringIO(text.removeprefix("\ufeff"), newline="").readlines()
    reader = csv.reader(lines, strict=True)
    # Spaces count within a word. But among other lines, one that only looks blank would end samples early.
    return chain.from_iterable(row for row in reader if len(lines) == 1 or lines[reader.line_num - 1].strip())
