"""What each agent is told to serve and to stage, and where to get it."""

from collections.abc import Sequence

from enginefleet.api.agent import TEMPLATE_SERIAL, Delivery, Epoch, Goal
from enginefleet.api.fleet import FleetSpec
from enginefleet.api.group import WeightGroup
from enginefleet.api.revision import Revision, Weights
from enginefleet.controller.plan.engines import Engine, holders
from enginefleet.controller.plan.group import being_sent

_PEERS_OFFERED = 3


def plan_goals(
    spec: FleetSpec, weights: Weights, group: WeightGroup | None, engines: Sequence[Engine]
) -> dict[str, Goal]:
    """Goals by pod uid, for every agent that answers."""
    answering = sorted(
        (engine for engine in engines if engine.answers), key=lambda each: (each.index, each.pod)
    )
    target, active = weights.target, weights.active
    sent_in = group if being_sent(weights) else None
    routes = {
        revision.serial: _Routes(revision, answering, sent_in if revision is target else None)
        for revision in (active, target)
        if revision
    }
    held_back = _held_back(weights, answering)
    template = _template(spec, weights, answering)
    goals = {}
    for engine in answering:
        serve, stage = (active, target) if engine.uid in held_back else (weights.committed, None)
        goal = Goal(
            serial=weights.serial,
            serve=routes[serve.serial].to(engine) if serve else None,
            stage=routes[stage.serial].to(engine) if stage and engine.present else None,
            template=template.get(engine.uid),
            fallback=active.digest if active else None,
            floor=weights.floor,
            sync=spec.sync,
        )
        goals[engine.uid] = goal.replace(id=goal.fingerprint())
    return goals


def _template(spec: FleetSpec, weights: Weights, engines: Sequence[Engine]) -> dict[str, Delivery]:
    """With all copies lost, or none yet, one engine fetches a source so that a new trainer can publish."""
    revision = weights.committed or weights.target
    describer = next((engine for engine in engines if engine.present), None)
    if spec.sync.method != "nccl" or describer is None:
        return {}
    if revision and (revision.source or holders(engines, revision.digest)):
        return {}
    source = weights.template_source or spec.model.source
    return {
        describer.uid: Delivery(
            revision=Revision(version=0, origin="fleet", source=source, serial=TEMPLATE_SERIAL)
        )
    }


def _held_back(weights: Weights, engines: Sequence[Engine]) -> set[str]:
    """The engines that stay on the active revision for now. Those that must restart go one at a time."""
    target = weights.target
    if target is None or weights.phase == "Fencing":
        return set()
    if weights.phase == "Staging":
        return {engine.uid for engine in engines}
    restarts = [
        engine
        for engine in engines
        if (staged := engine.agent.staged_for(target.serial)) and staged.needs_restart and engine.present
    ]
    told = [engine for engine in restarts if engine.agent.wanted == target.serial]
    queue = [engine for engine in restarts if engine.serving and engine.agent.wanted != target.serial]
    busy = any(not e.agent.serves(target.serial) and not e.agent.setback_for(target.serial) for e in told)
    return {engine.uid for engine in (queue if busy else queue[1:])}


class _Routes:
    """The ways in which one revision can travel."""

    def __init__(self, revision: Revision, engines: Sequence[Engine], group: WeightGroup | None) -> None:
        self._revision = revision
        self._peers = [engine.url for engine in holders(engines, revision.digest) if engine.url]
        self._offsets = {member.pod: member.rank_offset for member in group.status.members} if group else {}
        self._epoch = group and Epoch(
            key=group.epoch_key,
            trainer=group.status.trainer,
            rendezvous=group.spec.rendezvous,
            world_size=group.status.world_size,
        )
        # Without a group the trainer uploads to one engine, and the others fetch from that one.
        present = [engine for engine in engines if engine.present]
        grouped = group and any(engine.up for engine in engines)
        orphaned = revision.published and not self._peers and not grouped and present
        self._uploader = min(present, key=self._has_failed).uid if orphaned else None

    def to(self, engine: Engine) -> Delivery:
        if self._revision.digest in engine.agent.holds:
            return Delivery(revision=self._revision)
        # The first rank to finish makes a peer, but the others must not break off for that.
        receiving = any(need.epoch and need.epoch == self._epoch for need in engine.agent.needs)
        if engine.pod in self._offsets and (receiving or not self._peers):
            return Delivery(revision=self._revision, epoch=self._epoch, rank_offset=self._offsets[engine.pod])
        count = len(self._peers)
        peers = (self._peers[(engine.index + step) % count] for step in range(min(count, _PEERS_OFFERED)))
        return Delivery(revision=self._revision, peers=tuple(peers), upload=engine.uid == self._uploader)

    def _has_failed(self, engine: Engine) -> bool:
        return engine.agent.setback_for(self._revision.serial) is not None
