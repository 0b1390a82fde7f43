"""Metrics, logs and `status` of a real fleet."""

import json
from concurrent.futures import ThreadPoolExecutor

from typer.testing import CliRunner

from enginefleet.api import scheduling
from enginefleet.cli import app
from tests.support.cluster import eventually
from tests.support.prometheus import Prometheus, shipped_queries
from tests.support.stock import http

SECRET = "nobody-else-may-read-this"


def status(served, *words):
    where = ["-n", served.cluster.namespace, "--kubeconfig", str(served.cluster.home.kubeconfig)]
    result = CliRunner().invoke(app, ["status", *words, *where])
    assert result.exit_code == 0, result.output
    return result.output


def test_every_shipped_query_finds_series_and_no_metric_holds_a_callers_text(served, tmp_path):
    cluster, client, engines = served.cluster, served.openai(), len(served.agent_urls())
    own = f'{{namespace="{cluster.namespace}", fleet="policy"}}'
    with Prometheus.scraping(cluster, tmp_path) as prometheus:
        # Rates need a sample from before. An engine has no series for what it has never done.
        served.assert_serves(served.client.version)
        eventually(lambda: len(prometheus.series("max_over_time(up[1h]) == 1")) == len(prometheus.targets))
        eventually(
            lambda: len(prometheus.series('count by (pod) ({__name__=~"(vllm|sglang):.*"})')) == engines
        )
        version = served.step().version
        for _ in range(3):
            headers = {scheduling.TAG_HEADER: SECRET, scheduling.ID_HEADER: SECRET}
            client.completions.create(model="policy", prompt=SECRET, max_tokens=2, extra_headers=headers)
        assert (
            http("POST", f"{served.url}/v1/completions", cluster.token("admin"), {"model": SECRET})[0] == 404
        )

        left = shipped_queries(cluster.namespace)

        def all_found():
            left[:] = [query for query in left if not prometheus.series(query)]
            return not left

        eventually(all_found, what=left)
        versions = f'{{__name__=~"enginefleet_(engine|fleet)_version", namespace="{cluster.namespace}"}}'
        eventually(lambda: prometheus.values(versions) == [version] * (1 + engines))
        answered = f'enginefleet_gateway_request_seconds_count{own[:-1]}, route="/v1/completions"}}'
        eventually(
            lambda: prometheus.values(f"max_over_time({answered}[1h]) - min_over_time({answered}[1h])") == [3]
        )
        assert prometheus.values("enginefleet_operator_leader") == [1]

    everything = b"".join(http("GET", f"http://{address}/metrics", "")[1] for address in prometheus.targets)
    assert everything.count(b"# TYPE process_cpu_seconds_total") == len(prometheus.targets) == 3 + engines
    for text in (SECRET, *map(cluster.token, ("inference", "admin", "internal"))):
        assert text.encode() not in everything


def test_status_shows_a_waiting_request_and_the_log_has_its_id_once_it_fails(served):
    cluster, version = served.cluster, served.client.version
    serial = cluster.get("fleet", "policy")["status"]["weights"]["active"]["serial"]
    client = served.openai()

    def ask(name, least):
        headers = {scheduling.ID_HEADER: name, scheduling.MIN_VERSION_HEADER: str(least)}
        headers |= {
            scheduling.TAG_HEADER: "eval",
            scheduling.TIMEOUT_HEADER: "0.1" if name == "late" else "300",
        }
        return client.completions.create(model="policy", prompt="a", max_tokens=1, extra_headers=headers)

    with ThreadPoolExecutor() as pool:
        ask("answered", 0)
        assert pool.submit(ask, "late", 10**9).exception().status_code == 503
        pool.submit(ask, "parked", 10**9)
        try:
            eventually(lambda: "tag eval: 0 running, 1 waiting" in status(served))
            (fleet,) = json.loads(status(served, "policy", "-o", "json"))["fleets"]
        finally:
            http("POST", served.url + scheduling.ABORT_PATH, cluster.token("admin"), {"ids": ["parked"]})
    stamp = {"version": version, "serial": serial}
    assert (fleet["load"], fleet["weights"]) == ({"active": 0, "waiting": 1}, stamp)
    rows = [(each["nodes"], each["weights"], each["samples"]) for each in fleet["engines"]]
    assert rows == [(["local"], stamp, 0)] * len(served.agent_urls())

    lines = map(json.loads, cluster.kubectl("logs", "deployment/policy-gateway").splitlines())
    (line,) = (line for line in lines if line.get("request_id") in ("answered", "late", "parked"))
    assert line.items() >= ({"request_id": "late", "code": "Unavailable", "level": "warning"} | stamp).items()
