"""A folder of results, in which a run replaces an earlier run's files and never the user's."""

import hashlib
import json
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from pydantic import TypeAdapter

from mpfl.errors import InputError
from mpfl.files import atomic_write
from mpfl.games.inputs import damage_refused, read_text
from mpfl.games.text import some

RECORD = "mpfl-files.json"
"""The SHA-256 digests of the files that were written here, by name. A file that matches none is the user's."""
_MAX_BYTES = 1 << 20


@contextmanager
def saving(folder: Path, *, same_run: bool = False, inputs: Sequence[Path] = ()) -> Iterator[Path]:
    """An empty folder to write into. When the block ends, its files take the place of the earlier run's in `folder`.

    With `same_run` they join them. Where the user's file or one of `inputs` is in the way, the others are saved before
    an error is raised.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".") as scratch:
        yield Path(scratch)
        new = {path.name: _digest(path) for path in sorted(Path(scratch).iterdir())}
        ours = _unchanged(folder)
        replaceable = set() if same_run else {name for name in ours if not is_among(folder / name, inputs)}
        blocked = [name for name in new if (folder / name).exists() and name not in replaceable]
        new = {name: digest for name, digest in new.items() if name not in blocked}
        kept = {name: digest for name, digest in ours.items() if name not in replaceable}

        # Both runs' files are on record while they are swapped, so that a crash leaves none to pass for the user's.
        _write_record(folder, ours, new)
        for name in replaceable - new.keys():
            (folder / name).unlink()
        for name in new:
            Path(scratch, name).replace(folder / name)
        _write_record(folder, kept, new)

    if blocked:
        read = any(is_among(folder / name, inputs) for name in blocked)
        reason = "is one of the game's own files" if read else "is not an earlier run's file, as mpfl wrote it"
        raise InputError(
            f"Did not save {some(blocked)} in {folder}: what has that name there {reason}. Move it, or choose another "
            "folder."
        )


def is_among(path: Path, others: Sequence[Path]) -> bool:
    """Whether a file exists and is one of `others`, by whatever path."""
    return path.exists() and any(other.exists() and other.samefile(path) for other in others)


def _unchanged(folder: Path) -> dict[str, str]:
    """The digests of the folder's files that still are as they were written."""
    if not (folder / RECORD).exists():
        return {}
    with damage_refused(folder / RECORD, "a record of saved files"):
        record = TypeAdapter(dict[str, list[str]]).validate_json(read_text(folder / RECORD, max_bytes=_MAX_BYTES))
    found = {path.name: _digest(path) for path in folder.iterdir() if path.name in record and path.is_file()}
    return {name: digest for name, digest in found.items() if digest in record[name]}


def _write_record(folder: Path, *runs: dict[str, str]) -> None:
    record = {name: [run[name] for run in runs if name in run] for name in sorted(set().union(*runs))}
    with atomic_write(folder / RECORD) as file:
        file.write(json.dumps(record, indent=2).encode() + b"\n")


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
