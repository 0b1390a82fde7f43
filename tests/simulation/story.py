"""What a seed does to a fleet: a few random changes, with faults between them, and then calm."""

import asyncio
import itertools

from enginefleet.api.fleet import EngineFleet
from enginefleet.api.rollout import ModelRollout
from enginefleet.api.strategy import ABORT_ANNOTATION, PROMOTE_ANNOTATION
from enginefleet.transport.waiting import Changes
from tests.simulation import ending, faults
from tests.simulation.checkpoints import KINDS, digest_of, source_of
from tests.simulation.trainer import Trainer
from tests.simulation.world import FLEET

_PROBES = [{"prompt": "?", "contains": "sense"}]
_STRATEGIES = (
    {},
    {},
    {"type": "Rolling"},
    {"type": "Rolling", "maxUnavailable": 2, "progressDeadlineSeconds": 15},
    {"type": "Canary", "canary": {"steps": [{"percent": 30, "pauseSeconds": 2}], "probes": _PROBES}},
    {"type": "Canary", "canary": {"steps": [{"percent": 50}], "probes": _PROBES}},
)
_BUNDLES = ({}, {}, {"tensorParallel": 2}, {"tensorParallel": 2, "gpusPerNode": 1})


async def story(world):
    chance, user = world.chance, User(world)
    world.can_swap = chance.random() < 0.7
    writes = Changes()
    world.api.listeners.append(lambda plural, *_: plural == "enginefleets" and writes.notify())
    user.create()
    if chance.random() < 0.8:
        await writes.within(10, lambda: world.fleet.status.ready_replicas == user.spec["replicas"])
    for _ in range(chance.randint(2, 4)):
        steps = [user.act, *[lambda: faults.strike(world, user)] * chance.choice([0, 1, 1, 2]), world.request]
        for step in chance.sample(steps, len(steps)):
            step()
            # A version's phases are short, so half of the steps come right after a status write.
            if chance.random() < 0.5:
                later = world.api.version + chance.randint(1, 4)
                await writes.within(1, lambda later=later: world.api.version >= later)
            else:
                await asyncio.sleep(chance.choice([0.01, 0.1, 0.5, 2]) * chance.random())
    await faults.end(world)
    return await ending.check(world, user)


async def serving(world, method, replicas):
    """The beginning of a story that is told by hand."""
    user = User(world)
    user.spec = FLEET | {"replicas": replicas, "sync": {"method": method}}
    user.create()
    await ending.rest(world)
    return user


class User:
    """Changes the fleet's spec, and its version: by git or with a trainer."""

    def __init__(self, world):
        self._world, self._chance = world, world.chance
        self._numbers = itertools.count(1)
        self._version = 0
        self._rollouts = []
        self.trainers = []
        self.trains = self._chance.random() < 0.5
        self._methods = ["delta", "nccl"] if self.trains else ["delta", "checkpoint", "checkpoint", "restart"]
        self.spec = FLEET | {
            "replicas": self._chance.choice([1, 2, 2, 3]),
            "sync": {"method": self._chance.choice(self._methods)},
            "bundle": self._chance.choice(_BUNDLES),
        }

    def create(self):
        self._world.note(f"USER creates the fleet: {self.spec}")
        self._world.put(EngineFleet, self.spec)

    def act(self):
        own = (
            {self.publish: 7, self._train: 5, self._resume: 2, self._publish_as_replaced: 1}
            if self.trains
            else {self._roll_out: 9, self._revert: 2, self._steer: 2}
        )
        actions = own | {self._scale: 3, self._change_spec: 3, self._delete_rollout: 0.7, self._recreate: 0.7}
        self._chance.choices(list(actions), list(actions.values()))[0]()

    def change(self, **fields):
        self._world.note(f"USER sets {fields}")
        self.spec = self.spec | fields
        self._world.put(EngineFleet, self.spec)

    def publish(self, kind=None, *, rewind=False, trainer=None, seconds=20):
        if not self.trainers:
            self.start_trainer()
        trainer, self._version = trainer or self.trainers[-1], self._version + 1
        digest = digest_of(kind or self._chance.choice(["good"] * 9 + ["unloadable"]), next(self._numbers))
        self._world.note(f"USER {trainer.process.name} publishes version {self._version}, {rewind=}")
        return trainer.publish(self._version, digest, rewind=rewind, seconds=seconds)

    def start_trainer(self):
        self.trainers.append(Trainer(self._world, f"trainer-{len(self.trainers) + 1}"))

    def declare(self, kind, strategy):
        self._version += 1
        source = source_of(kind, next(self._numbers))
        self._apply({"fleet": "policy", "version": self._version, "source": source, "strategy": strategy})

    def _apply(self, spec):
        self._rollouts.append(spec)
        how = spec["strategy"].get("type", "AllAtOnce")
        self._world.note(f"USER rolls out version {spec['version']}, {spec['source']}, {how}")
        self._world.put(ModelRollout, spec)

    def _roll_out(self):
        self.declare(self._chance.choice([*KINDS, *["good"] * 6]), self._chance.choice(_STRATEGIES))

    def _revert(self):
        self._apply(self._rollouts[-2]) if len(self._rollouts) > 1 else self._roll_out()

    def _steer(self):
        world, fleet = self._world, self._world.fleet
        if not (world.rollout and (target := fleet.status.weights.abortable)):
            return self._roll_out()
        key, end = self._chance.choice([(ABORT_ANNOTATION, ""), (PROMOTE_ANNOTATION, "/all")])
        world.note(f"USER {key} for #{target.serial}")
        note = {"metadata": {"annotations": {key: f"{fleet.metadata.uid}/{target.serial}{end}"}}}
        return world.api.handle("PATCH", "/namespaces/default/modelrollouts/policy", note)

    def _resume(self):
        """From a checkpoint, so numbers repeat. The old trainer may live on."""
        if self.trainers and self._chance.random() < 0.6:
            self.trainers[-1].process.kill()
        self.start_trainer()
        self._version = max(self._version - 2, 0)
        self.publish(rewind=True)

    def _train(self):
        """One right after the other, so that the later ones take spare serials."""
        for _ in range(3):
            self.publish()

    def _publish_as_replaced(self):
        self.publish(trainer=next((each for each in self.trainers if each.process.alive), None))

    def _scale(self):
        self.change(replicas=self._chance.choice([0, 1, 2, 3, 4]))

    def _change_spec(self):
        choose, sync = self._chance.choice, self.spec["sync"]
        source = source_of(choose(["good", "retokenized", "missing", "unloadable"]), next(self._numbers))
        fields = choose(
            [
                {"model": self.spec["model"] | {"maxModelLen": choose([64, 128])}},
                {"model": self.spec["model"] | {"source": source}},
                {"engine": FLEET["engine"] | {"args": ["--port=1"]}},
                {"engine": FLEET["engine"]},
                {"bundle": choose(_BUNDLES)},
                {"sync": sync | {"method": choose(self._methods)}},
                {"sync": sync | {"inFlight": choose(["drain", "abort"])}},
            ]
        )
        self._world.guarantees.may_abort |= fields.get("sync", {}).get("inFlight") == "abort"
        self.change(**fields)

    def _delete_rollout(self):
        self._world.note("USER deletes the rollout")
        self._world.delete("modelrollouts")

    def _recreate(self):
        self._world.note("USER deletes the fleet")
        self._world.delete("enginefleets")
        self.create()
