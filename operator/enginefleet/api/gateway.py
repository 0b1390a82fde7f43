"""What a fleet says about its gateway."""

from typing import Literal

from pydantic import Field

from enginefleet.api.base import Model, Name
from enginefleet.api.placement import Annotations, Placed


class Service(Model):
    type: Literal["ClusterIP", "NodePort", "LoadBalancer"] = "ClusterIP"
    """The Service's type."""
    annotations: Annotations = Field(default_factory=dict)
    """For a cloud's load balancer."""


class Ingress(Model):
    host: Name
    """The host name that trainers and clients use."""
    class_name: Name | None = None
    """The IngressClass. By default, the cluster's."""
    tls_secret: Name | None = None
    """A Secret with the host's certificate."""
    annotations: Annotations = Field(default_factory=dict)
    """For the ingress controller, which must allow large bodies and long requests."""


class GatewaySpec(Placed):
    replicas: int = Field(1, ge=1, le=64)
    """The number of gateway pods. Each client address keeps to one of them."""
    max_active: int = Field(256, ge=1, le=65536)
    """The most samples that one engine gets at once. Set it to its largest batch plus a request's n."""
    max_waiting: int = Field(16384, ge=1, le=2**20)
    """The most requests that wait for an engine in one gateway pod."""
    tls_secret: Name | None = None
    """A Secret with `tls.crt` and `tls.key`. The gateway then speaks only HTTPS, and follows renewals."""
    service: Service = Service()
    """How the gateway is reached."""
    ingress: Ingress | None = None
    """An Ingress in front of the Service."""
