"""Where the operator's choice of images comes from."""

from dataclasses import dataclass

from enginefleet.api.names import DEFAULT_IMAGE_PREFIX


@dataclass(frozen=True)
class ImageSource:
    prefix: str = DEFAULT_IMAGE_PREFIX
    tag: str = "latest"
    pull_policy: str | None = None
    pull_secrets: tuple[str, ...] = ()
