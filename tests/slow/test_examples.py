import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.serving import ENGINES

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

ROOT = Path(__file__).parents[2]
TRAINERS = {
    "vllm": ("grpo.py", r"fleet/logprob_gap(?s:.*)The fleet serves version 1"),
    "sglang": ("train.py", r"version 1: mean reward \d"),
}


@pytest.mark.parametrize("engine", ENGINES)
def test_the_demo_the_trainers_and_the_lines_that_it_prints(tmp_path, engine):
    def run(*command):
        environment = os.environ | {
            "ENGINEFLEET_STATE": str(tmp_path),
            "KUBECACHEDIR": str(tmp_path / "kubectl"),
        }
        result = subprocess.run(
            command, cwd=ROOT, env=environment, capture_output=True, text=True, check=False
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    try:
        installed = "--old-file=.venv/.complete", f"BIN={Path(sys.executable).parent}"
        output = run("make", *installed, "demo", "KEEP=1", f"ENGINE={engine}")
        assert re.search(
            r"Versions +0 to 4.*\nStall .*\nRequests +[1-9]\d* answered, 0 failed\nRestarts +0", output
        )
        lines = output.partition("Try:")[2].partition("To stop it")[0]
        exports = "\n".join(line for line in lines.splitlines() if line.startswith("export "))
        script, expected = TRAINERS[engine]
        trained = run("bash", "-ec", f'{exports}\n"$0" "$@"', sys.executable, f"examples/{script}", "1")
        assert re.search(expected, trained)
        # The example names the hub's own files. An engine that holds the trained weights takes them live.
        waiting = (
            "kubectl wait rollout/policy --for=condition=Ready --timeout=300s; kubectl get rollout -oyaml"
        )
        tried = run("bash", "-ec", lines + waiting)
        assert '"weight_versions":[{"version":1' in tried
        assert re.search(r"pinnedSource: hf://HuggingFaceTB/SmolLM2-135M-Instruct@[0-9a-f]{40}", tried)
    finally:
        run(sys.executable, "-m", "enginefleet.cli", "local", "down")
    assert not (tmp_path / "local-cluster").exists()
