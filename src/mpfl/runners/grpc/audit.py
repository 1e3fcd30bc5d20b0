"""A player's own record of what it agreed to and what it sent, as JSON lines."""

import json
import os
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

from mpfl.errors import InputError

FORMAT_VERSION = 1
_HEADER = json.dumps({"format": "mpfl audit log", "version": FORMAT_VERSION}).encode() + b"\n"


class AuditLog:
    """It is only ever added to, and readable by its owner alone. Write an entry before acting on it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._file = open(path, "a+b", buffering=0, opener=lambda name, flags: os.open(name, flags, 0o600))  # noqa: SIM115
            self._file.seek(0)
            if (first := self._file.read(len(_HEADER))) not in (b"", _HEADER):
                self._file.close()
                raise InputError(f"{path} exists and is not an audit log. Move it away")
            self._file.seek(-len(first[:1]), os.SEEK_END)
            self._file.write({b"": _HEADER, b"\n": b""}.get(self._file.read(1), b"\n"))  # a crash may cut a line short
        except OSError as error:
            raise self._failure(error) from None

    def write(self, event: str, **details: Any) -> None:
        line = json.dumps({"time": datetime.now(UTC).isoformat(timespec="milliseconds"), "event": event, **details})
        try:
            self._file.write(line.encode() + b"\n")
        except OSError as error:
            raise self._failure(error) from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def _failure(self, error: OSError) -> InputError:
        return InputError(f"cannot keep the audit log in {self._path}: {error.strerror}. Nothing is sent without it")
