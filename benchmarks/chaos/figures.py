"""What a run amounted to, and whether that is enough for its checks to mean something."""

from collections import Counter

from benchmarks.chaos.endings import excuse
from benchmarks.chaos.schedule import CHEAP, COSTLY, ROUND_SECONDS, VANISHING


def figures_of(journal):
    calls = [*journal.requests, *journal.publishes]
    samples = [sample for request in journal.requests for sample in request.samples]
    serials = [{serial for own in sample.stamps for serial, _ in own} for sample in samples]
    striking = (f for f in journal.faults if any(p.began < f.began < p.ended for p in journal.publishes))
    return {
        "faults": len(journal.faults),
        "kinds": dict(sorted(Counter(fault.kind for fault in journal.faults).items())),
        "midPublish": dict(sorted(Counter(fault.kind for fault in striking).items())),
        "publishes": dict(Counter(each.method or "NoEngine" for each in journal.publishes if each.serial)),
        "rewinds": sum(each.rewind for each in journal.publishes if each.serial),
        "replies": dict(Counter(each.kind for each in journal.requests if not each.error)),
        "tokens": sum(len(sample.tokens) for sample in samples),
        "serialsServed": len(set().union(*serials)),
        "samplesAcrossUpdates": sum(len(own) > 1 for own in serials),
        "batchSamplesMoved": sum(sample.has_moved for sample in samples),
        "errors": dict(Counter(f"{c.kind} {c.error}: {excuse(c, journal)}" for c in calls if c.error)),
    }


def shortfalls(figures, seconds):
    """The least of each is for 20 minutes, and shrinks with the run."""
    share, rounds = seconds / 1200, seconds // ROUND_SECONDS
    wanted = [
        ("faults", figures["faults"], 100 * share),
        *((kind, figures["kinds"].get(kind, 0), rounds) for kind in (*CHEAP, *COSTLY)),
        *((f"{kind} mid-publish", figures["midPublish"].get(kind, 0), 1) for kind in VANISHING),
        *((f"{k} replies", figures["replies"].get(k, 0), 150 * share) for k in ("batch", "stream", "plain")),
        ("serials served", figures["serialsServed"], 40 * share),
        ("samples across updates", figures["samplesAcrossUpdates"], 40 * share),
        ("samples moved", figures["batchSamplesMoved"], rounds),
    ]
    return [f"too few {name}: {got} of {least:.0f}" for name, got, least in wanted if got < least]
