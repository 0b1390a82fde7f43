"""A double of the XML protocol that S3 and Google Cloud Storage share, for what a real server will not do.

It also stands in for both clouds' metadata services.
"""

import hashlib
import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit
from xml.sax.saxutils import escape

_METADATA = {
    "/latest/api/token": "session",
    "/latest/meta-data/iam/security-credentials/": "role",
    "/latest/meta-data/iam/security-credentials/role": json.dumps(
        {"AccessKeyId": "NODE", "SecretAccessKey": "s", "Token": "t", "Expiration": "2999-01-01T00:00:00Z"}
    ),
    "/computeMetadata/v1/instance/service-accounts/default/token": json.dumps(
        {"access_token": "NODE", "expires_in": 3600}
    ),
}


class Read(NamedTuple):
    name: str
    start: int


class Bucket(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"127.0.0.1:{self.server_port}"
        self.objects, self.tags = {}, {}
        self.reads, self.headers, self.metadata_requests = [], [], []
        self.metadata = dict(_METADATA)
        self.honours_conditions = True
        self.on_read = lambda read: None
        """May return a status and a body to answer with."""

    @classmethod
    @contextmanager
    def running(cls):
        with cls() as bucket:
            threading.Thread(target=bucket.serve_forever, args=(0.01,), daemon=True).start()
            try:
                yield bucket
            finally:
                bucket.shutdown()

    def upload(self, folder):
        self.objects |= {path.name: path.read_bytes() for path in folder.iterdir()}

    def tag(self, name):
        return f'"{self.tags.get(name) or hashlib.md5(self.objects[name]).hexdigest()}"'


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        bucket, url = self.server, urlsplit(self.path)
        if url.path in _METADATA:
            bucket.metadata_requests.append(url.path)
            return self._reply(200 if url.path in bucket.metadata else 404, bucket.metadata.get(url.path, ""))
        bucket.headers.append(self.headers)
        if prefix := parse_qs(url.query).get("prefix"):
            contents = "".join(
                f"<Contents><Key>{escape(prefix[0] + name)}</Key><Size>{len(content)}</Size>"
                f"<LastModified>2020-01-01T00:00:00Z</LastModified><ETag>{bucket.tag(name)}</ETag></Contents>"
                for name, content in bucket.objects.items()
            )
            return self._reply(200, f"<ListBucketResult>{contents}</ListBucketResult>")
        if "Range" not in self.headers:
            return self._reply(404, "")
        name = unquote(url.path).rpartition("/")[2]
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        bucket.reads.append(read := Read(name, first))
        if answer := bucket.on_read(read):
            return self._reply(*answer)
        if name not in bucket.objects:
            return self._reply(404, "<Error><Code>NoSuchKey</Code></Error>")
        content, tag = bucket.objects[name], bucket.tag(name)
        if bucket.honours_conditions and self.headers["If-Match"] != tag:
            return self._reply(412, "<Error><Code>PreconditionFailed</Code></Error>")
        headers = {
            "ETag": tag,
            "Last-Modified": "Wed, 01 Jan 2020 00:00:00 GMT",
            "Content-Range": f"bytes {first}-{last}/{len(content)}",
        }
        return self._reply(206, content[first : last + 1], headers)

    do_PUT = do_GET  # noqa: N815 (the base class's spelling)

    def _reply(self, status, body, headers=None):
        body = body.encode() if isinstance(body, str) else body
        with suppress(ConnectionError):  # Tests kill their clients.
            self.send_response(status)
            for name, value in ((headers or {}) | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *_):
        pass
