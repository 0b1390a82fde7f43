"""The routes for the operator, the gateway and other agents."""

from collections.abc import Callable

from aiohttp import web

from enginefleet.api import agent as protocol
from enginefleet.api.errors import NotFoundError, WeightsDivergedError
from enginefleet.transport import serving
from enginefleet_engine.agent.agent import Agent
from enginefleet_engine.agent.link import Link
from enginefleet_engine.agent.relay import Body

_GOAL_SECONDS = 1
_ARRIVAL_SECONDS = 20


class Control:
    def __init__(self, agent: Agent, accepts: Callable[[str], bool]) -> None:
        self._agent = agent
        self._link = Link(agent.state, agent.set_goal, agent.context.changes, accepts)

    def routes(self) -> list[web.RouteDef]:
        return [
            *self._link.routes(),
            web.post(protocol.VERIFY_PATH, self._verify),
            web.get(protocol.TEMPLATE_PATH, self._template),
            web.get(protocol.CHECKPOINT_PATH, self._download),
            web.put(protocol.CHECKPOINT_PATH, self._upload),
        ]

    async def _verify(self, _: web.Request) -> web.Response:
        try:
            if self._agent.supervisor:
                await self._agent.supervisor.verify()
        except WeightsDivergedError as error:
            return serving.reply(protocol.Verdict(failure=error.to_failure()))
        return serving.reply(protocol.Verdict())

    async def _template(self, request: web.Request) -> web.Response:
        digest = request.match_info["digest"]
        if checkpoint := self._agent.context.store.checkpoints.get(digest):
            return serving.reply(checkpoint.outline.for_publishing(request.query["dtype"]))
        raise NotFoundError(f"this agent does not hold {digest}")

    async def _download(self, request: web.Request) -> web.Response:
        """If the checkpoint is on its way here, this waits for its first bytes."""
        staging, changes = self._agent.staging, self._agent.context.changes
        digest, held = request.match_info["digest"], request.query.getall("held", [])

        def offer() -> Body | None:
            return staging.relay.offer(digest, held)

        # The caller may have got its goal a moment before this agent.
        await changes.within(_GOAL_SECONDS, lambda: offer() or staging.jobs_for(digest))
        await changes.within(
            _ARRIVAL_SECONDS, lambda: offer() or all(job.setback for job in staging.jobs_for(digest))
        )
        if body := offer():
            return web.Response(body=body)
        raise NotFoundError(f"this agent does not hold {digest}")

    async def _upload(self, request: web.Request) -> web.Response:
        await self._agent.staging.take_upload(request.match_info["digest"], request.content)
        return web.Response(status=204)
