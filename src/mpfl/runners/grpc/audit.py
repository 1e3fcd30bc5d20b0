"""A player's own record of what it agreed to and what it sent, as JSON lines."""

import hashlib
import json
import os
import time
from collections.abc import Iterable, Sequence
from functools import lru_cache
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
        self._append(_members({"event": event, **details}))

    def record(
        self, request: wire.Request, reply: wire.Reply, messages: Iterable[str], neighbours: dict[str, str]
    ) -> None:
        """Note a reply that is about to be sent, with the names of the `messages` last asked for."""
        task, payload = request.WhichOneof("task"), reply.payload
        if task == "open":
            self.write(
                "opened", request=request.number, start_given=request.open.HasField("start"), neighbours=neighbours
            )
        if not payload:
            return
        if task == "ask":  # in every round, so what repeats is encoded only once
            ask = request.ask
            entry = f'{_asked(ask.task, tuple(messages), self._masked)}, "round": {ask.round}'
        elif task == "release":
            present = [self._players[place] for place in request.release.present]
            entry = _members({"task": "propose", "messages": list(messages), "masked": True, "summed_with": present})
        elif task == "report":
            entry = _members({"task": task, "messages": [name for name, *_ in json.loads(reply.form)], "masked": False})
        else:
            entry = _members({"task": task, "messages": ["fingerprint"]})
        digest = hashlib.sha256(payload).hexdigest()
        self._append(
            f'"event": "sent", "request": {request.number}, {entry}, "bytes": {len(payload)}, "sha256": "{digest}"'
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def _append(self, members: str) -> None:
        second, millisecond = divmod(time.time_ns() // 1_000_000, 1000)
        try:
            self._file.write(f'{{"time": "{_timestamp(second)}.{millisecond:03}+00:00", {members}}}\n'.encode())
        except OSError as error:
            raise self._failure(error) from None

    def _failure(self, error: OSError) -> InputError:
        return InputError(f"cannot keep the audit log in {self._path}: {error.strerror}. Nothing is sent without it")


def _members(entry: dict[str, Any]) -> str:
    """A JSON object without its braces."""
    return json.dumps(entry)[1:-1]


@lru_cache(maxsize=16)
def _asked(task: int, messages: tuple[str, ...], masked: bool) -> str:
    return _members({"task": Task(task).name.lower(), "messages": messages, "masked": masked})


@lru_cache(maxsize=1)
def _timestamp(second: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(second))
