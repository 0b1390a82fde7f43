"""An engine's pods."""

from collections.abc import Iterator

from enginefleet.api import names
from enginefleet.api.agent import DRAIN_SECONDS, EngineConfig
from enginefleet.api.base import Json, Model
from enginefleet.api.engine import EngineSpec, Trtllm
from enginefleet.api.errors import SpecClashError
from enginefleet.api.fleet import EngineFleet, FleetSpec, Images, ModelSpec, Storage
from enginefleet.api.placement import Placement
from enginefleet.api.reserved import argument_clashes
from enginefleet.controller.render.agent import STAGING_PATH, agent_container, agent_pod
from enginefleet.controller.render.defaults import with_defaults
from enginefleet.controller.render.images import ImageSource
from enginefleet.controller.render.parts import literal
from enginefleet.controller.render.placement import placement
from enginefleet.controller.render.template import check_variables, merge, with_template

_SHARED_MEMORY = "/dev/shm"
_CACHE_PATH = "/var/cache/enginefleet"
_CREDENTIALS_PATH = "/var/run/enginefleet/credentials"
_GIB_PER_GPU = 8


PULL_FAILURES = ("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName")


class _Template(Model):
    """The user's choices that reach a pod. Only a change in these replaces pods, never a new operator."""

    config: EngineConfig
    engine: EngineSpec
    model: ModelSpec
    placement: Placement


def choose_images(fleet: EngineFleet, source: ImageSource) -> Images:
    spec, pinned = fleet.spec, fleet.status.images
    template = _Template(
        config=engine_config(fleet),
        engine=spec.engine,
        model=spec.model.replace(source="", volumes=spec.model.mounts),
        placement=spec.placement.replace(timeout_seconds=0),
    ).fingerprint()
    if not pinned or pinned.template != template or _is_dead_end(fleet, pinned, source):
        engine = spec.engine.image or f"{source.prefix}/{spec.engine.type}:{source.tag}"
        pinned = Images(template=template, engine=engine, gateway=f"{source.prefix}/operator:{source.tag}")
    return pinned.replace(pull_policy=source.pull_policy, pull_secrets=source.pull_secrets)


def _is_dead_end(fleet: EngineFleet, pinned: Images, source: ImageSource) -> bool:
    """The images cannot be pulled, and more is amiss than a registry that is down for a moment."""
    ready = fleet.status.condition("Ready")
    has_moved = not pinned.gateway.startswith(f"{source.prefix}/operator:")
    return bool(ready and ready.reason in PULL_FAILURES and (has_moved or not fleet.status.weights.active))


def engine_config(fleet: EngineFleet) -> EngineConfig:
    spec = fleet.spec
    return EngineConfig(
        model_name=fleet.metadata.name,
        type=spec.engine.type,
        bundle=spec.bundle,
        dtype=spec.model.dtype,
        max_model_len=spec.model.max_model_len,
        lora_rank=spec.lora.max_rank if spec.lora else None,
        args=spec.engine.args,
        trtllm=spec.engine.trtllm or Trtllm(),
        swaps=spec.sync.method not in ("none", "restart"),
    )


def engine_pods(fleet: EngineFleet, images: Images, index: int, instance: str) -> Iterator[Json]:
    """The leader first, or an error if the user's additions clash with ours. `instance` is new each time."""
    if clash := next(argument_clashes(fleet.spec.engine), None):
        raise SpecClashError(clash)
    if (lora := fleet.spec.lora) and fleet.metadata.name in (adapter.name for adapter in lora.adapters):
        raise SpecClashError(f"spec.lora.adapters: {fleet.metadata.name} is the name of the model itself")
    return (_pod(fleet, images, index, instance, rank) for rank in range(fleet.spec.shape.pods))


