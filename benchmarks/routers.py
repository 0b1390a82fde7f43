"""Our gateway and the two Rust routers, each as a process in front of given engines."""

import resource
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import uv

from enginefleet.api.names import AGENT_PORT, GATEWAY_PORT
from enginefleet.local.downloads import installing
from enginefleet.local.home import Home
from tests.support.gateways import TOKEN, write_tokens
from tests.support.stock import http

OURS = "enginefleet"
HEADERS = {"Authorization": f"Bearer {TOKEN}", "Content-Type": "application/json"}
_PINS = ("sglang-router==0.3.2", "vllm-router==0.1.17")
_FOLDER = Home.default().cache / "routers"


def prepare():
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with installing(_FOLDER, " ".join(_PINS)) as needed:
        if needed:
            tool = uv.find_uv_bin()
            subprocess.run(
                [tool, "venv", "-q", "--no-config", "--python", sys.executable, _FOLDER], check=True
            )
            subprocess.run(
                [tool, "pip", "install", "-q", "--no-config", "--python", _FOLDER, *_PINS], check=True
            )


@contextmanager
def running(*command):
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            yield psutil.Process(process.pid)
        finally:
            process.kill()


def wait_for(url, token=TOKEN):
    end = time.monotonic() + 300
    while time.monotonic() < end:
        try:
            if http("GET", url, token)[0] == 200:
                return
        except OSError:
            pass
        time.sleep(0.2)
    sys.exit(f"{url} did not come up")


@contextmanager
def router(name, address, engines, *, policy="round_robin", max_active=256, port=AGENT_PORT):
    """Gives its URL and its process."""
    url = f"http://{address}:{GATEWAY_PORT}"
    with tempfile.TemporaryDirectory() as folder:
        if name == OURS:
            tokens = write_tokens(Path(folder))
            command = [
                sys.executable,
                "-m",
                "tests.support.gateways",
                tokens,
                address,
                str(max_active),
                *engines,
            ]
        else:
            command = [
                *(_FOLDER / "bin/python", "-m", f"{name.replace('-', '_')}.launch_router"),
                *("--host", address, "--port", str(GATEWAY_PORT), "--policy", policy),
                *(
                    "--prometheus-host",
                    address,
                    "--log-level",
                    "error",
                    "--worker-startup-check-interval",
                    "1",
                ),
                *("--worker-urls", *(f"http://{each}:{port}" for each in engines)),
            ]
        with running(*command) as process:
            wait_for(f"{url}/health")
            time.sleep(3)  # They say that they are up once they have one engine.
            yield url, process
