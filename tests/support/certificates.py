"""A private certificate authority."""

import socket
import ssl
from datetime import UTC, datetime, timedelta
from http.client import HTTPConnection

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

PEM = serialization.Encoding.PEM


class Authority:
    def __init__(self):
        self._key = ec.generate_private_key(ec.SECP256R1())
        self.certificate = self._sign("tests", self._key, x509.BasicConstraints(ca=True, path_length=0))

    def secret(self, name, host):
        key = ec.generate_private_key(ec.SECP256R1())
        private = key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        own = self._sign("gateway", key, x509.SubjectAlternativeName([x509.DNSName(host)]))
        files = {"ca.crt": self.certificate, "tls.crt": own, "tls.key": private.decode()}
        return {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": files}

    def get(self, address, host, path, token):
        """The status, from a server that has proved to be `host`."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_verify_locations(cadata=self.certificate)
        connection = HTTPConnection(*address)
        with context.wrap_socket(
            socket.create_connection(address, 60), server_hostname=host
        ) as connection.sock:
            connection.request("GET", path, headers={"Authorization": f"Bearer {token}"})
            with connection.getresponse() as response:
                return response.status

    def _sign(self, subject, key, extension):
        now, day = datetime.now(UTC), timedelta(days=1)
        issuer, name = (x509.Name.from_rfc4514_string(f"CN={each}") for each in ("tests", subject))
        builder = x509.CertificateBuilder(
            issuer, name, key.public_key(), x509.random_serial_number(), now - day, now + day
        )
        return (
            builder.add_extension(extension, critical=False)
            .sign(self._key, hashes.SHA256())
            .public_bytes(PEM)
            .decode()
        )
