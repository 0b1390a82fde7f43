"""A status report as text."""

from collections.abc import Iterator

from enginefleet.api.revision import Stamp
from enginefleet.api.scheduling import Counts
from enginefleet.cli.status_report import FleetReport, PodReport, Report, RolloutReport, State
from enginefleet.cli.text import columns, printable

_MAX_ENGINES, _MAX_TAGS = 32, 8
_HEADER = ("", "POD", "NODES", "STATE", "RESTARTS", "VERSION", "SERIAL", "SAMPLES", "")


def status_text(report: Report) -> str:
    blocks = ("\n".join(map(printable, _fleet(each))) for each in report.fleets)
    return "\n\n".join(blocks) or "No fleets found"


def _fleet(fleet: FleetReport) -> Iterator[str]:
    yield f"Fleet {fleet.name} in {fleet.namespace}: {_state(fleet.state)}"
    engines = f"{fleet.serving} of {fleet.desired} serving, {fleet.engine}, method {fleet.method}"
    facts = [] if fleet.engine == "external" else [("Engines", engines), ("Version", _version(fleet.weights))]
    facts += [("Rollout", _rollout(fleet.rollout, fleet.desired))] if fleet.rollout else []
    facts += [("Requests", _counts(fleet.load))] if fleet.load else []
    busiest = sorted(fleet.tags.items(), key=lambda each: -each[1].active - each[1].waiting)
    facts += [("", f"tag {tag}: {_counts(counts)}") for tag, counts in busiest[:_MAX_TAGS] if tag]
    yield from columns([*facts, *(("Not shown", note) for note in fleet.notes)], "  ")

    # Those that stand out come first in line for a row.
    ranked = sorted(fleet.engines, key=lambda each: (each.state == "Ready", each.weights == fleet.weights))
    shown = sorted(ranked[:_MAX_ENGINES], key=lambda each: each.index or 0)
    if rows := [*shown, *fleet.others]:
        yield ""
        yield from columns([_HEADER, *map(_row, rows)], "  ")
    if hidden := len(fleet.engines) - len(shown):
        yield f"  ... {hidden:,} more engines; -o json lists all"


def _state(state: State) -> str:
    return f"{state.condition}{f' ({state.reason})' if state.reason else ''}: {state.message}"


def _version(weights: Stamp | None) -> str:
    return f"{weights.version} (serial {weights.serial})" if weights else "none yet"


def _counts(counts: Counts) -> str:
    return f"{counts.active:,} running, {counts.waiting:,} waiting"


def _rollout(rollout: RolloutReport, engines: int) -> str:
    parts = (
        f"version {rollout.version}, {rollout.strategy}",
        rollout.step and f"step {rollout.step} of {rollout.steps}",
        rollout.updated is not None and f"on {rollout.updated} of {engines} engines",
    )
    return f"{', '.join(part for part in parts if isinstance(part, str))}; {_state(rollout.state)}"


def _row(row: PodReport) -> list[str]:
    live = (row.weights.version, row.weights.serial) if row.weights else (None, None)
    nodes = ",".join(node or "-" for node in row.nodes) or None
    cells = (row.name, row.pod, nodes, row.state, row.restarts, *live, row.samples, row.message or "")
    return ["-" if cell is None else str(cell) for cell in cells]
