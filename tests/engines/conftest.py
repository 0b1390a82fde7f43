import pytest

from tests.support.models import SMOL
from tests.support.serving import ENGINES, Served

TOOL_PARSER = {
    "vllm": ["--enable-auto-tool-choice", "--tool-call-parser=pythonic"],
    "sglang": ["--tool-call-parser=pythonic"],
}


@pytest.fixture(scope="package", params=ENGINES)
def _started(request, home, models):
    with Served.start(home, models, request.param, args=TOOL_PARSER[request.param]) as served:
        yield served


@pytest.fixture
def served(_started):
    """Two real engines, shared between tests, at whatever version the last test left."""
    _started.reset()
    return _started


@pytest.fixture
def plain(_started):
    """The same engines, with the same weights in every run, for tests that do not mind how they came."""
    if not _started.is_serving(model := _started.models.model(3)):
        _started.reset()
        _started.serve(model)
    return _started


@pytest.fixture(scope="session")
def tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(SMOL)


@pytest.fixture
def broadcasting(_started):
    _started.reset("nccl")
    return _started


@pytest.fixture
def uploads(caplog):
    """What the client has sent over HTTP."""
    caplog.set_level("INFO", "enginefleet.client")
    return lambda: [message for message in caplog.messages if message.startswith("uploaded")]
