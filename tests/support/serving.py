"""A fleet of real engines, and the ways in which tests talk to it."""

import itertools
import json
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import openai

from enginefleet import Fleet
from enginefleet.api import agent
from enginefleet.api.generation import GENERATE_PATH
from enginefleet.api.names import AGENT_PORT
from enginefleet.kube.client import is_ready
from tests.support.cluster import Cluster, eventually, gateway_url, process_of, resource
from tests.support.models import PROMPT, assert_made_by, nudged
from tests.support.stock import Stock, http

START_SECONDS = 500
ENGINES = ["vllm", "sglang"]


def _is_up(cluster):
    conditions = cluster.get("fleet", "policy").get("status", {}).get("conditions", ())
    holding = {each["type"]: each["message"] for each in conditions if each["status"] == "True"}
    assert "Stalled" not in holding, holding["Stalled"]
    return "Ready" in holding


class Served:
    """Fleet `policy`, with a record of which model each of its versions is."""

    def __init__(self, cluster, models):
        self.cluster = cluster
        self.models = models
        self.by_version = {0: models.model(0)}
        self._versions = itertools.count(1)
        self.client = self.connect()

    @classmethod
    @contextmanager
    def start(
        cls,
        home,
        models,
        engine,
        *,
        replicas=2,
        bundle=None,
        sync=None,
        source=None,
        spec=None,
        args=(),
        **architecture,
    ):
        with Cluster.in_new_namespace(home) as cluster:
            cluster.apply(
                resource(
                    "EngineFleet",
                    "policy",
                    replicas=replicas,
                    model={
                        "source": source or models.source(0, **architecture),
                        "dtype": "float32",
                        "maxModelLen": 4096,
                        "credentialsSecret": "bucket",
                    },
                    engine={"type": engine, "args": list(args)},
                    bundle={"device": "cpu"} | (bundle or {}),
                    sync=sync or {},
                    **spec or {},
                )
            )
            try:
                eventually(lambda: _is_up(cluster), START_SECONDS)
            except BaseException:
                print(cluster.describe())
                raise
            served = cls(cluster, models)
            served.by_version[0] = models.model(0, **architecture)
            try:
                yield served
            finally:
                served.client.close()

    def reconnect(self):
        """As a trainer that has restarted, and holds no snapshot."""
        self.client.close()
        self.client = self.connect()

    def connect(self, **options):
        cluster = self.cluster
        return Fleet.from_cluster(
            "policy",
            namespace=cluster.namespace,
            kubeconfig=cluster.home.kubeconfig,
            **{"timeout": 300} | options,
        )

    def reset(self, method="delta"):
        """Let the next test declare or publish, whichever the last one did."""
        self.cluster.kubectl("delete", "modelrollouts,weightgroups", "--all")
        self.cluster.patch(
            "fleet", "policy", sync={"method": method, "inFlight": "keep", "verifySeconds": 600}
        )
        self.wait_until_ready()

    def wait_until_ready(self):
        def settled():
            fleet = self.cluster.get("fleet", "policy")
            states = self.agent_states()
            all_serve = len(states) == fleet["spec"]["replicas"] and all(state["serving"] for state in states)
            return all_serve and "target" not in fleet["status"]["weights"]

        eventually(settled, START_SECONDS, "all engines serve")
        self.cluster.wait("fleet", "policy", "Ready")

    def next_version(self, model=None):
        """A new version, with other weights than the few before it."""
        version = next(self._versions)
        self.by_version[version] = model or self.models.model(self.seed(version))
        return version

    def skip_versions(self, last):
        self._versions = itertools.count(max(last + 1, next(self._versions)))

    @staticmethod
    def seed(version):
        return 1 + version % 7

    def declare(self, version, source, **spec):
        self.cluster.apply(
            resource("ModelRollout", "policy", fleet="policy", version=version, source=source, **spec)
        )

    def roll_out(self, **options):
        version = self.next_version()
        self.declare(version, self.models.source(self.seed(version), **options))
        self.cluster.wait("rollout", "policy", "Ready", seconds=START_SECONDS)
        return version

    def publish(self, client=None):
        version = self.next_version()
        assert (client or self.client).publish(self.by_version[version], version=version).version == version
        return version

    def is_serving(self, model):
        return self.by_version.get(self.client.version) is model

    def serve(self, model):
        if not self.is_serving(model):
            self.client.publish(model, version=self.next_version(model))

    def step(self, client=None, share=0.01):
        """Publish the served weights with a share of their elements changed, as a training step would."""
        version = self.next_version(nudged(self.by_version[self.client.version], share))
        return (client or self.client).publish(self.by_version[version], version=version)

    def step_from_two_processes(self, folder):
        """How each of the sharded trainer's publishes ended, which must be the same on both ranks."""
        version = self.next_version(nudged(self.by_version[self.client.version]))
        self.by_version[version].save_pretrained(folder / "model")
        command = [sys.executable, "-m", "tests.support.sharded_trainer"]
        arguments = [folder, self.url, self.cluster.token("admin"), str(version)]
        ranks = [
            subprocess.Popen([*command, rank, *arguments], stdout=subprocess.PIPE, text=True) for rank in "01"
        ]
        first, second = (rank.communicate(timeout=300)[0].split() for rank in ranks)
        assert first == second
        self.reconnect()
        self.assert_serves(version)
        return first

    def assert_swaps_equal_a_load(self, folder, count):
        """After that many patches, by each engine's own checksums."""
        self.step()
        for _ in range(count):
            self.by_version = {version: self.by_version[version] for version in [self.client.version]}
            commit = self.step().commit
            assert (commit.method, commit.cause) == ("Swap", None)
        self.assert_serves(self.client.version)
        model = self.by_version[self.client.version]
        model.save_pretrained(folder / "last")
        nudged(model).save_pretrained(folder / "other")
        for engine in self.behind_the_agent():
            swapped = engine.checksums()
            engine.load(folder / "other")
            assert engine.checksums() != swapped
            engine.load(folder / "last")
            assert engine.checksums() == swapped
        assert len(self.client.verify()) == len(self.agent_urls())

    def staged_weights(self, pod, digest):
        folder = self.cluster.home.state / "pods" / pod["metadata"]["uid"] / "volumes" / "staging"
        return folder / "v1" / digest / "model.safetensors"

    def store(self):
        pods = self.cluster.list("pods", "-l", "enginefleet.io/store=policy")
        return next((pod for pod in pods if is_ready(pod)), None)

    def store_holds(self):
        url = f"http://{eventually(self.store)['status']['podIP']}:{AGENT_PORT}{agent.STATE_PATH}"
        return json.loads(http("GET", url, self.cluster.token("internal"))[1])["holds"]

    def behind_the_agent(self):
        return [Stock(process_of(pod)) for pod in self.cluster.engines()]

    @property
    def url(self):
        return gateway_url(self.cluster)

    def openai(self):
        return openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=self.cluster.token("inference"), max_retries=0
        )

    def agent_urls(self):
        pods = self.cluster.engines()
        return [f"http://{pod['status']['podIP']}:{AGENT_PORT}" for pod in pods if "podIP" in pod["status"]]

    def agent_states(self):
        try:
            token = self.cluster.token("internal")
            return [json.loads(http("GET", url + agent.STATE_PATH, token)[1]) for url in self.agent_urls()]
        except OSError:
            return []

    def processes(self):
        """Changes if any pod, container or engine process is restarted."""
        pods = [
            (p["metadata"]["uid"], p["status"]["containerStatuses"][0]["containerID"])
            for p in self.cluster.engines()
        ]
        return pods, [state.get("incarnation") for state in self.agent_states()]

    def assert_serves(self, version):
        """Through the gateway, and on every single engine, whose cache this leaves holding the prompt."""
        ((sample,),) = self.client.generate([PROMPT], max_tokens=8, temperature=0, ignore_eos=True)
        assert sample.versions == [version] * 8
        assert_made_by(sample, self.by_version)
        token = self.cluster.token("internal")
        for url in self.agent_urls():
            with Fleet(url, token=token) as engine:
                ((own,),) = engine.generate([PROMPT], max_tokens=8, temperature=0, ignore_eos=True)
            assert own.versions == [version] * 8
            assert_made_by(own, self.by_version)

    def ask_agent(self, url, token):
        """The versions in a reply from one engine, or None if it does not answer."""
        try:
            status, body = http("POST", url + GENERATE_PATH, token, {"prompt": [5], "maxTokens": 1})
        except OSError:
            return None
        return (
            [span["version"] for span in json.loads(body)["samples"][0]["spans"]] if status == 200 else None
        )

    @contextmanager
    def traffic(self, threads=3, max_tokens=24):
        """Requests all through the block. None may fail, and each token must be what its version makes."""
        done, samples, failures = threading.Event(), [], []

        # No two prompts share a prefix. A request that meets an update may reuse KV from before it.
        firsts = itertools.cycle(range(1000, 49000))

        def ask(client):
            while not done.is_set():
                try:
                    began = time.monotonic()
                    ((sample,),) = client.generate(
                        [[next(firsts), 7, 8]], max_tokens=max_tokens, ignore_eos=True
                    )
                    samples.append((began, sample))
                except Exception as error:  # noqa: BLE001 (asserted on below)
                    failures.append(error)
                    return

        with Fleet(self.url, token=self.cluster.token("inference"), timeout=START_SECONDS) as client:
            askers = [threading.Thread(target=ask, args=(client,)) for _ in range(threads)]
            for asker in askers:
                asker.start()
            try:
                eventually(lambda: samples or failures)
                yield samples
                ended = time.monotonic()
                eventually(lambda: failures or samples[-1][0] > ended, START_SECONDS)
            finally:
                done.set()
                for asker in askers:
                    asker.join()
        assert failures == []
        # Replaying is slow: those that met an update, and a spread of the rest.
        spanning = [sample for _, sample in samples if len(set(sample.versions)) > 1]
        for sample in [*spanning[:40], *(sample for _, sample in samples[:: 1 + len(samples) // 40])]:
            assert_made_by(sample, self.by_version, greedy=False)
