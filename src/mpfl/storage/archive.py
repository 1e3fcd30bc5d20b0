"""The file format of a snapshot: a NumPy `.npz` archive with a version, read without running anything in it."""

import tempfile
import zipfile
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from mpfl.errors import InputError, MpflError
from mpfl.files import atomic_write, locked
from mpfl.snapshot import Snapshot
from mpfl.storage.migrations import from_version_1

FORMAT_VERSION = 2
RUNS_KEPT = 5


class Damaged(MpflError):
    """An archive that is absent, cut short or corrupted."""


class CannotSave(InputError):
    """A folder that is full, or cannot be written to."""


def write_archive(file: BinaryIO, snapshot: Snapshot) -> None:
    arrays: dict[str, Any] = {"version": np.array(FORMAT_VERSION), **snapshot}
    with zipfile.ZipFile(file, "w") as archive:  # np.savez can refuse to pickle only from NumPy 2.2 on
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, np.asanyarray(array), allow_pickle=False)


def read_archive(source: Path | BinaryIO) -> Snapshot:
    """What `write_archive` was given, with today's names if an earlier release wrote it."""
    try:
        with zipfile.ZipFile(source) as archive:
            # A compressed member could unpack to any size, and none is ever written.
            if any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist()) or archive.testzip():
                raise ValueError("it is not as it was written")
            snapshot = {
                name.removesuffix(".npy"): np.lib.format.read_array(archive.open(name), allow_pickle=False)
                for name in archive.namelist()
            }
        version = int(snapshot.pop("version"))
        snapshot.pop("allow_pickle", None)  # which 0.1.0 stored under NumPy 2.1
    except PermissionError:
        raise
    except Exception as error:  # a damaged archive fails in any way
        raise Damaged(f"{source} cannot be read ({error})") from error
    if not 1 <= version <= FORMAT_VERSION:
        raise InputError(f"{source} has format version {version}, and this mpfl reads up to version {FORMAT_VERSION}")
    try:
        return from_version_1(snapshot) if version == 1 else snapshot
    except (KeyError, ValueError) as error:
        raise Damaged(f"{source} cannot be read ({error!r})") from error


def prepare(folder: Path) -> None:
    """Learn before a run, and not at its first checkpoint, whether one can be written."""
    with _writing_to(folder):
        tempfile.TemporaryFile(dir=folder).close()


@contextmanager
def reserved(folder: Path | None) -> Iterator[None]:
    """Keep other runs out of a folder of checkpoints, if there is one."""
    with ExitStack() as stack:
        if folder is not None:
            with _writing_to(folder):
                try:
                    stack.enter_context(locked(folder / ".checkpoints.lock", wait=False))
                except TimeoutError:
                    raise InputError(
                        f"another run is using the checkpoints in {folder}. Let it end, or choose another folder"
                    ) from None
        yield


@contextmanager
def _writing_to(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise CannotSave(f"cannot keep checkpoints in {folder}: {error.strerror}") from None


class CheckpointStore:
    """Numbered archives in a folder, readable by their owner alone."""

    def __init__(self, folder: Path, stem: str = "checkpoint") -> None:
        self.folder, self._stem = folder, stem

    def numbers(self) -> list[int]:
        """Highest first."""
        suffixes = [path.stem.removeprefix(f"{self._stem}-") for path in self.folder.glob(f"{self._stem}-*.npz")]
        return sorted((int(suffix) for suffix in suffixes if suffix.isdecimal()), reverse=True)

    def require_own(self, entry: str) -> None:
        """Refuse a folder in which a whole archive without this entry, so another program's, would be replaced."""
        for path in map(self._path, self.numbers()):
            try:
                with zipfile.ZipFile(path) as archive:
                    foreign = f"{entry}.npy" not in archive.namelist() and archive.testzip() is None
            except Exception:  # damaged, which is found and told when it is read
                continue
            if foreign:
                raise InputError(f"{path} is not one of mpfl's checkpoints, and is not replaced. Choose another folder")

    def read(self, number: int) -> Snapshot:
        return read_archive(self._path(number))

    def write(self, number: int, snapshot: Snapshot) -> None:
        with _writing_to(self.folder), atomic_write(self._path(number), private=True) as file:
            write_archive(file, snapshot)

    def keep_only(self, numbers: set[int]) -> None:
        """Delete the others, and the drafts that a killed process left."""
        stale = [self._path(number) for number in set(self.numbers()) - numbers]
        for path in [*stale, *self.folder.glob(f".{self._stem}-*.tmp")]:
            path.unlink(missing_ok=True)

    def _path(self, number: int) -> Path:
        return self.folder / f"{self._stem}-{number:06}.npz"


class PlayerStores:
    """A player's snapshots of its last few runs, so that one which is paused outlasts others that take place."""

    def __init__(self, folder: Path) -> None:
        prepare(folder)
        self._folder = folder

    def of(self, run: int) -> CheckpointStore:
        return CheckpointStore(self._folder, f"run-{run:016x}")

    def save(self, run: int, mark: int, snapshot: Snapshot, keep: Collection[int]) -> None:
        self.of(run).write(mark, snapshot)
        self.of(run).keep_only({mark, *keep})
        self.forget_oldest(run)

    def load(self, run: int, mark: int) -> Snapshot:
        return self.of(run).read(mark)

    def keep_report(self, run: int, report: Snapshot) -> None:
        """The player's part of the result, under the marks 0 and 1. It has no earlier one to fall back on."""
        for mark in (0, 1):
            self.of(run).write(mark, report)
        self.forget_oldest(run)

    def report(self, run: int) -> Snapshot:
        try:
            return self.of(run).read(0)
        except Damaged:
            return self.of(run).read(1)

    def forget_oldest(self, current: int) -> None:
        files = self._folder.glob(f"run-{'[0-9a-f]' * 16}-*.npz")
        newest_first = sorted(files, key=lambda path: path.stat().st_mtime_ns, reverse=True)
        runs = dict.fromkeys([current, *(int(path.name.split("-")[1], 16) for path in newest_first)])
        for run in list(runs)[RUNS_KEPT:]:
            self.of(run).keep_only(set())
