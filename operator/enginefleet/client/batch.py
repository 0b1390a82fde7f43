"""From prompts and options to requests. No I/O."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from enginefleet.api.errors import FleetError, InvalidRequestError
from enginefleet.api.generation import MAX_REPLY_VALUES, GenerateRequest
from enginefleet.client.experience import Experience
from enginefleet.client.images import data_urls
from enginefleet.client.options import (
    Generating,
    PerPrompt,
    Prompt,
    Sampling,
    body_of,
    plain,
    validated,
    whole_number,
)

SAMPLES_PER_REQUEST = 16
"""A request runs on one engine. Fewer would compute the prompt more often, more would spread unevenly."""
_MAX_SAMPLES = 1 << 20
_SEEDS = 1 << 62


@dataclass
class Want:
    """All the samples of one request, which several equal prompts may have asked for."""

    request: GenerateRequest
    samples: list[Experience | None] = field(default_factory=list)
    cause: FleetError | None = None
    """Why some are missing."""

    def pieces(self) -> Iterator[range]:
        """Beams are one search."""
        request, total = self.request, len(self.samples)
        # The length of a prompt that the engine encodes is not known here, so half is left for it.
        fitting = MAX_REPLY_VALUES // 2 // ((request.max_tokens or 1) * (1 + request.top_logprobs))
        count = min(total, 1) if request.beams else -(-total // max(min(fitting, SAMPLES_PER_REQUEST), 1))
        return (range(total * each // count, total * (each + 1) // count) for each in range(count))

    def missing(self) -> list[int]:
        return [place for place, sample in enumerate(self.samples) if sample is None]

    def request_for(self, places: Sequence[int]) -> GenerateRequest:
        """Engines count up from a seed, so neighbouring seeds would share all samples but one."""
        seed = self.request.seed
        first = None if seed is None else (seed * _MAX_SAMPLES + places[0]) % _SEEDS
        return self.request.replace(n=len(places), seed=first)

    def request_for_fallback(self) -> GenerateRequest:
        """With seeds that no sample of the fleet has."""
        return self.request_for(range(len(self.samples), len(self.samples) + len(self.missing())))


@dataclass
class Batch:
    wants: list[Want]
    shares: list[tuple[Want, slice]]
    """For each prompt, where its samples are."""


def plan(prompts: Sequence[Prompt], options: Generating) -> Batch:
    if isinstance(prompts, str):
        raise InvalidRequestError("prompts must be a list; write [prompt] for a single one")
    if (most := options.get("max_prompts")) is not None and not 1 <= len(prompts) <= most:
        raise InvalidRequestError(f"max_prompts allows 1 to {most} prompts, and there are {len(prompts)}")
    if options.get("overlong", "refuse") not in ("placeholder", "refuse"):
        raise InvalidRequestError('overlong must be "placeholder" or "refuse"')
    common, own = _split(options, len(prompts))
    counts = own.pop("n", None)
    least, counts = (1, [common.pop("n", 1)] * len(prompts)) if counts is None else (0, counts)
    blank = _request("?", common)
    common = {name: getattr(blank, name) for name in common}
    wants: dict[object, Want] = {}
    shares = []
    for index, (prompt, given) in enumerate(zip(prompts, counts, strict=True)):
        count = whole_number("n", given, least, _MAX_SAMPLES)
        try:
            request = _request(plain(prompt), common | {name: values[index] for name, values in own.items()})
            if request.beams and count > request.beams:
                raise InvalidRequestError(f"n is {count}, but there are only {request.beams} beams")
            want = wants.setdefault(body_of(request), Want(request))
        except InvalidRequestError as error:
            if not options.get("partial"):
                raise InvalidRequestError(f"prompt {index}: {error}") from None
            want = wants[index] = Want(blank, cause=error)
        start = 0 if options.get("share_samples") or want.request.beams else len(want.samples)
        want.samples += [None] * (start + count - len(want.samples))
        shares.append((want, slice(start, start + count)))
    return Batch(list(wants.values()), shares)


def _split(options: Mapping[str, object], count: int) -> tuple[dict[str, Any], dict[str, list[Any]]]:
    """The options for all prompts, and those with a value for each."""
    common, own = {}, {}
    for name in options.keys() & Sampling.__annotations__.keys():
        value = plain(options[name])
        if name in ("n", "adapter") and isinstance(value, Sequence) and not isinstance(value, str):
            value = PerPrompt(value)
        if not isinstance(value, PerPrompt):
            common[name] = value
        elif len(value.values) == count:
            own[name] = list(map(plain, value.values))
        else:
            raise InvalidRequestError(f"{name} has {len(value.values)} values for {count} prompts")
    return common, own


def _request(prompt: object, fields: dict[str, Any]) -> GenerateRequest:
    if "images" in fields:
        fields = fields | {"images": data_urls(fields["images"])}
    return validated(GenerateRequest, prompt=prompt, **fields)
