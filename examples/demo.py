"""`make demo`: a local cluster, two real engines, and training steps that publish while requests flow."""

import argparse
import json
import os
import signal
import statistics
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from huggingface_hub import snapshot_download
from train import MODEL, train
from transformers.utils import logging

from enginefleet import Fleet, FleetError
from enginefleet.local import cluster
from enginefleet.local.home import Home, LocalError

STEPS = 4
START_SECONDS = 1800
BEGAN = time.monotonic()
HOME = Home.default()


def say(text):
    print(f"[{time.monotonic() - BEGAN:4.0f} s] {text}", flush=True)


def kubectl(*arguments, manifest=None):
    command = [
        HOME.programs / "kubectl",
        "--kubeconfig",
        HOME.kubeconfig,
        "--cache-dir",
        HOME.state / "kubectl",
    ]
    result = subprocess.run(
        [*command, *arguments], input=manifest, capture_output=True, text=True, check=False
    )
    if result.returncode:
        raise LocalError(result.stderr.strip())
    return result.stdout.rstrip()


def wait_until_serving():
    last, deadline = None, time.monotonic() + START_SECONDS
    while time.monotonic() < deadline:
        status = json.loads(kubectl("get", "fleet", "policy", "-o", "json")).get("status", {})
        holding = {
            each["type"]: each["message"] for each in status.get("conditions", ()) if each["status"] == "True"
        }
        if "Stalled" in holding:
            raise LocalError(f"the fleet has stalled: {holding['Stalled']}")
        if "Ready" in holding:
            return
        phase = status.get("weights", {}).get("phase")
        if "Pending" in kubectl("get", "pods", "-l", "enginefleet.io/fleet=policy"):
            doing = "Installing the engine (the first time only)"
        else:
            doing = {None: last, "Staging": "Fetching the model"}.get(phase, "Starting the engines")
        if doing != last:
            say(last := doing)
        time.sleep(1)
    raise LocalError(f"the fleet did not start within {START_SECONDS} s")


class Traffic(threading.Thread):
    """Somebody else's requests, one after the other, for as long as the training lasts."""

    def __init__(self, fleet):
        super().__init__(daemon=True)
        self.fleet, self.done = fleet, threading.Event()
        self.answered, self.failures, self.tokens = 0, [], Counter()

    def run(self):
        while not self.done.is_set():
            try:
                ((sample,),) = self.fleet.generate(["Once upon a time"], max_tokens=16)
            except FleetError as error:
                self.failures.append(error)
            else:
                self.answered += 1
                self.tokens.update(sample.versions)


def run(engine):
    """Returns the number of failed requests."""
    say("Starting a local Kubernetes cluster with the operator")
    cluster.up(HOME)
    say(f"kubectl apply -f examples/fleet.yaml, with two {engine} engines")
    manifest = (Path(__file__).parent / "fleet.yaml").read_text().replace("type: vllm", f"type: {engine}")
    kubectl("apply", "-f", "-", manifest=manifest)
    with ThreadPoolExecutor() as pool:
        trainers_copy = pool.submit(
            snapshot_download, MODEL, allow_patterns=["*.json", "*.txt", "*.safetensors"]
        )
        wait_until_serving()
        trainers_copy.result()

    say(f"Serving. Training for {STEPS} steps, and publishing each while requests flow")
    with Fleet.from_cluster("policy", kubeconfig=HOME.kubeconfig) as fleet:
        traffic, stalls = Traffic(fleet), []
        traffic.start()
        for mean_reward, published in train(fleet, STEPS):
            stalls.append(round(published.commit.stall_microseconds / 1000))
            how = f"{published.commit.method.lower()} in {stalls[-1]} ms"
            say(f"Version {published.version} is live: mean reward {mean_reward:.2f}, {how}")
        traffic.done.set()
        traffic.join()
        served = fleet.version

    pods = json.loads(kubectl("get", "pods", "-o", "json"))["items"]
    restarts = sum(each["restartCount"] for pod in pods for each in pod["status"]["containerStatuses"])
    by_version = ", ".join(f"v{version}: {count}" for version, count in sorted(traffic.tokens.items()))
    print(f"\n{kubectl('get', 'enginefleet-all')}\n")
    print(f"Versions   0 to {served}; tokens served beside the training: {by_version}")
    print(f"Stall      median {statistics.median(stalls):.0f} ms, longest {max(stalls)} ms")
    print(f"Requests   {traffic.answered} answered, {len(traffic.failures)} failed")
    print(f"Restarts   {restarts}")
    for failure in traffic.failures[:3]:
        print(f"  {failure}")
    return len(traffic.failures)


def print_things_to_try():
    address = kubectl(
        "get", "service", "policy-gateway", "-o", "jsonpath={.spec.clusterIP}:{.spec.ports[0].port}"
    )
    body = {"messages": [{"role": "user", "content": "How many legs does a cat have?"}], "max_tokens": 20}
    print(f"""
The cluster is still running. Try:

{HOME.exports()}
kubectl get enginefleet-all,pods
kubectl logs -l enginefleet.io/fleet=policy --tail 3
TOKEN=$(kubectl get secret policy-tokens -o jsonpath='{{.data.inference}}' | base64 -d)
curl -s http://{address}/v1/chat/completions -H "Authorization: Bearer $TOKEN" -d '{json.dumps(body)}'
kubectl delete modelrollout policy && kubectl apply -f examples/rollout.yaml

To stop it: {os.path.relpath(Path(sys.executable).with_name("enginefleet"))} local down""")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", choices=["vllm", "sglang"], default="vllm")
    parser.add_argument("--keep", action="store_true", help="leave the cluster running")
    options = parser.parse_args()
    if cluster.is_up(HOME):
        sys.exit("error: a local cluster is already running; stop it with `enginefleet local down`")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    logging.disable_progress_bar()
    keep = False
    try:
        failed = run(options.engine)
        if keep := options.keep:
            print_things_to_try()
    except (LocalError, FleetError, KeyboardInterrupt) as error:
        sys.exit(f"error: {str(error) or 'interrupted'}")
    finally:
        if not keep:
            cluster.down(HOME)
            say("Cleaned up")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
