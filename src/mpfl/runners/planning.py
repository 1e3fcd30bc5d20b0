"""From the settings of `solve` to a job, and from a job to its result."""

import os
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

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


def run(
    game: Game, method: Method | None = None, *, runner: str | Runner = "local", throw: bool = True, **settings: Any
) -> Result:
    """`solve`, for a method whose step size is known."""
    with jax.enable_x64(True):
        job = plan(game.roster, method, **settings)
        return conclude(find_runner(runner).run(game, job), throw)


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
        first_round=start.rounds + start.settings.get("first_round", 0) if isinstance(start, Result) else 0,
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
