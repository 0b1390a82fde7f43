"""What the commands say when the kubeconfig, or the cluster behind it, is not what they need."""

import asyncio
import json

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server
from typer.testing import CliRunner

from enginefleet.cli import app


def error_of(kubeconfig, *words):
    result = CliRunner().invoke(app, ["status", "--kubeconfig", str(kubeconfig), *words])
    assert (result.exit_code, type(result.exception)) == (1, SystemExit)
    return result.output


@pytest.mark.parametrize("content", [b"a: [", b"hello", b"- 1", b"\xff\xfe\xfd", b"", b"contexts: 3", None])
def test_a_file_that_is_no_kubeconfig_is_named(content, tmp_path):
    path = tmp_path / "config"
    path.mkdir() if content is None else path.write_bytes(content)
    message = error_of(path)
    assert "cannot load a kubeconfig" in message
    assert str(path) in message


@pytest.mark.parametrize("words", [[], ["policy"], ["-A"]])
async def test_a_cluster_without_the_crds_is_told_from_one_without_fleets(words, tmp_path):
    async with Server(web.Application()) as server:
        config = {
            "current-context": "a",
            "contexts": [{"name": "a", "context": {"cluster": "a"}}],
            "clusters": [{"name": "a", "cluster": {"server": str(server.make_url(""))}}],
        }
        (path := tmp_path / "config").write_text(json.dumps(config))
        assert "lacks enginefleet's CRDs" in await asyncio.to_thread(error_of, path, *words)
