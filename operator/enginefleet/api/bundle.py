"""One engine's share of the hardware, and how it divides into pods and ranks."""

from typing import Annotated, Literal, NamedTuple

from pydantic import Field, JsonValue

from enginefleet.api.base import Model, rule

MAX_PODS = 256
"""Of one engine."""

EngineType = Literal["vllm", "sglang", "trtllm", "external"]
Device = Literal["gpu", "cpu"]
Quantity = Annotated[str, Field(pattern=r"^[0-9]+(\.[0-9]+)?([KMGTP]i|[kMGTP])?$", max_length=20)]
ResourceName = Annotated[
    str,
    Field(pattern=r"^[a-z0-9]([-a-z0-9.]*[a-z0-9])?/[A-Za-z0-9]([-\w.]{0,61}[A-Za-z0-9])?$", max_length=317),
]


class Rdma(Model):
    resource: ResourceName
    """The device plug-in's resource, such as `rdma/hca_shared_devices_a` or `vpc.amazonaws.com/efa`."""
    count: int = Field(1, ge=1, le=1024)
    """How many of it each pod gets."""


class Bundle(Model):
    device: Device = "gpu"
    """What the engine computes on. `cpu` is for trying things out and for tests."""
    tensor_parallel: int = Field(1, ge=1, le=1024)
    """The number of GPUs that each layer is split across."""
    pipeline_parallel: int = Field(1, ge=1, le=128)
    """The number of stages that the layers are divided into."""
    data_parallel: int = Field(1, ge=1, le=1024)
    """In vLLM, copies of the model. In the others, copies of its attention, within the same GPUs."""
    expert_parallel: bool = False
    """Give each GPU whole experts, instead of a part of each. This takes no more GPUs."""
    gpus_per_node: int = Field(8, ge=1, le=1024)
    """The number of GPUs that a node has. An engine that needs more spans pods."""
    accelerator: ResourceName = "nvidia.com/gpu"
    """The resource that stands for one GPU."""
    cpu: str | None = Field(None, pattern=r"^[0-9]+(\.[0-9]+|m)?$", max_length=20)
    """The cores to request for each pod, as a string. By default, one for each GPU and one more."""
    memory: Quantity | None = None
    """The memory to request for each pod. By default, 8Gi for each GPU."""
    disk: Quantity | None = None
    """The ephemeral storage to request for each pod: three times the checkpoint is enough."""
    shared_memory: Quantity | None = None
    """A limit on `/dev/shm`. By default it may use all of the pod's memory."""
    rdma: Rdma | None = None
    """Network devices for NCCL. The engine's container also gets the capability `IPC_LOCK`."""


class Shape(NamedTuple):
    """An engine's workers. Each has one GPU, and they fill the pods in the order of their ranks."""

    ranks: int
    pods: int

    @classmethod
    def of(cls, engine: EngineType, bundle: Bundle) -> "Shape":
        copies = bundle.data_parallel if engine == "vllm" else 1
        ranks = bundle.tensor_parallel * bundle.pipeline_parallel * copies
        return cls(ranks, max(ranks // bundle.gpus_per_node, 1))

    @property
    def ranks_per_pod(self) -> int:
        return self.ranks // self.pods


def bundle_rules() -> list[JsonValue]:
    """For a fleet's spec: the shapes that its engine cannot start with."""
    tensor, pipeline, data, node = (
        f"self.bundle.{name}"
        for name in ("tensorParallel", "pipelineParallel", "dataParallel", "gpusPerNode")
    )
    copy = f"{tensor} * {pipeline}"
    pods = f"({copy} / {node})"

    def only(engine: EngineType, expression: str, message: str, field: str) -> JsonValue:
        return rule(f"self.engine.type != '{engine}' || {expression}", message, field=f"bundle.{field}")

    return [
        rule(
            f"{copy} <= {node} || ({copy}) % {node} == 0",
            "times pipelineParallel must fit one node, or fill whole nodes: see gpusPerNode",
            field="bundle.tensorParallel",
        ),
        rule(
            f"{pods} <= {MAX_PODS}",
            f"times pipelineParallel must not need more than {MAX_PODS} nodes",
            field="bundle.tensorParallel",
        ),
        only(
            "vllm",
            f"{data} == 1 || {copy} * {data} <= {node}",
            "must be 1 for a vLLM engine that spans nodes; use replicas",
            "dataParallel",
        ),
        only("sglang", f"{tensor} % {data} == 0", "must divide tensorParallel in SGLang", "dataParallel"),
        only(
            "sglang",
            f"{copy} <= {node} || {pods} % {pipeline} == 0 || {pipeline} % {pods} == 0",
            "must divide the number of nodes in SGLang, or be a multiple of it",
            "pipelineParallel",
        ),
        only(
            "trtllm",
            f"{copy} <= {node}",
            "times pipelineParallel must not exceed gpusPerNode: TensorRT-LLM runs in one pod",
            "tensorParallel",
        ),
        only(
            "trtllm",
            f"{data} == 1 || {data} == {tensor}",
            "must be 1 or equal tensorParallel in TensorRT-LLM",
            "dataParallel",
        ),
        only("trtllm", "self.bundle.device == 'gpu'", "must be gpu for TensorRT-LLM", "device"),
    ]
