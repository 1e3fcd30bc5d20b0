"""Moving an iterate along a Newton direction, and what the direction to a zero barrier says about the answer."""

import numpy as np

from mpfl.local.newton.iterate import Iterate, Problem
from mpfl.local.newton.linearisation import Direction, Linearisation

_EXACT_SLACK = 1e-9
"""A bound's slack is read from the coordinate while it is this large beside it, and carried on its own below."""


def longest_step(problem: Problem, iterate: Iterate, direction: Direction, keep: np.ndarray | float) -> np.ndarray:
    """For each player, the step of at most 1 that uses up at most the share `keep` of any slack or dual."""
    shrinking = np.fmax(-direction.slack / iterate.slack, -direction.dual / iterate.dual)
    steps = np.minimum(1.0, keep / np.maximum(problem.pairs.max(np.nan_to_num(shrinking)), 1e-300))
    return np.where(problem.owners.any(~np.isfinite(direction.x)), 0.0, steps)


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
