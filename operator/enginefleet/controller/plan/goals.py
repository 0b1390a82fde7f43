"""What each agent is told to serve and to stage, and where to get it."""

from collections.abc import Sequence
from itertools import chain

from enginefleet.api.adapters import AdapterStatus
from enginefleet.api.agent import TEMPLATE_SERIAL, Delivery, Epoch, Goal
from enginefleet.api.fleet import FleetSpec, StoreSpec
from enginefleet.api.group import WeightGroup
from enginefleet.api.revision import Revision, Weights
from enginefleet.api.strategy import Strategy
from enginefleet.controller.plan.engines import Engine, fetchers, holders
from enginefleet.controller.plan.group import being_sent
from enginefleet.controller.plan.spreading import chosen

_PEERS_OFFERED = 3
_CHAIN_LENGTH = 16
"""A chain asks each link for one copy, so it is as fast as one transfer. Longer lines branch."""


def plan_goals(
    spec: FleetSpec,
    weights: Weights,
    group: WeightGroup | None,
    engines: Sequence[Engine],
    strategy: Strategy = Strategy(),
    adapters: Sequence[AdapterStatus] = (),
) -> dict[str, Goal]:
    """Goals by pod uid, for every agent that answers."""
    answering = sorted(
        (engine for engine in engines if engine.answers),
        key=lambda each: (not each.is_store, each.index, each.pod),
    )
    target, active, abandoned = weights.target, weights.active, weights.abandoned
    sent_in = group if being_sent(weights) else None
    silent = tuple(engine.url for engine in engines if engine.url and engine.running and not engine.answers)
    loras = {each.name: list(filter(None, [each.target, each.active])) for each in adapters}
    routes = {
        revision.serial: _Routes(revision, answering, silent, sent_in if revision is target else None)
        for revision in (
            active,
            target,
            abandoned,
            *(each for revisions in loras.values() for each in revisions),
        )
        if revision
    }
    held_back = _held_back(weights, strategy.max_unavailable, answering)
    template = _template(spec, weights, answering)
    common = Goal(
        serial=weights.serial,
        fallback=active.digest if active else None,
        floor=weights.floor,
        sync=spec.sync.replace(store=StoreSpec()),
        epoch=group.epoch_key if group else None,
    )
    goals, made = {}, dict[object, Goal]()
    for engine in answering:
        present = abandoned if abandoned and engine.agent.wanted == abandoned.serial else active
        serve, stage = (present, target) if engine.uid in held_back else (target or active, None)
        served = routes[serve.serial].to(engine) if serve else None
        staged = routes[stage.serial].to(engine) if stage and engine.present else None
        described = template.get(engine.uid)
        own = {name: tuple(routes[each.serial].to(engine) for each in its) for name, its in loras.items()}
        # Most engines get the very same deliveries, and so one goal, which keeps their ids from being reused.
        key = id(served), id(staged), id(described), engine.followers, *map(id, chain(*own.values()))
        if key not in made:
            spread = weights.spread if strategy.trial and serve is target else None
            goal = common.replace(
                serve=served,
                stage=staged,
                template=described,
                canary=strategy.trial if spread else None,
                share=spread.percent if spread and spread.percent < 100 else None,
                adapters=own,
                followers=engine.followers,
            )
            made[key] = goal.replace(id=goal.fingerprint())
        goals[engine.uid] = made[key]
    return goals


def _template(spec: FleetSpec, weights: Weights, engines: Sequence[Engine]) -> dict[str, Delivery]:
    """With all copies lost, or none yet, one engine fetches a source so that a new trainer can publish."""
    revision = weights.committed or weights.target
    describer = next((engine for engine in engines if engine.present and not engine.is_store), None)
    if not spec.sync.takes_publishes or describer is None:
        return {}
    if revision and (revision.source or holders(engines, revision.digest)):
        return {}
    source = weights.template_source or spec.model.source
    return {
        describer.uid: Delivery(
            revision=Revision(version=0, origin="fleet", source=source, serial=TEMPLATE_SERIAL)
        )
    }


