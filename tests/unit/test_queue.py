import asyncio

from enginefleet.controller.queue import Queue
from enginefleet.kube.client import KubeError


async def test_wake_ups_during_a_pass_make_one_more_and_other_keys_do_not_wait():
    passes, release, finished = [], asyncio.Event(), asyncio.Queue()

    async def work(key):
        passes.append(key)
        if key == "slow":
            await release.wait()
        finished.put_nowait(key)

    queue = Queue(work, lambda _: {})
    queue.wake("slow")
    queue.wake("other")
    assert await finished.get() == "other"
    for _ in range(5):
        queue.wake("slow")
    release.set()
    assert [await finished.get(), await finished.get()] == ["slow", "slow"]
    await asyncio.sleep(0.05)
    assert passes == ["slow", "other", "slow"]


async def test_a_key_runs_again_unasked_after_a_failure_and_when_it_says_so(caplog):
    outcomes, done = [RuntimeError("bug"), KubeError(403, "forbidden"), 0.01, None], asyncio.Event()

    async def work(_):
        if isinstance(outcome := outcomes.pop(0), Exception):
            raise outcome
        if outcome is None:
            done.set()
        return outcome

    Queue(work, lambda key: {"fleet": key}).wake("key")
    await asyncio.wait_for(done.wait(), 30)
    assert outcomes == []
    assert [each.fleet for each in caplog.records] == ["key", "key"]
