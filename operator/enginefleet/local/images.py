"""What stands in for container images: a Python environment for each of enginefleet's own."""

import asyncio
import os
import sys
from importlib import metadata, util
from pathlib import Path

from enginefleet.api.names import DEFAULT_IMAGE_PREFIX, SHARED_NETWORK_ENV
from enginefleet.local.downloads import install_engine
from enginefleet.local.home import Home, LocalError

# A container starts with an empty environment. These say how this machine reaches the network.
_INHERITED = (
    "HF_",
    "SSL_CERT_",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "HTTPS_PROXY",
    "HTTP_PROXY",
    "NO_PROXY",
)


class Images:
    def __init__(self, home: Home) -> None:
        self._home = home
        self._site = home.state / "site"
        self._link_own_packages()

    async def environment(self, image: str) -> dict[str, str]:
        """The variables that put a process "inside" the image, which is installed first if need be."""
        name = image.removeprefix(f"{DEFAULT_IMAGE_PREFIX}/").partition(":")[0]
        engine = name if name in ("vllm", "sglang") else None
        if not image.startswith(DEFAULT_IMAGE_PREFIX) or not (engine or name == "operator"):
            raise LocalError(
                f"the local cluster runs only enginefleet's operator, vLLM and SGLang images, not {image}"
            )
        programs = (
            await asyncio.to_thread(install_engine, self._home, engine)
            if engine
            else Path(sys.executable).parent
        )
        house = self._home.cache / "homes" / name  # Engines start faster with what they cache there.
        house.mkdir(parents=True, exist_ok=True)
        return {key: value for key, value in os.environ.items() if key.upper().startswith(_INHERITED)} | {
            "PATH": os.pathsep.join([str(programs), "/usr/local/bin", os.defpath]),
            "HOME": str(house),
            "LANG": "C.UTF-8",
            SHARED_NETWORK_ENV: "1",
            "PYTHONPATH": str(self._site),
            # If this machine is in a cloud, its identity is the user's and not a pod's.
            "AWS_EC2_METADATA_DISABLED": "true",
            "NO_GCE_CHECK": "true",
        }

    def _link_own_packages(self) -> None:
        """Make this very installation of enginefleet, with its entry points, visible to the engines."""
        own = metadata.distribution("enginefleet")
        record = self._site / f"enginefleet-{own.version}.dist-info"
        record.mkdir(parents=True)
        for name in ("METADATA", "entry_points.txt"):
            (record / name).write_text(own.read_text(name) or "")
        for package in ("enginefleet", "enginefleet_engine"):
            spec = util.find_spec(package)
            assert spec and spec.origin
            (self._site / package).symlink_to(Path(spec.origin).parent)
