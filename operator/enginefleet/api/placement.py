"""Where a fleet's pods go, how they are replaced, and what users may add to them."""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field, WithJsonSchema

from enginefleet.api.base import Json, Model, Name, checked, rule

Opaque = Annotated[Json, WithJsonSchema({"type": "object", "x-kubernetes-preserve-unknown-fields": True})]
"""A part of Kubernetes' own API, which the API server checks when the object is made from it."""
Annotations = Annotated[dict[str, str], Field(max_length=64)]


class TemplateMetadata(Model):
    labels: Annotations = Field(default_factory=dict)
    """Added to the pod's."""
    annotations: Annotations = Field(default_factory=dict)
    """Added to the pod's."""


class PodTemplate(Model):
    metadata: TemplateMetadata = TemplateMetadata()
    """Labels and annotations."""
    spec: Opaque = Field(default_factory=dict)
    """Any fields of a pod's spec, such as `nodeSelector`, `tolerations`, `volumes` and `containers`."""


class Gang(Model):
    scheduler: Literal["kueue", "volcano"]
    """What admits an engine's pods, all or none."""
    queue: Name = "default"
    """Kueue's LocalQueue, or Volcano's Queue."""
    priority_class: Name | None = None
    """Kueue's WorkloadPriorityClass, or the PriorityClass of Volcano's PodGroup."""


class Placement(Model):
    model_config = ConfigDict(
        json_schema_extra=checked(
            rule(
                "!(has(self.group) && has(self.gang) && self.gang.scheduler == 'kueue')",
                "cannot be set with Kueue, to which each engine is a workload of its own",
                field="group",
            )
        )
    )

    policy: Literal["Pack", "Spread"] = "Pack"
    """Whether engines prefer the nodes that the fleet already uses, or others."""
    topology_key: str | None = Field(None, pattern=r"^([a-z0-9.-]+/)?[\w.-]{1,63}$", max_length=317)
    """A node label, such as a rack's. All pods of one engine get nodes with the same value."""
    gang: Gang | None = None
    """The gang scheduler to use."""
    group: tuple[Name, ...] = Field((), max_length=16)
    """Other fleets of the namespace to be placed with, all or none. Each of them must name the rest."""
    timeout_seconds: int = Field(300, ge=1, le=86400)
    """How long an engine or a group may hold GPUs while some of its pods find no node."""


class Lifecycle(Model):
    max_unavailable: int = Field(1, ge=1, le=10000)
    """How many serving engines a changed spec, or evictions, may take away at once."""
    max_restarts: int | None = Field(None, ge=0, le=10000)
    """After this many restarts in a row, a broken engine's pods are kept for debugging. By default, never."""


class Placed(Model):
    """A pod without an engine."""

    resources: Opaque | None = None
    """Its container's requests and limits. By default, it requests 50m of CPU and 128Mi."""
    pod_template: PodTemplate | None = None
    """Additions to the pod."""


class EngineStatus(Model):
    index: int
    """The engine's number, as in its pods' label."""
    nodes: tuple[str, ...] = ()
    """The node of each of its pods, the leader's first; an empty string for a pod without one."""
    reason: str | None = None
    """Why it is not placed, as one word."""
    message: str | None = None
    """Why it is not placed, for people. Only the first 20 such engines have one."""


class Backoff(Model):
    index: int
    """The engine's number."""
    restarts: int
    """How often in a row its pods have been replaced."""
    cause: str
    """Why they last were."""
    not_before: str
    """When its next pods may be made."""
