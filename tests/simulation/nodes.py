"""Kubelets, the garbage collector and the gateway's Deployment. An engine's pod runs the real agent."""

import asyncio
import base64
import itertools
from functools import partial

from enginefleet.api import names
from enginefleet.api.agent import EngineConfig
from enginefleet.api.errors import FleetError
from enginefleet.api.generation import GENERATE_PATH
from enginefleet.transport.calls import Peer
from enginefleet.transport.waiting import race
from enginefleet_engine.agent.agent import Agent
from enginefleet_engine.agent.channel import Channels
from enginefleet_engine.agent.context import Context
from enginefleet_engine.agent.control import Control
from tests.simulation.checkpoints import Disk
from tests.simulation.engine import Engine
from tests.simulation.loop import CURRENT, Process
from tests.simulation.network import Server, Socket


def owner_of(body):
    return next((owner["uid"] for owner in body["metadata"].get("ownerReferences", ())), None)


class Pod:
    """Its address is a readable name. A follower's pod runs nothing: its leader's engine stands for it."""

    def __init__(self, world, body, number):
        meta, container = body["metadata"], body["spec"]["containers"][0]
        self.name, self.fleet = meta["name"], owner_of(body)
        self.host = (
            f"{meta['generateName'].removeprefix('policy-')}{chr(97 + number % 26)}{number // 26 or ''}"
        )
        self.instance = meta["labels"].get(names.INSTANCE_LABEL)
        self.leads = meta["labels"].get(names.NODE_RANK_LABEL, "0") == "0"
        self.disk = Disk()
        self.agent = self.engine = None
        self.process = Process(self.host)
        self.deleted = asyncio.Event()
        self._world = world
        self._container = container["name"]
        text = next((each["value"] for each in container["env"] if each["name"] == names.ENGINE_ENV), None)
        self._config = EngineConfig.model_validate_json(text) if text else None
        self.process.start(self._run())

    def crash(self):
        """The container ends, and starts again with the same disk."""
        self._stop()
        self._report(
            containerStatuses=[{"name": self._container, "ready": False, "state": {"terminated": {}}}]
        )
        self.process = Process(self.host)
        self.process.start(self._run())

    def evict(self):
        self._stop()
        self._report(phase="Failed", reason="Evicted", containerStatuses=[])
        if self.deleted.is_set():
            self.remove()

    def lose_node(self):
        """Nothing is reported until the node is deleted."""
        self._world.network.dark.add(self.host)
        self._stop()

    def remove(self):
        self.process.kill()
        if self.name in self._world.api.objects["pods"]:
            self._world.api.remove("pods", self.name)

    def _stop(self):
        self.process.kill()
        self.agent = None
        for pod in self._world.nodes.pods.values():
            if pod.engine and (pod is self or (self.instance and pod.instance == self.instance)):
                pod.engine.kill()

    def _report(self, **status):
        api = self._world.api
        body = api.objects["pods"][self.name]
        placed = {"spec": body["spec"] | {"nodeName": self.host}, "status": body.get("status", {}) | status}
        api.store("pods", body | placed)

    async def _run(self):
        world = self._world
        await asyncio.sleep(world.chance.uniform(0.05, 0.5))
        running = [{"name": self._container, "ready": False, "state": {"running": {}}}]
        self._report(phase="Running", podIP=self.host, containerStatuses=running)
        if self.leads:
            token = world.nodes.tokens[self.fleet]["internal"]
            context = Context(self.host, self.disk, lambda url: Peer(world.network, url, lambda: token))
            agent = self.agent = Agent(self._config, context, world.network)
            agent.set_goal = partial(self._take_goal, agent.set_goal)
            channels = Channels({GENERATE_PATH: self._generate}, token.__eq__)
            routes = [*Control(agent, token.__eq__).routes(), *channels.routes()]
            world.network.servers[self.host] = Server(self.process, routes, token)
            await race(agent.run(), self._drain())
        else:
            await self.deleted.wait()
        self.remove()

    def _take_goal(self, set_goal, goal):
        self._world.guarantees.on_goal(self, goal)
        set_goal(goal)

    async def _drain(self):
        await self.deleted.wait()
        await self.agent.drain()
        if len(self.agent.gate.requests):
            self._world.guarantees.on_broken_request(self, "the agent has ended")

    async def _generate(self, call, _report):
        guarantees, engine = self._world.guarantees, None
        try:
            async with self.agent.gate.admit(call) as (engine, stamps):
                guarantees.on_admission(self, stamps[0], int(call.body))
                for _ in range(3):
                    await engine.token()
                    guarantees.could_make_token(self, engine, stamps)
        except FleetError as error:
            if engine and not engine.killed:
                guarantees.on_broken_request(self, error)
            raise
        return b"tokens"


