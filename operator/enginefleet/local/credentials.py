"""The cluster's certificates and kubeconfig files. Other users of the machine get no access without them."""

import json
import ssl
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from ipaddress import IPv4Address
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

_AUTHORITY = x509.Name.from_rfc4514_string("CN=enginefleet-local")
_SIGNS_CERTIFICATES = x509.KeyUsage(
    digital_signature=False,
    content_commitment=False,
    key_encipherment=False,
    data_encipherment=False,
    key_agreement=False,
    key_cert_sign=True,
    crl_sign=False,
    encipher_only=False,
    decipher_only=False,
)


@dataclass(frozen=True)
class Credentials:
    """One certificate serves every component, as a server and as an administrator."""

    folder: Path
    server: str

    @property
    def authority(self) -> Path:
        return self.folder / "ca.crt"

    @property
    def certificate(self) -> Path:
        return self.folder / "admin.crt"

    @property
    def key(self) -> Path:
        return self.folder / "admin.key"

    @property
    def token_key(self) -> Path:
        return self.folder / "tokens.key"

    def create(self, *addresses: str) -> None:
        signer, key = ec.generate_private_key(ec.SECP256R1()), self._new_key(self.key)
        self._new_key(self.token_key)
        authority = (
            _template(_AUTHORITY, signer)
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .add_extension(_SIGNS_CERTIFICATES, critical=True)
        )
        admin = (
            _template(x509.Name.from_rfc4514_string("CN=admin,O=system:masters"), key)
            .add_extension(
                x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), critical=False
            )
            .add_extension(
                x509.SubjectAlternativeName(
                    [x509.IPAddress(IPv4Address(each)) for each in {*addresses, "127.0.0.1"}]
                ),
                critical=False,
            )
        )
        for path, builder in ((self.authority, authority), (self.certificate, admin)):
            path.write_bytes(builder.sign(signer, hashes.SHA256()).public_bytes(serialization.Encoding.PEM))

    def write_kubeconfig(self, path: Path, *, namespace: str = "default", token: str | None = None) -> None:
        admin = {"client-certificate": str(self.certificate), "client-key": str(self.key)}
        name = "enginefleet-local"
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [
                {
                    "name": name,
                    "cluster": {"server": self.server, "certificate-authority": str(self.authority)},
                }
            ],
            "users": [{"name": name, "user": {"token": token} if token else admin}],
            "contexts": [{"name": name, "context": {"cluster": name, "user": name, "namespace": namespace}}],
            "current-context": name,
        }
        path.write_text(json.dumps(config, indent=2))

    def server_context(self) -> ssl.SSLContext:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=self.authority)
        context.verify_mode = ssl.CERT_REQUIRED
        context.load_cert_chain(self.certificate, self.key)
        return context

    @staticmethod
    def _new_key(path: Path) -> ec.EllipticCurvePrivateKey:
        key = ec.generate_private_key(ec.SECP256R1())
        form = serialization.PrivateFormat.TraditionalOpenSSL
        path.write_bytes(key.private_bytes(serialization.Encoding.PEM, form, serialization.NoEncryption()))
        return key


def _template(subject: x509.Name, key: ec.EllipticCurvePrivateKey) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    return x509.CertificateBuilder(
        issuer_name=_AUTHORITY,
        subject_name=subject,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - timedelta(days=1),
        not_valid_after=now + timedelta(days=365),
    ).add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
