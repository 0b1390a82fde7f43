"""Reading objects over HTTPS. Tests poll, and a kubectl for each look would take half of the machine."""

import json
import ssl
from contextlib import closing
from http.client import HTTPSConnection
from urllib.parse import quote

from yarl import URL

_DISCOVERY = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList"


class RefusedError(Exception):
    pass


class Reader:
    def __init__(self, home):
        self._server = URL(json.loads(home.kubeconfig.read_text())["clusters"][0]["cluster"]["server"])
        self._context = ssl.create_default_context(cafile=home.state / "ca.crt")
        self._context.load_cert_chain(home.state / "admin.crt", home.state / "admin.key")
        self._kinds = {}

    def get(self, namespace, kind, name):
        return self._read(f"{self._path(namespace, kind)}/{name}")

    def list(self, namespace, kind, selector=""):
        if (found := self._read(f"{self._path(namespace, kind)}?labelSelector={quote(selector)}")) is None:
            raise RefusedError(f"the server has no {kind}")
        own = {"apiVersion": found["apiVersion"], "kind": found["kind"].removesuffix("List")}
        return [own | item for item in found["items"]]

    def _path(self, namespace, kind):
        """By any name that kubectl knows the kind by."""
        kind = kind.lower()
        for root in () if kind in self._kinds else ("/api", "/apis"):
            for group in self._read(root, _DISCOVERY)["items"]:
                version = group["versions"][0]
                base = "/".join(filter(None, [root, group["metadata"].get("name"), version["version"]]))
                for each in version.get("resources", ()):
                    for name in (each["resource"], each["singularResource"], *each.get("shortNames", ())):
                        self._kinds.setdefault(name, (base, each["resource"], each["scope"] == "Namespaced"))
        if kind not in self._kinds:
            raise RefusedError(f"the server has no {kind}")
        base, plural, is_namespaced = self._kinds[kind]
        return f"{base}/namespaces/{namespace}/{plural}" if is_namespaced else f"{base}/{plural}"

    def _read(self, path, accept="application/json"):
        def without_managers(fields):
            fields.pop("managedFields", None)
            return fields

        server = self._server
        with closing(HTTPSConnection(server.host, server.port, context=self._context, timeout=60)) as link:
            link.request("GET", path, headers={"Accept": accept})
            reply = link.getresponse()
            if reply.status not in (200, 404):
                raise RefusedError(reply.read().decode())
            return json.load(reply, object_hook=without_managers) if reply.status == 200 else None
