"""Which revision a fleet serves. A target is staged, maybe spread, committed, and maybe fenced."""

from collections.abc import Sequence
from dataclasses import replace

from enginefleet.api.errors import Failure, WeightsUnavailableError
from enginefleet.api.fleet import FleetSpec
from enginefleet.api.revision import Intent, Rejection, Revision, Weights
from enginefleet.controller.plan import spreading
from enginefleet.controller.plan.engines import Engine, common_failure, fetchers, holders
from enginefleet.controller.plan.spreading import Course


def plan_weights(
    spec: FleetSpec,
    weights: Weights,
    rollout: Intent | None,
    engines: Sequence[Engine],
    *,
    fenced: int = 0,
    course: Course = Course(),
) -> Weights:
    """The next record. `fenced` is the highest floor that has been known for a whole gateway lease."""

    def advance(weights: Weights, course: Course) -> Weights:
        is_asked = rollout and rollout.means(weights.target)
        if weights.target and is_asked and (failure := spreading.reason_to_give_up(weights, course, engines)):
            weights = _reject(weights, weights.target, failure, course.generation)
        # A version that is no longer asked for goes no further.
        if weights.target and weights.phase == "Staging" and (is_asked or weights.target.origin == "fleet"):
            weights = _stage(weights, weights.target, engines)
            if weights.phase == "Committing" and is_asked and weights.active and weights.target:
                gradual = spreading.is_gradual(weights.target, course, engines)
                weights = weights.replace(phase="Spreading") if gradual else weights
        if weights.target and weights.phase == "Spreading" and is_asked:
            spread = spreading.next_spread(weights.spread, weights.target.serial, course, engines)
            weights = weights.replace(spread=spread, phase="Spreading" if spread else "Committing")
        if weights.target and weights.phase == "Committing":
            weights = _commit(weights, weights.target, engines, course.generation, idle=not spec.replicas)
        if weights.target and weights.phase == "Fencing" and fenced >= weights.target.serial:
            weights = _complete(weights, weights.target)
        return weights

    if rollout:
        weights = weights.replace(base_source=spec.model.source)
    weights = advance(weights, course)
    intent = rollout or _own_intent(spec, weights)
    if (aimed := _aim(weights, intent, engines, course)) != weights:
        weights = advance(aimed, replace(course, idle_seconds=0))
    active = weights.active
    if active and weights.phase in (None, "Staging") and _has_strays(weights, active.serial, engines):
        weights = _go_back(weights, active)
    return weights.replace(failure=_obstacle(weights, engines))


def _has_strays(weights: Weights, active: int, engines: Sequence[Engine]) -> bool:
    """Some were told to serve a spare serial that has been forgotten, and the target is not what they got."""
    later, target = range(active + 1, weights.serial + 1), weights.target
    strays = [engine for engine in engines if engine.agent.wanted in later]
    return bool(strays) and not (target and holders(strays, target.digest))


def _own_intent(spec: FleetSpec, weights: Weights) -> Intent | None:
    """With no rollout: `model.source` at first or when it is changed, and otherwise whatever is served."""
    loaded = weights.active and weights.base_source == spec.model.source
    if loaded or spec.sync.wait_for_rollout or spec.engine.type == "external":
        return None
    return Intent(version=0, origin="fleet", source=spec.model.source)


def _aim(weights: Weights, intent: Intent | None, engines: Sequence[Engine], course: Course) -> Weights:
    if weights.rejected and not (
        weights.rejected.intent.means(intent) and weights.rejected.generation == course.generation
    ):
        weights = weights.replace(rejected=None)
    if weights.rejected or (intent and intent.means(weights.target)):
        return weights
    if weights.active and weights.phase == "Spreading":
        return _go_back(weights, weights.active)  # No engine stays with a version that was overtaken.
    if weights.target and weights.phase in ("Committing", "Fencing"):
        # A commit is seen through, unless no engine is in a position to.
        able = [e for e in engines if e.up and not e.agent.setback_for(weights.target.serial)]
        possible = able and holders(engines, weights.target.digest)
        if weights.phase == "Fencing" or possible:
            return weights
        if weights.active:
            if not weights.target.means(weights.active):
                weights = _go_back(weights, weights.active)
            if intent is None or intent.means(weights.active):
                return weights
            weights = weights.replace(active=weights.target, abandoned=None)
    if intent is None or intent.means(weights.active):
        return weights.replace(target=None, phase=None)
    digest = intent.published.digest if intent.published else None
    target = Revision(**dict(intent), serial=weights.serial + 1, digest=digest)
    if active := weights.active:
        rewinds = intent.published and (intent.published.rewind or intent.version < active.version)
        target = target.replace(rewound_at=target.serial if rewinds else active.rewound_at)
    # A version that comes back, as after `git revert`, must be what it was, even if its source has changed.
    if earlier := next((each for each in course.history if intent.means(each)), None):
        target = target.replace(digest=earlier.digest, pinned_source=earlier.pinned_source)
    return weights.replace(serial=target.serial, target=target, phase="Staging")


def _reject(weights: Weights, target: Revision, failure: Failure, generation: int) -> Weights:
    rejection = Rejection(
        intent=Intent.model_validate(target.to_json()), failure=failure, generation=generation
    )
    if weights.active and weights.phase != "Staging":
        return _go_back(weights, weights.active).replace(rejected=rejection)
    return weights.replace(target=None, phase=None, rejected=rejection)


