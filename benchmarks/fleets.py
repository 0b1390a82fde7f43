"""A fleet of real engines to measure."""

import asyncio
import tempfile
from contextlib import contextmanager
from pathlib import Path

from enginefleet import Fleet
from enginefleet.local import cluster as local
from enginefleet.local.downloads import install_control_plane, install_engine
from enginefleet.local.home import Home
from tests.support.cluster import Cluster, resource


@contextmanager
def running_fleet(engine, folder, replicas, method="delta", dtype="bfloat16"):
    with tempfile.TemporaryDirectory(prefix="enginefleet-bench-") as state:
        home = Home(Path(state) / "cluster", Home.default().cache)
        local.up(home)
        try:
            cluster = Cluster(home, "default")
            model = {"source": f"file://{folder}", "dtype": dtype, "maxModelLen": 2048}
            spec = {
                "model": model,
                "engine": {"type": engine},
                "bundle": {"device": "cpu"},
                "sync": {"method": method, "verifySeconds": 86400},
            }
            cluster.apply(resource("EngineFleet", "policy", replicas=replicas, **spec))
            cluster.wait("fleet", "policy", "Ready", seconds=900)
            address = cluster.get("service", "policy-gateway")["spec"]
            url = f"http://{address['clusterIP']}:{address['ports'][0]['port']}"
            with Fleet(url, token=cluster.token("admin")) as fleet:
                yield cluster, fleet
        finally:
            local.down(home)


def download(engine):
    """All that a fleet needs, before the benchmark leaves the network. Returns the model's folder."""
    from benchmarks.training import model_folder

    asyncio.run(install_control_plane(Home.default()))
    install_engine(Home.default(), engine)
    return model_folder()
