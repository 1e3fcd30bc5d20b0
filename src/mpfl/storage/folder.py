"""A folder of output, in which a run replaces an earlier run's files, and never the user's or another command's."""

import hashlib
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from mpfl.errors import InputError
from mpfl.files import atomic_write, locked
from mpfl.storage.inputs import damage_refused, read_text
from mpfl.text import some

RECORD = "mpfl-files.json"
_MAX_BYTES = 1 << 20

_Record = dict[str, dict[str, list[str]]]
"""The SHA-256 digests of the files that were written here, by output and name. One that matches none is the user's."""


class _RecordFile(BaseModel):
    version: Literal[1]
    outputs: _Record


class Destination:
    """One output's place in a folder that others may share.

    Args:
        folder: The folder.
        output: What is saved, such as `result` or `comparison`. It replaces the earlier output of that name alone.
        inputs: The files that the game reads.
    """

    def __init__(self, folder: Path, output: str, inputs: Sequence[Path] = ()) -> None:
        self.folder, self._output, self._inputs = folder, output, inputs

    def prepare(self, names: Iterable[str] = ()) -> None:
        """Learn before a run, and not after it, whether it can be saved, with files of these names."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.folder).close()
        except OSError as error:
            raise InputError(f"Cannot write to {self.folder}: {error.strerror}.") from None
        record = self._read_record()
        ours = self._unchanged(record, self._output)
        if blocked := [name for name in names if self._taken(name) and (name not in ours or self._is_input(name))]:
            raise self._refusal("Cannot", blocked, record)

    @contextmanager
    def saving(self, *, same_run: bool = False) -> Iterator[Path]:
        """An empty folder to write into. When the block ends, its files take the place of the earlier run's.

        With `same_run` they join them. Where another file is in the way, the rest are saved before an error is raised.
        """
        self.folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.folder, prefix=".") as scratch:
            yield Path(scratch)
            with locked(self.folder / f".{RECORD}.lock", wait=True):  # the parties to a federation end together
                self._move_in(Path(scratch), same_run)

    def _move_in(self, scratch: Path, same_run: bool) -> None:
        record = self._read_record()
        ours = self._unchanged(record, self._output)
        replaceable = set() if same_run else {name for name in ours if not self._is_input(name)}
        names = sorted(path.name for path in scratch.iterdir())
        blocked = [name for name in names if self._taken(name) and name not in replaceable]
        new = {name: _digest(scratch / name) for name in names if name not in blocked}
        kept = {name: digest for name, digest in ours.items() if name not in replaceable}
        others = {output: {name: files[name] for name in files if name not in new} for output, files in record.items()}

        # Both runs' files are on record while they are swapped, so that a crash leaves none to pass for the user's.
        self._write_record(others, ours, new)
        for name in replaceable - new.keys():
            (self.folder / name).unlink()
        for name in new:
            (scratch / name).replace(self.folder / name)
        self._write_record(others, kept, new)
        if blocked:
            raise self._refusal("Did not", blocked, record)

    def _refusal(self, opening: str, blocked: list[str], record: _Record) -> InputError:
        first = blocked[0]
        owner = next((output for output in record if first in self._unchanged(record, output)), None)
        if self._is_input(first):
            reason = "is one of the game's own files"
        elif owner:
            reason = f"belongs to the saved {owner}"
        else:
            reason = "is not an earlier run's file, as mpfl wrote it"
        return InputError(
            f"{opening} save {some(blocked)} in {self.folder}: {first} {reason}. Move it, or choose another folder."
        )

    def _taken(self, name: str) -> bool:
        return (self.folder / name).exists() or (self.folder / name).is_symlink()

    def _is_input(self, name: str) -> bool:
        path = self.folder / name
        return path.exists() and any(other.exists() and other.samefile(path) for other in self._inputs)

    def _unchanged(self, record: _Record, output: str) -> dict[str, str]:
        """The digests of an output's files that still are as they were written."""
        files = record.get(output, {})
        found = {path.name: _digest(path) for path in self.folder.iterdir() if path.name in files and path.is_file()}
        return {name: digest for name, digest in found.items() if digest in files[name]}

    def _read_record(self) -> _Record:
        path = self.folder / RECORD
        if not path.exists():
            return {}
        with damage_refused(path, "a record of saved files in version 1"):
            return _RecordFile.model_validate_json(read_text(path, max_bytes=_MAX_BYTES)).outputs

    def _write_record(self, others: _Record, *runs: dict[str, str]) -> None:
        files = {name: [run[name] for run in runs if name in run] for name in sorted(set().union(*runs))}
        content = _RecordFile(version=1, outputs=others | {self._output: files})
        with atomic_write(self.folder / RECORD) as file:
            file.write(content.model_dump_json(indent=2).encode() + b"\n")


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
