"""Making missing samples locally."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from itertools import islice

from enginefleet.api.errors import BadReplyError
from enginefleet.api.generation import GenerateRequest
from enginefleet.client.experience import Experience

type Samples = Sequence[Experience | Sequence[Experience]]
type Fallback = Callable[[list[GenerateRequest]], Samples | Awaitable[Samples]]


async def backfill(fallback: Fallback, requests: list[GenerateRequest]) -> list[list[Experience]]:
    """On a thread, since a local model would block the client's other calls."""
    made = await asyncio.to_thread(fallback, requests)
    samples = await made if inspect.isawaitable(made) else made
    groups = regroup(samples, [request.n for request in requests])
    return [[replace(sample, fallback=True) for sample in group] for group in groups]


def regroup(samples: Samples, counts: Sequence[int]) -> list[list[Experience]]:
    """One group for each prompt. Samples may also come one by one, in the prompts' order."""
    groups = [[each] if isinstance(each, Experience) else list(each) for each in samples]
    singles = all(len(group) <= 1 for group in groups)
    if singles and len(groups) == sum(counts):
        stream = iter(groups)
        return [[sample for group in islice(stream, count) for sample in group] for count in counts]
    # A flat list of another length does not tell whose samples are missing.
    if len(groups) == len(counts) and not any(isinstance(each, Experience) for each in samples):
        return groups
    raise BadReplyError(f"{len(groups)} results fit neither {len(counts)} prompts nor {sum(counts)} samples")
