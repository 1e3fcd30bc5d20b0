"""Looking for a game's other equilibria."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from mpfl.arrays import PyTree
from mpfl.derivatives.linearised import Linearised, model_of
from mpfl.errors import InputError, NotDifferentiable
from mpfl.game.game import Game
from mpfl.game.population import joint_start
from mpfl.research.reference import unless_interrupted
from mpfl.rounds.result import Result
from mpfl.solving import solve
from mpfl.validation import MOST_RUNS, MOST_SEED, require_count

_SAME = 1e-5
"""Two answers are one equilibrium within this relative distance, or within 1,000 times the tolerance."""
_NOTE = "It seems to lie in a continuum of equilibria."


class Equilibria(list[Result]):
    """The distinct equilibria found, in the order of finding."""

    continuum: bool = False
    """Whether some of them seem to be mere samples of infinitely many."""
    failures: int = 0
    """How many starts led to no equilibrium."""


def equilibria(game: Game, starts: int | Sequence[Sequence[PyTree]] = 20, seed: int = 0, **settings: Any) -> Equilibria:
    """Solve from many starts, and return each distinct equilibrium once. The players have checked every one.

    There may be others. If some seem to lie in a continuum, there is a warning, and their messages say so.

    Args:
        game: The game.
        starts: How many: the players' `x0`, and then points spread over their sets. Or the starts themselves, each a
            list like `result.x`.
        seed: Fixes the starts, and all else that is random.
        settings: For `solve`. `max_rounds` is 200 for each start unless it is given.
    """
    if not isinstance(game, Game):
        raise InputError(f"equilibria needs a Game, not a {type(game).__name__}")
    require_count("the seed", seed, MOST_SEED, least=0)
    settings = {"max_rounds": 200, "progress": False} | settings | {"seed": seed, "throw": False}
    found, points = Equilibria(), list[np.ndarray]()
    for start in starts if isinstance(starts, list | tuple) else _spread(game, starts, seed, points):
        result = unless_interrupted(solve(game, start=start, **settings))
        if not result.converged:
            found.failures += 1
            continue
        x, near = game.roster.ravel(result.x), max(_SAME, 1e3 * result.settings["tol"])
        origin = joint_start(game.roster.shapes, 0, game.players) if start is None else game.roster.ravel(start)
        floor = 1e-2 * np.abs(x).mean() + 1e-3 * np.abs(origin).mean()
        if not any((np.abs(x - known) <= near * (np.abs(x) + floor)).all() for known in points):
            points.append(x)
            is_free = _is_free(game, result)
            found.append(replace(result, message=f"{result.message.rstrip('.')}. {_NOTE}") if is_free else result)
            found.continuum |= is_free
    if found.continuum:
        warnings.warn("this game seems to have a continuum of equilibria, of which these are samples", stacklevel=2)
    return found


def _is_free(game: Game, result: Result) -> bool:
    with jax.enable_x64(True), suppress(NotDifferentiable):
        return Linearised(game, result).free_move is not None
    return False


def _spread(game: Game, count: Any, seed: int, found: list[np.ndarray]) -> Iterator[list[PyTree] | None]:
    """`None` for the players' own start, and then a Latin hypercube over the bounds, or around what has been found."""
    require_count("starts", count, MOST_RUNS)
    yield None
    roster, random = game.roster, np.random.default_rng(seed)
    x0 = joint_start(roster.shapes, 0, game.players)
    with jax.enable_x64(True):
        sets = model_of(game, x0).sets
    lower, upper = sets.lower.copy(), sets.upper.copy()
    for places, totals in sets.totals:
        upper[places] = np.fmin(upper[places], lower[places] + (totals - lower[places].sum(1))[:, None])
    for places, ball in sets.balls:
        lower[places] = np.maximum(lower[places], ball.center - ball.radius[:, None])
        upper[places] = np.minimum(upper[places], ball.center + ball.radius[:, None])

    shifts, order = random.integers(count, size=len(x0)), random.permutation(count)
    for index in range(1, count):
        share = (order[(index + shifts) % count] + random.random(len(x0))) / count
        size = np.abs([x0, *found]).max(0)
        reach = (size + (size.mean() if size.mean() > 1e-9 else 1.0)) * random.choice([1, 3, 10])
        centre = np.clip(0.0, lower, upper)
        is_narrow = upper - lower < 1e3 * reach
        low, high = np.where(is_narrow, (lower, upper), np.clip([centre - reach, centre + reach], lower, upper))
        if index % 3 == 1:  # far outside, so that the start is projected onto a vertex or a face
            share = np.where(is_narrow, 0.5 + 100 * (share - 0.5), share)
        point = low + share * (high - low)
        if index % 3 == 0 and len(found) > 1:  # an unstable equilibrium often lies between two stable ones
            first, second = random.permutation(len(found))[:2]
            point = found[first] + share[0] * (found[second] - found[first])
        yield roster.unravel(point)
