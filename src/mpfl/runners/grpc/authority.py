"""The coordinator's credentials: a certificate authority, and the list of the players that it admits."""

import hashlib
import logging
import os
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID

from mpfl.errors import InputError
from mpfl.runners.grpc import certificates
from mpfl.runners.grpc.certificates import COORDINATOR_NAME, fingerprint, issue, pem, player_of, titled
from mpfl.runners.grpc.settings import DEFAULT_DAYS

_AUTHORITY_DAYS = 3650
_END_ENTITY = x509.BasicConstraints(ca=False, path_length=None)

_log = logging.getLogger(__name__)


class Admission(NamedTuple):
    """A player whose request has been signed."""

    name: str
    fingerprint: str
    """Of the player's key."""
    expires: datetime


class Authority:
    """A folder with the federation's authority. It stays with the coordinator."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder)
        if not (self.folder / "authority.crt").exists():
            raise InputError(
                f"{self.folder} holds no authority. The coordinator makes one with `mpfl credentials init`"
            )
        self.certificate = certificates.read_certificate(self.folder / "authority.crt")

    @staticmethod
    def create(folder: str | os.PathLike[str]) -> "Authority":
        """Make an authority, valid for ten years, and the coordinator's own key and certificate."""
        folder = Path(folder)
        if (folder / "authority.crt").exists():
            raise InputError(f"{folder} holds an authority already. A new one would lock out all its players")
        for path in (folder / "authority.key", folder / "coordinator.key", folder / "coordinator.crt"):
            if os.path.lexists(path):
                raise InputError(f"{path} exists, and is not replaced. Choose another folder, or move it away")
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        (folder / "admitted").mkdir(exist_ok=True)
        key, own_key = certificates.new_key(), certificates.new_key()
        name = titled(f"mpfl federation {fingerprint(key.public_key())}")
        expires = datetime.now(UTC) + timedelta(_AUTHORITY_DAYS)
        root = issue(name, key.public_key(), name, key, expires, x509.BasicConstraints(ca=True, path_length=0))
        host = x509.SubjectAlternativeName([x509.DNSName(COORDINATOR_NAME)])
        usage = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])
        own = issue(titled("mpfl coordinator"), own_key.public_key(), name, key, expires, _END_ENTITY, host, usage)
        certificates.write(folder / "authority.key", pem(key), private=True)
        certificates.write(folder / "coordinator.key", pem(own_key), private=True)
        certificates.write(folder / "coordinator.crt", pem(own))
        certificates.write(folder / "authority.crt", pem(root))  # last, since it marks the folder as complete
        return Authority(folder)

    @property
    def fingerprint(self) -> str:
        """What players see on joining this federation."""
        return fingerprint(self.certificate.public_key())

    def sign(
        self,
        name: str,
        request: str | os.PathLike[str],
        out: str | os.PathLike[str],
        *,
        days: float = DEFAULT_DAYS,
        replace: bool = False,
    ) -> Admission:
        """Admit the player `name`, and write to `out` the file that it is to keep as `player.crt`.

        Its earlier certificate is no longer accepted. If that was for another key, this needs `replace`.
        """
        asked = certificates.read(Path(request), x509.load_pem_x509_csr, "certificate request")
        key = asked.public_key()
        if not (asked.is_signature_valid and isinstance(key, ec.EllipticCurvePublicKey)):
            raise InputError(f"{request} is not a request from `mpfl credentials request`, or has been altered")
        if player_of(asked) != name:
            raise InputError(f"{request} asks to speak as {player_of(asked)!r}, and not as {name!r}")
        if not 0 < days <= _AUTHORITY_DAYS:
            raise InputError(f"a certificate lasts more than 0 and at most {_AUTHORITY_DAYS:,} days, not {days}")
        if not replace and (earlier := self._admitted(name)) and earlier.public_key() != key:
            raise InputError(f"{name!r} is admitted already, with another key. To lock that one out, use --replace")
        if Path(out).resolve().parent == self.folder.resolve() and Path(out).stem in ("authority", "coordinator"):
            raise InputError(f"{out} is one of the authority's own files")
        certificates.require_replaceable(Path(out), partial(_is_answer, name), f"an earlier certificate of {name!r}")

        expires = min(datetime.now(UTC) + timedelta(days), self.certificate.not_valid_after_utc)
        usage = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH])
        signer, identity = certificates.read_key(self.folder / "authority.key"), certificates.player_identity(name)
        signed = issue(
            titled("mpfl player"), key, self.certificate.subject, signer, expires, _END_ENTITY, identity, usage
        )
        certificates.write(Path(out), pem(signed, self.certificate))
        certificates.write(self._entry(name), pem(signed))
        return _admission(signed)

    def remove(self, name: str) -> None:
        """Refuse the player's certificate from now on, in a run that is under way too."""
        if not self._entry(name).exists():
            raise InputError(f"{self.folder} admits no player {name!r}")
        self._entry(name).unlink()

    def players(self) -> list[Admission]:
        """Those admitted, by name."""
        return sorted(_admission(certificates.read_certificate(path)) for path in self.folder.glob("admitted/*.crt"))

    def require_right_clock(self) -> None:
        """Raise `InputError` if this machine's clock would turn away the certificates that the authority signed."""
        certificates.require_begun(self.certificate, "the federation's authority")
        if certificates.expired(self.certificate):
            raise InputError(f"the federation's authority {certificates.expiry(self.certificate)}")
        for certificate in map(certificates.read_certificate, self.folder.glob("admitted/*.crt")):
            what = f"the certificate of {player_of(certificate)!r}"
            certificates.require_begun(certificate, what)
            if certificates.expired(certificate):
                _log.warning("%s %s", what, certificates.expiry(certificate))

    def objection(self, certificate: x509.Certificate) -> str | None:
        """Why a certificate that this authority signed is no longer good, if it is not."""
        name = player_of(certificate)
        current = None if name is None else self._admitted(name)
        if current is None:
            return "it has been removed from the federation"
        if current != certificate:
            return "its certificate has been replaced by a newer one"
        return "its certificate has expired" if certificates.expired(certificate) else None

    def _admitted(self, name: str) -> x509.Certificate | None:
        try:
            return certificates.read_certificate(self._entry(name))
        except (InputError, FileNotFoundError):
            if self._entry(name).exists():  # asked afterwards, since `remove` may run at any moment
                raise
            return None

    def _entry(self, name: str) -> Path:
        return self.folder / "admitted" / f"{hashlib.sha256(name.encode()).hexdigest()[:32]}.crt"


def _is_answer(name: str, content: bytes) -> bool:
    """Whether this is, to the byte, what `sign` writes for that player."""
    chain = x509.load_pem_x509_certificates(content)
    return len(chain) == 2 and player_of(chain[0]) == name and pem(*chain) == content.replace(b"\r\n", b"\n")


def _admission(certificate: x509.Certificate) -> Admission:
    return Admission(
        str(player_of(certificate)), fingerprint(certificate.public_key()), certificate.not_valid_after_utc
    )
