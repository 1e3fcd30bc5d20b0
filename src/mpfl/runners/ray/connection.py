"""Reaching the user's Ray cluster."""

import logging
import os
import re
import socket
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mpfl.errors import InputError, MpflError


def connect(address: str | None = None) -> Any:
    """The `ray` module, attached to the instance that is initialised already, or else to `address` or `RAY_ADDRESS`."""
    try:
        import ray
    except ImportError:
        raise InputError("Ray is not installed. Install it with: pip install 'mpfl[ray]'") from None
    if ray.is_initialized():
        return ray
    address = address or os.environ.get("RAY_ADDRESS")
    if not address:
        raise InputError(
            "there is no Ray cluster to use. Start one with `ray start --head` and name it with --ray-address or "
            "RAY_ADDRESS, or call ray.init() first"
        )
    try:
        if direct := re.fullmatch(r"([\w.-]+):(\d{1,5})", address):  # Ray would retry a mistyped one for many minutes
            socket.create_connection((direct[1], int(direct[2])), timeout=10).close()
        ray.init(address=address, logging_level=logging.ERROR)
    except (OSError, ValueError, RuntimeError, ImportError) as error:  # also another version, or no Ray client
        raise InputError(f"cannot reach a Ray cluster at {address}: {one_line(error)}") from error
    return ray


def losses(ray: Any) -> tuple[type[Exception], ...]:
    """What `ray.get` raises when a worker, its node or its answer is gone, through no error in the work itself."""
    names = "RayActorError WorkerCrashedError NodeDiedError LocalRayletDiedError ObjectLostError OutOfMemoryError"
    return tuple(getattr(ray.exceptions, name) for name in names.split())


@contextmanager
def plain_errors() -> Iterator[None]:
    """Raise a worker's own error as it would be raised here, and Ray's as one that the command can print."""
    from ray.exceptions import RayError, RayTaskError

    try:
        yield
    except RayTaskError as error:
        raise error.cause from error
    except RayError as error:
        raise MpflError(f"the Ray cluster failed: {one_line(error)}") from error


def one_line(error: Exception) -> str:
    return textwrap.shorten(str(error), 600)
