from types import SimpleNamespace

import pytest

from enginefleet.api.channel import Call
from enginefleet.api.errors import EngineFailedError, InvalidRequestError
from enginefleet.api.revision import Stamp
from enginefleet.api.strategy import Canary
from enginefleet_engine.agent.gate import Gate
from enginefleet_engine.agent.trial import judge


async def test_only_the_engines_own_failures_count_against_a_canary():
    verdicts, canary = [], Canary(max_error_percent=10, min_requests=20)
    gate = Gate(None, lambda: verdicts.append(judge(canary, gate.answered, gate.failed)))
    gate.live = Stamp(version=1, serial=1)
    gate.open(SimpleNamespace())
    for kind in [InvalidRequestError] * 5 + [EngineFailedError] * 3:
        with pytest.raises(kind):
            async with gate.admit(Call(0, "", b"")):
                raise kind
    assert [str(each) if each else None for each in verdicts] == [
        None,
        None,
        "3 of 3 requests failed, over maxErrorPercent",
    ]
    assert (judge(canary, 27, 3), bool(judge(canary, 26, 3))) == (None, True)
