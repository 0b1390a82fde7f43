"""A real Prometheus, which scrapes a namespace as the Prometheus Operator would for the chart's monitors."""

import asyncio
import json
import re
import subprocess
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from urllib.parse import urlencode, urlsplit

import yaml

from enginefleet.api.names import OPERATOR_PORT
from enginefleet.local.downloads import install_from_conda_forge
from enginefleet.local.home import Home
from enginefleet.transport.ports import free_port
from tests.support.helm import CHART, helm
from tests.support.stock import http

MONITORING = Path(__file__).parents[2] / "deploy" / "monitoring"


@cache
def _program():
    home = Home.default()
    asyncio.run(install_from_conda_forge(home, home.cache / "prometheus", ["prometheus=2.34.0"]))
    return home.cache / "prometheus" / "bin" / "prometheus"


def shipped(name):
    return yaml.safe_load((MONITORING / name).read_text())


def keda_query(namespace):
    (trigger,) = shipped("keda.yaml")["spec"]["triggers"]
    return trigger["metadata"]["query"].replace('"default"', f'"{namespace}"')


def _jobs(cluster):
    """Targets get no labels but those that every monitor gives."""

    def job(name, endpoint, targets):
        configs = [{"targets": [address], "labels": labels} for address, labels in targets]
        return {
            "job_name": name,
            "honor_labels": endpoint.get("honorLabels", False),
            "static_configs": configs,
        }

    text = helm(cluster, "template", "enginefleet", CHART, values=["serviceMonitor.enabled=true"])
    for monitor in filter(None, yaml.safe_load_all(text)):
        name, spec = monitor["metadata"]["name"], monitor.get("spec")
        if monitor["kind"] == "ServiceMonitor":
            server = yaml.safe_load(cluster.home.kubeconfig.read_text())["clusters"][0]["cluster"]["server"]
            labels = {"namespace": "enginefleet-system", "pod": "operator"}
            yield job(name, spec["endpoints"][0], [(f"{urlsplit(server).hostname}:{OPERATOR_PORT}", labels)])
        elif monitor["kind"] == "PodMonitor":
            (endpoint,), (selector,) = spec["podMetricsEndpoints"], spec["selector"]["matchExpressions"]
            targets = [
                (
                    f"{pod['status']['podIP']}:{port['containerPort']}",
                    {"namespace": cluster.namespace, "pod": pod["metadata"]["name"]},
                )
                for pod in cluster.list("pods", "-l", selector["key"])
                for port in pod["spec"]["containers"][0]["ports"]
                if port["name"] == endpoint["port"] and "deletionTimestamp" not in pod["metadata"]
            ]
            yield job(name, endpoint, targets)


class Prometheus:
    def __init__(self, url, targets):
        self.url = url
        self.targets = targets
        """Their addresses."""

    @classmethod
    @contextmanager
    def scraping(cls, cluster, folder):
        jobs = list(_jobs(cluster))
        config = {"global": {"scrape_interval": "1s"}, "scrape_configs": jobs, "rule_files": ["rules.json"]}
        (folder / "rules.json").write_text(json.dumps(shipped("alerts.yaml")["spec"]))
        (folder / "prometheus.yaml").write_text(json.dumps(config))
        address = f"127.0.0.1:{free_port('127.0.0.1')}"
        command = [_program(), "--config.file=prometheus.yaml", "--log.level=warn"]
        with subprocess.Popen([*command, f"--web.listen-address={address}"], cwd=folder) as process:
            try:
                targets = [each["targets"][0] for job in jobs for each in job["static_configs"]]
                yield cls(f"http://{address}", targets)
            finally:
                process.kill()

    def series(self, query):
        """Labels and value of each, without those that are not a number. Empty while it starts."""
        with suppress(OSError):
            status, body = http("GET", f"{self.url}/api/v1/query?{urlencode({'query': query})}", "")
            assert status in (200, 503), (query, body)
            found = json.loads(body)["data"]["result"] if status == 200 else []
            return [(each["metric"], float(each["value"][1])) for each in found if each["value"][1] != "NaN"]
        return []

    def values(self, query):
        return [value for _, value in self.series(query)]


def shipped_queries(namespace):
    """All of them. An alert's is without its threshold, so that a healthy fleet gives series too."""
    dashboard = json.loads((MONITORING / "dashboard.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel.get("targets", ())]
    for variable in dashboard["templating"]["list"][1:]:
        selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        queries.append(f'{selector} and on ({label}) label_replace(vector(1), "{label}", "${label}", "", "")')
    for rule in shipped("alerts.yaml")["spec"]["groups"][0]["rules"]:
        queries.append(re.fullmatch(r"(?s)(.*)\s(>|==) [\d.]+", rule["expr"])[1])
    variables = {"$namespace": namespace, "$fleet": "policy", "$__rate_interval": "10m"}
    filled = (re.sub(r"\$\w+", lambda found: variables[found[0]], query) for query in queries)
    return [*filled, keda_query(namespace)]
