"""The class that vLLM is given with `--worker-cls`."""

from typing import Any

from vllm.platforms import current_platform

from enginefleet_engine.plugin.reloads import Reloads
from enginefleet_engine.plugin.worker import attach

if current_platform.is_cpu():
    from vllm.v1.worker.cpu_worker import CPUWorker as StockWorker
else:
    from vllm.v1.worker.gpu_worker import Worker as StockWorker


class Worker(StockWorker):  # type: ignore[misc]
    def load_model(self, **options: Any) -> None:
        super().load_model(**options)
        parallel = self.parallel_config
        rank = parallel.data_parallel_index * parallel.world_size + self.rank
        self._reloads = Reloads()
        self._swapper = attach(rank, self.device, self.get_model(), self._reloads)
        if getattr(self.model_runner, "structured_outputs_worker", None):  # A pipeline's last stage alone.
            _unmask_logprobs(self.model_runner.structured_outputs_worker, self.model_runner.sampler)

    def reload_weights(self, *arguments: Any, weights_path: str, **options: Any) -> None:
        with self._reloads.reading(weights_path) as path:
            super().reload_weights(*arguments, weights_path=path, **options)

    def enginefleet_commit(self, label: str) -> None:
        self._swapper.commit(label)


def _unmask_logprobs(grammars: Any, sampler: Any) -> None:
    """vLLM's "raw" logprobs come from logits that a grammar has masked. Restore them after sampling."""
    mask, sample = grammars.apply_grammar_bitmask, sampler.sample
    masked: Any = None
    raw: Any = None

    def mask_and_keep(logits: Any, *arguments: Any) -> None:
        nonlocal masked, raw
        masked, raw = logits, logits.clone()
        mask(logits, *arguments)

    def sample_and_restore(logits: Any, *arguments: Any, **options: Any) -> Any:
        nonlocal masked, raw
        result = sample(logits, *arguments, **options)
        if logits is masked:
            logits.copy_(raw)
        masked = raw = None
        return result

    grammars.apply_grammar_bitmask, sampler.sample = mask_and_keep, sample_and_restore
