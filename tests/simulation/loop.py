"""An event loop on virtual time, and processes on it that can be killed."""

import asyncio
import contextvars
import random
from contextlib import contextmanager

import pytest

_EPOCH = 1_800_000_000
CURRENT = contextvars.ContextVar("process", default=None)


class Loop(asyncio.BaseEventLoop):
    """Where another loop would wait, this one moves its clock. It has no sockets and no threads."""

    def __init__(self):
        super().__init__()
        self.now = 1000.0
        self._selector = self
        self.set_task_factory(_new_task)

    def time(self):
        return self.now

    def select(self, seconds):
        self.now += seconds

    def _process_events(self, _):
        pass

    def run_in_executor(self, _, function, *arguments):
        future = self.create_future()
        self.call_soon(lambda: future.done() or future.set_result(function(*arguments)))
        return future


class Process:
    def __init__(self, name):
        self.name = name
        self.alive = True
        self.tasks = {}  # In order, unlike a set.
        self._context = contextvars.Context()
        self._context.run(CURRENT.set, self)

    def start(self, coroutine):
        return self._context.copy().run(asyncio.create_task, coroutine)

    def kill(self):
        """Its tasks still unwind, but the network takes nothing more from them."""
        self.alive = False
        for task in list(self.tasks):
            task.cancel()


def _new_task(loop, coroutine, **options):
    task = asyncio.Task(coroutine, loop=loop, **options)
    if process := CURRENT.get():
        process.tasks[task] = None
        task.add_done_callback(process.tasks.pop)
        if not process.alive:
            task.cancel()
    return task


@contextmanager
def virtual_time(seed):
    """A loop, with the clocks and all of the product's chance bound to it and to the seed."""
    loop, chance, before = Loop(), random.Random(f"names {seed}"), random.getstate()

    def token(nbytes):
        return chance.randbytes(nbytes).hex()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("time.monotonic", loop.time)
        patch.setattr("time.time", lambda: _EPOCH + loop.now)
        patch.setattr("secrets.token_hex", token)
        patch.setattr("secrets.token_urlsafe", token)
        random.seed(seed)
        try:
            yield loop, patch
        finally:
            loop.set_exception_handler(lambda *_: None)
            while tasks := asyncio.all_tasks(loop):
                for task in tasks:
                    task.cancel()
                loop.run_until_complete(asyncio.wait(tasks, timeout=1))
            loop.close()
            random.setstate(before)
