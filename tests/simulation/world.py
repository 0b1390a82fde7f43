"""One simulated cluster with one fleet: the real operator and gateway, and what a user can do to them."""

import asyncio
import itertools
import logging
import random
import sys
import traceback
from collections import deque
from contextlib import suppress
from types import SimpleNamespace

from enginefleet.api.base import API_VERSION
from enginefleet.api.fleet import EngineFleet
from enginefleet.api.generation import GENERATE_PATH
from enginefleet.api.rollout import ModelRollout
from enginefleet.controller import watching
from enginefleet.controller.render.images import ImageSource
from enginefleet.gateway.dispatch import Dispatch, Job
from enginefleet.gateway.publishing import Publishing
from enginefleet.gateway.view import View
from enginefleet.kube.client import Kind, KubeError
from enginefleet.transport.waiting import race
from tests.simulation.api_server import ApiServer, Client
from tests.simulation.checkpoints import replace_transfers, source_of
from tests.simulation.engine import Broadcasts
from tests.simulation.guarantees import HANG, Guarantees
from tests.simulation.loop import Process, virtual_time
from tests.simulation.network import Network, Server
from tests.simulation.nodes import Nodes

FLEET = {"model": {"source": source_of("good", 0)}, "engine": {"type": "vllm"}}
_TRACE_LINES = 60


class ViolationError(AssertionError):
    def __init__(self, guarantee, what, trace):
        super().__init__("\n".join([f"Guarantee {guarantee}: {what}", *trace]))
        self.guarantee = guarantee


def simulate(seed, story):
    """Run `story(world)` in a new world. Returns its result, or raises ViolationError."""
    with virtual_time(seed) as (loop, patch):

        async def main():
            world = World(seed, patch)
            world.start_operator()
            task = Process("user").start(story(world))
            await asyncio.wait([task, world.violated], return_when=asyncio.FIRST_COMPLETED)
            return world.violated.result() if world.violated.done() else task.result()

        return loop.run_until_complete(main())


