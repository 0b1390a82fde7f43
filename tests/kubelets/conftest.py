import os
from pathlib import Path

import pytest

from tests.kubelets import images
from tests.kubelets.airgap import Site


@pytest.fixture(scope="package")
def site():
    """With our images in its registry, under the tag 1."""
    if os.geteuid():
        pytest.skip("real kubelets need root")
    system = Path("/etc/os-release").read_text()
    if not ("bookworm" in system and Path("/sys/fs/cgroup/memory").is_dir()):
        pytest.fail("real kubelets are set up only for Debian 12 with cgroups v1", pytrace=False)
    with Site.enclosed() as site:
        try:
            images.build_bases(site)
            site.start_registry()
            images.build_and_push(site, "1")
            site.start_kubernetes()
        except BaseException:
            print(site.logs())
            raise
        yield site
