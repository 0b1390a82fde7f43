"""A trainer: the client's real announcing, with digests for snapshots."""

import asyncio
from contextlib import suppress

from enginefleet.api import publishing
from enginefleet.api.errors import FleetError
from enginefleet.api.group import Rendezvous
from enginefleet.client.announcing import Announcer
from enginefleet.transport.calls import TRANSFER, Peer, limit
from tests.simulation.checkpoints import short
from tests.simulation.loop import Process


class Trainer:
    def __init__(self, world, name):
        self.process = Process(name)
        self.snapshots = []
        self.publishing = 0
        self._world = world
        self._gateway = Peer(world.network, "http://gateway", world.admin_token)
        self._announcer = Announcer(self._gateway)
        self.process.start(self._supply())

    def publish(self, version, digest, *, rewind=False, seconds=40):
        """A task, whose result is what was served or the error."""
        self.publishing += 1
        self._world.guarantees.may_abort |= rewind
        return self.process.start(self._publish(version, digest, rewind, seconds))

    async def _publish(self, version, digest, rewind, seconds):
        world, announcer = self._world, self._announcer
        try:
            async with announcer.turn(f"version {version} was not served", seconds):
                terms = await announcer.patiently(
                    lambda: self._gateway.call(
                        "GET", publishing.TERMS_PATH, publishing.Terms, timeout=limit(30)
                    )
                )
                self.snapshots = [digest, *(each for each in self.snapshots if each in terms.digests)]
                here = Rendezvous(master_address=self.process.name, master_port=1)
                result = await announcer.announce(
                    version, rewind=rewind, digest=digest, rendezvous=here if terms.method == "nccl" else None
                )
                world.guarantees.on_published(result, version, digest)
        except FleetError as error:
            result = error
        finally:
            self.publishing -= 1
        outcome = repr(result) if isinstance(result, FleetError) else "served"
        world.note(f"{self.process.name}: version {version} ({short(digest)}): {outcome}")
        return result

    async def _supply(self):
        needs = publishing.Needs()
        while True:
            try:
                needs = await self._gateway.call(
                    "GET",
                    publishing.NEEDS_PATH,
                    publishing.Needs,
                    params={"known": needs.id},
                    timeout=limit(15),
                )
            except FleetError:
                await asyncio.sleep(1)
                continue
            for need in needs.due:
                with suppress(FleetError):
                    await self._meet(need)

    async def _meet(self, need):
        if need.digest not in self.snapshots:
            return
        if need.epoch is None:
            path = publishing.UPLOAD_PATH.format(digest=need.digest)
            async with self._gateway.open("PUT", path, data=need.digest.encode(), timeout=TRANSFER):
                return
        if need.epoch.trainer == self._announcer.trainer:
            await self._world.broadcasts.send(need.epoch, need.digest)
