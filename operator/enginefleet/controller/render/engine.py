"""An engine's pod."""

from enginefleet.api import names
from enginefleet.api.agent import DRAIN_SECONDS, EngineConfig
from enginefleet.api.base import Json, Model
from enginefleet.api.fleet import Bundle, EngineFleet, Images, Volume
from enginefleet.controller.render.agent import STAGING_PATH, agent_container, agent_pod

GPU_RESOURCE = "nvidia.com/gpu"


class _Template(Model):
    """The user's choices that reach a pod. Only a change in these replaces pods, never a new operator."""

    config: EngineConfig
    bundle: Bundle
    image: str | None
    volumes: tuple[Volume, ...]


def choose_images(fleet: EngineFleet, prefix: str, tag: str) -> Images:
    spec, pinned = fleet.spec, fleet.status.images
    template = _Template(
        config=_config(fleet), bundle=spec.bundle, image=spec.engine.image, volumes=spec.model.volumes
    ).fingerprint()
    if pinned and pinned.template == template:
        return pinned
    engine = spec.engine.image or f"{prefix}/{spec.engine.type}:{tag}"
    return Images(template=template, engine=engine, gateway=f"{prefix}/operator:{tag}")


def engine_pod(fleet: EngineFleet, images: Images, index: int) -> Json:
    spec, stem = fleet.spec, names.Names(fleet.metadata.name).stem
    models = {f"model-{number}": volume for number, volume in enumerate(spec.model.volumes)}
    container = agent_container(
        name="engine",
        image=images.engine,
        env=[
            {"name": names.ENGINE_ENV, "value": _config(fleet).model_dump_json(exclude_none=True)},
            {"name": names.STAGING_ENV, "value": STAGING_PATH},
        ],
        resources=_resources(spec.bundle),
        mounts=[
            {"name": "shm", "mountPath": "/dev/shm"},
            *({"name": name, "mountPath": volume.path, "readOnly": True} for name, volume in models.items()),
        ],
        securityContext={"allowPrivilegeEscalation": False},
    )
    on_gpu_nodes = {"key": GPU_RESOURCE, "operator": "Exists", "effect": "NoSchedule"}
    return agent_pod(
        fleet,
        container,
        role=f"engine-{index}",
        labels={names.FLEET_LABEL: stem, names.ENGINE_LABEL: str(index), names.NODE_RANK_LABEL: "0"},
        template=images.template,
        volumes=[
            {"name": "staging", "emptyDir": {}},
            # The default 64 MiB is too small for NCCL.
            {"name": "shm", "emptyDir": {"medium": "Memory"}},
            *({"name": name, **_volume_source(volume)} for name, volume in models.items()),
        ],
        terminationGracePeriodSeconds=DRAIN_SECONDS + 15,
        tolerations=[on_gpu_nodes] if spec.bundle.device == "gpu" else [],
    )


def _config(fleet: EngineFleet) -> EngineConfig:
    spec = fleet.spec
    return EngineConfig(
        model_name=fleet.metadata.name,
        type=spec.engine.type,
        device=spec.bundle.device,
        dtype=spec.model.dtype,
        max_model_len=spec.model.max_model_len,
        tensor_parallel=spec.bundle.tensor_parallel,
        swaps=spec.sync.method != "none",
    )


def _resources(bundle: Bundle) -> Json:
    gpus = {GPU_RESOURCE: str(bundle.tensor_parallel)} if bundle.device == "gpu" else {}
    sizes = {"memory": bundle.memory, "ephemeral-storage": bundle.disk}
    return {"requests": gpus | {name: size for name, size in sizes.items() if size}, "limits": gpus}


def _volume_source(volume: Volume) -> Json:
    if volume.claim_name:
        return {"persistentVolumeClaim": {"claimName": volume.claim_name, "readOnly": True}}
    return {"hostPath": {"path": volume.host_path, "type": "Directory"}}
