"""From the settings of `solve` to a job, and from a job to its result."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, cast

import jax
import numpy as np

from mpfl.arrays import PyTree
from mpfl.errors import InputError
from mpfl.game.blame import naming
from mpfl.game.game import Game
from mpfl.game.learner import Learner
from mpfl.game.roster import Roster
from mpfl.local.training import reported
from mpfl.methods import auto, train
from mpfl.rounds.method import Method
from mpfl.rounds.result import NotConverged, Progress, Result
from mpfl.rounds.run import Limits
from mpfl.runners.job import Job, Runner
from mpfl.runners.placement import placed
from mpfl.server.accuracy import DEFAULT_TOL
from mpfl.server.training import Train

_WEIGHTS_OF_A_LARGE_NETWORK = 5_000
_RUNNERS = {
    "local": ("mpfl.runners.local", "LocalRunner"),
    "grpc": ("mpfl.runners.grpc.rehearsal", "GrpcRunner"),
    "ray": ("mpfl.runners.ray.runner", "RayRunner"),
}


def run(
    game: Game, method: Method | None = None, *, runner: str | Runner = "local", throw: bool = True, **settings: Any
) -> Result:
    """`solve`, for a method whose step size is known."""
    with jax.enable_x64(True), placed(game):
        if game.roster.trains:
            game, job = _plan_training(game, method, **settings)
        else:
            if method is None:
                _refuse_networks(game)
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
    callback: Callable[[Progress], Any] | None = None,
) -> Job:
    """Check the settings of `solve` and fill in their defaults."""
    method = settled(roster, method)
    server = getattr(method, "server", None)
    if start is not None and isinstance(server, Train):
        raise InputError("a coordinator has no models to start from: give each learner its own")
    if max_rounds is None:
        usual = getattr(server, "default_rounds", 10_000) if server else 100_000
        max_rounds = usual if max_bits is None else 2**62
    return Job(
        roster,
        method,
        Limits(tol, max_rounds, max_bits, callback),
        seed,
        None if reference is None else roster.ravel(reference, "the reference"),
        None if start is None else roster.ravel(strategies_of(start, roster, "to start from"), "the start"),
        None if checkpoint is None else Path(checkpoint),
        progress,
        first_round=_rounds_before(start),
    )


def settled(roster: Roster, method: Method | None) -> Method:
    """The method, or the default one, with nothing left to be worked out from the players' data."""
    if method is None or (roster.trains and getattr(method, "name", None) == "auto"):
        return train() if roster.trains else auto()
    if not isinstance(method, Method):
        raise InputError(f"the method must be one such as mpfl.auto() or mpfl.pearl_svrg(...), not {method!r}")
    if method.wants_theory_step:
        raise InputError('step_size="theory" needs the whole game: give the number that `mpfl analyze` prints')
    return method


def _plan_training(game: Game, method: Method | None, start: Any = None, **settings: Any) -> tuple[Game, Job]:
    """The learners take their `start` themselves, since it is whole models and not only what they share."""
    learners, names = cast(list[Learner], list(game.players)), game.roster.names
    if start is not None:
        models, spent = strategies_of(start, game.roster, "to start from"), getattr(start, "privacy", {})
        if not isinstance(models, Sequence) or len(models) != len(names):
            raise InputError("the start must be a result, or a list with a model for each player")
        for place, name in enumerate(names):
            with naming(name):
                learners[place] = learners[place].starting_from(models[place], spent.get(name))
        game = Game(learners, game.observe, game.shared)
    job = plan(game.roster, method, **settings)
    return game, replace(job, first_round=_rounds_before(start), own_fields=partial(reported, learners, names))


def _refuse_networks(game: Game) -> None:
    """The default solver would take hours over a large network, and look for an equilibrium that it does not have."""
    roster = game.roster
    for index in np.flatnonzero(roster.sizes >= _WEIGHTS_OF_A_LARGE_NETWORK).tolist():
        player, layers = game.players[index], sum(len(shape) > 1 for shape in roster.shapes[index].shapes)
        if layers > 1 and player.data is not None and player.constraint is None:
            raise InputError(
                f"player {roster.names[index]!r} looks like a network of {roster.sizes[index]:,} weights, which the "
                "default solver is not for. Make it a mpfl.Learner(loss, model, data), whose loss takes a batch. To "
                "solve it exactly all the same, pass method=mpfl.auto()"
            )


def _rounds_before(start: Any) -> int:
    return start.rounds + start.settings.get("first_round", 0) if isinstance(start, Result) else 0


def strategies_of(point: Result | Sequence[PyTree], roster: Roster, purpose: str) -> Sequence[PyTree]:
    """A point as a list like `result.x`. A result's players are matched by name, and `purpose` is for the error."""
    if not isinstance(point, Result):
        return point
    if point.x is None:
        raise InputError(
            f"the result {purpose} holds no strategies, since its federation was masked. Each player can start from "
            "its own result, with `mpfl join --start`"
        )
    by_name = dict(zip(point.names, point.x, strict=True))
    if missing := [name for name in roster.names if name not in by_name]:
        raise InputError(f"the result {purpose} has no player {missing[0]!r}")
    return [by_name[name] for name in roster.names]


def conclude(result: Result, throw: bool) -> Result:
    """Return the result, or raise if it is a failure and `throw` is set."""
    if throw and not result.status.is_success:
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
