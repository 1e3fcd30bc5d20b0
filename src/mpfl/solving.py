"""Running a game on a runner."""

import os
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

import jax

from mpfl.arrays import PyTree
from mpfl.errors import InputError
from mpfl.game.game import Game
from mpfl.game.roster import Roster
from mpfl.methods import auto
from mpfl.rounds.method import Method
from mpfl.rounds.result import NotConverged, Result, Status
from mpfl.rounds.run import Limits
from mpfl.runners.job import Job, Runner
from mpfl.server.accuracy import DEFAULT_TOL

_RUNNERS = {
    "local": ("mpfl.runners.local", "LocalRunner"),
    "grpc": ("mpfl.runners.grpc.rehearsal", "GrpcRunner"),
    "ray": ("mpfl.runners.ray.runner", "RayRunner"),
}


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
) -> Result:
    """Find a Nash equilibrium of `game`.

    Args:
        game: The game.
        method: The default is `auto()`, which has nothing to tune.
        tol: The error to reach, as an estimate of ‖x − x*‖/‖x*‖. `None` runs the whole budget and is not a failure.
        max_rounds: The most rounds to run. By default 10,000 with an accelerating server and 100,000 without, and
            without limit if `max_bits` is given.
        max_bits: The most bits to send, up and down together.
        seed: Fixes all randomness. The same seed gives the same run.
        reference: A known equilibrium, as a list like `result.x`. It adds `error` to the history and changes nothing.
        throw: Whether a run that does not converge raises `NotConverged`, or returns its result.
        runner: `"local"`, `"grpc"` or `"ray"`, or a runner object with settings.
        start: An earlier result, or a list like `result.x`, to start from instead of the players' `x0`.
        checkpoint: A folder to save the run in as it goes, and to resume it from.
        progress: Whether to show a progress bar. By default, when standard error is a terminal.

    Raises:
        InputError: Before any round runs, if the game or a setting cannot be used.
        NotConverged: If the run ends without an equilibrium, Ctrl-C included. It carries the result so far.
    """
    if not isinstance(game, Game):
        raise InputError(f"solve needs a Game, not a {type(game).__name__}")
    if isinstance(method, Method) and method.wants_theory_step:
        from mpfl.research.theory import with_theory_step  # the one import against the layers, and only on request

        method = with_theory_step(game, method)
    with jax.enable_x64(True):
        job = plan(
            game.roster,
            method,
            tol=tol,
            max_rounds=max_rounds,
            max_bits=max_bits,
            seed=seed,
            reference=reference,
            start=start,
            checkpoint=checkpoint,
            progress=progress,
        )
        result = find_runner(runner).run(game, job)
    return conclude(result, throw)


def plan(
    roster: Roster,
    method: Method | None = None,
    *,
    tol: float | None = DEFAULT_TOL,
    max_rounds: int | None = None,
    max_bits: float | None = None,
    seed: int = 0,
    reference: Sequence[PyTree] | None = None,
    start: Result | Sequence[PyTree] | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
) -> Job:
    """Check the settings of `solve` and fill in their defaults."""
    method = auto() if method is None else method
    if isinstance(method, Method) and method.wants_theory_step:
        raise InputError('step_size="theory" needs the whole game: give the number that `mpfl analyze` prints')
    if max_rounds is None:
        max_rounds = 2**62 if max_bits is not None else 10_000 if getattr(method, "server", None) else 100_000
    return Job(
        roster,
        method,
        Limits(tol, max_rounds, max_bits),
        seed,
        None if reference is None else roster.ravel(reference, "the reference"),
        None if start is None else roster.ravel(strategies_of(start, roster, "to start from"), "the start"),
        None if checkpoint is None else Path(checkpoint),
        progress,
    )


def strategies_of(point: Result | Sequence[PyTree], roster: Roster, purpose: str) -> Sequence[PyTree]:
    """A point as a list like `result.x`. A result's players are matched by name, and `purpose` is for the error."""
    if not isinstance(point, Result):
        return point
    by_name = dict(zip(point.names, point.x, strict=True))
    if missing := [name for name in roster.names if name not in by_name]:
        raise InputError(f"the result {purpose} has no player {missing[0]!r}")
    return [by_name[name] for name in roster.names]


def conclude(result: Result, throw: bool) -> Result:
    """Return the result, or raise if it is a failure and `throw` is set."""
    if throw and result.status not in (Status.CONVERGED, Status.COMPLETED):
        raise NotConverged(result)
    return result


def find_runner(runner: str | Runner) -> Runner:
    """The runner of this name, with its default settings. Its module loads only now."""
    if isinstance(runner, Runner):
        return runner
    if runner not in _RUNNERS:
        raise InputError(f"unknown runner {runner!r}: choose from {', '.join(_RUNNERS)}")
    module, name = _RUNNERS[runner]
    found: Runner = getattr(import_module(module), name)()
    return found
