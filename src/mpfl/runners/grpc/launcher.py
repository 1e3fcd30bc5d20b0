"""The process that starts and minds a rehearsal's players. They fork from it, so JAX is imported once for all."""

import gc
import json
import logging
import multiprocessing
import os
import pickle
import shutil
import sys
import time
from collections import Counter
from contextlib import AbstractContextManager
from importlib import import_module
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, NamedTuple

from mpfl.compile_cache import start_afresh_on_damage
from mpfl.errors import InputError, MpflError
from mpfl.files import atomic_write, locked
from mpfl.runners.grpc.member import join
from mpfl.runners.remote.dispatch import compute_inline

_MOST_RESTARTS = 3
_POLLING_SECONDS = 0.25
_MOST_AWAITED = 60  # Windows takes no more than 63


class Orders(NamedTuple):
    address: str
    folder: Path
    """The rehearsal's temporary folder."""
    parts: dict[str, bytes]
    """For each player, the arguments of `join`, as a pickled `Portable`."""
    modules: list[str]
    """What the players would each import later. They fork afterwards, so none may start JAX or touch a GPU."""


def main() -> None:
    """Take orders from the parent on standard input, and run the players until one fails or the parent lets go.

    It polls, in one thread. On Windows, starting a process or loading a DLL can hang while another thread reads a pipe
    that was standard input.
    """
    try:
        orders: Orders = pickle.load(sys.stdin.buffer)
    except (EOFError, pickle.UnpicklingError):
        return
    start_afresh_on_damage()
    context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    for module in orders.modules if context.get_start_method() == "fork" else ():
        import_module(module)
    gc.freeze()  # so that the players' collections leave the pages that they share untouched
    running: dict[str, Any] = {}
    restarts: Counter[str] = Counter()

    def start(name: str) -> None:
        process = context.Process(target=_play, args=(name, orders.address, orders.folder, orders.parts[name]))
        process.start()
        running[name] = process

    try:
        for name in orders.parts:
            start(name)
        while _is_held(orders.folder):
            for name in [name for name, process in running.items() if not process.is_alive()]:
                status = running.pop(name).exitcode
                if status < 0 and restarts[name] < _MOST_RESTARTS:  # killed by a signal
                    restarts[name] += 1
                    start(name)
                elif status:
                    if not read_failure(orders.folder):
                        _write_failure(orders.folder, MpflError(f"player {name!r} keeps dying, with status {status}"))
                    sys.exit(1)
            if running:
                wait([process.sentinel for process in running.values()][:_MOST_AWAITED], _POLLING_SECONDS)
            else:  # the run is about to end
                time.sleep(_POLLING_SECONDS / 20)
    finally:
        for process in running.values():
            process.kill()
        for process in running.values():
            process.join()
    shutil.rmtree(orders.folder, ignore_errors=True)
    os._exit(0)  # the parent is waiting, and there is nothing to tidy


def holding(folder: Path) -> AbstractContextManager[None]:
    """The launcher runs while its parent is in this block. The lock ends with that process, even if it is killed."""
    return locked(folder / "parent.lock", wait=True)


def _is_held(folder: Path) -> bool:
    try:
        with locked(folder / "parent.lock", wait=False):
            return False
    except TimeoutError:
        return True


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
