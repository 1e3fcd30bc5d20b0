"""The process that starts and minds a rehearsal's players. They fork from it, so JAX is imported once for all."""

import json
import logging
import multiprocessing
import os
import pickle
import shutil
import sys
import threading
from collections import Counter
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, NamedTuple

from mpfl.compile_cache import start_afresh_on_damage
from mpfl.errors import InputError, MpflError
from mpfl.files import atomic_write
from mpfl.runners.grpc.member import join
from mpfl.runners.remote.dispatch import compute_inline

_MOST_RESTARTS = 3


class Orders(NamedTuple):
    address: str
    folder: Path
    """The rehearsal's temporary folder."""
    parts: dict[str, bytes]
    """For each player, the arguments of `join`, as a pickled `Portable`."""


def main() -> None:
    """Take orders from the parent on standard input, and run the players until they end or that input closes."""
    # On Windows, a new process hangs if it inherits a pipe as its input while another is waiting to read from that.
    parent = os.fdopen(os.dup(0), "rb")
    with Path(os.devnull).open("rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    try:
        orders: Orders = pickle.load(parent)
    except (EOFError, pickle.UnpicklingError):
        return
    start_afresh_on_damage()
    context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    running: dict[Any, tuple[str, Any]] = {}
    restarts: Counter[str] = Counter()

    def start(name: str) -> None:
        process = context.Process(target=_play, args=(name, orders.address, orders.folder, orders.parts[name]))
        process.start()
        running[process.sentinel] = name, process

    parent_gone, herald = context.Pipe(duplex=False)
    threading.Thread(target=lambda: herald.send(os.read(parent.fileno(), 1)), daemon=True).start()
    try:
        for name in orders.parts:
            start(name)
        while parent_gone not in (ended := wait([parent_gone, *running])):
            name, process = running.pop(ended[0])
            process.join()
            if process.exitcode < 0 and restarts[name] < _MOST_RESTARTS:  # killed by a signal
                restarts[name] += 1
                start(name)
            elif process.exitcode:
                if not read_failure(orders.folder):
                    _write_failure(
                        orders.folder, MpflError(f"player {name!r} keeps dying, with status {process.exitcode}")
                    )
                sys.exit(1)
    finally:
        for _, process in running.values():
            process.kill()
        for _, process in running.values():
            process.join()
    shutil.rmtree(orders.folder, ignore_errors=True)
    os._exit(0)  # the parent is waiting, and there is nothing to tidy


def read_failure(folder: Path) -> MpflError | None:
    """The error that ended a player. It never travels on a stream, since it may quote private data."""
    if not (folder / "failure.json").exists():
        return None
    failure = json.loads((folder / "failure.json").read_bytes())
    return (InputError if failure["bad_input"] else MpflError)(failure["message"])


def _write_failure(folder: Path, error: MpflError) -> None:
    with atomic_write(folder / "failure.json") as file:
        file.write(json.dumps({"bad_input": isinstance(error, InputError), "message": str(error)}).encode())


def _play(name: str, address: str, folder: Path, part: bytes) -> None:
    logging.getLogger("mpfl").addHandler(logging.NullHandler())  # the coordinator's log says it all
    compute_inline()
    try:
        join(address=address, **pickle.loads(part).open())
    except Exception as error:
        unexpected = MpflError(f"player {name!r} failed: {type(error).__name__}: {error}")
        _write_failure(folder, error if isinstance(error, MpflError) else unexpected)
        sys.exit(1)
