"""What the planners know about one engine."""

from collections.abc import Sequence
from dataclasses import dataclass

from enginefleet.api.agent import AgentState
from enginefleet.api.errors import Failure


@dataclass(frozen=True)
class Engine:
    pod: str
    uid: str
    index: int
    template: str
    is_store: bool = False
    """The store is an agent without an engine: it holds and relays, and never serves."""
    url: str | None = None
    running: bool = False
    """Its container was running when the kubelet last reported."""
    terminating: bool = False
    finished: bool = False
    """The pod has failed for good, as after an eviction."""
    trouble: Failure | None = None
    """Why Kubernetes cannot run it."""
    answers: bool = False
    agent: AgentState = AgentState()  # noqa: RUF009 (immutable)
    """Empty unless it answers."""

    @property
    def present(self) -> bool:
        return self.answers and not self.terminating and not self.agent.draining

    @property
    def up(self) -> bool:
        """Its engine process is running, so it can receive and load weights."""
        return self.present and self.agent.ranks > 0

    @property
    def serving(self) -> bool:
        return self.present and self.agent.serving


def holders(engines: Sequence[Engine], digest: str | None) -> list[Engine]:
    return [engine for engine in engines if digest in engine.agent.holds]
