"""Keeping BLAS to one thread for work on many small matrices.

Its threads wait for each other by spinning, which makes such work five times as slow when another core is busy.
"""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache

import scipy.linalg  # noqa: F401  # its BLAS must be loaded to be found
from threadpoolctl import ThreadpoolController

_controller = cache(ThreadpoolController)
_SHARED_AMONG_THREADS = 1000
"""A smaller dense matrix takes one core under 30 ms, which is less than the waits for a busy one."""
_lock, _limit, _users = threading.Lock(), ExitStack(), 0


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Also a decorator. The limit is the whole process's, so the last thread to leave lifts it."""
    global _users
    with _lock:
        if not _users:
            _limit.enter_context(_controller().limit(limits=1, user_api="blas"))
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _limit.close()


def blas_threads_for(size: int) -> AbstractContextManager[None]:
    """For factorising dense matrices with this many rows."""
    return one_blas_thread() if size < _SHARED_AMONG_THREADS else nullcontext()
