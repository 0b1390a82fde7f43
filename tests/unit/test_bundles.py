import pytest

from enginefleet.api.errors import SpecClashError
from enginefleet.api.fleet import EngineFleet, Images
from enginefleet.controller.plan.group import assign_ranks
from enginefleet.controller.render.engine import engine_pods
from tests.support.cluster import gpu_fleet
from tests.support.plans import engine


def fleet(**spec):
    return EngineFleet.model_validate(gpu_fleet(**spec))


def pods(**spec):
    return list(engine_pods(fleet(**spec), Images(template="t", engine="e", gateway="g"), 0, "one"))


@pytest.mark.parametrize(
    ("kind", "tensor", "pipeline", "data", "gpus"),
    [
        ("vllm", 2, 2, 2, [8]),
        ("vllm", 8, 3, 1, [8, 8, 8]),
        ("vllm", 3, 1, 1, [3]),
        ("sglang", 4, 1, 2, [4]),
        ("sglang", 16, 1, 16, [8, 8]),
        ("trtllm", 4, 2, 4, [8]),
    ],
)
def test_each_engine_has_its_own_arithmetic(kind, tensor, pipeline, data, gpus):
    bundle = {
        "tensorParallel": tensor,
        "pipelineParallel": pipeline,
        "dataParallel": data,
        "expertParallel": True,
    }
    made = pods(engine={"type": kind}, bundle=bundle)
    assert [
        int(pod["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"]) for pod in made
    ] == gpus


def test_two_engines_of_two_nodes_follow_the_trainer_in_the_group():
    ranks = fleet(bundle={"tensorParallel": 16}).spec.shape.ranks
    members = assign_ranks([engine(index, ranks=ranks) for index in range(2)])
    assert [(member.rank_offset, member.ranks) for member in members] == [(1, 16), (17, 16)]


@pytest.mark.parametrize(("kind", "method"), [("vllm", "delta"), ("trtllm", "restart"), ("external", "none")])
def test_the_default_method_is_the_best_that_the_engine_has(kind, method):
    assert fleet(engine={"type": kind}).spec.sync.method == method
    assert fleet(engine={"type": kind}, sync={"inFlight": "drain"}).spec.sync.method == method


def own(**fields):
    return {"podTemplate": {"spec": {"containers": [{"name": "engine", **fields}]}}}


@pytest.mark.parametrize(
    ("additions", "complaint"),
    [
        *(
            ({"args": [word]}, "is set by spec.bundle")
            for word in (
                "--tensor-parallel-size=2",
                "-tp",
                "--tensor_parallel_size",
                "--tensor-par",
                "--data-parallel-rank",
            )
        ),
        ({"args": ["--no-enable-scale-out"]}, "--no-enable-scale-out is set by the agent"),
        ({"type": "sglang", "args": ["--tp", "2"]}, "--tp is set by spec.bundle"),
        ({"type": "trtllm", "args": ["--max_batch_size=2"]}, "set by spec.engine.trtllm"),
        ({"env": [{"name": "VLLM_API_KEY", "value": "a"}]}, "spec.engine.env: VLLM_API_KEY"),
        (own(env=[{"name": "ENGINEFLEET_CACHE"}]), r"containers\[engine\].env: ENGINEFLEET_CACHE"),
        (own(command=["sh"]), r"containers\[engine\].command"),
        (own(args=["--x"]), "belong in spec.engine.args"),
        (own(resources={"limits": {"nvidia.com/gpu": 2}}), "resources.limits.nvidia.com/gpu"),
        (own(volumeMounts=[{"name": "mine", "mountPath": "/dev/shm"}]), "volumeMounts: /dev/shm"),
        (own(livenessProbe={"httpGet": {"path": "/health"}}), "livenessProbe.httpGet.path"),
        ({"podTemplate": {"spec": {"volumes": [{"name": "staging"}]}}}, "volumes: staging"),
        ({"podTemplate": {"spec": {"containers": "engine"}}}, "containers: it must be a list"),
        ({"podTemplate": {"spec": {"hostNetwork": True}}}, "hostNetwork"),
        ({"podTemplate": {"metadata": {"labels": {"enginefleet.io/store": "a"}}}}, "enginefleet.io/store"),
    ],
)
def test_an_addition_that_clashes_is_refused_by_name(additions, complaint):
    with pytest.raises(SpecClashError, match=complaint):
        pods(engine={"type": "vllm"} | additions)


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        (
            "vllm",
            [
                "--max-num-seqs",
                "-1",
                "--tokenizer-mode=auto",
                "--gpu-memory-utilization=.5",
                "-cc.mode=3",
                "-O3",
            ],
        ),
        ("sglang", ["--mem-fraction-static", "0.8", "--model-impl=transformers", "--disable-radix-cache"]),
    ],
)
def test_other_arguments_pass(kind, words):
    assert words[0] in str(pods(engine={"type": kind, "args": words}))


def test_no_probe_asks_the_engine_and_so_none_can_end_a_slow_load():
    (container,) = pods()[0]["spec"]["containers"]
    (agent,) = container["ports"]
    for probe in ("startupProbe", "livenessProbe"):
        assert container[probe]["httpGet"] == {"path": "/livez", "port": agent["containerPort"]}
