import json

import pytest

from enginefleet.api.generation import GENERATE_PATH
from tests.support.cluster import eventually
from tests.support.serving import Served
from tests.support.stock import http
from tests.support.traffic import repeating

pytestmark = pytest.mark.slow


def test_all_tokens_rotate_with_no_restart_and_no_failed_request(home, models):
    with Served.start(home, models, "vllm", replicas=1, spec={"tokens": {"overlapSeconds": 15}}) as served:
        cluster, url, body = served.cluster, served.url + GENERATE_PATH, {"prompt": [5], "maxTokens": 4}
        processes, old = served.processes(), cluster.token("inference")
        wishes = {f"{kind}.next": "" for kind in ("inference", "admin", "internal")}
        with repeating(lambda: http("POST", url, cluster.token("inference"), body)[0]) as statuses:
            cluster.kubectl("patch", "secret", "policy-tokens", "-p", json.dumps({"stringData": wishes}))
            eventually(lambda: served.publish() and http("POST", url, old, body)[0] == 401, seconds=180)
            served.assert_serves(served.publish())
        assert set(statuses) == {200}
        assert served.processes() == processes
