"""Keys, certificates and their files."""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote, unquote

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.types import PublicKeyTypes

from mpfl.errors import InputError
from mpfl.files import atomic_write

Key = ec.EllipticCurvePrivateKey
T = TypeVar("T")

COORDINATOR_NAME = "coordinator.mpfl.invalid"
"""A federation's authority signs one server only, so players check this name, and the coordinator can change hosts."""

_PLAYER_URI = "urn:mpfl:player:"
_LARGEST_FILE = 1 << 16
_CLOCK_SKEW = timedelta(hours=1)


def new_key() -> Key:
    return ec.generate_private_key(ec.SECP256R1())


def titled(title: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, title)])


def player_identity(name: str) -> x509.SubjectAlternativeName:
    """A common name holds 64 bytes at most, and TLS libraries may take it for a host's, so a player's is a URI."""
    return x509.SubjectAlternativeName([x509.UniformResourceIdentifier(_PLAYER_URI + quote(name, safe=""))])


def player_of(signed: x509.Certificate | x509.CertificateSigningRequest) -> str | None:
    """The name of the player that a certificate or a request is for."""
    for extension in signed.extensions:
        if isinstance(extension.value, x509.SubjectAlternativeName):
            for uri in extension.value.get_values_for_type(x509.UniformResourceIdentifier):
                if uri.startswith(_PLAYER_URI):
                    return unquote(uri.removeprefix(_PLAYER_URI))
    return None


def issue(
    subject: x509.Name,
    public_key: ec.EllipticCurvePublicKey,
    issuer: x509.Name,
    signer: Key,
    expires: datetime,
    *extensions: x509.ExtensionType,
) -> x509.Certificate:
    begins = min(datetime.now(UTC), expires) - _CLOCK_SKEW
    builder = x509.CertificateBuilder(issuer, subject, public_key, x509.random_serial_number(), begins, expires)
    for extension in extensions:
        builder = builder.add_extension(extension, critical=isinstance(extension, x509.BasicConstraints))
    return builder.sign(signer, hashes.SHA256())


def fingerprint(public_key: PublicKeyTypes) -> str:
    """128 bits of a key's SHA-256, to be read out over the telephone."""
    octets = public_key.public_bytes(serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo)
    return hashlib.sha256(octets).digest()[:16].hex("-", 2)


def expired(certificate: x509.Certificate) -> bool:
    return certificate.not_valid_after_utc < datetime.now(UTC)


def require_begun(certificate: x509.Certificate, what: str) -> None:
    """TLS would only say that the certificate is bad."""
    if (now := datetime.now(UTC)) < certificate.not_valid_before_utc:
        signed = certificate.not_valid_before_utc + _CLOCK_SKEW
        raise InputError(
            f"a clock is wrong: this machine's reads {moment(now)}, but {what} was signed at {moment(signed)}. Set it "
            "right, or if the signer's clock was ahead, set that right and sign again"
        )


def expiry(certificate: x509.Certificate) -> str:
    return f"expired on {moment(certificate.not_valid_after_utc)}, if this machine's clock is right at {moment()}"


def moment(time: datetime | None = None) -> str:
    return f"{time or datetime.now(UTC):%Y-%m-%d %H:%M} UTC"


def pem(*items: Key | x509.Certificate | x509.CertificateSigningRequest) -> bytes:
    encoding, unencrypted = serialization.Encoding.PEM, serialization.NoEncryption()
    return b"".join(
        item.private_bytes(encoding, serialization.PrivateFormat.PKCS8, unencrypted)
        if isinstance(item, Key)
        else item.public_bytes(encoding)
        for item in items
    )


def write(path: Path, content: bytes, *, private: bool = False) -> None:
    with atomic_write(path, private=private) as file:
        file.write(content)


def require_replaceable(path: Path, is_earlier: Callable[[bytes], bool], what: str) -> None:
    """Refuse to write to `path` if it holds anything but an earlier version of `what`."""
    with suppress(InputError):
        if not os.path.lexists(path) or read(path, is_earlier, what):
            return
    raise InputError(f"{path} exists and is not {what}, so it is not replaced. Choose another name, or move it away")


def read(path: Path, parse: Callable[[bytes], T], what: str, *, private: bool = False) -> T:
    """Parse a small file. A `private` one is refused if other users can reach it."""
    if not path.is_file():
        raise InputError(f"there is no {what} at {path}")
    status = path.stat()
    if private and os.name == "posix" and status.st_mode & 0o077:
        raise InputError(f"{path} is open to other users. Make it private with: chmod 600 {path}")
    try:
        if status.st_size > _LARGEST_FILE:
            raise ValueError
        return parse(path.read_bytes())
    except (ValueError, TypeError, UnsupportedAlgorithm):
        raise InputError(f"{path} is not a {what}") from None


def read_key(path: Path) -> Key:
    def parse(content: bytes) -> Key:
        if not isinstance(key := serialization.load_pem_private_key(content, None), Key):
            raise ValueError
        return key

    return read(path, parse, "private key", private=True)


def read_certificate(path: Path) -> x509.Certificate:
    return read(path, x509.load_pem_x509_certificate, "certificate")
