"""Running a game on a runner."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax
from jax.extend.core import get_opaque_trace_state

from mpfl.arrays import PyTree
from mpfl.errors import InputError
from mpfl.game.game import Game
from mpfl.rounds.method import Method
from mpfl.rounds.result import NotConverged, Progress, Result
from mpfl.runners.job import Runner
from mpfl.runners.planning import run
from mpfl.server.accuracy import DEFAULT_TOL


def solve(
    game: Game,
    method: Method | None = None,
    *,
    tol: float | None = DEFAULT_TOL,
    max_rounds: int | None = None,
    max_bits: float | None = None,
    seed: int = 0,
    reference: Sequence[PyTree] | None = None,
    throw: bool = True,
    runner: str | Runner = "local",
    start: Result | Sequence[PyTree] | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
    callback: Callable[[Progress], Any] | None = None,
) -> Result:
    """Find a Nash equilibrium of `game`.

    Args:
        game: The game.
        method: The default is `auto()`, which has nothing to tune, and for learners `train()`.
        tol: The error to reach, as an estimate of ‖x − x*‖/‖x*‖. `None` runs the whole budget and is not a failure.
        max_rounds: The most rounds to run. By default 10,000, but 100,000 for the paper's methods and 50 for
            learners, and without limit if `max_bits` is given.
        max_bits: The most bits to send, up and down together.
        seed: Fixes all randomness. The same seed gives the same run.
        reference: A known equilibrium, as a list like `result.x`. It adds `error` to the history and changes nothing.
        throw: Whether a run that does not converge raises `NotConverged`, or returns its result.
        runner: `"local"`, `"grpc"` or `"ray"`, or a runner object with settings.
        start: An earlier result, or a list like `result.x`, to start from instead of the players' `x0`. From a
            result, the run also goes on with the random batches and positions, where a list begins them again.
        checkpoint: A folder to save the run in as it goes, and to resume it from.
        progress: Whether to show a progress bar. By default, when standard error is a terminal.
        callback: Called with a `Progress` after each round. If it returns `True`, the run ends with its result.

    Raises:
        InputError: Before any round runs, if the game or a setting cannot be used.
        NotConverged: If the run ends without an equilibrium, Ctrl-C included. It carries the result so far.
    """
    if not isinstance(game, Game):
        raise InputError(f"solve needs a Game, not a {type(game).__name__}")
    if isinstance(method, Method) and method.wants_theory_step:
        from mpfl.research.theory import with_theory_step  # slow to import

        method = with_theory_step(game, method)
    with _pointing_to_derivatives():
        return run(
            game,
            method,
            tol=tol,
            max_rounds=max_rounds,
            max_bits=max_bits,
            seed=seed,
            reference=reference,
            throw=throw,
            runner=runner,
            start=start,
            checkpoint=checkpoint,
            progress=progress,
            callback=callback,
        )


@contextmanager
def _pointing_to_derivatives() -> Iterator[None]:
    """Inside `jax.grad` or `jax.jit` a game holds traced values, on which a run fails with any error."""
    try:
        yield
    except Exception as error:
        inside = get_opaque_trace_state()
        with jax.core.eval_context():
            is_traced = get_opaque_trace_state() != inside
        if not is_traced or isinstance(error, NotConverged):
            raise
        raise InputError(
            "solve cannot run on traced values, as inside jax.grad or jax.jit. To differentiate an equilibrium, write "
            "a function build(theta) that returns the Game, and use mpfl.equilibrium_of(build)"
        ) from error
