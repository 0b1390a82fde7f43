"""Checkpoints that are nothing but a digest, whose first digit says how they behave."""

import asyncio
from dataclasses import dataclass
from types import SimpleNamespace

from enginefleet.api import errors

KINDS = ("good", "retokenized", "missing", "unloadable", "incompatible", "babbling", "moving")
"""`retokenized` needs a restart, `babbling` fails a canary's probe, and `moving` differs at each fetch."""


def digest_of(kind, number):
    return f"{KINDS.index(kind)}{number:031}"


def kind_of(digest):
    return KINDS[int(digest[0])]


def source_of(kind, number):
    return f"file:///{kind}-{number}"


def is_sound(source):
    return source.startswith(("file:///good", "file:///retokenized"))


def short(digest):
    return f"{kind_of(digest)}-{int(digest[1:])}" if digest and digest[0].isdigit() else digest


@dataclass
class Checkpoint:
    """Its own outline, too."""

    digest: str
    depth = nbytes = 0
    tensors = ()
    blocks = (SimpleNamespace(start=0),)

    @property
    def outline(self):
        return self

    @property
    def config(self):
        return {}

    def is_intact(self):
        return True

    def check_follows(self, _):
        if kind_of(self.digest) == "incompatible":
            raise errors.IncompatibleCheckpointError("it has other tensors")


class Disk:
    """In place of `weights.store.Store`. It outlasts a container, and not its pod."""

    def __init__(self):
        self.checkpoints = {}

    def adopt(self, digest):
        return self.checkpoints.setdefault(digest, Checkpoint(digest))

    def evict(self, *, keep):
        return [self.checkpoints.pop(digest) for digest in list(self.checkpoints) if digest not in keep]


def replace_transfers(patch, chance):
    """All that moves bytes. Who asks whom, and when, is left to the real agent."""

    async def from_source(disk, source, digest, **_):
        await asyncio.sleep(chance.uniform(0.05, 0.5))
        kind, _, number = source.removeprefix("file:///").partition("-")
        if kind == "missing":
            raise errors.SourceUnavailableError(f"{source} does not exist")
        found = digest_of(kind, chance.randrange(10**6) if kind == "moving" else int(number))
        if digest not in (None, found):
            raise errors.CorruptCheckpointError(f"{source} no longer holds what this version was bound to")
        return disk.adopt(found), source

    async def from_stream(relay, body, digest, **_):
        await asyncio.sleep(chance.uniform(0.01, 0.2))
        assert body.decode() == digest
        return relay.store.adopt(digest)

    async def differences(_, old, new):
        return ["tokenizer"] * (
            (kind_of(old.digest) == "retokenized") != (kind_of(new.digest) == "retokenized")
        )

    def offer(relay, digest, _):
        return digest.encode() if digest in relay.store.checkpoints else None

    agent = "enginefleet_engine.agent"
    patch.setattr(f"{agent}.transfers.from_source", from_source)
    patch.setattr(f"{agent}.transfers.from_stream", from_stream)
    patch.setattr(f"{agent}.transfers.remove_later", lambda _: None)
    patch.setattr(f"{agent}.relay.Relay.offer", offer)
    patch.setattr(f"{agent}.settings.Settings.differences", differences)
