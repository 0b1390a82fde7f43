"""The hook that vLLM's engine core finds through the `vllm.general_plugins` entry point."""

import os
from concurrent.futures import Future
from typing import Any

from enginefleet_engine.plugin.orders import SOCKETS_ENV


def register() -> None:
    if SOCKETS_ENV in os.environ:  # Otherwise somebody runs vLLM from this image without the agent.
        from vllm.v1.engine.core import EngineCoreProc

        EngineCoreProc.set_weight_version = _commit_and_label


def _commit_and_label(core: Any, weight_version: str) -> Future[None] | None:
    """Let the batches in flight end, then swap on all ranks and set the label, all inside the core's loop.

    This is the core's own pause, without the round trips and the fixed sleep of the HTTP route.
    """
    from vllm.v1.engine import EngineCoreRequestType
    from vllm.v1.engine.core import EngineCore

    if core.is_scheduler_paused():  # The agent has reloaded, and will resume.
        EngineCore.set_weight_version(core, weight_version)
        return None
    done: Future[None] = Future()

    def finish(drained: Future[None] | None) -> None:
        try:
            if drained:
                drained.result()
            core.collective_rpc("enginefleet_commit", args=(weight_version,))
        except Exception as error:  # noqa: BLE001 (The engine stays paused, and the agent ends it.)
            done.set_exception(error)
            return
        EngineCore.set_weight_version(core, weight_version)
        core.resume_scheduler()
        # The loop is about to wait for input, not knowing that it has work again.
        core.input_queue.put_nowait((EngineCoreRequestType.WAKEUP, None))
        done.set_result(None)

    if draining := core.pause_scheduler(mode="keep", clear_cache=False):
        draining.add_done_callback(finish)
    else:
        finish(None)
    return done
