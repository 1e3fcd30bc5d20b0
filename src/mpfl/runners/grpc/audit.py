"""A player's own record of what it agreed to and what it sent, as JSON lines."""

import hashlib
import json
import os
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

from mpfl.errors import InputError
from mpfl.rounds.round import Task
from mpfl.runners.remote import wire_pb2 as wire

FORMAT_VERSION = 1
_HEADER = json.dumps({"format": "mpfl audit log", "version": FORMAT_VERSION}).encode() + b"\n"


class AuditLog:
    """It is only ever added to, and readable by its owner alone. Write an entry before acting on it."""

    def __init__(self, path: Path, players: Sequence[str], masked: bool) -> None:
        self._path, self._players, self._masked = path, players, masked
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

    def record(self, request: wire.Request, reply: wire.Reply, messages: list[str], neighbours: dict[str, str]) -> None:
        """Note a reply that is about to be sent, with the names of the `messages` last asked for."""
        task, payload = request.WhichOneof("task"), reply.payload
        if task == "open":
            self.write(
                "opened", request=request.number, start_given=request.open.HasField("start"), neighbours=neighbours
            )
        if not payload:
            return
        entry: dict[str, Any] = {"task": task, "messages": ["fingerprint"]}
        if task == "ask":
            asked = Task(request.ask.task).name.lower()
            entry = {"task": asked, "round": request.ask.round, "messages": messages, "masked": self._masked}
        elif task == "release":
            present = [self._players[place] for place in request.release.present]
            entry = {"task": "propose", "messages": messages, "masked": True, "summed_with": present}
        elif task == "report":
            entry = {"task": task, "messages": [name for name, *_ in json.loads(reply.form)], "masked": False}
        digest = hashlib.sha256(payload).hexdigest()
        self.write("sent", request=request.number, **entry, bytes=len(payload), sha256=digest)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def _failure(self, error: OSError) -> InputError:
        return InputError(f"cannot keep the audit log in {self._path}: {error.strerror}. Nothing is sent without it")
