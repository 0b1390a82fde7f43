"""Feed damaged input to the parsers, under a cap on time and memory. Only typed errors may come out."""

import argparse
import math
import random
import resource
import signal
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path

import psutil

from enginefleet.api.errors import FleetError
from enginefleet.manifests.errors import ManifestError
from tests.fuzz.parsers import PARSERS

_CASE_SECONDS = 5
"""Of CPU time, so that a busy machine changes nothing."""
_WAITING_SECONDS = 120
"""For a case that hangs without computing."""
_MORE_BYTES = 512 << 20
_SHARES = {"source": 0.2, "trinity": 0.1, "manifest": 0.2}
"""These take longer for a case, and get fewer."""


class _Overdue(BaseException):
    pass


def _interrupt(*_):
    raise _Overdue(f"it took over {_CASE_SECONDS} s of CPU time, or {_WAITING_SECONDS} s in all")


def run_case(name, number):
    """Whether the input was taken."""
    signal.setitimer(signal.ITIMER_VIRTUAL, _CASE_SECONDS)
    signal.alarm(_WAITING_SECONDS)
    try:
        with tempfile.TemporaryDirectory() as folder:
            PARSERS[name](random.Random(f"{name} {number}"), Path(folder))
    except (FleetError, ManifestError) as error:
        if isinstance(error.__cause__, MemoryError):
            raise error.__cause__ from None
        return False
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.alarm(0)
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parsers", nargs="*", default=list(PARSERS), help=", ".join(PARSERS))
    parser.add_argument("--cases", type=int, default=20_000)
    parser.add_argument("--first", type=int, default=0)
    options, places = parser.parse_args(), set()
    signal.signal(signal.SIGVTALRM, _interrupt)
    signal.signal(signal.SIGALRM, _interrupt)
    for name in options.parsers:
        most = psutil.Process().memory_info().data + _MORE_BYTES
        resource.setrlimit(resource.RLIMIT_DATA, (most, resource.RLIM_INFINITY))
        counts = Counter(taken=0, refused=0, failed=0)
        for number in range(options.first, options.first + math.ceil(options.cases * _SHARES.get(name, 1))):
            try:
                counts["taken" if run_case(name, number) else "refused"] += 1
            except KeyboardInterrupt:
                raise
            except BaseException as error:  # noqa: BLE001 (a panic in a Rust library is no Exception)
                counts["failed"] += 1
                place = type(error), tuple(traceback.extract_tb(error.__traceback__)[-1])
                if place not in places:
                    places.add(place)
                    print(f"python -m tests.fuzz {name} --first {number} --cases 1")
                    print("".join(traceback.format_exception(error, limit=-4))[-2000:])
        print(f"{name}: {', '.join(f'{count} {what}' for what, count in counts.items())}", flush=True)
    return bool(places)


if __name__ == "__main__":
    sys.exit(main())
