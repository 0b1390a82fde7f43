"""Ranks and epochs of a weight group."""

from collections.abc import Sequence

from enginefleet.api.errors import Failure, GroupFailedError
from enginefleet.api.group import GroupStatus, Member, WeightGroup
from enginefleet.api.names import FLEET_LABEL, TRAINER_LABEL
from enginefleet.api.revision import Revision, Weights
from enginefleet.controller.plan.engines import Engine

FAILURES_BEFORE_STALLING = 3


def being_sent(weights: Weights) -> Revision | None:
    target = weights.target
    return target if target and target.is_sent and weights.phase == "Staging" else None


def plan_group(
    group: WeightGroup, before: Weights, weights: Weights, engines: Sequence[Engine]
) -> GroupStatus:
    """`before` is the record that the agents' present goals came from, and `weights` the next one."""
    status, target, earlier = group.status, being_sent(weights), being_sent(before)
    underway = target is not None and earlier is not None and target.serial == earlier.serial
    members = assign_ranks(
        [e for e in engines if e.up and not (target and e.agent.setback_for(target.serial))]
    )
    trainer = target.published.trainer if target and target.published else status.trainer
    broken = next((b for e in engines if (b := e.agent.broken) and b.key == group.epoch_key), None)

    if target is None or target.serial != status.failed_serial:
        status = status.replace(failures=0, failure=None, failed_serial=None)
    if target and underway and broken:
        status = status.replace(
            failures=status.failures + 1, failure=broken.failure, failed_serial=target.serial
        )

    lost = {(m.pod, m.incarnation) for m in status.members} - {(m.pod, m.incarnation) for m in members}
    # A newcomer does not break a broadcast off: it gets that version from its peers.
    changed = bool(lost) if underway and status.members else members != status.members
    moved = status.observed_generation != group.metadata.generation or trainer != status.trainer
    if not (broken or changed or moved):
        return status
    world_size = 1 + sum(member.ranks for member in members)
    return status.replace(epoch=status.epoch + 1, world_size=world_size, members=members, trainer=trainer)


def assign_ranks(engines: Sequence[Engine]) -> tuple[Member, ...]:
    """The trainer is rank 0, and each engine's workers follow in the order of the engines."""
    members, offset = [], 1
    for engine in sorted(engines, key=lambda each: (each.index, each.pod)):
        agent = engine.agent
        members.append(
            Member(pod=engine.pod, incarnation=agent.incarnation or "", rank_offset=offset, ranks=agent.ranks)
        )
        offset += agent.ranks
    return tuple(members)


def group_obstacle(status: GroupStatus) -> Failure | None:
    """A dying engine fails one epoch. Several in a row mean that the ranks cannot connect."""
    if status.failure is None or status.failures < FAILURES_BEFORE_STALLING:
        return None
    hint = f"a NetworkPolicy admits only a trainer whose label {TRAINER_LABEL} is the engines' {FLEET_LABEL}"
    return GroupFailedError(f"the weight group keeps failing: {status.failure.message}; {hint}").to_failure()
