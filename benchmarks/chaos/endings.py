"""Guarantees 3 and 4: each call ends in time, with its whole answer or with an error that has its excuse."""

import re
from math import inf

from benchmarks.chaos.journal import Period, Request

GRACE_SECONDS = 30
"""Past a deadline: the client's own 5 s, and the longest that a gateway or the trainer is held up."""
_RECOVERY_SECONDS = 90
"""A call is stuck if later ones were answered this long before it gave up."""
_LOSES_AN_ENGINE = re.compile(r"(kill|freeze|isolate) (engine|agent)|cut gateway agent|vanish .*")
_KEEPS_FROM_ENGINES = re.compile(rf"{_LOSES_AN_ENGINE.pattern}|.*(gateway|clients|operator agent).*")


def wrong_endings(journal):
    """Yields a call and a complaint for each that hung, was lost, or got other than it asked for."""
    for call in (*journal.requests, *journal.publishes):
        if call.ended - call.began > call.seconds + GRACE_SECONDS:
            yield call, f"it did not end by its deadline of {call.seconds} s"
        elif call.error and not excuse(call, journal):
            yield call, f"it was lost: {call.error}: {call.message}"
        elif isinstance(call, Request) and not call.error:
            got = [(each.prompt, len(each.tokens)) for each in call.samples]
            if got != [(prompt, call.length) for prompt in call.prompts]:
                yield call, f"its samples, of {[length for _, length in got]} tokens, are not those asked for"


def excuse(call, journal):
    """Why the guarantees allow its error, or None."""
    met = [fault.kind for fault in journal.faults if fault.overlaps(call)]
    match call.error:
        case "Killed" if "kill trainer" in met:
            return "the trainer was killed"
        case "GenerationAborted" if any(call.overlaps(each) for each in _rewinds(journal.publishes)):
            return "the trainer rewound"
        case "Disconnected" if "kill gateway" in met:
            return "the gateway was killed under a client that does not retry"
        case "EngineFailed" if len(list(filter(_LOSES_AN_ENGINE.fullmatch, met))) >= 3:
            return "it lost three engines"
        case "Unavailable" | "DeadlineExceeded" if _waited_in_vain(call, met, journal):
            return "its deadline passed in an outage"
    return None


def _rewinds(publishes):
    """One that was cut short may take effect until the next publish completes."""
    for place, publish in enumerate(publishes):
        if publish.rewind:
            ends = (each.ended for each in publishes[place:] if each.serial is not None)
            yield Period(began=publish.began, ended=next(ends, inf))


def _waited_in_vain(call, met, journal):
    if not met or call.ended - call.began < call.seconds - 1:
        return False
    if call.seconds <= _RECOVERY_SECONDS:  # Too short for later calls to tell.
        return any(map(_KEEPS_FROM_ENGINES.fullmatch, met))
    return not any(
        not other.error and call.began < other.began and other.ended < call.ended - _RECOVERY_SECONDS
        for other in journal.requests
    )
