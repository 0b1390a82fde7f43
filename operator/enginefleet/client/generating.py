"""One call of `generate`: ask for all samples, ask again for missing ones, and account for the rest."""

import logging
from collections.abc import Callable, Sequence
from typing import cast

import xxhash

from enginefleet.api import errors
from enginefleet.api.generation import GENERATE_PATH, GenerateReply
from enginefleet.client.batch import Batch, Want
from enginefleet.client.calling import Call, Caller
from enginefleet.client.experience import Experience, from_sample, placeholder
from enginefleet.client.fallback import Fallback, backfill
from enginefleet.client.options import Generating, body_of
from enginefleet.client.outcome import Groups, incomplete
from enginefleet.transport.calls import ConnectionLost
from enginefleet.transport.waiting import together

log = logging.getLogger(__name__)

_END_THE_CALL = (
    errors.UnauthorizedError,
    errors.ForbiddenError,
    errors.GenerationAbortedError,
    errors.VersionConflictError,
    errors.DuplicateRequestError,
    errors.ForeignReplyError,
)
"""These are not about one prompt."""


class Generation:
    def __init__(
        self, caller: Caller, call: Call, batch: Batch, options: Generating, report: Callable[[int], object]
    ) -> None:
        self._caller = caller
        self._call = call
        self._batch = batch
        self._options = options
        self._report = report
        self._done = 0

    async def run(self, fallback: Fallback | None) -> None:
        pieces = [(want, places) for want in self._batch.wants if not want.cause for places in want.pieces()]
        await together(
            *(self._fill(self._call.part(number, len(pieces)), *each) for number, each in enumerate(pieces))
        )
        # A request that is at fault itself is not hidden by making its samples elsewhere.
        if fallback and (wants := [each for each in self._batch.wants if _is_the_fleets_fault(each.cause)]):
            await self._backfill(fallback, wants)

    def finish(self, ended_by: errors.FleetError | None) -> Groups:
        groups, missing, causes = Groups(), {}, {}
        for index, (want, share) in enumerate(self._batch.shares):
            groups.append([sample for sample in want.samples[share] if sample])
            if (lack := share.stop - share.start - len(groups[-1])) and (cause := want.cause or ended_by):
                missing[index], causes[index] = lack, cause
        if not missing:
            return groups
        self._caller.counters.missing += sum(missing.values())
        index = min(causes)
        cause = ended_by or causes[index]
        error = incomplete(
            errors.UnavailableError if isinstance(cause, ConnectionLost) else type(cause),
            f"{len(missing)} of {len(groups)} prompts lack samples. "
            + (str(cause) if ended_by else f"Prompt {index}: {cause}"),
        )
        error.groups, error.missing, error.causes = list(groups), missing, causes
        error.url, error.tag = self._caller.url, self._caller.tag
        error.request_id, error.requests = self._call.id, self._call.requests
        error.prompts_hash = xxhash.xxh3_64_hexdigest(
            b"".join(xxhash.xxh3_64_digest(body_of(want.request)) for want, _ in self._batch.shares)
        )
        if not self._options.get("partial"):
            raise error from cause
        log.warning("request %s: %s", error.request_id, error)
        groups.error = error
        return groups

    async def _fill(self, name: str, want: Want, places: range) -> None:
        caller, request = self._caller, want.request
        try:
            # What an engine would add to ids can be known only there.
            known = isinstance(request.prompt, list) and request.add_bos is None and not request.images
            if known and self._is_overlong(want, cast(list[int], request.prompt), places):
                return
            fruitless = 0
            while True:
                body = body_of(want.request_for(places))
                reply = await caller.ask(self._call, name, GENERATE_PATH, body, GenerateReply)
                if self._is_overlong(want, reply.prompt, places):
                    return
                self._take(want, places, [from_sample(reply.prompt, sample) for sample in reply.samples])
                short = errors.BadReplyError(f"{len(reply.samples)} samples came for {len(places)}")
                if not (places := places[len(reply.samples) :]):
                    return
                fruitless += not reply.samples
                if request.beams or fruitless == caller.retry.attempts:  # A search would find the same again.
                    raise short
                if not reply.samples:
                    await caller.pause(self._call, fruitless - 1, short)
                caller.counters.retries += 1
        except _END_THE_CALL:
            raise
        except errors.FleetError as error:
            want.cause = want.cause or error

    def _is_overlong(self, want: Want, prompt: list[int], places: range) -> bool:
        """If it is, this fills its places."""
        cap = want.request.max_prompt_tokens
        if cap is None or len(prompt) <= cap:
            return False
        if self._options.get("overlong") == "refuse":
            raise errors.InvalidRequestError(f"it has {len(prompt)} tokens, and max_prompt_tokens is {cap}")
        for place in places:
            want.samples[place] = placeholder(prompt, cap)
        self._caller.counters.placeholders += len(places)
        self._advance(len(places))
        return True

    def _take(self, want: Want, places: Sequence[int], samples: list[Experience]) -> None:
        counters = self._caller.counters
        counters.excess += max(len(samples) - len(places), 0)
        for place, sample in zip(places, samples, strict=False):
            want.samples[place] = sample
            counters.count(sample)
        self._advance(min(len(places), len(samples)))

    def _advance(self, count: int) -> None:
        self._done += count
        self._report(self._done)

    async def _backfill(self, fallback: Fallback, wants: list[Want]) -> None:
        log.warning("request %s: the fallback makes samples, because %s", self._call.id, wants[0].cause)
        try:
            groups = await backfill(fallback, [want.request_for_fallback() for want in wants])
        except Exception as error:  # noqa: BLE001 (It is raised with the samples that did come.)
            for want in wants:
                kind = type(error) if isinstance(error, errors.BadReplyError) else errors.FleetError
                want.cause = kind(f"the fallback failed with {error!r}, after: {want.cause}")
                want.cause.__cause__ = error
        else:
            for want, group in zip(wants, groups, strict=True):
                self._take(want, want.missing(), group)


def _is_the_fleets_fault(cause: errors.FleetError | None) -> bool:
    return cause is not None and (cause.status >= 500 or isinstance(cause, errors.OverloadedError))
