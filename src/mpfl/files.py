"""Writing files so that neither a crash nor another writer leaves them in part."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


@contextmanager
def atomic_write(path: Path, *, private: bool = False) -> Iterator[BinaryIO]:
    """Open a binary file that replaces `path` when the block ends. A `private` one is readable by its owner alone."""
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, 0o600 if private else 0o666)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def locked(path: Path, *, wait: bool) -> Iterator[None]:
    """Be alone in holding `path`, or else `wait` or raise `TimeoutError`. The lock ends with its process."""
    from filelock import FileLock

    with FileLock(path, blocking=wait, thread_local=False):
        try:
            yield
        finally:
            with suppress(OSError):
                path.unlink()  # while it is held, so that nobody can have taken it in between
