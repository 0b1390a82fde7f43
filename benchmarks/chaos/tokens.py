"""Guarantees 1 and 2: each token is what its reported version makes, and nothing in a reply is stale."""

from itertools import product

import torch

from benchmarks.chaos.journal import Publish
from tests.support.models import TOLERANCE

_FIRST = Publish(began=0, ended=0, seconds=0, step=0, version=0, serial=0)


def wrong_tokens(journal, steps):
    """Yields a request and a complaint for each sample that is wrong."""
    publishes = [_FIRST, *journal.publishes]
    # A publish that was cut short may have got a serial too. The first sample that fits binds that one.
    bound = {each.serial: each for each in publishes if each.serial is not None}
    for request in journal.requests:
        completed = (each for each in publishes if each.serial is not None and each.ended < request.began)
        floor = max(completed, key=lambda each: each.step)
        current = [each for each in publishes if each.step >= floor.step and each.began <= request.ended]
        for sample in request.samples:
            stamps = sorted({stamp for own in sample.stamps for stamp in own})
            if stamps and stamps[0][0] < floor.serial:
                yield request, f"serial {stamps[0][0]} came after {floor.serial} had completed"
            elif places := _unexplained(sample, stamps, request.top_k, current, bound, steps):
                yield request, f"tokens {sorted(places)} are not those of {stamps}, on a current cache"


def _unexplained(sample, stamps, top_k, current, bound, steps):
    """`current` are the publishes whose weights the request may have met."""
    places = set(range(len(sample.tokens)))
    versions = {version for _, version in stamps}
    for cached, (serial, version) in product(
        sorted(current, key=lambda p: p.version not in versions), stamps
    ):
        own = {place for place in places if (serial, version) in sample.stamps[place]}
        for maker in [bound[serial]] if serial in bound else current:
            if own and maker.version == version:
                fitting = own & _fitting(sample, top_k, steps, maker.step, cached.step)
                places -= fitting
                if len(fitting) > 3:  # One may fit by chance.
                    bound[serial] = maker
    return places


def _fitting(sample, top_k, steps, step, cached):
    rows = steps.logprobs(sample.prompt, sample.tokens, step, cached)
    chosen = rows[range(len(rows)), sample.tokens]
    is_exact = (chosen - torch.tensor(sample.logprobs)).abs() <= TOLERANCE
    is_allowed = chosen >= rows.topk(top_k).values[:, -1] - TOLERANCE
    return set((is_exact & is_allowed).nonzero()[:, 0].tolist())
