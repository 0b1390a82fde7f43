"""An engine's process and its plug-in, as the real agent sees them. It knows which weights it truly holds."""

import asyncio
import secrets
from types import SimpleNamespace

from enginefleet.api import errors
from enginefleet.transport.waiting import Changes, race
from enginefleet_engine.agent import steps
from enginefleet_engine.drivers.base import label_of
from enginefleet_engine.plugin.orders import Outcome
from tests.simulation.checkpoints import kind_of

MIXED = "mixed"


class Engine:
    """Its own driver, too."""

    def __init__(self, world, pod, config, checkpoint):
        self.driver, self.config = self, config
        self.incarnation = secrets.token_hex(4)
        self.ranks = config.shape.ranks
        self.weights = checkpoint.digest
        self.stamp = None
        self.paused = False
        self.killed = False
        self._world = world
        self._pod = pod
        self._staged = self._committed = None
        self._changes = Changes()

    def kill(self):
        self._world.guarantees.engines_killed += not self.killed
        self.killed = True
        self._changes.notify()

    async def run(self, operate):
        async def until_exit():
            await self._changes.until(lambda: self.killed)
            raise errors.EngineFailedError("the engine was killed")

        await race(until_exit(), operate(self))

    async def token(self):
        """Returns when a token is made. The caller looks at what it was made with."""
        await self._take_time(0.4)
        await self._changes.until(lambda: not self.paused)

    async def started(self):
        await self._take_time(1)
        if kind_of(self.weights) == "unloadable":
            raise errors.EngineFailedError("the engine cannot load the checkpoint")

    async def until_silent(self):
        await asyncio.Future()

    until_a_rank_ends = until_silent

    async def take(self, step):
        match step:
            case steps.Trace() if not self._world.can_swap:
                raise errors.CannotSwapError("the engine repacks its weights")
            case steps.StageSwap():
                await self._take_time(0.05)
                if not steps.probed(step.digest) and kind_of(step.digest) == "unloadable":
                    raise errors.CannotSwapError("its tensors do not fit")
                self._staged = step
            case steps.Compare() if step.digest != self.weights:
                raise errors.WeightsDivergedError("the live weights are not those of the checkpoint")
            case steps.JoinBroadcast():
                await self._world.broadcasts.receive(step, self.ranks)
                self._pod.disk.adopt(step.digest)
        return []

    async def order(self, order):
        if order.confirm and order.confirm != self._committed:
            raise errors.WeightsDivergedError("the engine took the new version's label without its weights")
        return [Outcome(hashes={"all": self.weights})]

    async def label(self, stamp):
        await self._take_time(0.02)
        if (staged := self._staged) and staged.label == label_of(stamp):
            self.weights = staged.digest if staged.base == self.weights else MIXED
            self._staged, self._committed = None, staged.label
        self.stamp = stamp
        self._changed()

    async def load(self, digest):
        self.weights = MIXED
        self._changed()
        await self._take_time(0.1)
        if not steps.probed(digest):
            assert digest in self._pod.disk.checkpoints, "the agent has evicted what the engine is loading"
            if kind_of(digest) == "unloadable":
                raise errors.LoadFailedError("the engine refused the weights")
        self.weights = digest

    async def pause(self):
        self.paused = True

    async def resume(self):
        self.paused = False
        self._changed()

    async def encode(self, _):
        return [1]

    async def sample(self, *_):
        text = "noise" if self.weights[0].isdigit() and kind_of(self.weights) == "babbling" else "sense"
        return SimpleNamespace(tokens=[self.weights], logprobs=[0.0], text=text)

    def _changed(self):
        self._changes.notify()
        gate = self._pod.agent.gate
        if not self.paused and (gate.is_open or len(gate.requests)):
            self._world.guarantees.could_make_token(self._pod, self)

    async def _take_time(self, seconds):
        await asyncio.sleep(seconds * self._world.chance.uniform(0.3, 1))


class Broadcasts:
    """The collective: it succeeds if every rank of the epoch takes part."""

    def __init__(self, guarantees):
        self._guarantees = guarantees
        self._waiting = {}

    async def receive(self, step, ranks):
        done = asyncio.Future()
        self._waiting[done] = step, range(step.rank_offset, step.rank_offset + ranks)
        try:
            async with asyncio.timeout(step.epoch.rendezvous.timeout_seconds):
                await done
        except TimeoutError:
            raise errors.GroupFailedError("the other ranks did not come") from None
        finally:
            del self._waiting[done]

    async def send(self, epoch, digest):
        await asyncio.sleep(0.1)
        members = {
            done: ranks
            for done, (step, ranks) in self._waiting.items()
            if (step.epoch.key, step.digest) == (epoch.key, digest) and not done.done()
        }
        ranks = sorted(rank for each in members.values() for rank in each)
        self._guarantees.on_broadcast(ranks, epoch)
        for done in members:
            if len(ranks) == epoch.world_size - 1:
                done.set_result(None)
            else:
                done.set_exception(errors.GroupFailedError("a rank has left"))
