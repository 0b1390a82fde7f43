"""Which engine pods to create and to delete."""

from collections.abc import Sequence
from dataclasses import dataclass

from enginefleet.controller.plan.engines import Engine


@dataclass(frozen=True)
class PodPlan:
    create: tuple[int, ...] = ()
    """Engine indices."""
    delete: tuple[tuple[Engine, str], ...] = ()
    """Each with the reason."""


def plan_pods(replicas: int, template: str, engines: Sequence[Engine]) -> PodPlan:
    remaining = [engine for engine in engines if not engine.terminating]
    delete = [(engine, "its pod has failed") for engine in remaining if engine.finished]
    kept: dict[int, Engine] = {}
    # The most useful first, so that scaling down never takes a serving engine while a starting one stays.
    for engine in sorted(
        remaining, key=lambda each: (not each.serving, not _may_serve(each), each.index, each.pod)
    ):
        if engine.finished:
            continue
        if engine.index in kept or len(kept) == replicas:
            delete.append((engine, "the fleet has more engines than it asks for"))
        elif engine.template != template and not _may_serve(engine):
            delete.append((engine, "the fleet's spec has changed"))
        else:
            kept[engine.index] = engine

    # Serving engines are replaced one at a time, so a spec that cannot start costs one engine at most.
    outdated = [engine for engine in kept.values() if engine.template != template]
    updated = [engine for engine in kept.values() if engine.template == template]
    if outdated and len(kept) == replicas and all(engine.serving for engine in updated):
        delete.append((kept.pop(outdated[-1].index), "the fleet's spec has changed"))

    free = [index for index in range(replicas) if index not in kept]
    return PodPlan(create=tuple(free[: replicas - len(kept)]), delete=tuple(delete))


def _may_serve(engine: Engine) -> bool:
    """It may be only the operator that cannot reach a silent engine."""
    return engine.serving or (engine.running and not engine.answers)


def plan_store(wanted: bool, template: str, stores: Sequence[Engine], active: str | None) -> PodPlan:
    """An outdated store stays until its successor holds the served weights. `active` is their digest."""
    remaining = sorted((store for store in stores if not store.terminating), key=lambda store: store.pod)
    current = next((s for s in remaining if wanted and s.template == template and not s.finished), None)
    relieved = not wanted or (current and current.answers and active in (None, *current.agent.holds))

    def is_needed(store: Engine) -> bool:
        return not relieved and not store.finished and (active in store.agent.holds or not store.answers)

    delete = [
        (store, "it is not the store wanted")
        for store in remaining
        if store is not current and not is_needed(store)
    ]
    # Two pods must not work in one claim's folder. One that answers will be gone in a moment.
    leaving = any(store.terminating and store.answers for store in stores)
    return PodPlan(create=(0,) if wanted and not current and not leaving else (), delete=tuple(delete))
