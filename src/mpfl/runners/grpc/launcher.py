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

from mpfl.errors import InputError, MpflError
from mpfl.files import atomic_write
from mpfl.runners.grpc.member import join

_MOST_RESTARTS = 3


class Orders(NamedTuple):
    address: str
    folder: Path
    """The rehearsal's temporary folder."""
    parts: list[bytes]
    """For each player, the pickled arguments of `join`."""


def main() -> None:
    """Take orders from the parent on standard input, and run the players until they end or that input closes."""
    try:
        orders: Orders = pickle.load(sys.stdin.buffer)
    except (EOFError, pickle.UnpicklingError):
        return
    context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    running: dict[Any, tuple[int, Any]] = {}
    restarts: Counter[int] = Counter()

    def start(index: int) -> None:
        process = context.Process(target=_play, args=(orders.address, orders.folder, orders.parts[index]))
        process.start()
        running[process.sentinel] = index, process

    parent_gone, herald = context.Pipe(duplex=False)
    threading.Thread(target=lambda: herald.send(os.read(0, 1)), daemon=True).start()
    try:
        for index in range(len(orders.parts)):
            start(index)
        while parent_gone not in (ended := wait([parent_gone, *running])):
            index, process = running.pop(ended[0])
            process.join()
            if process.exitcode < 0 and restarts[index] < _MOST_RESTARTS:  # killed by a signal
                restarts[index] += 1
                start(index)
            elif process.exitcode:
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


def _play(address: str, folder: Path, part: bytes) -> None:
    logging.getLogger("mpfl").addHandler(logging.NullHandler())  # the coordinator's log says it all
    try:
        join(address=address, **pickle.loads(part))
    except Exception as error:
        message = str(error) if isinstance(error, MpflError) else f"a player failed: {type(error).__name__}: {error}"
        with atomic_write(folder / "failure.json") as file:
            file.write(json.dumps({"bad_input": isinstance(error, InputError), "message": message}).encode())
        sys.exit(1)