def _voters(engines: Sequence[Engine], target: Revision) -> list[Engine]:
    """Those whose word counts in staging. An engine that is still starting catches up afterwards."""
    present = [engine for engine in engines if engine.present]
    # A store cannot judge a checkpoint, and has no way to a source. But it can hold what a trainer sends.
    starting = [engine for engine in present if not engine.is_store or target.is_sent]
    return [engine for engine in present if engine.up] or starting


def bound(revision: Revision, engines: Sequence[Engine]) -> Revision:
    """With the digest of what the first engine got from the source."""
    reports = (engine.agent.staged_for(revision.serial) for engine in engines)
    if revision.digest is None and (first := next(filter(None, reports), None)):
        return revision.replace(digest=first.digest, pinned_source=first.pinned_source)
    return revision


def _stage(weights: Weights, target: Revision, engines: Sequence[Engine]) -> Weights:
    reports = {engine.uid: engine.agent.staged_for(target.serial) for engine in _voters(engines, target)}
    target = bound(target, engines)
    done = {uid for uid, report in reports.items() if report and report.digest == target.digest}

    def is_lost(engine: Engine) -> bool:
        setback = engine.agent.setback_for(target.serial)
        return setback is not None and setback.tried_peers

    # One engine that cannot stage, even from its peers, costs its own capacity and not the update.
    waiting = [
        engine for engine in _voters(engines, target) if engine.uid not in done and not is_lost(engine)
    ]
    stores = [engine.agent for engine in engines if engine.is_store and engine.present and target.published]
    stored = all(store.staged_for(target.serial) or store.setback_for(target.serial) for store in stores)
    if done and stored and not any(engine.up for engine in waiting):
        return weights.replace(target=target, phase="Committing")
    return weights.replace(target=target)


def _commit(
    weights: Weights, target: Revision, engines: Sequence[Engine], generation: int, *, idle: bool
) -> Weights:
    serial = target.serial
    arrived = [engine for engine in engines if engine.agent.serves(serial)]
    trying = [e for e in engines if e.up and not e.agent.serves(serial) and not e.agent.setback_for(serial)]
    if all(engine.is_store for engine in engines) and idle and holders(engines, target.digest):
        return _complete(weights, target)
    if not arrived:
        refusal = next((s for e in engines if (s := e.agent.setback_for(serial)) and s.loading), None)
        hopeful = any(_may_yet_load(engine, serial) for engine in engines)
        if refusal and weights.active and not hopeful and not target.means(weights.active):
            return _reject(weights, target, refusal.failure, generation)
        return weights
    if trying:
        return weights
    commits = filter(None, (engine.agent.commit for engine in arrived))
    target = target.replace(commit=max(commits, key=lambda commit: commit.stall_microseconds, default=None))
    if any(_may_serve_older(engine, serial) for engine in engines):
        return weights.replace(target=target, phase="Fencing", floor=serial)
    return _complete(weights, target)


def _may_serve_older(engine: Engine, serial: int) -> bool:
    agent = engine.agent
    if engine.is_store:
        return False
    if not engine.answers:
        return engine.running
    if agent.serving:
        return not agent.serves(serial)
    return not agent.draining and 0 < agent.wanted < serial


def _may_yet_load(engine: Engine, serial: int) -> bool:
    """Engines that would have to restart first are not asked to fail in the same way, one after the other."""
    staged = engine.agent.staged_for(serial)
    if engine.is_store or not engine.present or engine.agent.setback_for(serial):
        return False
    return engine.agent.wanted == serial or (engine.up and not (staged and staged.needs_restart))


def _go_back(weights: Weights, active: Revision) -> Weights:
    """Under a new serial, because an engine that we cannot see may have served the target's."""
    again = active.replace(serial=weights.serial + 1, commit=None, restored=True)
    return weights.replace(
        serial=again.serial,
        target=again,
        phase="Committing",
        spread=None,
        abandoned=weights.target if weights.spread else None,
    )


def _complete(weights: Weights, target: Revision) -> Weights:
    if target.origin == "fleet":
        weights = weights.replace(base_source=target.source)
    source = target.pinned_source or weights.template_source
    return weights.replace(
        active=target, target=None, phase=None, abandoned=None, floor=target.serial, template_source=source
    )


def _obstacle(weights: Weights, engines: Sequence[Engine]) -> Failure | None:
    """Why nothing will change until somebody acts."""
    if target := weights.abortable:
        is_held = holders(engines, target.digest)
        asked = _voters(engines, target) if target.is_sent or is_held else fetchers(engines, target.serial)
        failure = common_failure(asked, target.serial)
        if weights.phase == "Staging" or (failure and not is_held):
            return failure
    revision, present = weights.committed, [e for e in engines if e.present and not e.is_store]
    if revision is None or not present or any(engine.agent.serves(revision.serial) for engine in present):
        return None
    if revision.is_sent and not holders(engines, revision.digest):
        return WeightsUnavailableError(
            f"no engine holds version {revision.version}; "
            "waiting for its trainer to send it, or for a new version"
        ).to_failure()
    return common_failure(
        present if holders(engines, revision.digest) else fetchers(engines, revision.serial), revision.serial
    )
