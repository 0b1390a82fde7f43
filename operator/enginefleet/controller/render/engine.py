"""An engine's pod."""

from enginefleet.api import names
from enginefleet.api.agent import DRAIN_SECONDS, EngineConfig
from enginefleet.api.base import Json, Model
from enginefleet.api.fleet import Bundle, EngineFleet, Images, Volume
from enginefleet.controller.render.parts import (
    COMMON_ENV,
    STAGING_PATH,
    TOKENS_MOUNT,
    metadata,
    probes,
    tokens_volume,
)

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
    labels = {
        names.FLEET_LABEL: stem,
        names.AGENT_LABEL: stem,
        names.ENGINE_LABEL: str(index),
        names.NODE_RANK_LABEL: "0",
    }
    models = {f"model-{number}": volume for number, volume in enumerate(spec.model.volumes)}
    container = {
        "name": "engine",
        "image": images.engine,
        "command": ["python3", "-m", "enginefleet_engine.agent"],
        "env": [
            *COMMON_ENV,
            {"name": names.ENGINE_ENV, "value": _config(fleet).model_dump_json(exclude_none=True)},
            {"name": names.STAGING_ENV, "value": STAGING_PATH},
        ],
        "ports": [{"name": "agent", "containerPort": names.AGENT_PORT}],
        "resources": _resources(spec.bundle),
        "volumeMounts": [
            TOKENS_MOUNT,
            {"name": "staging", "mountPath": STAGING_PATH},
            {"name": "shm", "mountPath": "/dev/shm"},
            *({"name": name, "mountPath": volume.path, "readOnly": True} for name, volume in models.items()),
        ],
        "securityContext": {"allowPrivilegeEscalation": False},
        # A restarted agent checks the checkpoints on its disk before it listens.
        **probes(names.AGENT_PORT, startup_seconds=1800),
    }
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        # A name of its own lets the replacement start while a pod on a lost node is still terminating.
        "metadata": metadata(
            fleet,
            labels,
            generateName=f"{stem}-engine-{index}-",
            annotations={names.TEMPLATE_ANNOTATION: images.template},
        ),
        "spec": {
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,  # A Service named vllm would set VLLM_PORT, which vLLM reads.
            "terminationGracePeriodSeconds": DRAIN_SECONDS + 15,
            "containers": [container],
            "tolerations": (
                [{"key": GPU_RESOURCE, "operator": "Exists", "effect": "NoSchedule"}]
                if spec.bundle.device == "gpu"
                else []
            ),
            "volumes": [
                tokens_volume(fleet, "internal"),
                {"name": "staging", "emptyDir": {}},
                {
                    "name": "shm",
                    "emptyDir": {"medium": "Memory"},
                },  # The default 64 MiB is too small for NCCL.
                *({"name": name, **_volume_source(volume)} for name, volume in models.items()),
            ],
        },
    }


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
