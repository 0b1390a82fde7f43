"""Timing, links of a given speed, and the last line."""

import gc
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

_ISOLATED = "ENGINEFLEET_BENCHMARK_MODEL"


def timed(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def settle():
    """Wait for idle cores. Agents fold their patches in the background, which must not slow a baseline."""
    gc.collect()  # Or freeing a training step's tensors would fall into some timings.
    for _ in range(30):
        if psutil.cpu_percent(0.3) < 15:
            return


def require(holds, complaint):
    if not holds:
        sys.exit(f"wrong result: {complaint}")


def report(name, ratio, **figures):
    print(json.dumps({"name": name, "ratio": ratio and round(ratio, 2), **figures}))


def isolate(prepare):
    """Run this benchmark again in a network namespace of its own. `prepare` downloads a folder first."""
    if _ISOLATED not in os.environ:
        environment = os.environ | {_ISOLATED: str(prepare()), "HF_HUB_OFFLINE": "1"}
        os.execvpe("unshare", ["unshare", "--map-root-user", "--net", *sys.orig_argv], environment)
    configure("ip link set lo up")
    return Path(os.environ[_ISOLATED])


def shape(addresses, megabits):
    """Give each address an uplink of its own. Everything else shares one more."""
    configure("tc qdisc replace dev lo root handle 1: htb default 1")
    for number, address in enumerate([None, *addresses], 1):
        bucket = f"rate {megabits}mbit burst 256k cburst 256k quantum 65536"
        configure(f"tc class add dev lo parent 1: classid 1:{number:x} htb {bucket}")
        if address:
            configure(
                f"tc filter add dev lo parent 1: protocol ip u32 match ip src {address} flowid 1:{number:x}"
            )


def configure(command):
    """Run `ip` or `tc`. Returns what it printed."""
    return subprocess.check_output(command.split(), env={"PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"})
