"""Real agents without engines, with the real planner routing between them. The first holds a checkpoint."""

import asyncio
import os
import sys
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

from enginefleet.api import names
from enginefleet.api.revision import Publication, Revision, Weights
from enginefleet.controller.observe import observe_engine
from enginefleet.controller.plan.goals import plan_goals
from enginefleet.local.processes import Processes
from enginefleet.transport.agents import AgentLinks
from enginefleet.transport.calls import new_session
from enginefleet.transport.waiting import Changes
from enginefleet.weights.checkpoint import Checkpoint
from enginefleet.weights.folder import read_folder
from enginefleet.weights.store import Store
from enginefleet_engine.agent.fetching import fetch
from tests.support.plans import SPEC

TOKEN = "internal"


class Stores:
    def __init__(self, session, seed):
        self.seed, self.pods, self.processes = seed, [], []
        self.changes = Changes()
        self.links = AgentLinks(session, lambda: TOKEN, lambda _: self.changes.notify())

    @classmethod
    @asynccontextmanager
    async def running(cls, state, count, source, network="127.2.0"):
        (state / "internal").write_text(TOKEN)
        store, processes = Store(state / "0"), Processes(state)
        digest = fetch(f"file://{source}", "", folder := store.scratch())["digest"]
        seed = store.adopt(Checkpoint(folder, read_folder(folder).outline, digest))
        async with AsyncExitStack() as stack:
            stack.callback(processes.end_all)
            stores = cls(await stack.enter_async_context(new_session()), seed)
            stack.push_async_callback(stores.links.close)
            for index in range(count + 1):
                address = f"{network}.{index + 1}"
                variables = {
                    names.POD_IP_ENV: address,
                    names.TOKENS_ENV: str(state),
                    names.STAGING_ENV: str(state / str(index)),
                }
                command = [sys.executable, "-m", "enginefleet_engine.agent"]
                stores.processes.append(
                    processes.start(command, state / f"{index}.log", os.environ | variables)
                )
                labels = {names.STORE_LABEL: "", names.ENGINE_LABEL: str(index)}
                status = {
                    "podIP": address,
                    "containerStatuses": [{"name": "store", "state": {"running": {}}}],
                }
                stores.pods.append(
                    {"metadata": {"name": str(index), "uid": str(index), "labels": labels}, "status": status}
                )
            stores.links.follow(stores.pods)
            await asyncio.wait_for(
                stores.changes.until(lambda: all(link.state for link in stores.links)), 120
            )
            yield stores

    def holding(self, digest=None):
        return [
            link for link in self.links if link.state and (digest or self.seed.digest) in link.state.holds
        ]

    async def steer(self, active, target=None):
        """One pass of the operator, toward these digests."""

        def revision(digest, serial):
            published = Publication(id="call", trainer="one", digest=digest)
            return Revision(
                version=serial, origin="trainer", published=published, serial=serial, digest=digest
            )

        staging = {"target": revision(target, 2), "phase": "Staging"} if target else {}
        weights = Weights(serial=2, active=revision(active, 1), **staging)
        engines = [observe_engine([pod], link.state) for pod, link in zip(self.pods, self.links, strict=True)]
        goals = plan_goals(SPEC.replace(sync=SPEC.sync.replace(method="checkpoint")), weights, None, engines)
        await asyncio.gather(
            *(
                self.links.get(e.uid).set_goal(goals[e.uid])
                for e in engines
                if e.answers and e.agent.goal != goals[e.uid].id
            )
        )

    async def spread(self, target=None):
        """Until every agent that answers holds the target or, with none, the seed."""
        async with asyncio.timeout(300):
            while len(self.holding(target)) < sum(bool(link.state) for link in self.links):
                await self.steer(self.seed.digest, target)
                await self.changes.within(0.05, partial(bool, False))
