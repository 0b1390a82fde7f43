"""The agent protocol: the operator sets a goal, and the agent reports its state."""

from pydantic import Field

from enginefleet.api.base import Model
from enginefleet.api.bundle import Bundle, EngineType, Shape
from enginefleet.api.engine import Trtllm
from enginefleet.api.errors import Failure
from enginefleet.api.fleet import Dtype, Sync
from enginefleet.api.group import Rendezvous
from enginefleet.api.revision import Commit, Revision, Stamp
from enginefleet.api.strategy import Canary

# Pods outlive operator upgrades. Add fields with defaults; anything else needs a new prefix beside this one.
_PREFIX = "/agent/v1"
LINK_PATH = f"{_PREFIX}/link"
"""A WebSocket. Each frame to the agent is a Goal, and each from it an AgentState or a HEARTBEAT."""
STATE_PATH = f"{_PREFIX}/state"
VERIFY_PATH = f"{_PREFIX}/verify"
TEMPLATE_PATH = f"{_PREFIX}/templates/{{digest}}"
CHECKPOINT_PATH = f"{_PREFIX}/checkpoints/{{digest}}"

TEMPLATE_SERIAL = 0
MIN_SERIAL_HEADER = "Enginefleet-Min-Serial"

HEARTBEAT = b"\n"
HEARTBEAT_SECONDS = 5.0
"""The longest that a healthy peer is silent."""
LEASE_SECONDS = 2.0
"""How long a gateway may rely on the floor that it last confirmed."""
DRAIN_SECONDS = 300
"""How long a pod that is being deleted goes on with its running requests."""


class EngineConfig(Model):
    """How to run the engine. Fixed for the life of a pod."""

    model_name: str
    type: EngineType
    bundle: Bundle = Bundle()
    dtype: Dtype = "auto"
    max_model_len: int | None = None
    lora_rank: int | None = None
    args: tuple[str, ...] = ()
    trtllm: Trtllm = Trtllm()
    swaps: bool = True
    """Whether to reserve memory for swapping."""

    @property
    def shape(self) -> Shape:
        return Shape.of(self.type, self.bundle)


class ExternalConfig(Model):
    """For a gateway. It is part of the pod, so that a key is never sent to the URL of a later spec."""

    url: str
    model: str


class Epoch(Model):
    """One formation of a weight group."""

    key: str
    trainer: str | None
    rendezvous: Rendezvous
    world_size: int


class Delivery(Model):
    """A revision and the ways to get it, besides its own source."""

    revision: Revision
    relays: tuple[str, ...] = ()
    """Agents that are getting it too, and pass it on as it arrives. They are asked first."""
    peers: tuple[str, ...] = ()
    """Agents that hold it."""
    silent: tuple[str, ...] = ()
    """Agents that have stopped answering. A transfer from one of them is given up."""
    epoch: Epoch | None = None
    rank_offset: int = 0
    may_fetch: bool = True
    """Whether to turn to the revision's source, if it has one."""
    upload: bool = False
    """Nobody has it and there is no group to send it in: ask the trainer for it."""

    @property
    def source(self) -> str | None:
        return (self.revision.pinned_source or self.revision.source) if self.may_fetch else None


class Goal(Model):
    id: str | None = None
    """The operator's fingerprint of the rest. An agent of an older release could not compute the same."""
    serial: int = 0
    """The last serial that the fleet gave out. A goal that arrives late has a lower one, and is refused."""
    term: int = 0
    """Of the operator that leads. One that has been deposed has a lower one, and is refused."""
    serve: Delivery | None = None
    stage: Delivery | None = None
    template: Delivery | None = None
    """Never served. It describes the model to a trainer while no engine holds the version to serve."""
    fallback: str | None = None
    """A digest to hold on to, in case the revision to serve is rejected."""
    floor: int = 0
    sync: Sync = Sync()
    epoch: str | None = None
    """The key of the weight group's present epoch. The engine lets go of any other."""
    canary: Canary | None = None
    """Set while the revision to serve is on trial."""
    share: int | None = None
    """The percentage of requests that all engines on trial are to get together."""
    adapters: dict[str, tuple[Delivery, ...]] = Field(default_factory=dict)
    """Each one's revisions, the newest first."""
    followers: tuple[str, ...] = ()
    """The agents of the engine's other pods, by node rank, once all of them run."""

    def after(self, last: "Goal") -> "Goal":
        """An agent never returns to a serial: requests of that time have cached what later weights made."""
        is_back = self.serve and last.serve and self.serve.revision.serial < last.serve.revision.serial
        return self.replace(serve=last.serve) if is_back else self


class Staged(Model):
    serial: int
    digest: str
    pinned_source: str | None = None
    needs_restart: bool = False


class Setback(Model):
    """Why an agent cannot stage or load a revision."""

    serial: int
    failure: Failure
    loading: bool = False
    tried_peers: bool = False


class Need(Model):
    """Weights that only the trainer can send: in the epoch if there is one, else by upload."""

    digest: str
    epoch: Epoch | None = None
    held: tuple[str, ...] = ()
    """The digests that an uploaded patch may start from."""


class Verdict(Model):
    failure: Failure | None = None


class BrokenEpoch(Model):
    key: str
    failure: Failure


class AgentState(Model):
    run: str = ""
    """Identifies this run of the agent."""
    sequence: int = 0
    """Rises with every change within a run."""
    goal: str | None = None
    """The id of the goal being followed."""
    term: int = 0
    """That goal's."""
    wanted: int = 0
    """The highest serial that it has been told to serve."""
    floor: int = 0
    incarnation: str | None = None
    """Identifies the engine process, once it is up."""
    ranks: int = 0
    live: Stamp | None = None
    commit: Commit | None = None
    failure: Failure | None = None
    """Why the engine's last run ended, until the next is up."""
    serving: bool = False
    share: int | None = None
    adapters: tuple[int, ...] = ()
    """The serials of those that are loaded."""
    draining: bool = False
    holds: tuple[str, ...] = ()
    fetching: tuple[int, ...] = ()
    """The serials for which it has been sent to the source."""
    staged: tuple[Staged, ...] = ()
    setbacks: tuple[Setback, ...] = ()
    needs: tuple[Need, ...] = ()
    broken: BrokenEpoch | None = None

    def staged_for(self, serial: int) -> Staged | None:
        return next((staged for staged in self.staged if staged.serial == serial), None)

    def setback_for(self, serial: int) -> Setback | None:
        for setback in self.setbacks:  # No generator, since a pass asks each agent several times.
            if setback.serial == serial:
                return setback
        return None

    def serves(self, serial: int) -> bool:
        return self.serving and self.live is not None and self.live.serial == serial
