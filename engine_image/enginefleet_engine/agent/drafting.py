"""One pod's part in a stock trainer's group: its ranks' membership, and the draft that they fill."""

import asyncio
import os
from collections.abc import Awaitable, Callable

from enginefleet.api.errors import FleetError, GroupFailedError
from enginefleet.api.names import POD_IP_ENV
from enginefleet.api.stock import Receipt
from enginefleet.weights.checkpoint import Checkpoint
from enginefleet.weights.outline import Outline
from enginefleet.weights.store import Draft, Store, reporting_full_disk
from enginefleet_engine.agent import steps
from enginefleet_engine.agent.transfers import remove_later
from enginefleet_engine.plugin.orders import Collect, Destination, Join, Order, Outcome


class Drafting:
    def __init__(
        self,
        store: Store,
        outline_of: Callable[[str], Awaitable[Outline]],
        order: Callable[[Order], Awaitable[list[Outcome]]],
    ) -> None:
        self._store = store
        self._outline_of = outline_of
        self._order = order
        self._group: str | None = None
        self._update: str | None = None
        self._draft: Draft | None = None
        self._digest: str | None = None

    async def take(self, step: steps.StockStep) -> list[Outcome]:
        match step:
            case steps.JoinStock():
                self.drop()
                self._group = step.membership.group.key
                await self._order(
                    Order(join=Join(membership=step.membership, address=os.environ[POD_IP_ENV]))
                )
            case steps.TakeBatch():
                if step.batch.group != self._group:
                    raise GroupFailedError("the engine is no longer in the trainer's group")
                return [Outcome(receipt=await self._collect(step))]
            case steps.AdoptDraft() if self._draft and self._digest == step.digest:
                self._store.adopt(Checkpoint(self._draft.folder, self._draft.outline, step.digest))
                self._drop_draft()
            case steps.LeaveStock() if step.key == self._group:
                self._group = None
                self.drop()
                await self._order(Order(leave=step.key))
        return []

    def drop(self) -> None:
        self._drop_draft()
        self._update = self._digest = None

    def _drop_draft(self) -> None:
        if self._draft:
            remove_later(self._draft.folder)
        self._draft = None

    async def _collect(self, step: steps.TakeBatch) -> Receipt:
        batch, destination = step.batch, None
        if batch.update != self._update:
            self.drop()
            try:
                destination = await self._begin(step.base) if batch.update else None
            except FleetError as error:
                # The trainer is sending already, and must be heard out.
                await self._order(Order(collect=Collect(batch=batch.replace(update=None))))
                return Receipt(refusal=error.to_failure())
            self._update = batch.update
        outcomes = await self._order(Order(collect=Collect(batch=batch, destination=destination)))
        receipt = next((outcome.receipt for outcome in outcomes if outcome.receipt), Receipt())
        if receipt.refusal:
            self.drop()
        elif self._draft and not receipt.lack:
            self._digest = (await asyncio.to_thread(self._draft.finish)).digest
        return receipt.replace(digest=self._digest)

    async def _begin(self, base: str) -> Destination:
        outline = await self._outline_of(base)
        with reporting_full_disk():
            folder = self._store.scratch()
            try:
                draft = self._draft = await asyncio.to_thread(Draft, folder, outline)
            except BaseException:
                remove_later(folder)
                raise
        # Matching needs the config, but not the tokenizer's megabytes.
        files = {name: content for name, content in outline.files.items() if name == "config.json"}
        return Destination(
            outline=Outline(files=files, tensors=outline.tensors), file=draft.file, start=draft.start
        )
