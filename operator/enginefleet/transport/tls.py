"""Serving TLS from a mounted Secret, which the kubelet updates in place when the certificate is renewed."""

import logging
import ssl
from pathlib import Path

log = logging.getLogger(__name__)


def server_context(folder: Path) -> ssl.SSLContext:
    """Each new connection gets the newest certificate. A renewal that cannot be loaded leaves the last."""
    certificate, key = folder / "tls.crt", folder / "tls.key"

    def load() -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificate, key, password="")
        return context

    read = certificate.read_bytes(), key.read_bytes()
    first = newest = load()

    def choose(connection: ssl.SSLObject, *_: object) -> None:
        nonlocal newest, read
        try:
            if (present := (certificate.read_bytes(), key.read_bytes())) != read:
                read = present
                newest = load()
        except OSError as error:
            log.error("keeping the last certificate, since the new one cannot be loaded: %s", error)
        connection.context = newest

    first.sni_callback = choose  # OpenSSL calls it even for a client that names no server.
    return first
