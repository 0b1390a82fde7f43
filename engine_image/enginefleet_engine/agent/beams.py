"""Beam search, one step at a time. The engine's prefix cache keeps the steps short."""

from dataclasses import replace
from typing import NamedTuple

from enginefleet.api.errors import EngineFailedError
from enginefleet.api.generation import MAX_TOP_LOGPROBS
from enginefleet.transport.waiting import together
from enginefleet_engine.agent.progress import Grown
from enginefleet_engine.agent.sampling import Draft, Sampling, spans_of
from enginefleet_engine.drivers.jobs import Chunk


class _Beam(NamedTuple):
    total: float
    steps: tuple[Grown, ...]

    @property
    def tokens(self) -> list[int]:
        return [step.tokens[0] for step in self.steps]


async def search(sampling: Sampling, width: int) -> None:
    """Fill the drafts with the beams of the highest mean logprob, the best first."""
    request, endings = sampling.request, sampling.endings
    count = min(max(2 * width, request.top_logprobs), MAX_TOP_LOGPROBS)
    options = request.replace(top_logprobs=count, temperature=0)

    async def extend(beam: _Beam) -> list[tuple[float, _Beam, int, Chunk]]:
        chunks: list[Chunk] = []
        job = replace(
            sampling.job(beam.tokens, 1, None, 2), options=options, max_tokens=1, min_tokens=0, stop=()
        )

        def take(chunk: Chunk) -> bool:
            chunks.append(chunk)
            return False

        await sampling.driver.generate(job, take)
        if not chunks or not chunks[0].top or not chunks[0].labels:
            raise EngineFailedError("the engine's reply broke off")
        banned = endings.ids if len(beam.steps) < request.min_tokens else ()
        best = chunks[0].top[0].items()
        return [
            (beam.total + logprob, beam, token, chunks[0]) for token, logprob in best if token not in banned
        ]

    beams, ended = [_Beam(0, ())], list[_Beam]()
    for length in range(sampling.max_tokens):
        candidates = [each for found in await together(*map(extend, beams)) for each in found]
        beams = []
        for rank, (total, beam, token, chunk) in enumerate(sorted(candidates, key=lambda each: -each[0])):
            stops = endings.find([*beam.tokens, token], length) is not None
            top = dict(sorted(chunk.top[0].items(), key=lambda each: -each[1])[: request.top_logprobs])
            spans = list(spans_of(chunk.labels, 0, 1))
            step = Grown(
                0, [token], [chunk.top[0][token]], spans, [top], "stop" if stops else "length", False
            )
            if not stops or rank < width:
                (ended if stops else beams).append(_Beam(total, (*beam.steps, step)))
            if len(beams) == width:
                break
        ended = sorted(ended, key=_score)[:width]
        if not beams or (len(ended) == width and _score(ended[-1]) <= _score(beams[0])):
            break
    sampling.drafts = []
    is_cut = beams and len(beams[0].steps) == sampling.max_tokens
    for beam in sorted([*ended, *(beams if is_cut else ())], key=_score)[: request.n]:
        sampling.drafts.append(draft := Draft())
        for step in beam.steps:
            draft.add(step)


def _score(beam: _Beam) -> float:
    return -beam.total / len(beam.steps)
