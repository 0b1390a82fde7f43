"""The trainer's process. It publishes a step every few seconds, and prints each before and after."""

import itertools
import json
import sys
import time

from benchmarks.chaos.model import Steps
from enginefleet import Fleet, FleetError
from tests.support.models import Models

_PAUSE_SECONDS = 2.5


def main(url, token, step, version, rewind, seconds):
    steps = Steps(Models(None))
    with Fleet(url, token=token, timeout=seconds) as fleet:
        for count in itertools.count():
            model = steps.model(step + count)
            _say(began=time.monotonic(), step=step + count, version=version + count, rewind=rewind)
            try:
                done = fleet.publish(model, version=version + count, rewind=rewind)
            except FleetError as error:
                _say(ended=time.monotonic(), error=error.code(), message=str(error))
            else:
                _say(ended=time.monotonic(), serial=done.serial, method=done.commit and done.commit.method)
                rewind = False
            time.sleep(_PAUSE_SECONDS)


def _say(**facts):
    print(json.dumps(facts), flush=True)


if __name__ == "__main__":
    main(**json.load(sys.stdin))