class Nodes:
    def __init__(self, world):
        self.pods = {}
        self.tokens = {}
        """By the fleet's uid."""
        self._world = world
        self._numbers = itertools.count()
        self._process = Process("kubernetes")
        world.api.listeners.append(self._on_change)
        world.patch.setattr("enginefleet_engine.agent.supervisor.run_engine", self._run_engine)
        world.patch.setattr("enginefleet_engine.agent.sampling.sample", Engine.sample)
        world.patch.setattr("aiohttp.web.WebSocketResponse", Socket)
        world.patch.setattr("enginefleet_engine.agent.channel._LOAD_SECONDS", 5)  # Only to save time.

    async def _run_engine(self, config, checkpoint, _context, _session, operate):
        pod = next(each for each in self.pods.values() if each.process is CURRENT.get())
        pod.engine = Engine(self._world, pod, config, checkpoint)
        await pod.engine.run(operate)

    def _on_change(self, plural, kind, body):
        name, fleet = body["metadata"]["name"], self._world.api.objects["enginefleets"].get("policy")
        if plural == "pods":
            self._on_pod(kind, name, body)
        elif plural == "secrets":
            self.tokens[owner_of(body)] = {
                k: base64.b64decode(v).decode() for k, v in body["data"].items() if v
            }
        elif plural == "deployments" and kind == "DELETED":
            self._world.stop_gateway()
        elif plural == "deployments":
            self._process.start(self._deploy(name))
        orphaned = owner_of(body) not in (None, fleet and fleet["metadata"]["uid"])
        if (plural, kind) == ("enginefleets", "DELETED") or (kind == "ADDED" and orphaned):
            self._process.start(self._collect_garbage())

    def _on_pod(self, kind, name, body):
        if kind == "ADDED":
            self.pods[name] = Pod(self._world, body, next(self._numbers))
            self._world.note(f"pod {self.pods[name].host} is created")
        elif kind == "DELETED":
            pod = self.pods.pop(name)
            pod.process.kill()
            self._world.network.servers.pop(pod.host, None)
        elif "deletionTimestamp" in body["metadata"] and not self.pods[name].deleted.is_set():
            self._world.note(f"pod {self.pods[name].host} is deleted")
            self.pods[name].deleted.set()
            if body["status"].get("phase") == "Failed":
                asyncio.get_running_loop().call_soon(self.pods[name].remove)

    async def _deploy(self, name):
        await asyncio.sleep(0.1)
        if body := self._world.api.objects["deployments"].get(name):
            counts = dict.fromkeys(
                ("replicas", "availableReplicas", "updatedReplicas"), body["spec"]["replicas"]
            )
            status = counts | {"observedGeneration": body["metadata"]["generation"]}
            self._world.api.store("deployments", body | {"status": status})
            self._world.ensure_gateway(owner_of(body))

    async def _collect_garbage(self):
        api = self._world.api
        await asyncio.sleep(self._world.chance.uniform(0, 2))
        owners = {None, *(each["metadata"]["uid"] for each in api.objects["enginefleets"].values())}
        for plural, objects in list(api.objects.items()):
            for name in [name for name, body in objects.items() if owner_of(body) not in owners]:
                api.handle("DELETE", f"/namespaces/default/{plural}/{name}", {})
