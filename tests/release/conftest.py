import shutil
from datetime import UTC, datetime, timedelta
from functools import cache

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization

from tests.release.runs import STORED


@pytest.fixture
def stored(tmp_path):
    """A copy that a test may write to."""
    return shutil.copytree(STORED, tmp_path / "stored")


@pytest.fixture
def credentials(stored):
    return redated_credentials(stored / "throwaway-credentials")


def redated_credentials(folder):
    """The stored credentials, with the dates of their certificates moved to today and nothing else changed."""
    for private in [*folder.rglob("*.key"), *folder.rglob("*.secret")]:
        private.chmod(0o600)  # git does not keep this
    signer = serialization.load_pem_private_key((folder / "coordinator" / "authority.key").read_bytes(), None)
    now, day = datetime.now(UTC), timedelta(days=1)

    @cache  # all copies of a certificate must stay equal
    def redated(old):
        fields = old.issuer, old.subject, old.public_key(), old.serial_number, now - day, now + day
        new = x509.CertificateBuilder(*fields, list(old.extensions)).sign(signer, hashes.SHA256())
        return new.public_bytes(serialization.Encoding.PEM)

    for path in folder.rglob("*.crt"):
        path.write_bytes(b"".join(map(redated, x509.load_pem_x509_certificates(path.read_bytes()))))
    return folder
