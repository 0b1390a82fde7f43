"""The routes for the operator, the gateway and other agents."""

from aiohttp import web

from enginefleet.api import agent as protocol
from enginefleet.api.errors import NotFoundError
from enginefleet.transport import serving
from enginefleet.weights import stream
from enginefleet.weights.store import Checkpoint
from enginefleet_engine.agent.agent import Agent


class Control:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get(protocol.STATE_PATH, self._state),
            web.put(protocol.GOAL_PATH, self._set_goal),
            web.get(protocol.TEMPLATE_PATH, self._template),
            web.get(protocol.CHECKPOINT_PATH, self._download),
            web.put(protocol.CHECKPOINT_PATH, self._upload),
        ]

    async def _state(self, request: web.Request) -> web.Response:
        """Answers when the state is another than the caller's, or for a heartbeat."""
        agent, known = self._agent, (request.query.get("run"), request.query.get("after"))
        await agent.changes.within(
            protocol.HEARTBEAT_SECONDS, lambda: ((state := agent.state()).run, str(state.sequence)) != known
        )
        return serving.reply(agent.state())

    async def _set_goal(self, request: web.Request) -> web.Response:
        self._agent.set_goal(await serving.parse(request, protocol.Goal))
        return serving.reply(self._agent.state())

    async def _template(self, request: web.Request) -> web.Response:
        return serving.reply(self._held(request).outline.for_publishing(self._agent.config.dtype))

    async def _download(self, request: web.Request) -> web.Response:
        checkpoint = self._held(request)
        return web.Response(body=stream.encode(checkpoint.outline, checkpoint.data()))

    async def _upload(self, request: web.Request) -> web.Response:
        await self._agent.staging.take_upload(request.match_info["digest"], request.content)
        return web.Response(status=204)

    def _held(self, request: web.Request) -> Checkpoint:
        digest = request.match_info["digest"]
        if digest not in self._agent.store.checkpoints:
            raise NotFoundError(f"this engine does not hold {digest}")
        return self._agent.store.checkpoints[digest]
