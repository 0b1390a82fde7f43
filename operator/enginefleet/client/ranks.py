"""Publishing from a trainer of several processes. Rank 0 talks to the fleet; all share the outcome."""

import asyncio
import contextlib
import secrets
import sys
from collections.abc import Callable, Collection, Coroutine, Iterator
from typing import Any, cast

import torch
import torch.distributed as dist

from enginefleet.api.base import Model
from enginefleet.api.errors import DeadlineExceededError, Failure, FleetError, InvalidWeightsError
from enginefleet.api.publishing import Published
from enginefleet.client.succession import Captured
from enginefleet.transport.waiting import cancel
from enginefleet.weights.naming import Pairs

Publish = Callable[[Pairs, Captured], Coroutine[object, object, Published]]

_MESSAGE_BYTES = 16384
_POLL_SECONDS = 0.05
_PARTING_SECONDS = 30


class _Word(Model):
    published: Published | None = None
    failure: Failure | None = None
    key: str = ""
    """Where in the store the outcome will be."""

    def check(self) -> None:
        if self.failure:
            raise self.failure.to_error()

    def result(self) -> Published:
        self.check()
        assert self.published
        return self.published


def _is_shard(tensor: torch.Tensor) -> bool:
    """DTensor takes a second to import, and a trainer that has one has done so."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def is_sharded(pairs: Pairs) -> bool:
    """A lazy stream cannot be looked into."""
    return isinstance(pairs, Collection) and any(_is_shard(tensor) for _, tensor in pairs)


def placeholders(pairs: Pairs) -> Pairs:
    """Sharded tensors as whole ones of the right shape and type, with no collective and no memory."""
    for name, tensor in pairs:
        yield name, torch.zeros((), dtype=tensor.dtype).expand(tensor.shape) if _is_shard(tensor) else tensor


class Ranks:
    """One publish. Every rank has to reach `_conclude`, whatever became of it."""

    def __init__(self, pairs: Pairs, group: dist.ProcessGroup | None, gpu: int | None) -> None:
        self._leads = dist.get_rank(group) == 0
        self._whole = self._gather(pairs)
        """The tensors, gathered one at a time. It ends with an error if any rank's stream did."""
        self._group = group
        self._gpu = gpu

    def agree(self, earlier: BaseException | None) -> None:
        """Blocks. If one rank has an error to raise instead of publishing, none may begin."""
        self._use_gpu()
        words = self._exchange(_word(earlier))
        if earlier:
            raise earlier
        for word in words:
            word.check()

    async def publish(self, publish: Publish) -> Published:
        outcome = await _outcome(publish(self._whole, lambda: None)) if self._leads else None
        return (await asyncio.to_thread(self._conclude, outcome)).result()

    async def begin(self, publish: Publish, captured: Captured, seconds: float) -> Published:
        """Training goes on after `captured`, and a collective from here would cross its own.

        So the outcome travels through the group's store.
        """
        store = (self._group or cast(dist.ProcessGroup, dist.group.WORLD)).get_group_store()
        if not self._leads:
            key = (await asyncio.to_thread(self._conclude, None)).key
            captured()
            return await _collect(store, key, seconds + _PARTING_SECONDS)
        copied, key = asyncio.get_running_loop().create_future(), f"enginefleet/{secrets.token_hex(8)}"
        task = asyncio.create_task(_outcome(publish(self._whole, lambda: copied.set_result(None))))
        try:
            await asyncio.wait([copied, task], return_when=asyncio.FIRST_COMPLETED)
            await asyncio.to_thread(self._conclude, key if copied.done() else task.result())
            captured()
            outcome = await task
        finally:
            await cancel(task)
        await _post(store, key, _word(outcome), dist.get_world_size(self._group) - 1)
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    def _conclude(self, outcome: Published | str | BaseException | None) -> _Word:
        """Blocks. `outcome` is the leader's."""
        self._use_gpu()
        # The others are in a collective for each tensor, even if the leader has no more use for them.
        with contextlib.suppress(InvalidWeightsError):
            for _ in self._whole:
                pass
        leader = self._exchange(_word(outcome))[0]
        if isinstance(outcome, BaseException):
            raise outcome
        leader.check()
        return leader

    def _use_gpu(self) -> None:
        if self._gpu is not None:
            torch.cuda.set_device(self._gpu)

    def _gather(self, pairs: Pairs) -> Iterator[tuple[str, torch.Tensor]]:
        stream, lazy = iter(pairs), not isinstance(pairs, Collection)
        while True:
            pair, word = None, _Word()
            try:
                pair = next(stream, None)
            except Exception as error:  # noqa: BLE001 (It is raised below, on every rank.)
                cause = InvalidWeightsError(f"rank {dist.get_rank(self._group)}: {error!r}")
                word = _Word(failure=cause.to_failure())
            # A rank whose stream has failed must not leave the others waiting in the next gather.
            if lazy and (pair is None or _is_shard(pair[1])):
                for other in self._exchange(word):
                    other.check()
            if pair is None:
                return
            name, tensor = pair
            yield name, cast(Any, tensor).detach().full_tensor() if _is_shard(tensor) else tensor

    def _exchange(self, word: _Word) -> list[_Word]:
        """As JSON: torch's object collectives would unpickle."""
        on_gpu = self._gpu is not None and "nccl" in dist.get_backend(self._group)
        text = bytearray(word.model_dump_json().encode().ljust(_MESSAGE_BYTES))
        own = torch.frombuffer(text, dtype=torch.uint8).to(f"cuda:{self._gpu}" if on_gpu else "cpu")
        everyones = [torch.empty_like(own) for _ in range(dist.get_world_size(self._group))]
        dist.all_gather(everyones, own, group=self._group)
        return [_Word.model_validate_json(each.cpu().numpy().tobytes()) for each in everyones]


def _word(outcome: Published | str | BaseException | None) -> _Word:
    if isinstance(outcome, BaseException):
        error = outcome if isinstance(outcome, FleetError) else FleetError(repr(outcome))
        return _Word(failure=error.to_failure())
    return _Word(key=outcome) if isinstance(outcome, str) else _Word(published=outcome)


async def _outcome(publish: Coroutine[object, object, Published]) -> Published | BaseException:
    return (await asyncio.gather(publish, return_exceptions=True))[0]


async def _post(store: dist.Store, key: str, word: _Word, readers: int) -> None:
    """This process may host the store, so it must not end before the others have read."""
    await asyncio.to_thread(store.set, key, word.model_dump_json())
    if await _poll(lambda: store.add(f"{key}/read", 0) >= readers, _PARTING_SECONDS):
        for each in (key, f"{key}/read"):
            await asyncio.to_thread(store.delete_key, each)


async def _collect(store: dist.Store, key: str, seconds: float) -> Published:
    if not await _poll(lambda: store.check([key]), seconds):
        raise DeadlineExceededError(f"rank 0 has not said how its publish ended within {seconds:g} s")
    word = _Word.model_validate_json(await asyncio.to_thread(store.get, key))
    await asyncio.to_thread(store.add, f"{key}/read", 1)
    return word.result()


async def _poll(probe: Callable[[], bool], seconds: float) -> bool:
    """A store's own waiting would lock the trainer's threads out of it."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            while not await asyncio.to_thread(probe):
                await asyncio.sleep(_POLL_SECONDS)
            return True
    return False
