"""The EngineFleet resource."""

from typing import Literal

from pydantic import ConfigDict, Field, ValidationInfo, field_validator

from enginefleet.api.adapters import AdapterStatus, Lora
from enginefleet.api.base import Column, Model, Name, Resource, Status, checked, rule
from enginefleet.api.bundle import Bundle, Shape, bundle_rules
from enginefleet.api.engine import AbsolutePath, EngineSpec, SecretKey
from enginefleet.api.gateway import GatewaySpec
from enginefleet.api.placement import Backoff, EngineStatus, Lifecycle, Placed, Placement
from enginefleet.api.revision import SOURCE_FORMS, Weights, is_source

Dtype = Literal["auto", "bfloat16", "float16", "float32"]
InFlight = Literal["keep", "drain", "abort"]
SyncMethod = Literal["delta", "nccl", "checkpoint", "restart", "none"]

_DEFAULT_METHODS = {"trtllm": "restart", "external": "none"}


class Storage(Model):
    model_config = ConfigDict(
        json_schema_extra=checked(
            rule("has(self.claimName) != has(self.hostPath)", "needs either claimName or hostPath")
        )
    )

    claim_name: Name | None = None
    """A PersistentVolumeClaim in the fleet's namespace."""
    host_path: AbsolutePath | None = None
    """A folder of the node."""


class Volume(Storage):
    path: AbsolutePath
    """Where the volume appears in the engine's container, read-only."""


class ModelSpec(Model):
    source: str = Field(max_length=1024)
    """The checkpoint that is version 0: `hf://`, `s3://`, `gs://`, `pvc://` or `file://`. For an external
    model, its URL up to and including `/v1`."""
    dtype: Dtype = "auto"
    """The type to serve in. `auto` leaves the choice to the engine, which reads the model's config."""
    max_model_len: int | None = Field(None, ge=1, le=2**31 - 1)
    """The most tokens in a prompt and its reply together. By default, the model's own limit."""
    volumes: tuple[Volume, ...] = Field((), max_length=16)
    """Volumes that hold `file://` sources. Their claims can also be named in `pvc://` sources."""
    token_secret: SecretKey | None = None
    """A Hugging Face token, for private and gated models."""
    credentials_secret: Name | None = None
    """A Secret with the keys, endpoint and CA for `s3://` and `gs://` sources. Its values may change live."""
    cache: Storage | None = None
    """Where engine pods keep what they download from the hub. A claim must allow many writers."""

    @property
    def mounts(self) -> tuple[Volume, ...]:
        """The volumes, and the claim of a `pvc://` source if that is not among them."""
        scheme, _, location = self.source.partition("://")
        claim = location.partition("/")[0]
        if scheme != "pvc" or any(volume.claim_name == claim for volume in self.volumes):
            return self.volumes
        return (*self.volumes, Volume.model_construct(claim_name=claim, path="/mnt/enginefleet/model"))


class StoreSpec(Placed):
    claim_name: Name | None = None
    """A PersistentVolumeClaim on which the weights outlast every pod. By default, the pod's own disk."""


class Sync(Model):
    method: SyncMethod = Field("delta", json_schema_extra=lambda schema: schema.update(default=None))
    """How weights change. `delta` and `nccl` take a trainer's, and all but `none` take rollouts. By default
    `delta`, but `restart` for TensorRT-LLM and `none` for an external model."""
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


class TokenSpec(Model):
    overlap_seconds: int = Field(300, ge=1, le=30 * 86400)
    """How long each of the two steps of a rotation lasts. Kubelets must update a mounted Secret sooner."""