def _pod(fleet: EngineFleet, images: Images, index: int, instance: str, rank: int) -> Json:
    spec, stem = fleet.spec, names.Names(fleet.metadata.name).stem
    limit = {"sizeLimit": spec.bundle.shared_memory} if spec.bundle.shared_memory else {}
    # A container's own /dev/shm has 64 MiB, which is too little for NCCL.
    volumes: list[tuple[Json, Json]] = [
        ({"name": "shm", "mountPath": _SHARED_MEMORY}, {"emptyDir": {"medium": "Memory", **limit}})
    ]
    for number, volume in enumerate(spec.model.mounts):
        mount = {"name": f"model-{number}", "mountPath": volume.path, "readOnly": True}
        volumes.append((mount, _source(volume, writable=False)))
    if spec.model.cache:
        volumes.append(
            ({"name": "cache", "mountPath": _CACHE_PATH}, _source(spec.model.cache, writable=True))
        )
    if secret := spec.model.credentials_secret:
        # Optional, so that a missing Secret fails the sources that need it, and not every pod.
        mount = {"name": "credentials", "mountPath": _CREDENTIALS_PATH, "readOnly": True}
        volumes.append((mount, {"secret": {"secretName": secret, "optional": True}}))
    container = agent_container(
        name="engine",
        image=images.engine,
        env=_variables(fleet, rank),
        resources=resources(spec),
        mounts=[mount for mount, _ in volumes],
    )
    variables = [variable.to_json() for variable in spec.engine.env]
    check_variables(variables, "spec.engine.env")
    pod = agent_pod(
        fleet,
        merge(container, {"env": variables}, "spec.engine"),
        role=f"engine-{index}" + (f"-{rank}" if spec.shape.pods > 1 else ""),
        labels={names.FLEET_LABEL: stem, names.ENGINE_LABEL: str(index), names.NODE_RANK_LABEL: str(rank)},
        annotations={names.TEMPLATE_ANNOTATION: images.template, names.PODS_ANNOTATION: str(spec.shape.pods)},
        volumes=[
            {"name": "staging", "emptyDir": {}},
            *({"name": mount["name"], **source} for mount, source in volumes),
        ],
        terminationGracePeriodSeconds=DRAIN_SECONDS + 15,
    )
    pod = merge(pod, placement(fleet, instance, rank), "spec.placement")
    cache = spec.model.cache
    return with_defaults(
        with_template(pod, spec.engine.pod_template, "spec.engine.podTemplate"),
        images,
        engine=True,
        # Only root keeps a capability, or can write to a folder that the kubelet makes.
        as_root=bool(spec.bundle.rdma or (cache and cache.host_path)),
        capabilities=("IPC_LOCK",) if spec.bundle.rdma else (),
        writes_claim=bool(cache and cache.claim_name),
    )


def _variables(fleet: EngineFleet, rank: int) -> list[Json]:
    model = fleet.spec.model
    values = {
        names.ENGINE_ENV: engine_config(fleet).model_dump_json(exclude_none=True),
        names.FLEET_ENV: fleet.metadata.name,
        names.NODE_RANK_ENV: str(rank),
        names.STAGING_ENV: STAGING_PATH,
        names.SHARED_MEMORY_ENV: _SHARED_MEMORY,
    } | ({names.CACHE_ENV: _CACHE_PATH} if model.cache else {})
    values |= {names.CREDENTIALS_ENV: _CREDENTIALS_PATH} if model.credentials_secret else {}
    values |= {
        names.claim_env(volume.claim_name): volume.path for volume in model.mounts if volume.claim_name
    }
    variables = [literal(name, value) for name, value in values.items()]
    if model.token_secret:
        variables.append({"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": model.token_secret.to_json()}})
    return variables


def resources(spec: FleetSpec) -> Json:
    """Of each pod."""
    bundle = spec.bundle
    gpus = spec.shape.ranks_per_pod if bundle.device == "gpu" else 0
    devices = {bundle.accelerator: gpus} | ({bundle.rdma.resource: bundle.rdma.count} if bundle.rdma else {})
    limits = {name: str(count) for name, count in devices.items() if count}
    sizes = {
        "cpu": bundle.cpu or (gpus and str(gpus + 1)),
        "memory": bundle.memory or (gpus and f"{_GIB_PER_GPU * gpus}Gi"),
        "ephemeral-storage": bundle.disk,
    }
    return {"requests": limits | {name: size for name, size in sizes.items() if size}, "limits": limits}


def _source(storage: Storage, *, writable: bool) -> Json:
    if storage.claim_name:
        return {"persistentVolumeClaim": {"claimName": storage.claim_name, "readOnly": not writable}}
    return {"hostPath": {"path": storage.host_path, "type": "DirectoryOrCreate" if writable else "Directory"}}
