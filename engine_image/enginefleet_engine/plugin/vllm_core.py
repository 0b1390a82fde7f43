"""The hooks that vLLM's server and engine core find through the `vllm.general_plugins` entry point."""

import os
from collections.abc import Callable
from concurrent.futures import Future
from functools import partialmethod
from typing import Any

from enginefleet_engine.plugin.orders import OWN_FIELD, SOCKETS_ENV


def register() -> None:
    if SOCKETS_ENV in os.environ:  # Otherwise somebody runs vLLM from this image without the agent.
        from vllm.sampling_params import SamplingParams
        from vllm.v1.engine.core import EngineCoreProc
        from vllm.v1.engine.output_processor import RequestState

        EngineCoreProc.set_weight_version = _commit_and_label
        RequestState._new_completion_output = partialmethod(
            _with_versions, RequestState._new_completion_output
        )
        SamplingParams.update_from_tokenizer = partialmethod(
            _with_bad_runs, SamplingParams.update_from_tokenizer
        )


def _with_versions(state: Any, original: Callable[..., Any], *arguments: Any) -> Any:
    """vLLM names the weights only in a stream's last event, which an engine that dies never sends."""
    output = original(state, *arguments)
    if state.stream_interval > 1:
        output.weight_versions = state._weight_version_spans()
    return output


def _with_bad_runs(sampling: Any, original: Callable[..., None], tokenizer: Any) -> None:
    """vLLM's route takes bad words only as text."""
    original(sampling, tokenizer)
    if runs := (sampling.extra_args or {}).get(OWN_FIELD):
        sampling._bad_words_token_ids = runs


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
