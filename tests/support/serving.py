"""A fleet of real engines, and the ways in which tests talk to it."""

import itertools
import json
import threading
import time
import urllib.error
import urllib.request
from contextlib import contextmanager

import openai

from enginefleet import Fleet
from enginefleet.api import agent
from enginefleet.api.generation import GENERATE_PATH
from enginefleet.api.names import AGENT_PORT, GATEWAY_PORT
from tests.support.cluster import Cluster, eventually, resource
from tests.support.models import PROMPT, assert_made_by

START_SECONDS = 500
ENGINES = ["vllm", "sglang"]


def http(method, url, token=None, body=None, **headers):
    """The status and the body."""
    data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
    headers |= {"Authorization": f"Bearer {token}"} if token else {}
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(urllib.request.Request(url, data, headers, method=method), timeout=60) as response:
            return response.status, response.read()
    except urllib.error.HTTPError as error:
        with error:
            return error.status, error.read()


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
    def start(cls, home, models, engine, *, replicas=2, bundle=None, sync=None):
        with Cluster.in_new_namespace(home) as cluster:
            cluster.apply(
                resource(
                    "EngineFleet",
                    "policy",
                    replicas=replicas,
                    model={"source": models.source(0), "dtype": "float32", "maxModelLen": 4096},
                    engine={"type": engine},
                    bundle={"device": "cpu"} | (bundle or {}),
                    sync={"method": "nccl"} | (sync or {}),
                )
            )
            try:
                cluster.wait("fleet", "policy", "Ready", seconds=START_SECONDS)
            except BaseException:
                print(cluster.describe())
                raise
            served = cls(cluster, models)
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

    def reset(self):
        """Let the next test declare or publish, whichever the last one did."""
        self.cluster.kubectl("delete", "modelrollouts,weightgroups", "--all")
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

    @staticmethod
    def seed(version):
        return 1 + version % 7

    def declare(self, version, source):
        self.cluster.apply(resource("ModelRollout", "policy", fleet="policy", version=version, source=source))

    def roll_out(self, **options):
        version = self.next_version()
        self.declare(version, self.models.source(self.seed(version), **options))
        self.cluster.wait("rollout", "policy", "Ready", seconds=START_SECONDS)
        return version

    def publish(self, client=None):
        version = self.next_version()
        assert (client or self.client).publish(self.by_version[version], version=version).version == version
        return version

    @property
    def url(self):
        return f"http://{self.cluster.get('service', 'policy-gateway')['spec']['clusterIP']}:{GATEWAY_PORT}"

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
        return pods, [state["incarnation"] for state in self.agent_states()]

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
