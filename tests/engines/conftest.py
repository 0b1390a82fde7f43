import pytest

from tests.support.serving import ENGINES, Served


@pytest.fixture(scope="package", params=ENGINES)
def _started(request, home, models):
    with Served.start(home, models, request.param) as served:
        yield served


@pytest.fixture
def served(_started):
    """Two real engines, shared between tests, at whatever version the last test left."""
    _started.reset()
    return _started
