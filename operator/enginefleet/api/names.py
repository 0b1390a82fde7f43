"""The names, labels, ports and variables by which the parts of a fleet find each other."""

import re
from dataclasses import dataclass
from typing import Literal

import xxhash

from enginefleet.api.base import GROUP

FLEET_LABEL = f"{GROUP}/fleet"
ENGINE_LABEL = f"{GROUP}/engine"
NODE_RANK_LABEL = f"{GROUP}/node-rank"
INSTANCE_LABEL = f"{GROUP}/instance"
PLACEMENT_LABEL = f"{GROUP}/placement"
GATEWAY_LABEL = f"{GROUP}/gateway"
AGENT_LABEL = f"{GROUP}/agent"
TRAINER_LABEL = f"{GROUP}/trainer"
OPERATOR_LABEL = f"{GROUP}/operator"
TLS_LABEL = f"{GROUP}/tls"
STORE_LABEL = f"{GROUP}/store"
TEMPLATE_ANNOTATION = f"{GROUP}/template"
PODS_ANNOTATION = f"{GROUP}/pods"
MANAGED_BY = {"app.kubernetes.io/managed-by": "enginefleet"}

AGENT_PORT = 8471
GATEWAY_PORT = 8470
OPERATOR_PORT = 8472

POD_IP_ENV = "ENGINEFLEET_POD_IP"
SHARED_NETWORK_ENV = "ENGINEFLEET_SHARED_NETWORK"
"""Set by the local node, whose pods have addresses of their own but one network stack."""
TOKENS_ENV = "ENGINEFLEET_TOKENS"
ENGINE_ENV = "ENGINEFLEET_ENGINE"
NODE_RANK_ENV = "ENGINEFLEET_NODE_RANK"
SHARED_MEMORY_ENV = "ENGINEFLEET_SHARED_MEMORY"
CREDENTIALS_ENV = "ENGINEFLEET_CREDENTIALS"
CACHE_ENV = "ENGINEFLEET_CACHE"
EXTERNAL_ENV = "ENGINEFLEET_EXTERNAL"
EXTERNAL_KEY_ENV = "ENGINEFLEET_EXTERNAL_KEY"
TLS_ENV = "ENGINEFLEET_TLS"
STAGING_ENV = "ENGINEFLEET_STAGING"
FLEET_ENV = "ENGINEFLEET_FLEET"
DEBUG_ENV = "ENGINEFLEET_DEBUG"
NAMESPACE_ENV = "ENGINEFLEET_NAMESPACE"

DEFAULT_IMAGE_PREFIX = "localhost/enginefleet"

Token = Literal["inference", "admin", "internal"]
AUTHORITY_KEY = "ca.crt"

MAX_STEM = 40
"""Up to this length, a fleet's Services and labels carry its name as it is."""


@dataclass(frozen=True)
class Names:
    """The names of one fleet's objects."""

    fleet: str

    @property
    def stem(self) -> str:
        """The fleet's name if Services and labels can carry it; else a legal name that is as unique."""
        if len(self.fleet) <= MAX_STEM and re.fullmatch(r"[a-z][a-z0-9-]*", self.fleet):
            return self.fleet
        readable = self.fleet.replace(".", "-")[: MAX_STEM - 12]
        return f"f-{readable}-{xxhash.xxh32_hexdigest(self.fleet.encode())}"

    @property
    def gateway(self) -> str:
        return f"{self.stem}-gateway"

    @property
    def engines(self) -> str:
        return f"{self.stem}-engines"

    @property
    def tokens(self) -> str:
        return f"{self.stem}-tokens"

    def engine_selector(self, pods_each: int) -> str:
        """One pod for each engine, as an autoscaler expects."""
        return f"{FLEET_LABEL}={self.stem}" + (f",{NODE_RANK_LABEL}=0" if pods_each > 1 else "")

    @property
    def agent_selector(self) -> str:
        """The engines' pods and the store's."""
        return f"{AGENT_LABEL}={self.stem}"

    @property
    def gateway_selector(self) -> str:
        return f"{GATEWAY_LABEL}={self.stem}"

    def url(self, namespace: str, *, tls: bool = False) -> str:
        return f"{'https' if tls else 'http'}://{self.gateway}.{namespace}.svc:{GATEWAY_PORT}"


def group_name(fleets: list[str]) -> str:
    """What the pods of fleets that are placed together have in common."""
    together = f"-{xxhash.xxh32_hexdigest(' '.join(fleets).encode())}" if len(fleets) > 1 else ""
    return Names(fleets[0]).stem + together


def accepted_key(kind: Token) -> str:
    """The entry of the token Secret that pods read."""
    return f"{kind}.accepted"


def claim_env(claim: str) -> str:
    """The variable that says where an engine's container has a PersistentVolumeClaim."""
    return f"ENGINEFLEET_CLAIM_{xxhash.xxh3_64_hexdigest(claim.encode()).upper()}"
