"""Agents with no engine and no disk, by the thousand in one process. Weights reach them in no time.

They speak through the real agent's link, and answer no request. tests/simulation/test_standins.py holds
them to the states that real agents report.
"""

import asyncio
import secrets
from collections import defaultdict

from aiohttp import web

from enginefleet.api import agent as protocol
from enginefleet.api.channel import CHANNEL_PATH
from enginefleet.api.revision import Commit
from enginefleet.transport import serving
from enginefleet.transport.waiting import Changes
from enginefleet_engine.agent.link import Link

_SWAP = Commit(method="Swap", stall_microseconds=0)


class StandIns(dict):
    """By URL."""

    def __init__(self, digest_of):
        self.digest_of = digest_of
        """What a source gives."""
        self.waiting = defaultdict(dict)
        """For each URL, those that take weights from it."""

    def add(self, url, ranks):
        """With no ranks, it is a store."""
        self[url] = StandIn(self, url, ranks)

    def application(self, outline):
        """For all of them: the address that was called says which one is meant."""

        def called(request):
            return self["http://{}:{}".format(*request.transport.get_extra_info("sockname"))]

        async def link(request):
            return await called(request).link.connect(request)

        async def state(request):
            return await called(request).link.tell_once(request)

        async def channel(request):
            await (socket := web.WebSocketResponse()).prepare(request)
            async for _ in socket:
                pass
            return socket

        async def template(request):
            return serving.reply(outline.for_publishing(request.query["dtype"]))

        async def upload(request):
            await request.read()
            called(request).take(request.match_info["digest"])
            return web.Response(status=204)

        app = serving.application(lambda _: None, ready=lambda: True)
        app.router.add_get(CHANNEL_PATH, channel)
        app.router.add_get(protocol.LINK_PATH, link)
        app.router.add_get(protocol.STATE_PATH, state)
        app.router.add_get(protocol.TEMPLATE_PATH, template)
        app.router.add_put(protocol.CHECKPOINT_PATH, upload)
        return app


class StandIn:
    def __init__(self, others, url, ranks):
        self.state, self._goal = protocol.AgentState(run=secrets.token_hex(4)), protocol.Goal()
        self._others, self._url, self._ranks, self._changes = others, url, ranks, Changes()
        self.link = Link(lambda: self.state, self.set_goal, self._changes, bool)

    def set_goal(self, goal):
        """As a real agent, it reports that it has the goal before it has done anything about it."""
        self._goal = goal = goal.after(self._goal)
        wanted = goal.serve.revision.serial if goal.serve else 0
        self._report(goal=goal.id, term=goal.term, floor=goal.floor, wanted=wanted)
        asyncio.get_running_loop().call_later(0.001, self._work)

    def take(self, digest):
        self._work(digest)

    def _work(self, uploaded=None):
        goal, others, staged, needs = self._goal, self._others, [], []
        holds = {*self.state.holds, uploaded}
        for delivery in filter(None, [goal.serve, goal.stage]):
            revision, urls = delivery.revision, (*delivery.relays, *delivery.peers)
            digest = revision.digest or others.digest_of(revision.source)
            if digest in holds or delivery.source or any(digest in others[url].state.holds for url in urls):
                staged.append(protocol.Staged(serial=revision.serial, digest=digest))
            elif delivery.upload:
                needs.append(protocol.Need(digest=digest, held=self.state.holds))
            elif urls:
                others.waiting[urls[0]][self] = None
        kept = {each.digest for each in staged} | (holds & {goal.fallback} - {None})
        fields = {"holds": tuple(sorted(kept)), "staged": tuple(staged), "needs": tuple(needs)}
        if self._ranks and staged and staged[0].serial == self.state.wanted:
            fields |= {"ranks": self._ranks, "incarnation": self.state.run, "serving": True}
            fields |= {"live": goal.serve.revision.stamp, "commit": self.state.live and _SWAP}
        if kept.difference(self.state.holds):
            for each in others.waiting.pop(self._url, ()):
                asyncio.get_running_loop().call_soon(each._work)
        self._report(**fields)

    def _report(self, **fields):
        if any(getattr(self.state, name) != value for name, value in fields.items()):
            self.state = self.state.replace(sequence=self.state.sequence + 1, **fields)
            self._changes.notify()
