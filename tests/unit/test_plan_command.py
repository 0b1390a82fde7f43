"""`enginefleet plan` shows what a fleet would take, and refuses what a cluster would."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from enginefleet.cli import app
from tests.cluster.test_validation import REFUSALS
from tests.support.cluster import gpu_fleet

ROOT = Path(__file__).parents[2]
FLEET = """\
apiVersion: enginefleet.io/v1alpha1
kind: EngineFleet
metadata:
  name: policy
spec:
  model: {source: "hf://a/b"}
  engine: {type: vllm}
"""


def run(given, *options):
    text = given if isinstance(given, str | bytes) else yaml.safe_dump_all(given)
    return CliRunner().invoke(app, ["plan", "-", *options], input=text, catch_exceptions=False)


def planned(given, *options):
    result = run(given, "-o", "json", *options)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def refusal(given, *options):
    result = run(given, *options)
    assert (result.exit_code, result.stdout) == (1, "")
    (line,) = result.stderr.splitlines()
    return line


def test_bundles_and_ranks_of_engines_that_span_nodes():
    policy = gpu_fleet(replicas=2, bundle={"tensorParallel": 16, "disk": "10Gi"}, sync={"method": "nccl"})
    judge = gpu_fleet("judge", bundle={"tensorParallel": 2, "accelerator": "amd.com/gpu", "memory": "1G"})
    plan = planned([policy, judge])
    assert [tuple(bundle.values()) for fleet in plan["fleets"] for bundle in fleet["bundles"]] == [
        (0, 0, 0, 8, 0, 7, 1),
        (1, 0, 1, 8, 8, 15, 1),
        (2, 1, 0, 8, 0, 7, 17),
        (3, 1, 1, 8, 8, 15, 17),
        (4, 0, 0, 2, 0, 1, None),
    ]
    assert [fleet["worldSize"] for fleet in plan["fleets"]] == [33, None]
    assert plan["totals"] == {
        "pods": 5,
        "gpus": 34,
        "accelerators": {"nvidia.com/gpu": 32, "amd.com/gpu": 2},
        "memoryBytes": 4 * 64 * 2**30 + 10**9,
        "diskBytes": 40 * 2**30,
    }


def test_fleets_without_gpus():
    external = gpu_fleet("api", engine={"type": "external"}, model={"source": "https://example.com/v1"})
    fleets = [
        external,
        gpu_fleet("idle", replicas=0, sync={"method": "nccl"}),
        gpu_fleet(bundle={"device": "cpu"}),
    ]
    assert "Total: 1 engine pod, 0 GPUs" in run(fleets, "--size", "1GB").stdout


def test_only_the_table_is_abbreviated():
    fleets = [gpu_fleet(replicas=1000)]
    table = run(fleets).stdout
    assert "988 more" in table
    assert re.search(r"^  999 +999 ", table, re.MULTILINE)
    assert len(planned(fleets)["fleets"][0]["bundles"]) == 1000


def test_lists_are_unpacked_and_other_kinds_skipped():
    other = {"apiVersion": "v1", "kind": "ConfigMap"}
    plan = planned([other, None, {"kind": "List", "items": [gpu_fleet("a"), other]}, gpu_fleet("b")])
    assert [fleet["name"] for fleet in plan["fleets"]] == ["a", "b"]
    assert "no EngineFleet" in refusal([other])


@pytest.mark.parametrize(
    ("manifest", "complaint"), [each for each in REFUSALS if each[0]["kind"] == "EngineFleet"]
)
def test_it_names_the_field_that_the_api_server_names(manifest, complaint):
    field = complaint.removeprefix("unknown field ").strip('"').partition(":")[0].partition(".*")[0]
    assert re.match(
        rf"error: fleet {manifest['metadata']['name']}: [\w.]*{field}: ", line := refusal([manifest])
    )
    if "Invalid value" not in complaint and (words := complaint.partition(".*")[2]):
        assert re.search(words, line)


@pytest.mark.parametrize(
    ("spec", "complaint"),
    [
        ({"replicas": "2"}, "spec.replicas: must be an integer"),
        ({"replicas": True}, "spec.replicas: must be an integer"),
        ({"bundle": {"tensor_parallel": 2}}, "spec.bundle.tensor_parallel: unknown field"),
        ({"bundle": {"cpu": 4}}, "spec.bundle.cpu: must be a string; quote it"),
        ({"bundle": {"memory": "1Gi\n"}}, "spec.bundle.memory: must match"),
        ({"engine": {"type": "vllm", "env": [{"name": "Aé"}]}}, "spec.engine.env[0].name: must match"),
        ({"engine": {"type": "vllm", "args": [None]}}, "spec.engine.args[0]: must be a string"),
        ({"engine": {"type": "vllm", "args": ["--port=1"]}}, "spec.engine.args: --port is set by"),
        ({"gateway": {"podTemplate": {"spec": {"hostNetwork": True}}}}, "spec.gateway.podTemplate.spec.host"),
        ({"sync": {"store": {"podTemplate": {"spec": {"restartPolicy": "Never"}}}}}, "spec.sync.store.pod"),
        ({"[bold]a\nb": 1}, r"spec.[bold]a\nb: unknown field"),
        ({"bundle": {"tensorParallel": 1024, "pipelineParallel": 128}}, "spec.bundle.tensorParallel: times"),
    ],
)
def test_other_refusals(spec, complaint):
    assert refusal([gpu_fleet(**spec)]).startswith(f"error: fleet policy: {complaint}")


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("name: policy", "name: Policy_1", "metadata.name: must match"),
        ("name: policy", "name: y", "metadata.name: must be a string; quote it"),
        ("name: policy", "name: 1e3", "metadata.name: must be a string"),
        ("name: policy", "nam: policy", "metadata.name: is required"),
        ("v1alpha1", "v1", "apiVersion: must be enginefleet.io/v1alpha1"),
        ("kind: EngineFleet", "kind: Enginefleet", "has no kind Enginefleet"),
        ("kind: EngineFleet", "", "document 1 is not a Kubernetes object"),
        ("spec:", "spec:\n  engine: {}", "line 8: duplicate key engine"),
        ("spec:", "spec:\n  replicas: .inf", "spec.replicas: JSON cannot hold"),
        ("spec:", "spec:\n  replicas: !!int many", "does not fit its YAML tag"),
        ("spec:", "spec:\n\treplicas: 1", "line 6: YAML allows no tab"),
        ("kind: ", "kind:\N{NO-BREAK SPACE}", "line 2 has a no-break space"),
    ],
)
def test_mistakes_in_the_file(old, new, complaint):
    assert complaint in refusal(FLEET.replace(old, new))


def test_yaml_is_read_as_kubectl_reads_it():
    text = FLEET.replace("policy", "2026-01-02\n  <<: {labels: {a: b}}")
    text += "  replicas: 2.0\n  sync:\n  typo: null\n  bundle: {expertParallel: on, tensorParallel: 010}\n"
    (fleet,) = planned(text + "status: {replicas: many}\n")["fleets"]
    assert (fleet["name"], fleet["method"], fleet["totals"]["gpus"]) == ("2026-01-02", "delta", 16)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_from_windows(encoding):
    assert planned(FLEET.replace("\n", "\r\n\r\n").encode(encoding)) == planned(FLEET)


def aliases(first, pattern, count):
    return f"a0: &a0 {first}\n" + "".join(
        f"a{n + 1}: &a{n + 1} {pattern.replace('*', f'*a{n}')}\n" for n in range(count)
    )


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("#" * 2**20 + "\n", "over 1 MiB"),
        ("[" * 65 + "]" * 65, "more than 64 levels"),
        ("[" * 100_000, "nest"),
        (aliases("[]", "[*, *]", 40), "over 50,000 values"),
        (aliases("{k: 1}", "{<<: [*, *]}", 40), "over 50,000 values"),
        (aliases("x" * 100_000, "[*, *]", 5), "over 1 MiB"),
        (aliases("[]", "[*]", 100), "more than 64 levels"),
        ("&a [*a]", "inside its own"),
        ("# café\n".encode("cp1252"), "neither UTF-8"),
        ("", "no EngineFleet"),
    ],
    ids=range(10),
)
def test_limits(text, complaint):
    assert complaint in refusal(text)


def test_sizing():
    fleet = gpu_fleet(bundle={"tensorParallel": 4, "disk": "200Gi"}, sync={"method": "nccl"})
    plan = planned([fleet], "--size", "140GB")
    assert {need["where"]: need["bytes"] for need in plan["fleets"][0]["needs"]} == {
        "each engine pod's disk": 420 * 10**9,
        "each engine pod's memory": 140 * 10**9,
        "each GPU": 5_250_000_000 + 16 * 2**20,
        "the trainer's memory": 280 * 10**9,
    }
    assert (
        "spec.bundle.disk is 200Gi, but each engine pod needs 420 GB; set it to 392Gi" in plan["warnings"][0]
    )
    assert planned([fleet], "--size", "140GB", "--size", "policy=1.5Gi")["warnings"] == []
    assert re.search(r"pod's disk +3 S", run([fleet]).stdout)


@pytest.mark.parametrize("size", ["big", "1,5GB", "-1GB", "0", "other=1GB"])
def test_bad_sizes(size):
    assert refusal(FLEET, f"--size={size}").startswith("error: --size: ")


def test_a_local_source_is_measured(tmp_path):
    fleets = [gpu_fleet(model={"source": f"file://{tmp_path}"})]
    assert "no safetensors" in planned(fleets)["warnings"][0]
    (tmp_path / "model.safetensors").write_bytes(bytes(1000))
    (tmp_path / "optimizer.pt").write_bytes(bytes(5000))
    assert planned(fleets)["fleets"][0]["checkpointBytes"] == 1000


def test_what_a_cluster_would_accept_is_only_a_warning():
    plan = planned([gpu_fleet(replicas=5), gpu_fleet(placement={"group": ["judge"]})])
    assert plan["totals"]["gpus"] == 1
    assert "more than once" in plan["warnings"][0]
    assert "no EngineFleet judge" in plan["warnings"][1]


def test_files_by_name(tmp_path):
    assert CliRunner().invoke(app, ["plan", str(ROOT / "examples" / "fleet.yaml")]).exit_code == 0
    for path in (tmp_path, tmp_path / "absent.yaml"):
        result = CliRunner().invoke(app, ["plan", str(path)], catch_exceptions=False)
        assert result.exit_code == 1
        assert str(path) in result.stderr


def test_other_commands_need_none_of_the_extra():
    extra = {"cel_expr_python", "jsonschema", "omegaconf"}
    script = f"import sys, enginefleet.cli; print(*{extra} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""
