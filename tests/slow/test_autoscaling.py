"""What KEDA would see and do, with a real gateway and a real Prometheus."""

import json
import socket

import pytest

from enginefleet.api.names import GATEWAY_PORT
from tests.support.cluster import eventually, gpu_fleet
from tests.support.prometheus import Prometheus, keda_query, shipped

pytestmark = pytest.mark.slow


def test_a_request_that_waits_at_zero_engines_raises_the_examples_query(cluster, tmp_path):
    verbose = {"containers": [{"name": "gateway", "env": [{"name": "ENGINEFLEET_DEBUG", "value": "1"}]}]}
    cluster.apply(gpu_fleet(replicas=0, sync={"method": "none"}, gateway={"podTemplate": {"spec": verbose}}))
    cluster.wait("fleet", "policy", "Ready")
    address = cluster.get("service", "policy-gateway")["spec"]["clusterIP"], GATEWAY_PORT
    query = keda_query(cluster.namespace)
    with Prometheus.scraping(cluster, tmp_path) as prometheus:
        assert eventually(lambda: prometheus.values(query)) == [0]
        with socket.create_connection(address) as caller:
            token = cluster.token("inference")
            head = f"POST /v1/completions HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {token}"
            caller.sendall(f'{head}\r\nContent-Length: 7\r\n\r\n{{"n":4}}'.encode())
            eventually(lambda: prometheus.values(query)[0] > 0)
            assert prometheus.values('enginefleet_gateway_pending_samples{state="waiting"}') == [4]
        eventually(lambda: prometheus.values('enginefleet_gateway_failures_total{code="Cancelled"}') == [1])
    assert '"code": "Cancelled"' in cluster.kubectl("logs", "deployment/policy-gateway")

    target = shipped("keda.yaml")["spec"]["scaleTargetRef"]
    name = f"{target['kind']}.{target['apiVersion'].partition('/')[0]}/{target['name']}"
    cluster.kubectl("scale", name, "--replicas=1")
    cluster.wait_for_engines(1)
    assert json.loads(cluster.kubectl("get", name, "--subresource=scale", "-o", "json"))["status"]["selector"]
