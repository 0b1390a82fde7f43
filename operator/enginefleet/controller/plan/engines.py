"""What the planners know about one engine."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from enginefleet.api.agent import AgentState
from enginefleet.api.errors import Failure

_MAX_FETCHERS = 3


@dataclass(frozen=True)
class Pod:
    name: str
    uid: str
    rank: int = 0
    node: str = ""
    placed_at: float | None = None
    url: str | None = None
    running: bool = False
    """Our container was running when the kubelet last reported."""
    terminating: bool = False
    ended: str | None = None
    """Why it has ended for good, as after an eviction."""
    trouble: Failure | None = None
    """Why Kubernetes cannot place or run it."""


@dataclass(frozen=True)
class Engine:
    """Pods that were made together. The name, uid, address and agent are those of the first, the leader."""

    pod: str
    uid: str
    index: int
    template: str
    is_store: bool = False
    """The store is an agent without an engine: it holds and relays, and never serves."""
    url: str | None = None
    running: bool = False
    terminating: bool = False
    """All of its pods are."""
    broken: str | None = None
    """Why its pods can never be an engine again."""
    size: int = 1
    """The number of pods that it was made with."""
    pods: tuple[Pod, ...] = ()
    pod_group: str | None = None
    fell: bool = False
    """It was told to serve the version that is spreading, and that run of its agent no longer answers."""
    answers: bool = False
    agent: AgentState = AgentState()  # noqa: RUF009 (immutable)
    """Empty unless it answers."""

    @cached_property
    def nodes(self) -> tuple[str, ...]:
        """By node rank, and "" for a pod that has none."""
        nodes = {pod.rank: pod.node for pod in self.pods}
        return tuple(nodes.get(rank, "") for rank in range(self.size))

    @cached_property
    def placed(self) -> bool:
        return all(pod.node for pod in self.pods)

    @cached_property
    def placed_since(self) -> float | None:
        """When it began to hold GPUs. Time in a queue lies before that."""
        return min((pod.placed_at for pod in self.pods if pod.placed_at), default=None)

    @cached_property
    def why_unplaced(self) -> Failure | None:
        return next((pod.trouble for pod in self.pods if pod.trouble and not pod.node), None)

    @cached_property
    def trouble(self) -> Failure | None:
        """With the name of the pod."""
        return next(
            (
                cause.replace(message=f"{pod.name}: {cause.message}")
                for pod in self.pods
                if (cause := pod.trouble)
            ),
            None,
        )

    @cached_property
    def followers(self) -> tuple[str, ...]:
        urls = tuple(pod.url for pod in self.pods[1:] if pod.url and pod.running)
        return urls if len(urls) == self.size - 1 else ()

    @cached_property
    def present(self) -> bool:
        return self.answers and not self.terminating and not self.agent.draining

    @cached_property
    def up(self) -> bool:
        """Its engine process is running, so it can receive and load weights."""
        return self.present and self.agent.ranks > 0

    @cached_property
    def serving(self) -> bool:
        return self.present and self.agent.serving


def holders(engines: Sequence[Engine], digest: str | None) -> list[Engine]:
    return [engine for engine in engines if digest in engine.agent.holds]


def fetchers(engines: Sequence[Engine], serial: int) -> list[Engine]:
    """Who asks a source that nobody has a copy of: one engine and, each time that fails, one more."""
    chosen = []
    for engine in sorted(
        (each for each in engines if each.present and not each.is_store),
        key=lambda each: (
            not each.agent.setback_for(serial),
            serial not in each.agent.fetching,
            not each.up,
            each.index,
        ),
    )[:_MAX_FETCHERS]:
        chosen.append(engine)
        if not engine.agent.setback_for(serial):
            break
    return chosen


def common_failure(engines: Sequence[Engine], serial: int) -> Failure | None:
    """What the first of them says, if all of them fail."""
    setbacks = [engine.agent.setback_for(serial) for engine in engines]
    return setbacks[0].failure if setbacks and all(setbacks) and setbacks[0] else None
