"""The alert rules, under promtool."""

import json
import subprocess

import pytest

from enginefleet.local.home import Home
from tests.support.prometheus import shipped

pytestmark = pytest.mark.slow

RULES = shipped("alerts.yaml")["spec"]
FLEET = {"namespace": "rl", "fleet": "policy"}
HEALTHY = {
    "fleet_desired_engines{}": "2x60",
    "fleet_serving_engines{}": "2x60",
    "fleet_version{}": "0x60",
    'condition{kind="ModelRollout", name="next", condition="Ready"}': "1x60",
    'condition{kind="ModelRollout", name="next", condition="Stalled"}': "0x60",
    'engine_failures_total{pod="p"}': "0x30 1x30",
    "gateway_engines{}": "2x60",
    "gateway_request_seconds_count{}": "0+75x60",
    'gateway_failures_total{status="400"}': "0+500x60",
    'gateway_failures_total{status="429"}': "0x60",
    'gateway_failures_total{status="503"}': "0+1x60",
    "operator_leader{}": "1x60",
    "operator_failures_total{}": "0x37 1x23",
}
"""An hour, by the minute, with the odd failure that is no cause for alarm."""
SHORT = {"ShortOfEngines": (FLEET, "Fleet rl/policy lacks 2 of its engines.")}
CASES = [
    ({}, {}),
    ({"fleet_desired_engines{}": "0x60", "fleet_serving_engines{}": "0x60"}, {}),
    ({"fleet_serving_engines{}": "2x34 0x26"}, {}),
    ({"fleet_serving_engines{}": "0x60", "fleet_version{}": "_x60"}, SHORT),
    (
        {"fleet_serving_engines{}": "0x60"},
        SHORT | {"Down": (FLEET, "Fleet rl/policy has no serving engine.")},
    ),
    (
        {'condition{kind="ModelRollout", name="next", condition="Stalled"}': "1x60"},
        {"Stalled": (FLEET | {"kind": "ModelRollout", "name": "next"}, "ModelRollout rl/next is stalled.")},
    ),
    (
        {'engine_failures_total{pod="p"}': "0x30 1 2 3x28"},
        {"EngineCrashing": (FLEET | {"pod": "p"}, "The engine in pod rl/p keeps failing.")},
    ),
    (
        {'gateway_failures_total{status="503"}': "0+25x60"},
        {"RequestsFailing": (FLEET, "Fleet rl/policy fails 25% of its requests.")},
    ),
    (
        {'gateway_failures_total{status="429"}': "0+9x60"},
        {"Overloaded": (FLEET, "Fleet rl/policy turns requests away.")},
    ),
    (
        {"gateway_engines{}": "2x10 stale"},
        {"GatewayDown": (FLEET, "No gateway of fleet rl/policy answers Prometheus.")},
    ),
    *(
        (
            {"operator_leader{}": values},
            {"OperatorDown": ({}, "No operator leads. Fleets serve on, but new pods and versions wait.")},
        )
        for values in ("0x60", "1x10 stale")
    ),
    (
        {"operator_failures_total{}": "0+2x60"},
        {"OperatorFailing": ({}, "The operator's passes keep failing. Its log says why.")},
    ),
]
"""What differs from a healthy fleet, and all that fires after 40 minutes."""


@pytest.fixture
def promtool(tmp_path):
    """Debian's, fetched without root. conda-forge's Prometheus comes without it."""
    folder = Home.default().cache / "promtool"
    if not folder.exists():
        (tmp_path / "partial").mkdir()
        apt = ["apt-get", "-qq", "-o", f"Dir::State::Lists={tmp_path}", "-o", f"Dir::Cache={tmp_path}"]
        # Newer releases have a package for it alone.
        for words in (["update"], ["download", "^prom(etheus|tool)$"]):
            subprocess.run([*apt, *words], cwd=tmp_path, check=True)
        subprocess.run(["dpkg-deb", "--extract", max(tmp_path.glob("*.deb")), folder], check=True)
    return folder / "usr" / "bin" / "promtool"


def case(changes, firing):
    def expected(rule):
        if found := firing.get(rule["alert"].removeprefix("EngineFleet")):
            yield {"exp_labels": found[0] | rule["labels"], "exp_annotations": {"summary": found[1]}}

    return {
        "interval": "1m",
        "input_series": [
            {
                "series": "enginefleet_" + name.replace("{", '{namespace="rl", fleet="policy", '),
                "values": values,
            }
            for name, values in (HEALTHY | changes).items()
        ],
        "alert_rule_test": [
            {"eval_time": "40m", "alertname": rule["alert"], "exp_alerts": list(expected(rule))}
            for rule in RULES["groups"][0]["rules"]
        ],
    }


def test_each_alert_fires_for_its_own_trouble_and_for_no_other(promtool, tmp_path):
    tested = {f"EngineFleet{name}" for _, firing in CASES for name in firing}
    assert tested == {rule["alert"] for rule in RULES["groups"][0]["rules"]}
    (tmp_path / "rules.json").write_text(json.dumps(RULES))
    tests = {"rule_files": ["rules.json"], "tests": [case(*each) for each in CASES]}
    (tmp_path / "tests.json").write_text(json.dumps(tests))
    for words in (["check", "rules", "rules.json"], ["test", "rules", "tests.json"]):
        subprocess.run([promtool, *words], cwd=tmp_path, check=True)
