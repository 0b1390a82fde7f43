"""A plan as text. It is plain, so that a narrow terminal or a pipe never cuts a figure."""

from collections.abc import Iterator

from enginefleet.cli.text import columns
from enginefleet.manifests.plan import FleetPlan, Plan, PlannedBundle, Totals
from enginefleet.manifests.sizing import Need, decimal, gibibytes

_MAX_ROWS, _HEAD, _TAIL = 32, 8, 4


def plan_text(plan: Plan) -> str:
    return "\n\n".join([*("\n".join(_fleet(each)) for each in plan.fleets), f"Total: {_totals(plan.totals)}"])


def _fleet(fleet: FleetPlan) -> Iterator[str]:
    title = f"Fleet {fleet.name}" + ("" if fleet.namespace == "default" else f" in {fleet.namespace}")
    if fleet.engine == "external":
        yield f"{title}: an external model, with no engine pods"
        return
    world = f", world size {fleet.world_size} (the trainer is rank 0)" if fleet.world_size else ""
    yield f"{title}: {_count(fleet.engines, f'{fleet.engine} engine')}, method {fleet.method}{world}"
    yield from _bundles(fleet)
    requests = ", ".join(f"{name} {amount}" for name, amount in fleet.requests.items())
    yield f"  Each pod requests: {requests or 'nothing'}"
    yield f"  Together: {_totals(fleet.totals)}"
    size = fleet.checkpoint_bytes
    yield f"  A checkpoint of {decimal(size) if size else 'size S (see --size)'} needs:"
    yield from columns([[each.where, _amount(each), each.remark] for each in fleet.needs], "    ")


def _bundles(fleet: FleetPlan) -> list[str]:
    bundles = fleet.bundles
    if not bundles:
        return []
    header = ["BUNDLE", "ENGINE", "NODE RANK", "GPUS", "RANKS", "RANK OFFSET" if fleet.world_size else ""]
    if len(bundles) <= _MAX_ROWS:
        return columns([header, *map(_row, bundles)], "  ")
    lines = columns([header, *map(_row, bundles[:_HEAD] + bundles[-_TAIL:])], "  ")
    lines.insert(1 + _HEAD, f"  ... {len(bundles) - _HEAD - _TAIL:,} more; -o json lists all")
    return lines


def _row(bundle: PlannedBundle) -> list[str]:
    first, last = bundle.first_rank, bundle.last_rank
    ranks = first if first == last else f"{first}-{last}"
    cells = (bundle.id, bundle.engine, bundle.node_rank, bundle.gpus, ranks, bundle.rank_offset or "")
    return [str(cell) for cell in cells]


def _amount(need: Need) -> str:
    if need.bytes is not None:
        return decimal(need.bytes)
    return f"{need.multiple:.3g} S" + (f" + {need.extra_bytes >> 20} MiB" if need.extra_bytes else "")


def _totals(totals: Totals) -> str:
    kinds = ", ".join(f"{count:,} {name}" for name, count in totals.accelerators.items())
    gpus = _count(totals.gpus, "GPU") + (f" ({kinds})" if kinds else "")
    memory, disk = (
        gibibytes(size) if size else "not requested" for size in (totals.memory_bytes, totals.disk_bytes)
    )
    return f"{_count(totals.pods, 'engine pod')}, {gpus}, memory {memory}, disk {disk}"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
