"""A process's metrics in Prometheus' text format. Anybody may read them, so none holds a caller's text."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

import prometheus_client
from prometheus_client.core import GaugeMetricFamily, Metric

from enginefleet.api.names import FLEET_ENV

PATH = "/metrics"
CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
SECONDS = (0.005, 0.025, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 120.0, 300.0, 600.0)
"""Buckets for all that takes between one step of an engine and a long generation."""

prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]


@dataclass
class _Scrape:
    families: Iterable[Metric]

    def collect(self) -> Iterator[Metric]:
        fleet = {"fleet": os.environ[FLEET_ENV]} if FLEET_ENV in os.environ else {}
        for family in self.families:
            family.samples = [each._replace(labels=fleet | each.labels) for each in family.samples]
            yield family


def exposition(families: Iterable[Metric] = ()) -> bytes:
    """These, and what the default registry has. In a fleet's pod each sample names the fleet."""
    return prometheus_client.generate_latest(_Scrape(chain(prometheus_client.REGISTRY.collect(), families)))


async def registered() -> bytes:
    return exposition()


def gauge(name: str, meaning: str, value: float | None) -> Metric:
    """With no value it has no sample."""
    return GaugeMetricFamily(f"enginefleet_{name}", meaning, value)
