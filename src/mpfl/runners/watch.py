"""The person at the terminal: a progress bar, and a Ctrl-C that keeps the result so far."""

import logging
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

from mpfl.rounds.run import Run

_log = logging.getLogger(__name__)


@contextmanager
def watching(progress: bool | None) -> Iterator[Callable[[Run], bool]]:
    """Gives the `between` of `Run.finish`. With `progress=None` there is a bar if standard error is a terminal."""
    with ExitStack() as stack:
        interrupted = stack.enter_context(_deferred_interrupt())
        show = stack.enter_context(_progress_bar()) if (sys.stderr.isatty() if progress is None else progress) else None

        def between(run: Run) -> bool:
            if show is not None:
                show(run)
            return not interrupted.is_set()

        yield between


@contextmanager
def _deferred_interrupt() -> Iterator[threading.Event]:
    """The first Ctrl-C sets the event, so that the run stops between rounds. The second acts as usual."""
    interrupted = threading.Event()
    usual = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or usual is not signal.default_int_handler:
        yield interrupted
        return

    def defer(number: int, frame: FrameType | None) -> None:
        interrupted.set()
        signal.signal(signal.SIGINT, usual)
        _log.info("stopping after this round. Press Ctrl-C again to stop at once")

    signal.signal(signal.SIGINT, defer)
    try:
        yield interrupted
    finally:
        signal.signal(signal.SIGINT, usual)


@contextmanager
def _progress_bar() -> Iterator[Callable[[Run], None]]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    columns = TextColumn("{task.description}"), BarColumn(), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("compiling", total=None)

        def show(run: Run) -> None:
            description = f"round {run.rounds:,}  {run.headline}"
            bar.update(task, description=description, total=1.0, completed=run.fraction_done)

        yield show
