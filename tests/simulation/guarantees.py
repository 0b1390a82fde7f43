"""The guarantees of docs/architecture.md that must hold at every moment. ending.py has those of the end."""

from weakref import WeakKeyDictionary

import msgspec

from enginefleet.api.errors import EngineFailedError, GenerationAbortedError
from tests.simulation.checkpoints import short

WRONG_WEIGHTS = "1, no wrong weights"
STALE_ENGINE = "2, no stale engine"
HANG = "3, no hang"
LOST_REQUEST = "4, no lost request"
OPEN_DOOR = "5, no open door"
LEVEL_TRIGGERED = "6, level-triggered"


class Guarantees:
    def __init__(self, world):
        self.completed = {}
        """By the fleet's uid, the serial of the last version that was reported as done."""
        self.may_abort = False
        """The user has rewound, or has asked for `inFlight: abort`."""
        self.engines_killed = 0
        self._world = world
        self._bound = {}
        self._told = {}
        self._committed = {}
        self._served = WeakKeyDictionary()
        self._said = None
        world.api.listeners.append(self._on_change)

    def could_make_token(self, pod, engine, reported=None):
        stamp, fail = engine.stamp, self._world.fail
        bound = self._bound.get((pod.fleet, stamp.serial))
        if bound != (stamp.version, engine.weights):
            meant = short(bound[1]) if bound else "nothing"
            fail(WRONG_WEIGHTS, f"{pod.host} serves {short(engine.weights)} as {stamp}, which is {meant}")
        if stamp.serial < self._served.get(engine, 0):
            fail(WRONG_WEIGHTS, f"{pod.host} has returned to {stamp}, whose cache holds later weights' work")
        self._served[engine] = stamp.serial
        if reported is not None and stamp not in reported:
            fail(WRONG_WEIGHTS, f"{pod.host} made a token with {stamp}, and reports {reported}")

    def on_goal(self, pod, goal):
        serial = goal.serve.revision.serial if goal.serve else 0
        if 0 < self._committed.get(pod.fleet, 0) < serial:
            self._world.request()  # It meets the commit, and gives the gateway a lease.
        self._committed[pod.fleet] = max(self._committed.get(pod.fleet, 0), serial)
        for revision in (each.revision for each in (goal.serve, goal.stage) if each):
            if not self._told.setdefault((pod.fleet, revision.serial), revision).means(revision):
                self._world.fail(WRONG_WEIGHTS, f"agents are told two things of serial {revision.serial}")
            if revision.published and revision.digest:
                self._bind(pod.fleet, revision.to_json())  # A spare serial is served before it is stored.

    def on_admission(self, pod, stamp, completed):
        if stamp.serial < completed:
            self._world.fail(STALE_ENGINE, f"{pod.host} took a request with {stamp} after serial {completed}")

    def on_broken_request(self, pod, cause):
        if not isinstance(cause, GenerationAbortedError):
            self._world.fail(LOST_REQUEST, f"{pod.host} had no fault, and ended a request: {cause}")

    def on_reply(self, result, killed_before):
        # The gateway gives up a request that three engines have died under, in case it is what kills them.
        given_up = isinstance(result, EngineFailedError) and self.engines_killed - killed_before >= 3
        aborted = isinstance(result, GenerationAbortedError) and self.may_abort
        if not (isinstance(result, bytes) or aborted or given_up):
            self._world.fail(LOST_REQUEST, f"a request ended in {result!r}")

    def on_published(self, served, version, digest):
        if (served.version, served.digest) != (version, digest):
            self._world.fail(WRONG_WEIGHTS, f"the publish of version {version} returned {served}")
        if served.serial > max(self.completed.values(), default=0):
            self._world.fail(STALE_ENGINE, f"the publish of version {version} returned before it completed")

    def on_broadcast(self, ranks, epoch):
        if len(set(ranks)) < len(ranks) or not set(ranks) <= set(range(1, epoch.world_size)):
            self._world.fail(WRONG_WEIGHTS, f"a group of {epoch.world_size} has the ranks {ranks}")

    def _on_change(self, plural, kind, body):
        if plural != "secrets":
            text = msgspec.json.encode(body).decode()
            if any(token in text for each in self._world.nodes.tokens.values() for token in each.values()):
                self._world.fail(OPEN_DOOR, f"a token is readable in {plural}/{body['metadata']['name']}")
        if plural == "enginefleets" and kind == "MODIFIED" and "status" in body:
            self._on_weights(body["metadata"]["uid"], body["status"]["weights"])

    def _on_weights(self, fleet, weights):
        world, active, target = self._world, weights.get("active"), weights.get("target")
        said = f"active {_name(active)}" + (f", {weights['phase']} {_name(target)}" if target else "")
        said += f", rejected: {weights['rejected']['failure']['reason']}" if "rejected" in weights else ""
        said += f", failure: {weights['failure']['reason']}" if "failure" in weights else ""
        if said != self._said:
            self._said = said
            world.note(f"status: {said}")
        for revision in (each for each in (active, target) if each and "digest" in each):
            self._bind(fleet, revision)
        serial, before = active["serial"] if active else 0, self.completed.get(fleet, 0)
        if serial < before:
            world.fail(STALE_ENGINE, f"the active serial falls from {before} to {serial}")
        # Giving a commit up renumbers the active revision, and that completes nothing.
        if serial > before and serial == weights["floor"]:
            self.completed[fleet] = serial
            for _ in range(2 if before else 1):
                world.request()  # The worst moment for them.

    def _bind(self, fleet, revision):
        content = revision["version"], revision["digest"]
        if self._bound.setdefault((fleet, revision["serial"]), content) != content:
            self._world.fail(WRONG_WEIGHTS, f"serial {revision['serial']} is given out twice")


def _name(revision):
    if revision is None:
        return "none"
    return f"v{revision['version']} #{revision['serial']} ({short(revision.get('digest')) or 'unbound'})"
