"""Publishes of a model so small that all their time is coordination, with the real client and gateway."""

import statistics
import time
from contextlib import contextmanager

import torch

from benchmarks.harness import require
from enginefleet import Fleet
from enginefleet.api import names
from tests.support.cluster import gateway_url, process_of

TINY = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}


class Trainer:
    def __init__(self, cluster, fleet, model):
        self._cluster, self._fleet, self._weights = cluster, fleet, model.state_dict()
        self._version = 0

    @classmethod
    @contextmanager
    def of(cls, cluster, model):
        torch.set_num_threads(1)
        with Fleet(gateway_url(cluster), token=cluster.token("admin")) as fleet:
            trainer = cls(cluster, fleet, model)
            trainer.publish(2, pause=1)  # The first makes the rollout, and sends the whole model.
            yield trainer

    @property
    def gateway(self):
        (pod,) = self._cluster.list("pods", "-l", f"{names.GATEWAY_LABEL}=policy")
        return process_of(pod)

    def publish(self, count, pause):
        """`pause` stands for the training step between two."""
        waits = []
        for _ in range(count):
            self._version += 1
            self._weights["lm_head.weight"][0, 0] = self._version
            began = time.perf_counter()
            served = self._fleet.publish(self._weights, version=self._version)
            waits.append(1000 * (time.perf_counter() - began))
            require(served.version == self._version, f"{served} for version {self._version}")
            time.sleep(pause)
        require(self._fleet.version == self._version, "the gateway has another version")
        return {"median": round(statistics.median(waits)), "most": round(max(waits))}