class FleetSpec(Model):
    model_config = ConfigDict(
        json_schema_extra=checked(
            rule(
                f"self.engine.type == 'external' || {is_source('self.model.source')}",
                f"must be {SOURCE_FORMS}",
                field="model.source",
            ),
            rule(
                "self.engine.type != 'external' || "
                "self.model.source.matches('^https?://[^/?#@[:space:]]+(/[^?#[:space:]]*)?$')",
                "must be an http:// or https:// URL, with no password or query, for an external model",
                field="model.source",
            ),
            rule(
                "!(self.sync.waitForRollout && has(self.sync.method) && self.sync.method == 'none')",
                "cannot be set with method none, which takes no rollout",
                field="sync.waitForRollout",
            ),
            *(
                rule(
                    f"self.engine.type != '{engine}' || !has(self.sync.method) || "
                    f"self.sync.method in ['{method}', 'none']",
                    f"must be {' or '.join(dict.fromkeys([method, 'none']))} for engine type {engine}",
                    field="sync.method",
                )
                for engine, method in _DEFAULT_METHODS.items()
            ),
            rule(
                "!has(self.lora) || (self.engine.type != 'external' && "
                "self.bundle.tensorParallel * self.bundle.pipelineParallel <= self.bundle.gpusPerNode)",
                "needs engines of one pod each",
                field="lora",
            ),
            *bundle_rules(),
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
    sync: Sync = Field(Sync(), validate_default=True)
    """How the weights change."""
    lora: Lora | None = None
    """Serve LoRA adapters on top of the model."""
    placement: Placement = Placement()
    """Where the engines go."""
    lifecycle: Lifecycle = Lifecycle()
    """How engines are replaced."""
    gateway: GatewaySpec = GatewaySpec()
    """The fleet's one address."""
    tokens: TokenSpec = TokenSpec()
    """How tokens rotate."""

    @field_validator("sync")
    @classmethod
    def _choose_method(cls, sync: Sync, info: ValidationInfo) -> Sync:
        engine = info.data.get("engine")
        if "method" in sync.model_fields_set or engine is None:
            return sync
        return sync.replace(method=_DEFAULT_METHODS.get(engine.type, sync.method))

    @property
    def shape(self) -> Shape:
        return Shape.of(self.engine.type, self.bundle)

    @property
    def engines(self) -> int:
        return 0 if self.engine.type == "external" else self.replicas


class Images(Model):
    template: str
    """The fingerprint of the spec that these images were chosen for."""
    engine: str
    """The engine pods' image."""
    gateway: str
    """The image of the gateway and the store."""
    pull_policy: str | None = None
    """For pods that are made from now on. It follows the operator's setting."""
    pull_secrets: tuple[str, ...] = ()
    """Likewise."""


class FleetStatus(Status):
    replicas: int = 0
    """Engines whose pods exist and are not being deleted."""
    ready_replicas: int = 0
    """Engines that take requests."""
    selector: str | None = None
    """The label selector of the engines' pods, with only the leader of an engine that has several."""
    url: str | None = None
    """The gateway's address inside the cluster."""
    version: int | None = None
    """The version being served."""
    weights: Weights = Weights()
    """The state of the weights."""
    adapters: tuple[AdapterStatus, ...] = ()
    """The state of each LoRA adapter."""
    engines: tuple[EngineStatus, ...] = ()
    """Where each engine is, or why it is nowhere. At most 256, with those that have no node first."""
    backoffs: tuple[Backoff, ...] = ()
    """The engines whose pods have been replaced lately, because one of them was lost or found no node."""
    group_placed: bool | None = None
    """Set once all fleets of `placement.group` have been placed. From then on none waits for another."""
    rollouts: tuple[str, ...] = ()
    """The oldest ModelRollouts that are for this fleet but have another name. Its gateway may read them."""
    groups: tuple[str, ...] = ()
    """Likewise, of WeightGroups."""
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

    @property
    def is_new(self) -> bool:
        """The operator has written no status yet."""
        return not self.status.conditions

    @property
    def group(self) -> list[str]:
        """The names of all fleets that are placed together, this one's included."""
        return sorted({self.metadata.name, *self.spec.placement.group})
