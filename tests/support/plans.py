"""Hand-made observations for the planners."""

from enginefleet.api.agent import AgentState, Setback, Staged
from enginefleet.api.errors import Failure
from enginefleet.api.fleet import FleetSpec
from enginefleet.api.revision import Intent, Publication, Revision, Stamp, Weights
from enginefleet.controller.plan.engines import Engine

SPEC = FleetSpec.model_validate(
    {"model": {"source": "hf://a/base"}, "engine": {"type": "vllm"}, "sync": {"method": "nccl"}}
)
OLD, NEW, OTHER = "0" * 32, "1" * 32, "2" * 32
BASE = Revision(version=0, origin="fleet", source="hf://a/base", serial=1, digest=OLD)
SERVING = Weights(serial=1, floor=1, active=BASE, base_source="hf://a/base")
DECLARED = Intent(version=7, origin="rollout", source="hf://a/new")
PUBLISHED = Intent(version=7, origin="trainer", published=Publication(id="call", trainer="one", digest=NEW))


def heading_for(intent, phase, digest=NEW):
    return SERVING.replace(serial=2, phase=phase, target=Revision(**dict(intent), serial=2, digest=digest))


def engine(index, *, live=1, staged=None, restart=False, failed=None, pod=None, **agent):
    """An engine that serves serial `live`, and has staged the digest `staged` for serial 2."""
    state = {
        "incarnation": "first" if live else None,
        "ranks": 1 if live else 0,
        "live": Stamp(version=0, serial=live) if live else None,
        "serving": bool(live),
        "wanted": live or 1,
        "holds": tuple(filter(None, [live and OLD, staged])),
        "staged": (Staged(serial=2, digest=staged, needs_restart=restart),) if staged else (),
        "setbacks": (failed,) if failed else (),
    }
    seen = {"template": "now", "url": f"http://{index}", "running": True, "answers": True} | (pod or {})
    return Engine(f"pod-{index}", f"uid-{index}", index, agent=AgentState(**state | agent), **seen)


def silent(index):
    return Engine(f"pod-{index}", f"uid-{index}", index, "now", url=f"http://{index}", running=True)


def setback(reason="CorruptCheckpoint", serial=2, **options):
    return Setback(serial=serial, failure=Failure(reason=reason, message="why"), **options)
