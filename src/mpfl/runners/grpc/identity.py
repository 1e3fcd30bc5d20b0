"""A player's credentials. Its key and its secret never leave its folder."""

import hmac
import os
import secrets
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes

from mpfl.errors import InputError
from mpfl.runners.grpc import certificates
from mpfl.runners.grpc.certificates import fingerprint, pem


def request_certificate(name: str, folder: str | os.PathLike[str]) -> str:
    """Write `player.csr`, for the coordinator to sign. A key that `folder` holds already is kept, as for a renewal.

    Returns the key's fingerprint.
    """
    folder = Path(folder)
    if not name:
        raise InputError("a player needs a name")
    certificates.require_replaceable(folder / "player.csr", _is_request, "an earlier request")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not (folder / "player.key").exists():
        certificates.write(folder / "player.key", pem(certificates.new_key()), private=True)
    if not (folder / "player.secret").exists():
        certificates.write(folder / "player.secret", secrets.token_hex(32).encode(), private=True)
    key = certificates.read_key(folder / "player.key")
    builder = x509.CertificateSigningRequestBuilder(certificates.titled("mpfl player"))
    request = builder.add_extension(certificates.player_identity(name), critical=False).sign(key, hashes.SHA256())
    certificates.write(folder / "player.csr", pem(request))
    return fingerprint(key.public_key())


def _is_request(content: bytes) -> bool:
    return b"PRIVATE KEY" not in content and certificates.player_of(x509.load_pem_x509_csr(content)) is not None


class Identity:
    """The credentials in a player's folder, checked here since a failed TLS handshake does not say what was wrong."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = folder = Path(folder)
        path = folder / "player.crt"
        if not (folder / "player.key").exists():
            raise InputError(f"{folder} holds no player's key. Make one with `mpfl credentials request NAME`")
        if not path.exists():
            raise InputError(f"there is no {path}. Have the coordinator sign player.csr, and save its answer there")
        self.key = certificates.read_key(folder / "player.key")
        self.secret = certificates.read(folder / "player.secret", bytes, "secret", private=True)
        chain = certificates.read(path, x509.load_pem_x509_certificates, "certificate")
        name = certificates.player_of(chain[0])
        if len(chain) != 2 or name is None:
            raise InputError(f"{path} is not a file from `mpfl credentials sign`")
        self.name, (self.certificate, self.authority) = name, chain
        if self.certificate.public_key() != self.key.public_key():
            raise InputError(f"{path} is the certificate of {name!r}, for another key than the one in {folder}")
        for certificate, what in ((self.authority, "the federation's authority"), (self.certificate, str(path))):
            certificates.require_begun(certificate, what)
        if certificates.expired(self.certificate):
            raise InputError(
                f"{path} {certificates.expiry(self.certificate)}. Have the coordinator sign player.csr again"
            )

    def private_seed(self, public_seed: int) -> int:
        """The seed of this player's sampling: the same after a restart, and unknown to everyone else."""
        return int.from_bytes(hmac.digest(self.secret, b"seed %d" % public_seed, "sha256")[:8])
