"""Token-in, token-out generation, which leaves its tokens with the gateway as they come."""

from itertools import dropwhile

from enginefleet.api.generation import GenerateReply, GenerateRequest
from enginefleet_engine.agent import beams
from enginefleet_engine.agent.progress import Grown, Line, Start
from enginefleet_engine.agent.sampling import Sampling
from enginefleet_engine.agent.visit import Visit
from enginefleet_engine.drivers.jobs import refuse

_MARGIN = 8
"""SGLang takes no prompt that comes closer than this to the end of the context."""


async def generate(visit: Visit, request: GenerateRequest) -> GenerateReply:
    driver, earlier = visit.driver, visit.earlier()
    start = earlier[0] if earlier else None
    prompt = start.prompt if type(start) is Start and start.prompt else await _prompt(visit, request)
    if len(prompt) > (request.max_prompt_tokens or len(prompt)):
        return GenerateReply(prompt=prompt, samples=[])
    sampling = await Sampling.prepare(driver, request, prompt, visit.salt(), visit.adapter)
    for line in earlier:
        if type(line) is Grown:
            sampling.drafts[line.index].add(line)
    unsent: list[Line] = [] if earlier else [Start([] if prompt == request.prompt else prompt, {})]
    before = [len(draft.tokens) for draft in sampling.drafts]
    running, longest = sum(not draft.finish for draft in sampling.drafts), 0
    most = await driver.context_length() - len(prompt) - _MARGIN if sampling.can_resume else -1

    def report(grown: Grown) -> None:
        nonlocal running, longest
        length, finished = len(sampling.drafts[grown.index].tokens), int(bool(grown.finish))
        running -= finished
        steps = max(length - before[grown.index] - longest, 0)
        longest += steps
        lines = b""
        if running and length <= most:  # The last sample's end is in the reply.
            lines = visit.note([*unsent, grown])
            unsent.clear()
        visit.report(progress=lines, finished=finished if running else 0, steps=steps)

    if request.beams and not driver.searches_beams:
        await beams.search(sampling, request.beams)
    else:
        await sampling.run(report)
    return GenerateReply.model_construct(prompt=sampling.expanded or prompt, samples=sampling.samples())


async def _prompt(visit: Visit, request: GenerateRequest) -> list[int]:
    given, bos = request.prompt, visit.lexicon.bos
    prompt = given if isinstance(given, list) else await visit.driver.encode(given)
    if request.add_bos is None:
        return prompt
    if request.add_bos and bos is None:
        refuse("add_bos", "the model's tokenizer has no BOS")
    rest = dropwhile(lambda token: token == bos, prompt)
    return [bos, *rest] if request.add_bos and bos is not None else list(rest)
