"""Growing the samples of one request on this engine, from nothing or from another engine's tokens."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Self

from enginefleet.api.errors import EngineFailedError, InvalidRequestError, TooLargeError
from enginefleet.api.generation import (
    MAX_REPLY_VALUES,
    Array,
    FinishReason,
    GenerateRequest,
    Sample,
    Span,
)
from enginefleet.transport.waiting import together
from enginefleet_engine.agent import screening
from enginefleet_engine.agent.endings import Endings
from enginefleet_engine.agent.progress import Grown
from enginefleet_engine.drivers.base import Driver, serial_and_version
from enginefleet_engine.drivers.jobs import (
    MAX_BAD_RUNS,
    MAX_BAD_TOKENS,
    Chunk,
    Job,
    Labelled,
    array_of,
    refuse,
    values_of,
)
from enginefleet_engine.drivers.lexicon import Lexicon, aside


@dataclass(slots=True)
class Draft:
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    spans: list[tuple[int, int, int]] = field(default_factory=list)
    top: list[dict[int, float]] = field(default_factory=list)
    resumed_at: list[int] = field(default_factory=list)
    finish: FinishReason | None = None
    routed_experts: Array | None = None
    logits: Array | None = None

    def add(self, grown: Grown) -> None:
        if grown.is_seam:
            self.resumed_at.append(len(self.tokens))
        self.tokens += grown.tokens
        self.logprobs += grown.logprobs
        self.top += grown.top
        self.finish = grown.finish
        for serial, version, length in grown.spans:
            before = self.spans.pop()[2] if self.spans and self.spans[-1][0] == serial else 0
            self.spans.append((serial, version, before + length))


@dataclass
class Sampling:
    driver: Driver
    request: GenerateRequest
    prompt: list[int]
    salt: str
    adapter: int | None
    max_tokens: int
    endings: Endings
    bad_runs: list[list[int]]
    drafts: list[Draft]
    seeds: list[int | None]
    expanded: list[int] | None = None
    """The prompt with the places that its images take."""

    @classmethod
    async def prepare(
        cls,
        driver: Driver,
        request: GenerateRequest,
        prompt: list[int],
        salt: str,
        adapter: int | None = None,
    ) -> Self:
        """Or refuse, before the engine hears of it."""
        lexicon, vocabulary, context = (
            await driver.lexicon(),
            driver.vocabulary,
            await driver.context_length(),
        )
        screening.check_generation(request, driver)
        if request.images:
            screening.check_placeholders(prompt, len(request.images), driver.outline.config)
        max_tokens = _room(request, len(prompt), context)
        ids = frozenset([*request.stop_token_ids, *([] if request.ignore_eos else lexicon.eos)])
        runs, words, bad_runs = (
            await aside(partial(_resolve, request, lexicon))
            if request.stop or request.bad_words
            else ([], [], [])
        )
        for each in (prompt, request.stop_token_ids, list(request.logit_bias), *runs, *bad_runs):
            screening.check_token_ids(each, vocabulary)
        if request.allowed_token_ids:
            screening.check_token_ids(request.allowed_token_ids, vocabulary)
            banned = {run[-1] for run in bad_runs}.union(*([ids, lexicon.eos] if request.min_tokens else []))
            if banned.issuperset(request.allowed_token_ids):
                raise InvalidRequestError("bad_words and min_tokens could leave none of allowed_token_ids")
        if (request.top_k or 0) >= vocabulary:
            request = request.replace(top_k=None)
        endings = Endings(lexicon, prompt, ids, runs, words, request.min_tokens)
        seeds = [None if request.seed is None else request.seed + index for index in range(request.n)]
        return cls(
            driver,
            request,
            prompt,
            salt,
            adapter,
            max_tokens,
            endings,
            bad_runs,
            [Draft() for _ in seeds],
            seeds,
        )

    @property
    def can_resume(self) -> bool:
        """Whether an engine that is given a sample's tokens as prompt goes on as the first would have."""
        stateful = "presence_penalty frequency_penalty json_schema regex beams images logits routed_experts"
        return not self.request.chosen(*stateful.split()) and all(len(run) == 1 for run in self.bad_runs)

    async def run(self, on_growth: Callable[[Grown], None] = lambda _: None, interval: int = 16) -> None:
        request, endings = self.request, self.endings
        waiting = [index for index, draft in enumerate(self.drafts) if not draft.finish]
        # One sample of a job cannot be stopped, seeded or resumed alone.
        is_alike = not (request.stop or request.seed is not None or (request.ignore_eos and endings.ids))
        is_fresh = not any(draft.tokens for draft in self.drafts)
        forks = request.beams or (self.driver.forks and is_alike and is_fresh)
        groups = [waiting] if forks else [[index] for index in waiting]
        await together(*(self._grow(group, on_growth, interval) for group in groups))

    def job(self, tokens: Sequence[int], n: int, seed: int | None, interval: int) -> Job:
        request = self.request
        # Only the engine knows how much room the images take.
        left = None if request.images and not request.max_tokens else self.max_tokens - len(tokens)
        return Job(
            options=request,
            prompt=[*self.prompt, *tokens] if tokens else self.prompt,
            salt=self.salt,
            adapter=self.adapter,
            n=n,
            max_tokens=left,
            min_tokens=max(request.min_tokens - len(tokens), 0),
            seed=seed,
            stop_token_ids=sorted(self.endings.ids),
            stop=() if request.min_tokens else self.endings.words,
            bad_runs=self.bad_runs,
            interval=interval,
        )

    async def _grow(self, group: list[int], on_growth: Callable[[Grown], None], interval: int) -> None:
        had = len(self.drafts[group[0]].tokens)

        def take(chunk: Chunk) -> bool:
            draft = self.drafts[group[chunk.index]]
            if chunk.prompt:
                self.expanded = chunk.prompt
            draft.routed_experts, draft.logits = chunk.routed_experts, chunk.logits
            if not draft.finish:
                grown = self._trim(group[chunk.index], chunk, had)
                draft.add(grown)
                on_growth(grown)
            # The experts come only with the engine's last chunk.
            return bool(
                draft.finish and not chunk.finish and len(group) == 1 and not self.request.routed_experts
            )

        first = group[0]
        await self.driver.generate(
            self.job(self.drafts[first].tokens, len(group), self.seeds[first], interval), take
        )
        if not all(self.drafts[index].finish for index in group):
            raise EngineFailedError("the engine's reply broke off")

    def _trim(self, index: int, chunk: Chunk, had: int) -> Grown:
        tokens = self.drafts[index].tokens
        known = len(tokens)
        tokens += chunk.tokens
        end = self.endings.find(tokens, known)
        del tokens[known:]
        count = len(chunk.tokens) if end is None else end - known
        spans = list(spans_of(chunk.labels, known - had, known - had + count))
        if len(chunk.logprobs) != len(chunk.tokens) or sum(span[2] for span in spans) != count:
            raise EngineFailedError("the engine's tokens, logprobs and versions differ in number")
        finish: FinishReason | None = chunk.finish if end is None else "stop"
        kept = chunk.tokens[:count], chunk.logprobs[:count], spans, chunk.top[:count]
        return Grown(index, *kept, finish, is_seam=0 < had == known)

    def samples(self) -> list[Sample]:
        return [self._sample(draft) for draft in self.drafts]

    def _sample(self, draft: Draft) -> Sample:
        assert draft.finish
        experts = draft.routed_experts
        if experts:
            experts = array_of(
                values_of(experts)[: len(self.expanded or self.prompt) + len(draft.tokens) - 1]
            )
        elif self.request.routed_experts:
            refuse("routed_experts", "the engine has recorded none for this model")
        return Sample.model_construct(
            tokens=draft.tokens,
            logprobs=draft.logprobs,
            spans=[Span(serial=serial, version=version, length=n) for serial, version, n in draft.spans],
            text=self.endings.text(draft.tokens, has_stopped=draft.finish == "stop"),
            finish_reason=draft.finish,
            resumed_at=draft.resumed_at,
            top_logprobs=draft.top if self.request.top_logprobs else None,
            logits=draft.logits,
            routed_experts=experts,
        )


