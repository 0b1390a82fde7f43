import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support.cluster import Cluster, started
from tests.support.models import Models

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"

settings.register_profile("quick", derandomize=True, database=None, deadline=None, max_examples=200)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def home():
    """A cluster of the tests' own, which shares only its downloads with the user's."""
    with started() as home:
        yield home


@pytest.fixture
def cluster(home):
    with Cluster.in_new_namespace(home) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def models():
    with tempfile.TemporaryDirectory(prefix="enginefleet-models-") as folder:
        yield Models(Path(folder))


@pytest.fixture(scope="session")
def s3():
    from tests.support.s3 import S3  # Here, for the same reason as in `home`.

    with S3.running() as server:
        yield server


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """Attach the cluster's state to a failure, while the pods and their logs still exist."""
    report = yield
    if report.failed and report.when == "call":
        for value in getattr(item, "funcargs", {}).values():
            if isinstance(cluster := getattr(value, "cluster", value), Cluster):
                report.sections.append((f"namespace {cluster.namespace}", cluster.describe()))
    return report
