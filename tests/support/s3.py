"""A real S3 server: SeaweedFS on the loopback address, with keys, and TLS from a private CA.

Its master takes no second object until it is 15 s old, so the first upload waits.
"""

import asyncio
import json
import secrets
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

from obstore.exceptions import BaseError
from obstore.store import S3Store

from enginefleet.local.credentials import Credentials
from enginefleet.local.downloads import install_from_conda_forge
from enginefleet.local.home import Home
from enginefleet.local.processes import Processes
from enginefleet.transport.ports import free_ports
from tests.support.cluster import eventually

SEAWEEDFS = ("seaweedfs=4.18",)
BUCKET = "runs"

_HOST = "127.0.0.1"
_PORTS = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]


class S3:
    def __init__(self, secret):
        self.secret = secret
        """What a fleet's Secret must hold."""
        self.store = S3Store(
            BUCKET,
            access_key_id=secret["AWS_ACCESS_KEY_ID"],
            secret_access_key=secret["AWS_SECRET_ACCESS_KEY"],
            aws_endpoint_url_s3=secret["AWS_ENDPOINT_URL"],
            client_options={"root_certificate": secret["ca.crt"]},
            retry_config={"max_retries": 5},  # It answers 500 while it makes a new volume.
        )

    def upload(self, folder, prefix=None):
        """Returns the source. Files over 5 MiB go up in parts, as with Amazon's tools."""
        prefix = prefix or secrets.token_hex(4)
        for path in folder.iterdir():
            self.store.put(f"{prefix}/{path.name}", path)
        return f"s3://{BUCKET}/{prefix}"

    def _takes_objects(self):
        with suppress(BaseError, FileNotFoundError):
            return self.store.put("probe", b"x")  # An administrator's first object makes the bucket.

    @classmethod
    @contextmanager
    def running(cls):
        home = Home.default()
        asyncio.run(install_from_conda_forge(home, home.cache / "seaweedfs", SEAWEEDFS))
        with tempfile.TemporaryDirectory(prefix="enginefleet-s3-") as name:
            folder, ports = Path(name), dict(zip(_PORTS, free_ports(_HOST, len(_PORTS)), strict=True))
            tls, processes = Credentials(folder, ""), Processes(folder)
            tls.create(_HOST)
            key = {"accessKey": secrets.token_hex(10).upper(), "secretKey": secrets.token_urlsafe(30)}
            identity = {"name": "tests", "credentials": [key], "actions": ["Admin", "Read", "List", "Write"]}
            (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
            options = ports | {
                "dir": folder,
                "ip": _HOST,
                "ip.bind": _HOST,
                "master.telemetry": "false",
                "master.peers": "none",
                "master.volumeSizeLimitMB": 1024,
                "volume.max": 32,
                "volume.minFreeSpace": 0,
                "filer.localSocket": folder / "filer.sock",
                "s3": "true",
                "s3.config": folder / "s3.json",
                "s3.cert.file": tls.certificate,
                "s3.key.file": tls.key,
                "s3.localSocket": folder / "s3.sock",
                "s3.port.iceberg": 0,
            }
            flags = [f"-{option}={value}" for option, value in options.items()]
            command = [home.cache / "seaweedfs" / "bin" / "weed", f"-logdir={folder}", "server", *flags]
            s3 = cls(
                {
                    "AWS_ACCESS_KEY_ID": key["accessKey"],
                    "AWS_SECRET_ACCESS_KEY": key["secretKey"],
                    "AWS_ENDPOINT_URL": f"https://{_HOST}:{ports['s3.port']}",
                    "ca.crt": tls.authority.read_text(),
                }
            )
            try:
                server = processes.start(command, folder / "log", env={"HOME": name}, cwd=folder)
                eventually(lambda: server.poll() is not None or s3._takes_objects(), 90, "SeaweedFS starts")
                assert server.poll() is None, (folder / "log").read_text()
                yield s3
            finally:
                processes.end_all()
                for port in ports.values():  # It has no option for where these go.
                    for path in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                        path.unlink()
