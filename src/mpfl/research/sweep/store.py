"""Finished runs on disk, a file each, so that an interrupted sweep can resume."""

import tempfile
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from mpfl.errors import InputError
from mpfl.files import atomic_write
from mpfl.research.sweep.trial import COSTS, Outcome

FORMAT_VERSION = 1


class Store:
    """A folder of `NAME.npz` files. Sweeps may share one, also at the same time."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise InputError(f"cannot keep finished runs in {folder}: {error.strerror}") from None

    def load(self, name: str) -> Outcome | None:
        """`None` if the run is missing, damaged or of another format: it can always be run again."""
        try:
            with (self.folder / f"{name}.npz").open("rb") as file, np.lib.npyio.NpzFile(file) as stored:
                if stored["version"] != FORMAT_VERSION or stored["name"] != name:
                    return None
                columns = [*COSTS, *(name for name in stored.files if name not in ("version", "name", "status"))]
                return Outcome(str(stored["status"]), {column: stored[column] for column in columns})
        except (OSError, EOFError, KeyError, ValueError, NotImplementedError, zipfile.BadZipFile):
            return None

    def save(self, name: str, outcome: Outcome) -> None:
        content: dict[str, Any] = {"version": FORMAT_VERSION, "name": name, "status": outcome.status, **outcome.history}
        with atomic_write(self.folder / f"{name}.npz") as file:
            np.savez(file, **content)
