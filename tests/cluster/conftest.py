import pytest

from tests.support.cluster import Cluster, started
from tests.support.operators import Operators


@pytest.fixture(scope="package")
def unattended():
    """A cluster in which no operator runs."""
    with started(bare=True) as home:
        yield home


@pytest.fixture
def operators(unattended, tmp_path):
    with Cluster.in_new_namespace(unattended) as cluster, Operators.of(cluster, tmp_path) as operators:
        yield operators
