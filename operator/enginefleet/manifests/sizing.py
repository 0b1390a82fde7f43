"""What a checkpoint needs in disk and memory. The figures are those of "Sizing" in docs/enginefleet.md."""

import math
import re
from pathlib import Path

from pydantic import ByteSize, TypeAdapter

from enginefleet.api.base import Model
from enginefleet.api.fleet import EngineFleet, FleetSpec
from enginefleet.controller.render.engine import engine_config
from enginefleet.manifests.errors import ManifestError
from enginefleet.weights.folder import file_names, weight_files
from enginefleet.weights.reserves import BUCKET_BYTES, SWAP_SHARE

DISK_COPIES = 3
_STAGING_SHARE = round(3 * SWAP_SHARE, 9)  # A 2-byte value is staged with a 4-byte index.
_SIZE = re.compile(r"([0-9]{1,20}(?:\.[0-9]{1,20})?) ?([kmgtp]i?)?b?", re.IGNORECASE)


class Need(Model):
    where: str
    multiple: float
    """Of the checkpoint's size."""
    extra_bytes: int = 0
    bytes: int | None = None
    """The sum of both, if the size is known."""
    remark: str = ""


def parse_size(text: str) -> int:
    """Takes Kubernetes' quantities too."""
    if not (match := _SIZE.fullmatch(text.strip())):
        raise ManifestError(f"{text} is not a size, such as 140GB or 1.5Gi")
    return int(TypeAdapter(ByteSize).validate_python(f"{match[1]}{match[2] or ''}B"))


def decimal(size: int) -> str:
    return ByteSize(size).human_readable(decimal=True, separator=" ").replace(".0 ", " ")


def gibibytes(size: int) -> str:
    """Rounded up, as a manifest would ask for it."""
    return f"{-(-size // 2**30)}Gi"


def local_size(source: str) -> int | None:
    """Of the weights, if the source is a folder on this machine."""
    folder = Path(source.removeprefix("file://"))
    if not (source.startswith("file://") and folder.is_dir()):
        return None
    return sum((folder / name).stat().st_size for name in weight_files(file_names(folder), folder))


def needs(fleet: EngineFleet, size: int | None) -> tuple[Need, ...]:
    spec = fleet.spec
    if spec.engine.type == "external":
        return ()
    found = [Need(where="each engine pod's disk", multiple=DISK_COPIES)]
    if spec.sync.method == "delta":
        found.append(Need(where="the store's disk", multiple=DISK_COPIES))
    if engine_config(fleet).swaps:
        remark = "beyond the engine's own, for reloads from the page cache"
        found.append(Need(where="each engine pod's memory", multiple=1, remark=remark))
        if spec.bundle.device == "gpu":
            share = _STAGING_SHARE / (spec.bundle.tensor_parallel * spec.bundle.pipeline_parallel)
            remark = "for staging, beyond its weights and NCCL's buffers"
            found.append(Need(where="each GPU", multiple=share, extra_bytes=2 * BUCKET_BYTES, remark=remark))
    if spec.sync.takes_publishes:
        found.append(Need(where="the trainer's memory", multiple=2 if spec.sync.method == "nccl" else 1))
    if size is None:
        return tuple(found)
    return tuple(each.replace(bytes=math.ceil(each.multiple * size) + each.extra_bytes) for each in found)


def disk_warning(spec: FleetSpec, size: int | None) -> str | None:
    if size is None or (spec.bundle.disk and parse_size(spec.bundle.disk) >= DISK_COPIES * size):
        return None
    needed = DISK_COPIES * size
    return (
        f"spec.bundle.disk is {spec.bundle.disk or 'not set'}, but each engine pod needs {decimal(needed)}; "
        f"set it to {gibibytes(needed)}"
    )
