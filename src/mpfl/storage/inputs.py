"""Opening users' files within limits."""

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mpfl.errors import InputError
from mpfl.text import suggest


def read_text(path: Path, *, max_bytes: int, encoding: str = "utf-8") -> str:
    """A text file's content, without a byte-order mark and with every kind of line end as a newline."""
    require_file(path, max_bytes=max_bytes)
    try:
        return path.read_text(encoding).removeprefix("\ufeff")
    except UnicodeError as error:
        raise InputError(f"{path} is not {encoding} text. Save it as UTF-8 ({error}).") from None


def require_file(path: Path, *, max_bytes: int) -> None:
    """Refuse a file that is absent or too large, before any of it is read."""
    if not path.is_file():
        beside = [other.name for other in path.parent.glob("*") if other.is_file()]
        raise InputError(f"There is no file {path}.{suggest(path.name, beside)}")
    if path.stat().st_size > max_bytes:
        raise InputError(f"{path} is larger than the limit of {max_bytes >> 20:,} MiB.")


def require_archive(path: Path, *, max_bytes: int) -> None:
    """Refuse a ZIP archive that is absent or too large, packed or unpacked."""
    require_file(path, max_bytes=max_bytes)
    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > max_bytes:
            raise InputError(f"{path} unpacks to more than the limit of {max_bytes >> 20:,} MiB.")


@contextmanager
def damage_refused(place: object, kind: str) -> Iterator[None]:
    """The readers of binary formats raise errors of every type on a damaged file."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        problem = str(error).partition("\n")[0]
        raise InputError(f"{place} is damaged, or is not {kind} ({type(error).__name__}: {problem}).") from error
