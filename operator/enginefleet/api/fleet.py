"""The EngineFleet resource."""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from enginefleet.api.base import Column, Model, Resource, Status, checked, rule
from enginefleet.api.revision import Source, Weights

EngineType = Literal["vllm", "sglang"]
Device = Literal["gpu", "cpu"]
Dtype = Literal["auto", "bfloat16", "float16", "float32"]
InFlight = Literal["keep", "drain", "abort"]
SyncMethod = Literal["delta", "nccl", "checkpoint", "none"]
Quantity = Annotated[str, Field(pattern=r"^[0-9]+(\.[0-9]+)?([KMGT]i|[kMGT])?$", max_length=20)]
AbsolutePath = Annotated[str, Field(pattern=r"^/[^:]+$", max_length=1024)]


class Volume(Model):
    model_config = ConfigDict(
        json_schema_extra=checked(
            rule("has(self.claimName) != has(self.hostPath)", "needs either claimName or hostPath")
        )
    )

    path: AbsolutePath
    """Where the volume appears in the engine's container, read-only."""
    claim_name: str | None = Field(None, min_length=1, max_length=253)
    """A PersistentVolumeClaim in the fleet's namespace."""
    host_path: AbsolutePath | None = None
    """A folder of the node."""


class ModelSpec(Model):
    source: Source
    """The checkpoint that is version 0: `hf://ORG/MODEL[@REVISION]` or `file:///PATH`."""
    dtype: Dtype = "auto"
    """The type to serve in. `auto` leaves the choice to the engine, which reads the model's config."""
    max_model_len: int | None = Field(None, ge=1, le=2**31 - 1)
    """The most tokens in a prompt and its reply together. By default, the model's own limit."""
    volumes: tuple[Volume, ...] = Field((), max_length=16)
    """Volumes that hold `file://` sources."""


class EngineSpec(Model):
    type: EngineType
    """The inference server to run."""
    image: str | None = Field(None, pattern=r"^\S+$", max_length=512)
    """The engine's image with enginefleet installed. By default, the operator's choice."""


class Bundle(Model):
    model_config = ConfigDict(
        json_schema_extra=checked(
            rule(
                "self.tensorParallel <= self.gpusPerNode",
                "must not exceed gpusPerNode: an engine runs in one pod",
                field="tensorParallel",
            )
        )
    )

    device: Device = "gpu"
    """What the engine computes on. `cpu` is for trying things out and for tests."""
    tensor_parallel: int = Field(1, ge=1, le=1024)
    """The number of GPUs that each layer is split across."""
    pipeline_parallel: int = Field(1, ge=1, le=1)
    """Pipeline stages. Only 1 is supported."""
    data_parallel: int = Field(1, ge=1, le=1)
    """Model copies inside one engine. Only 1 is supported; use `replicas`."""
    gpus_per_node: int = Field(8, ge=1, le=1024)
    """The number of GPUs that a node has."""
    memory: Quantity | None = None
    """The memory to request for each engine pod."""
    disk: Quantity | None = None
    """The ephemeral storage to request for each engine pod: three times the checkpoint is enough."""


class StoreSpec(Model):
    claim_name: str | None = Field(None, min_length=1, max_length=253)
    """A PersistentVolumeClaim on which the weights outlast every pod. By default, the pod's own disk."""


class Sync(Model):
    method: SyncMethod = "delta"
    """How a trainer's weights travel: as patches, or by broadcast. `checkpoint` takes only rollouts."""
    store: StoreSpec = StoreSpec()
    """Where method `delta` keeps the served version."""
    verify_seconds: int = Field(600, ge=1, le=86400)
    """How long each engine waits between two full checks of its live weights."""
    in_flight: InFlight = "keep"
    """What an update does to running requests: they go on under the new weights, finish first, or fail."""
    wait_for_rollout: bool = False
    """Serve nothing until the fleet has a ModelRollout, instead of starting with `model.source`."""
    timeout_seconds: int = Field(1800, ge=1, le=86400)
    """The longest that fetching a checkpoint, draining an engine or starting one may take."""

    @property
    def takes_publishes(self) -> bool:
        return self.method in ("delta", "nccl")


class FleetSpec(Model):
    model_config = ConfigDict(
        json_schema_extra=checked(
            rule(
                "!(self.sync.waitForRollout && self.sync.method == 'none')",
                "cannot be set with method none, which takes no rollout",
                field="sync.waitForRollout",
            )
        )
    )

    replicas: int = Field(1, ge=0, le=10000)
    """The number of engines. `kubectl scale` sets it too."""
    model: ModelSpec
    """What to serve."""
    engine: EngineSpec
    """What serves it."""
    bundle: Bundle = Bundle()
    """One engine's share of the hardware."""
    sync: Sync = Sync()
    """How the weights change."""


class Images(Model):
    template: str
    """The fingerprint of the spec that these images were chosen for."""
    engine: str
    """The engine pods' image."""
    gateway: str
    """The image of the gateway and the store."""


class FleetStatus(Status):
    replicas: int = 0
    """Engine pods that exist and are not being deleted."""
    ready_replicas: int = 0
    """Engines that take requests."""
    selector: str | None = None
    """The label selector of the engine pods."""
    url: str | None = None
    """The gateway's address inside the cluster."""
    version: int | None = None
    """The version being served."""
    weights: Weights = Weights()
    """The state of the weights."""
    images: Images | None = None
    """The images in use. They stay until the spec changes, whatever the operator's own version."""


class EngineFleet(Resource):
    """A set of identical inference engines behind one gateway."""

    plural = "enginefleets"
    short_name = "fleet"
    columns = (
        Column("Engine", "string", ".spec.engine.type"),
        Column("Desired", "integer", ".spec.replicas"),
        Column("Serving", "integer", ".status.readyReplicas"),
        Column("Version", "integer", ".status.version"),
    )

    spec: FleetSpec
    """What the fleet should be."""
    status: FleetStatus = FleetStatus()
    """What the operator last saw."""
