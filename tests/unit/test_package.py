import json
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from enginefleet import Fleet
from enginefleet.api.errors import InvalidRequestError
from tools.generate import generated

ROOT = Path(__file__).parents[2]


def test_generated_files_are_up_to_date():
    files = dict(generated())
    stale = [path.name for path, content in files.items() if not path.exists() or path.read_text() != content]
    assert stale == [], "run `make generate`"
    assert set((ROOT / "crds").iterdir()) <= files.keys()


def test_the_source_root_does_not_shadow_pythons_operator_module():
    assert not (ROOT / "operator" / "__init__.py").exists()


def test_importing_the_client_loads_nothing_heavy():
    heavy = {"torch", "kopf", "kubernetes", "uvloop", "rich", "numpy"}
    script = f"import sys, enginefleet; print(*{heavy} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""


def test_the_client_refuses_mistakes_before_it_connects():
    with pytest.raises(InvalidRequestError, match="must start with http"):
        Fleet("gateway:8470", token="t")
    with Fleet("http://127.0.0.1:1", token="t") as fleet:
        assert fleet.generate([]) == []
        with pytest.raises(InvalidRequestError, match=r"write \[prompt\]"):
            fleet.generate("one prompt")
        with pytest.raises(InvalidRequestError, match="n must be a whole number"):
            fleet.generate(["a"], n=0)
        for version in (1.5, -1, "3"):
            with pytest.raises(InvalidRequestError, match="whole number"):
                fleet.publish({}, version=version)
    with pytest.raises(InvalidRequestError, match="closed"):
        fleet.generate(["a"])


def test_closing_the_client_ends_other_threads_calls():
    with socket.create_server(("127.0.0.1", 0)) as mute, ThreadPoolExecutor() as pool:
        fleet = Fleet(f"http://127.0.0.1:{mute.getsockname()[1]}", token="t")
        call = pool.submit(fleet.generate, ["a"])
        with mute.accept()[0]:
            fleet.close()
            with pytest.raises(InvalidRequestError, match="closed during the call"):
                call.result(30)


def test_the_gpu_benchmark_runs_at_a_small_size_on_a_cpu(capsys):
    from benchmarks import gpu_swap

    gpu_swap.main(tiny=True)
    assert json.loads(capsys.readouterr().out)["swapMs"] > 0
