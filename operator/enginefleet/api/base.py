"""What all resources and messages have in common."""

from datetime import UTC, datetime
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

import xxhash
from pydantic import BaseModel, ConfigDict, Field, JsonValue, ValidationError
from pydantic.alias_generators import to_camel

GROUP = "enginefleet.io"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"
MAX_INT64 = 2**63 - 1

Json = dict[str, Any]
Name = Annotated[str, Field(pattern=r"^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$", max_length=253)]
"""Of a Kubernetes object."""


class Model(BaseModel):
    """An immutable value with camelCase JSON. Unknown fields are ignored, so that releases can mix."""

    model_config = ConfigDict(
        alias_generator=to_camel,
        validate_by_name=True,
        serialize_by_alias=True,
        frozen=True,
        use_attribute_docstrings=True,
        protected_namespaces=(),
        defer_build=True,
        cache_strings="keys",  # Or pydantic keeps 16,384 values, such as the digests of past versions.
    )

    def to_json(self) -> Json:
        return self.model_dump(mode="json", exclude_none=True)

    def to_bytes(self) -> bytes:
        return self.__pydantic_serializer__.to_json(self, exclude_none=True)

    def replace(self, **changes: object) -> Self:
        return self.model_copy(update=changes)

    def fingerprint(self) -> str:
        """A hash of the fields that were chosen: a field added later, with a default, does not alter it."""
        return xxhash.xxh3_64_hexdigest(self.model_dump_json(exclude_defaults=True).encode())


def timestamp(seconds: float) -> str:
    """A time as Kubernetes objects write it."""
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def seconds_of(text: str) -> float:
    return datetime.fromisoformat(text).timestamp()


def describe(error: ValidationError) -> str:
    """The first few problems, each with its field and without the input, which may be huge."""
    return "; ".join(
        ": ".join(filter(None, [".".join(map(str, problem["loc"])), problem["msg"]]))
        for problem in error.errors(include_input=False)[:3]
    )


def rule(expression: str, message: str, *, field: str | None = None) -> JsonValue:
    """A CEL rule for the API server. `field` is the child that the refusal should name."""
    named: dict[str, JsonValue] = {"fieldPath": f".{field}"} if field else {}
    return {"rule": expression, "message": message, **named}


def checked(*rules: JsonValue) -> dict[str, JsonValue]:
    return {"x-kubernetes-validations": list(rules)}


class Condition(Model):
    type: Literal["Ready", "Reconciling", "Stalled"]
    """Ready: the spec is met. Reconciling: work goes on. Stalled: it needs a person."""
    status: Literal["True", "False"]
    """Whether the condition holds."""
    reason: str
    """The cause, as one word."""
    message: str
    """The cause, for people."""
    observed_generation: int
    """The generation that the condition describes."""
    last_transition_time: str
    """When `status` last changed."""


class Status(Model):
    observed_generation: int = -1
    """The generation that this status describes; -1 until the operator has seen the object."""
    conditions: tuple[Condition, ...] = ()
    """`Ready`, `Reconciling` and `Stalled`."""

    def condition(self, kind: str) -> Condition | None:
        return next((condition for condition in self.conditions if condition.type == kind), None)

    def holding(self, generation: int) -> Condition | None:
        """The condition that is true, once the operator has seen that generation of the spec."""
        is_current = self.observed_generation == generation
        return next((each for each in self.conditions if is_current and each.status == "True"), None)


class Owner(Model):
    api_version: str
    kind: str
    name: str
    uid: str
    controller: bool = True


class Metadata(Model):
    name: str
    namespace: str = "default"
    uid: str = ""
    generation: int = 1
    resource_version: str = ""
    creation_timestamp: str = ""
    deletion_timestamp: str | None = None
    annotations: dict[str, str] = Field(default_factory=dict)
    owner_references: tuple[Owner, ...] = ()


class Column(NamedTuple):
    name: str
    type: str
    path: str


class Resource(Model):
    plural: ClassVar[str]
    short_name: ClassVar[str]
    columns: ClassVar[tuple[Column, ...]]

    metadata: Metadata

    def as_owner(self) -> Owner:
        meta = self.metadata
        return Owner(api_version=API_VERSION, kind=type(self).__name__, name=meta.name, uid=meta.uid)

    def owns(self, body: Json) -> bool:
        return any(owner["uid"] == self.metadata.uid for owner in body["metadata"].get("ownerReferences", ()))

    def is_owned_by(self, other: "Resource") -> bool:
        return any(owner.uid == other.metadata.uid for owner in self.metadata.owner_references)
