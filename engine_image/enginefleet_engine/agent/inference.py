"""The only routes that reach the engine. Each request is salted, and each reply names its weights."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import msgspec

from enginefleet.api import generation as api
from enginefleet.api.agent import EngineConfig
from enginefleet.api.base import Model
from enginefleet.api.channel import Answer, Call, Report
from enginefleet.api.errors import GenerationAbortedError, InvalidRequestError, UnavailableError
from enginefleet.transport import serving
from enginefleet_engine.agent import replies, resuming, screening
from enginefleet_engine.agent.context import Context
from enginefleet_engine.agent.gate import Gate
from enginefleet_engine.agent.generating import generate
from enginefleet_engine.agent.progress import Start
from enginefleet_engine.agent.sampling import Sampling
from enginefleet_engine.agent.visit import Visit
from enginefleet_engine.drivers.jobs import refuse


class Inference:
    def __init__(self, gate: Gate, config: EngineConfig, context: Context) -> None:
        self._gate = gate
        self._model_name = config.model_name
        self._context = context

    def answers(self) -> dict[str, Answer]:
        return {
            api.GENERATE_PATH: self._generate,
            api.SCORE_PATH: self._score,
            api.ENCODE_PATH: self._encode,
            **dict.fromkeys(api.OPENAI_PATHS, self._openai),
        }

    @asynccontextmanager
    async def _visit(self, call: Call, report: Report, name: str | None) -> AsyncIterator[Visit]:
        async with self._gate.admit(call) as (driver, stamps):
            with self._gate.adapters.using(name) as adapter:
                yield Visit(call, report, driver, await driver.lexicon(), stamps, adapter, self._context.goal)

    async def _generate(self, call: Call, report: Report) -> bytes:
        request = serving.decode(call.body, api.GenerateRequest)
        async with self._visit(call, report, request.adapter) as visit:
            return _json(await generate(visit, request))

    async def _score(self, call: Call, report: Report) -> bytes:
        request = serving.decode(call.body, api.ScoreRequest)
        tokens = request.tokens
        if request.temperature != 1:
            refuse("a temperature other than 1", "the engines score a prompt with the model's own logits")
        async with self._visit(call, report, request.adapter) as visit:
            screening.check_token_ids(tokens, visit.driver.vocabulary)
            if len(tokens) > (most := await visit.driver.context_length()):
                raise InvalidRequestError(f"{len(tokens)} tokens exceed the model's limit of {most}")
            logprobs = await visit.driver.score(tokens, visit.salt(), visit.adapter)
            if len(visit.stamps) > 1:  # The gateway asks again.
                raise UnavailableError("the weights changed during the request")
            return _json(api.ScoreReply(logprobs=logprobs, **dict(visit.stamps[0])))

    async def _encode(self, call: Call, report: Report) -> bytes:
        request = serving.decode(call.body, api.EncodeRequest)
        async with self._visit(call, report, None) as visit:
            driver, lexicon = visit.driver, visit.lexicon
            tokens = [
                await driver.encode(each, special_tokens=request.special_tokens) for each in request.prompts
            ]
            length = await driver.context_length()
            return _json(
                api.EncodeReply(tokens=tokens, bos=lexicon.bos, eos=lexicon.eos, context_length=length)
            )

    async def _openai(self, call: Call, report: Report) -> bytes:
        body = serving.decode_openai(call.body, [self._model_name, *self._gate.adapters.names])
        asked = body["model"]
        async with self._visit(call, report, None if asked == self._model_name else asked) as visit:
            driver, salt = visit.driver, visit.salt(body.get("cache_salt"))
            screening.check_openai(body, driver)
            request = resuming.equivalent(call.path, body, driver, await driver.context_length())
            if request and (resuming.is_parsed(call.path, body, driver) or driver.samples_otherwise(request)):
                visit.stays = True
            if call.has_streamed:
                earlier = visit.earlier()
                if not request or not earlier or type(start := earlier[0]) is not Start:
                    raise GenerationAbortedError(
                        "the stream lost its engine, and this one cannot go on with it"
                    )
                sampling = await Sampling.prepare(driver, request, start.prompt, salt, visit.adapter)
                await resuming.Resumed(visit, body, sampling, earlier).run()
                return b""
            body |= {"model": driver.model_name(visit.adapter)}
            inner, outer = (b'"model":' + msgspec.json.encode(name) for name in (body["model"], asked))

            def edit(data: bytes) -> bytes:
                return replies.stamped(data, visit.stamps).replace(inner, outer)

            body = await driver.adapt(call.path, body, salt) | (
                driver.token_id_fields(call.path) if request else {}
            )
            async with driver.post(call.path, body) as upstream:
                if not request or upstream.content_type != serving.EVENT_STREAM:
                    return await replies.relay(call, report, upstream, edit)
                await replies.follow(visit, upstream, edit)
                return b""


def _json(reply: Model) -> bytes:
    return reply.to_bytes()