def _held_back(weights: Weights, budget: int, engines: Sequence[Engine]) -> set[str]:
    """The engines that stay on their revision for now. Those that must restart go `budget` at a time."""
    target = weights.target
    if target is None or weights.phase == "Fencing":
        return set()
    if weights.phase == "Staging":
        return {engine.uid for engine in engines}
    if weights.spread:
        return {engine.uid for engine in engines} - chosen(weights.spread, target.serial, budget, engines)
    restarts = [
        engine
        for engine in engines
        if (staged := engine.agent.staged_for(target.serial)) and staged.needs_restart and engine.present
    ]
    told = [engine for engine in restarts if engine.agent.wanted == target.serial]
    queue = [engine for engine in restarts if engine.serving and engine.agent.wanted != target.serial]
    busy = sum(not e.agent.serves(target.serial) and not e.agent.setback_for(target.serial) for e in told)
    # On the way back nothing is staged beforehand, and only staging shows whether an engine must restart.
    unsure = [
        engine
        for engine in engines
        if weights.abandoned
        and engine.present
        and engine.agent.serves(weights.abandoned.serial)
        and engine.agent.wanted != target.serial
        and not (engine.agent.staged_for(target.serial) or engine.agent.setback_for(target.serial))
    ]
    return {engine.uid for engine in (*queue[max(budget - busy, 0) :], *unsure)}


class _Routes:
    """The ways in which one revision can travel."""

    def __init__(
        self,
        revision: Revision,
        engines: Sequence[Engine],
        silent: tuple[str, ...],
        group: WeightGroup | None,
    ) -> None:
        self._revision = revision
        self._held = Delivery(revision=revision)
        self._silent = silent
        self._peers = [engine.url for engine in holders(engines, revision.digest) if engine.url]
        self._fetchers = () if self._peers else [each.uid for each in fetchers(engines, revision.serial)]
        self._offsets = {member.pod: member.rank_offset for member in group.status.members} if group else {}
        self._epoch = group and Epoch(
            key=group.epoch_key,
            trainer=group.status.trainer,
            rendezvous=group.spec.rendezvous,
            world_size=group.status.world_size,
        )
        # Those that lack it pass it down a line. With no copy and no group, the trainer uploads to the first.
        grouped = group and any(engine.up for engine in engines)
        lined_up = not grouped and (self._peers or revision.is_sent)
        lacking = [e for e in engines if lined_up and e.present and revision.digest not in e.agent.holds]
        self._line = sorted(lacking, key=lambda engine: engine.agent.setback_for(revision.serial) is not None)
        self._places = {engine.uid: place for place, engine in enumerate(self._line)}

    def to(self, engine: Engine) -> Delivery:
        revision = self._revision
        if revision.digest in engine.agent.holds:
            return self._held
        # The first rank to finish makes a peer, but the others must not break off for that.
        receiving = any(need.epoch and need.epoch == self._epoch for need in engine.agent.needs)
        if engine.pod in self._offsets and (receiving or not self._peers):
            return Delivery(revision=revision, epoch=self._epoch, rank_offset=self._offsets[engine.pod])
        place, count = self._places.get(engine.uid), len(self._peers)
        peers = (self._peers[(engine.index + step) % count] for step in range(min(count, _PEERS_OFFERED)))
        return Delivery(
            revision=revision,
            relays=self._relays(place or 0),
            peers=tuple(peers),
            silent=self._silent,
            may_fetch=not engine.is_store and (bool(self._peers) or engine.uid in self._fetchers),
            upload=place == 0 and not self._peers,
        )

    def _relays(self, place: int) -> tuple[str, ...]:
        """The one ahead in the line and, in case that one dies, the one ahead of it and the first."""
        if place == 0:
            return ()
        places = [_upstream(place), _upstream(_upstream(place)), 0]
        return tuple(url for each in dict.fromkeys(places) if (url := self._line[each].url))


def _upstream(place: int) -> int:
    number, link = divmod(place, _CHAIN_LENGTH)
    # A chain's head takes the weights from the end of its parent chain, the only link with nobody behind it.
    return place - 1 if link else max((number + 1) // 2 * _CHAIN_LENGTH - 1, 0)