class World:
    def __init__(self, seed, patch):
        self.chance = random.Random(seed)
        self.patch = patch
        self.loop = asyncio.get_running_loop()
        self.violated = self.loop.create_future()
        self.trace = deque(maxlen=_TRACE_LINES)
        self.can_swap = True
        self.effects = 0
        """Twice the operators' writes and goals: there is a moment before each, and one after."""
        self.last_effect = ""
        self.crash_at = None
        self.operators = []
        self.gateway = None
        self._began = self.loop.time()
        self._numbers, self._terms = itertools.count(1), itertools.count(1)
        self.api = ApiServer()
        self.network = Network(self.chance, self._on_effect)
        self.nodes = Nodes(self)
        self.guarantees = Guarantees(self)
        self.broadcasts = Broadcasts(self.guarantees)
        replace_transfers(patch, self.chance)
        self.loop.set_exception_handler(lambda _, facts: self._on_surprise(facts.get("exception")))
        patch.setattr(logging.Logger, "isEnabledFor", lambda _, level: level >= logging.WARNING)
        patch.setattr(logging.Logger, "_log", self._on_log)
        # kopf's part is to call handlers with the events of their resources.
        decorators = SimpleNamespace(event=_register, login=_ignore)
        patch.setattr(watching.kopf, "on", decorators)

    def note(self, line):
        self.trace.append(f"{self.loop.time() - self._began:8.3f}  {line}")

    def fail(self, guarantee, what):
        if not self.violated.done():
            self.violated.set_exception(ViolationError(guarantee, what, self.trace))

    @property
    def fleet(self):
        body = self.api.objects["enginefleets"].get("policy")
        return body and EngineFleet.model_validate(body)

    @property
    def rollout(self):
        body = self.api.objects["modelrollouts"].get("policy")
        return body and ModelRollout.model_validate(body)

    def admin_token(self):
        return self.nodes.tokens[self.gateway.fleet]["admin"] if self.gateway else ""

    def put(self, kind, spec):
        """As `kubectl apply`."""
        if old := self.api.objects[kind.plural].get("policy"):
            self.api.store(kind.plural, old | {"spec": spec})
        else:
            metadata = {"name": "policy", "namespace": "default"}
            body = {"apiVersion": API_VERSION, "kind": kind.__name__, "metadata": metadata, "spec": spec}
            self.api.handle("POST", Kind.of(kind).path("default"), body)

    def delete(self, plural, name="policy"):
        with suppress(KubeError):
            self.api.handle("DELETE", f"/namespaces/default/{plural}/{name}", {})

    def start_operator(self, tag="1"):
        """It takes the Lease at once, whatever its predecessor believes."""

        async def is_held():
            return self._leader is process

        term, kube = next(self._terms), Client(self.api, self.network)
        self._leader = process = Process(f"operator-{term}")
        lease, handlers, selectors = SimpleNamespace(term=term, is_held=is_held), {}, {}
        operator = watching.Operator(kube, self.network, ImageSource(tag=tag), lease)
        operator.register(handlers, SimpleNamespace(watching=SimpleNamespace(label_selectors=selectors)))
        for resource, handler in handlers.items():
            process.start(_watch(kube, resource, handler, selectors.get(resource)))
        process.start(operator.follow_pods("default"))
        self.operators.append(SimpleNamespace(process=process, kube=kube, operator=operator))
        return process

    def kill_operator(self, process, *, back_in=0):
        process.kill()
        self.operators = [each for each in self.operators if each.process is not process]
        self.loop.call_later(back_in, lambda: self._leader.alive or self.start_operator())

    def ensure_gateway(self, fleet):
        if self.gateway is None:
            process, tokens = Process("gateway"), self.nodes.tokens[fleet]
            kube = Client(self.api, self.network)
            view = View(kube, self.network, lambda: tokens["internal"], "default", "policy")
            dispatch = Dispatch(view)
            process.start(race(view.run(), dispatch.run()))
            self.network.servers["gateway"] = Server(process, Publishing(view).routes(), tokens["admin"])
            self.gateway = SimpleNamespace(process=process, kube=kube, dispatch=dispatch, fleet=fleet)

    def stop_gateway(self):
        if gateway := self.gateway:
            gateway.process.kill()
        self.gateway = None

    def request(self):
        """Its body is the serial that had completed when it began."""
        if gateway := self.gateway:
            body = b"%d" % self.guarantees.completed.get(gateway.fleet, 0)
            fields = {"path": GENERATE_PATH, "body": body, "has_adapter": False, "write": None, "asked": 1}
            job = Job(f"request-{next(self._numbers)}", result=self.loop.create_future(), **fields)
            killed = self.guarantees.engines_killed
            job.result.add_done_callback(lambda done: self.guarantees.on_reply(done.result(), killed))
            gateway.dispatch.scheduler.add(job)

    def _on_effect(self, process, moment):
        if process.name.startswith("operator"):
            self.effects, self.last_effect = self.effects + 1, moment
            if self.effects == self.crash_at:
                self.note(f"FAULT {process.name} crashes {moment}")
                self.kill_operator(process, back_in=self.chance.choice([0, 0.3, 3]))

    def _on_log(self, _level, _message, _arguments, exc_info=None, **_):
        if exc_info:
            self._on_surprise(sys.exception())

    def _on_surprise(self, error):
        place = "".join(traceback.format_exception(error)[-4:])
        self.fail(HANG, f"an error that nobody expected:\n{place}")


def _register(*resource, registry, **_):
    return lambda handler: registry.setdefault(resource, handler)


def _ignore(**_):
    return lambda _: None


async def _watch(kube, resource, handler, selector):
    """As kopf: after a gap it lists all objects again, and says nothing of those that went meanwhile."""
    about, path = SimpleNamespace(plural=resource[2]), f"/namespaces/default/{resource[2]}"
    query = {"labelSelector": selector} if selector else {}
    while True:
        with suppress(KubeError):
            listing = await kube.request("GET", path, query=query)
            for body in listing["items"]:
                await handler(event={"type": None, "object": body}, body=body, resource=about)
            async for event in kube.watch(
                path, resourceVersion=listing["metadata"]["resourceVersion"], **query
            ):
                await handler(event=event, body=event["object"], resource=about)