async def sample(driver: Driver, request: GenerateRequest, prompt: list[int], salt: str) -> Sample:
    """For the agent's own probes."""
    sampling = await Sampling.prepare(driver, request, prompt, salt)
    await sampling.run()
    return sampling.samples()[0]


def spans_of(labels: list[Labelled], first: int, last: int) -> Iterator[tuple[int, int, int]]:
    for label in labels:
        if (end := min(label.end, last)) > first:
            yield *serial_and_version(label.version), end - first
            first = end


def _room(request: GenerateRequest, length: int, context: int) -> int:
    """The most tokens that a sample may get. One engine would refuse more, and another cut it short."""
    most = request.max_tokens or context - length
    if not length:
        raise InvalidRequestError("the prompt has no tokens")
    if length + max(most, 1) > context:
        asked = f"{length} prompt tokens and max_tokens {request.max_tokens}"
        raise InvalidRequestError(f"{asked} exceed the model's limit of {context}")
    if request.min_tokens > most:
        raise InvalidRequestError(f"min_tokens {request.min_tokens} exceeds max_tokens {most}")
    if (
        size := (request.beams or request.n) * (length + most * (1 + request.top_logprobs))
    ) > MAX_REPLY_VALUES:
        product = "n × (prompt tokens + max_tokens × (1 + top_logprobs))"  # noqa: RUF001
        raise TooLargeError(f"{product} is {size}, over the limit of {MAX_REPLY_VALUES}")
    return most


def _resolve(
    request: GenerateRequest, lexicon: Lexicon
) -> tuple[list[list[int]], list[str], list[list[int]]]:
    """The runs and the words that stop a sample, and the runs that it may not have."""
    runs, words, bad = [], [], set[tuple[int, ...]]()
    for stop in request.stop:
        tokens = lexicon.encode(stop) if isinstance(stop, str) else stop
        if isinstance(stop, str) and lexicon.special.isdisjoint(tokens):
            words.append(stop)
        else:  # Special tokens are not in a sample's text.
            runs.append(tokens)
    for word in request.bad_words:
        spellings = [lexicon.encode(text) for text in (word, f" {word}")] if isinstance(word, str) else [word]
        bad.update(tuple(tokens) for tokens in spellings if tokens)
    if len(bad) > MAX_BAD_RUNS or sum(map(len, bad)) > MAX_BAD_TOKENS:
        raise TooLargeError(f"bad_words come to more than {MAX_BAD_TOKENS} tokens")
    return runs, words, [list(run) for run in sorted(bad)]
