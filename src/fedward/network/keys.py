"""A member's Ed25519 key. The roster pins its self-signed certificate, so there is no certificate authority."""

import json
import os
import re
import ssl
from base64 import b64decode, b64encode
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from fedward.core.errors import FedwardError
from fedward.core.files import read_text

_MAX_KEY_BYTES = 2**14
# A key is valid while the roster lists it. An expiry date would only let a wrong clock partition the group.
_VALIDITY = datetime(2000, 1, 1, tzinfo=UTC), datetime(9999, 12, 31, tzinfo=UTC)
_PARSE_ERRORS = (ValueError, TypeError, InvalidSignature, UnsupportedAlgorithm, x509.InvalidVersion)


@dataclass(frozen=True)
class Certificate:
    """A member's name and public key."""

    name: str
    der: bytes = field(repr=False)
    public_key: bytes = field(repr=False)

    @classmethod
    def from_x509(cls, certificate: x509.Certificate) -> Self:
        certificate.verify_directly_issued_by(certificate)
        key, (name,) = certificate.public_key(), certificate.subject
        if not isinstance(key, Ed25519PublicKey) or name.oid != x509.NameOID.COMMON_NAME:
            raise ValueError("expected an Ed25519 certificate with a common name")
        return cls(str(name.value), certificate.public_bytes(serialization.Encoding.DER), key.public_bytes_raw())

    @classmethod
    def parse(cls, text: Any) -> Self:
        """Parse base64 with any line wrapping, with or without the PEM header and footer."""
        try:
            der = b64decode(re.sub(r"-----(BEGIN|END) CERTIFICATE-----|\s", "", str(text)), validate=True)
            return cls.from_x509(x509.load_der_x509_certificate(der))
        except _PARSE_ERRORS:
            raise FedwardError("it is corrupt, or not from `fedward peer keygen`; copy it again") from None

    def __str__(self) -> str:
        return b64encode(self.der).decode()

    def verify_signature(self, group: str, round: int, digest: str, signature: bytes) -> bool:
        statement = _encode_statement(group, self.name, round, digest)
        try:
            Ed25519PublicKey.from_public_bytes(self.public_key).verify(signature, statement)
        except InvalidSignature:
            return False
        return True


@dataclass(frozen=True)
class PrivateKey:
    """The contents of a member's key file."""

    path: Path
    certificate: Certificate
    signer: Ed25519PrivateKey = field(repr=False)

    def sign_model(self, group: str, round: int, digest: str) -> bytes:
        """Sign the statement that the model with `digest` is this member's only model in `round`."""
        return self.signer.sign(_encode_statement(group, self.certificate.name, round, digest))

    def create_tls_context(self, trusted: Iterable[Certificate], *, server: bool) -> ssl.SSLContext:
        """Return a mutual TLS 1.3 context that presents this key and accepts only the certificates in `trusted`."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.check_hostname = False  # the certificate identifies a member, whatever its host name
        context.verify_mode = ssl.CERT_REQUIRED
        context.load_cert_chain(self.path)
        context.load_verify_locations(cadata=b"".join(certificate.der for certificate in trusted))
        return context


def generate_key(name: str) -> tuple[bytes, Certificate]:
    """Return the PEM contents of a new key file, and its certificate."""
    key, pem = Ed25519PrivateKey.generate(), serialization.Encoding.PEM
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    builder = x509.CertificateBuilder(subject, subject, key.public_key(), x509.random_serial_number(), *_VALIDITY)
    certificate = builder.add_extension(x509.BasicConstraints(False, None), critical=True).sign(key, None)
    key_pem = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return key_pem + certificate.public_bytes(pem), Certificate.from_x509(certificate)


def read_key(path: str | Path) -> PrivateKey:
    path = Path(path).expanduser().absolute()
    pem = read_text(path, _MAX_KEY_BYTES).encode()
    try:
        key = serialization.load_pem_private_key(pem, None)
        certificate = Certificate.from_x509(x509.load_pem_x509_certificate(pem))
        if not isinstance(key, Ed25519PrivateKey) or key.public_key().public_bytes_raw() != certificate.public_key:
            raise ValueError("the certificate does not match the private key")
    except _PARSE_ERRORS:
        raise FedwardError(f"{path} is corrupt, or not a .key file from `fedward peer keygen` or `init`") from None
    if os.name == "posix" and path.stat().st_mode & 0o077:
        raise FedwardError(f"other users have access to the private key {path}; run: chmod 600 {path}")
    return PrivateKey(path, certificate, key)


def _encode_statement(group: str, name: str, round: int, digest: str) -> bytes:
    # The first item separates this signature's domain from that of the TLS handshake, which uses the same key.
    return json.dumps(["fedward seal", group, name, round, digest]).encode()
