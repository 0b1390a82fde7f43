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


@pytest.fixture
def broadcasting(_started):
    _started.reset("nccl")
    return _started


@pytest.fixture
def uploads(caplog):
    """What the client has sent over HTTP."""
    caplog.set_level("INFO", "enginefleet.client")
    return lambda: [message for message in caplog.messages if message.startswith("uploaded")]
