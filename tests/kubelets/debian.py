"""Debian 12's packages, unpacked into a folder. Nothing is installed on the host."""

import subprocess
import tempfile
from pathlib import Path

from enginefleet.local.downloads import installing

_KEYRING = "[signed-by=/usr/share/keyrings/debian-archive-keyring.gpg]"
_SOURCES = f"""
deb {_KEYRING} http://deb.debian.org/debian bookworm main
deb {_KEYRING} http://deb.debian.org/debian-security bookworm-security main
"""


def unpack(folder, packages, *, whole):
    """With all that they depend on if `whole`, or else with what this machine lacks."""
    with installing(folder, " ".join(packages)) as needed, tempfile.TemporaryDirectory() as scratch:
        if not needed:
            return folder
        work = Path(scratch)
        (work / "sources.list").write_text(_SOURCES)
        for name in ("lists", "archives"):
            (work / name / "partial").mkdir(parents=True)
        options = {
            "Dir::Etc::SourceList": work / "sources.list",
            "Dir::Etc::SourceParts": "-",
            "Dir::State::Lists": work / "lists",
            "Dir::Cache": work,
            "APT::Sandbox::User": "root",
            "Debug::NoLocking": "true",
        } | ({"Dir::State::Status": "/dev/null"} if whole else {})
        apt = ["apt-get", "-qq", *(f"-o{key}={value}" for key, value in options.items())]
        subprocess.run([*apt, "update"], check=True)
        subprocess.run(
            [*apt, "install", "--download-only", "--reinstall", "--no-install-recommends", *packages],
            check=True,
        )
        for name in ("bin", "sbin", "lib", "lib64"):
            (folder / "usr" / name).mkdir(parents=True)
            (folder / name).symlink_to(f"usr/{name}")
        for package in work.glob("archives/*.deb"):
            files = subprocess.check_output(["dpkg-deb", "--fsys-tarfile", package])
            subprocess.run(["tar", "-x", "--keep-directory-symlink", "-C", folder], input=files, check=True)
    return folder
