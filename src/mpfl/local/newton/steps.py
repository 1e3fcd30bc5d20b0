"""Moving an iterate along a Newton direction, and what the direction to a zero barrier says about the answer."""

from collections.abc import Callable

import numpy as np

from mpfl.local.newton.iterate import Iterate, Problem
from mpfl.local.newton.linearisation import Direction, Linearisation

_MOST_KEPT = 0.1
_CORRECTORS = 2
_EXACT_SLACK = 1e-9
"""A bound's slack is read from the coordinate while it is this large beside it, and carried on its own below."""


def longest_step(problem: Problem, iterate: Iterate, direction: Direction, keep: float) -> np.ndarray:
    """For each player, the step that keeps its slacks and duals positive, as `shortened` gives it."""
    shrinking = np.fmax(-direction.slack / iterate.slack, -direction.dual / iterate.dual)
    steps = shortened(problem.pairs.max(np.where(shrinking > 0, shrinking, 0.0)), keep)
    return np.where(problem.owners.any(~np.isfinite(direction.x)), 0.0, steps)


def shortened(shrinking: np.ndarray, keep: float) -> np.ndarray:
    """The step of at most 1 for a direction that uses up this share of a slack or a dual.

    It leaves at least the share `keep`, and more the shorter it is, since a blocked direction was a poor one.
    """
    to_boundary = 1 / np.maximum(shrinking, 1e-300)
    return np.minimum(1.0, to_boundary * (1 - np.clip(1 - to_boundary, keep, max(keep, _MOST_KEPT * (keep > 0)))))


def corrected(
    problem: Problem, iterate: Iterate, solve: Callable[[np.ndarray], Direction], product: np.ndarray, keep: float
) -> tuple[Direction, np.ndarray]:
    """The direction to these products, bent by Gondzio's correctors wherever that lengthens it, and the steps."""
    pairs, direction, target = problem.pairs, solve(product), product
    steps = longest_step(problem, iterate, direction, keep)
    for _ in range(_CORRECTORS if product.any() else 0):
        if not (is_short := steps < 0.9).any():
            break
        # Of a somewhat longer step, the products that stray tenfold from their player's mean are aimed back.
        (gap, count), hoped = problem.gap(iterate), pairs.spread(np.minimum(1.0, steps + 0.3))
        reached = (iterate.slack + hoped * direction.slack) * (iterate.dual + hoped * direction.dual)
        level = hoped * product + (1 - hoped) * iterate.weight * pairs.spread(gap / np.maximum(count, 1))
        aim = target + np.maximum(np.clip(reached, level / 10, 10 * level) - reached, -10 * level) * (level > 0)
        bent = solve(aim)
        longer = longest_step(problem, iterate, bent, keep)
        if not (is_better := is_short & (longer > steps + 0.03)).any():
            break
        marks = problem.owners, pairs, pairs, problem.row_owners
        own, paired, _, equal = (each.spread(is_better) for each in marks)
        direction = Direction(*map(np.where, (own, paired, paired, equal[problem.inequalities :]), bent, direction))
        target, steps = np.where(paired, aim, target), np.where(is_better, longer, steps)
    return direction, steps


def advance(problem: Problem, iterate: Iterate, direction: Direction, steps: np.ndarray) -> Iterate:
    """Each player takes its own step."""

    def moved(old: np.ndarray, change: np.ndarray, step: np.ndarray) -> np.ndarray:
        return np.where(step > 0, old + step * change, old)

    sets, bounds, by_pair = problem.sets, problem.bounds, problem.pairs.spread(steps)
    x = onto_projections(problem, moved(iterate.x, direction.x, problem.owners.spread(steps)))
    slack, dual = moved(iterate.slack, direction.slack, by_pair), moved(iterate.dual, direction.dual, by_pair)
    room = problem.room(x)
    is_exact = (
        (room > _EXACT_SLACK * np.abs(problem.bound_values)) & (room > slack[bounds] / 2) & ~iterate.is_idle[bounds]
    )
    slack[bounds] = np.where(is_exact, room, slack[bounds])
    equal = moved(iterate.equal, direction.equal, problem.row_owners.spread(steps)[problem.inequalities :])
    return iterate._replace(x=np.clip(x, sets.lower, sets.upper), slack=slack, dual=dual, equal=equal)


def onto_projections(problem: Problem, x: np.ndarray) -> np.ndarray:
    for stacked in problem.sets.projections:
        x[stacked.coordinates] = problem.sets.projection_derivatives(stacked, x[stacked.coordinates])[0]
    return x


def limit(linearisation: Linearisation, affine: Direction) -> tuple[np.ndarray, np.ndarray]:
    """The strategies and the sides' multipliers at a zero barrier, with exact zeros for what is seen to vanish."""
    problem, iterate = linearisation.problem, linearisation.iterate
    slack_left, dual_left = 1 + affine.slack / iterate.slack, 1 + affine.dual / iterate.dual
    x = np.where(np.isnan(linearisation.target), iterate.x + affine.x, linearisation.target)
    is_active = (slack_left < 0.1)[problem.bounds]
    x[problem.bound_places[is_active]] = problem.bound_values[is_active]
    dual = np.where(dual_left < 0.1, 0.0, iterate.dual + affine.dual)
    x = problem.sets.inside(onto_projections(problem, np.where(np.isfinite(x), x, iterate.x)))
    return x, problem.multipliers(dual, iterate.equal + affine.equal)


def is_unsettled(problem: Problem, iterate: Iterate, affine: Direction) -> np.ndarray:
    """For each player, whether a slack or a dual would change sign, so that the step understates the way left."""
    slack_left = 1 + affine.slack / iterate.slack
    return problem.pairs.any(~(np.abs(slack_left - 0.5) < 0.75) & ~iterate.is_idle)


def is_halving(iterate: Iterate, affine: Direction) -> np.ndarray:
    """For each pair, whether its slack and its dual seem both to vanish."""
    slack_left, dual_left = 1 + affine.slack / iterate.slack, 1 + affine.dual / iterate.dual
    return (np.abs(slack_left - dual_left) < 0.3 * (slack_left + dual_left)) & ~iterate.is_idle
