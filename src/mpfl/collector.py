"""Python's garbage collector, in processes that are ours alone."""

import atexit
import gc


def collect_rarely() -> None:
    """Imports and tracing make many lasting objects, and scanning them takes a sixth of a short run."""
    gc.set_threshold(50_000, 10, 10)
    atexit.register(gc.freeze)  # or they are scanned several times more as the interpreter ends
