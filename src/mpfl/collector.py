"""Python's garbage collector, which is wasted on imports, tracing and the rows of a table."""

import atexit
import gc
from collections.abc import Iterator
from contextlib import contextmanager


def collect_rarely() -> None:
    """For a process that is ours alone. Scanning its lasting objects takes a sixth of a short run."""
    gc.set_threshold(50_000, 10, 10)
    atexit.register(gc.freeze)  # or they are scanned several times more as the interpreter ends


@contextmanager
def collector_paused() -> Iterator[None]:
    """For making many objects that last, which would set off one full collection after another."""
    was_running = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_running:
            gc.enable()
