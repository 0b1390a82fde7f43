"""The class that vLLM is given with `--worker-cls`."""

from typing import Any

from vllm.platforms import current_platform

from enginefleet_engine.plugin.worker import attach

if current_platform.is_cpu():
    from vllm.v1.worker.cpu_worker import CPUWorker as StockWorker
else:
    from vllm.v1.worker.gpu_worker import Worker as StockWorker


class Worker(StockWorker):  # type: ignore[misc]
    def load_model(self, **options: Any) -> None:
        super().load_model(**options)
        self._swapper = attach(self.rank, self.parallel_config.world_size, self.device, self.get_model())

    def enginefleet_commit(self, label: str) -> None:
        self._swapper.commit(label)
