"""Each player's own minimisation, by the same Newton steps with a line search."""

from typing import NamedTuple

import numpy as np

from mpfl.local.newton.iterate import Iterate, Problem
from mpfl.local.newton.linearisation import Direction, Linearisation
from mpfl.local.newton.steps import advance, is_unsettled, limit, longest_step
from mpfl.local.objective import OwnObjective
from mpfl.local.sets import Sets

UNBOUNDED = 1e15
"""In lengths, how far a descent must go for its loss to count as unbounded."""
_CLOSENESS = 0.05
"""How far inside its set, in lengths, a descent begins. It is near enough to stay in its valley."""
_REGULARISATION = 1e-9
_FEWEST_ITERATIONS, _MOST_ITERATIONS = 15, 200
_PIECES_VISITED = 10**6
"""Bounds a descent's iterations where a large table has a kink in each sample."""
_LONGEST = 8
"""In lengths, the most that a line search extends a step to."""
_MOST_TRIALS = 12
_FEASIBLE = 1e-12
_EMPTY = 1e-7


class Descent(NamedTuple):
    """The last three have an entry for each player."""

    iterate: Iterate
    x: np.ndarray
    is_nonconvex: np.ndarray
    is_unbounded: np.ndarray
    is_undefined: np.ndarray


def begin(problem: Problem, objective: OwnObjective, x: np.ndarray) -> Iterate:
    """Bounds alone are kept by clipping: a barrier would push coordinates on a plateau of the loss ever further out."""
    return problem.start(objective, x, closeness=_CLOSENESS, is_projected=problem.has_only_bounds)


def descend(
    problem: Problem,
    objective: OwnObjective,
    iterate: Iterate,
    players: np.ndarray,
    tol: float = 1e-6,
    most: int = _MOST_ITERATIONS,
) -> Descent:
    """Take the marked `players` to a local minimum, to within `tol` of each coordinate's length."""
    owners, active, x = problem.owners, players.copy(), iterate.x
    is_nonconvex, is_unbounded, is_undefined = np.zeros((3, owners.players), bool)
    damping, farthest = np.zeros(owners.players), UNBOUNDED * (np.abs(x) + iterate.length)
    pieces = problem.pieces.stop - problem.pieces.start
    for _ in range(min(most, max(_FEWEST_ITERATIONS, _PIECES_VISITED // max(pieces, 1)))):
        here = Linearisation(problem, iterate, objective)
        is_undefined |= active & here.is_undefined
        is_nonconvex |= active & ~here.is_undefined & here.is_nonconvex
        active &= ~is_undefined
        # The first term keeps a step within about two lengths, and vanishes at a minimum.
        is_trusted = objective.is_quadratic & ~here.is_nonconvex
        reach = np.abs(here.residual) / (2 * here.length) * owners.spread(~is_trusted)
        here.factorise(reach + owners.spread(damping + _REGULARISATION) * here.stiffness, convexify=True)

        affine = here.direction(None)
        is_near = ~owners.any(~(np.abs(affine.x) <= tol * here.length)) & ~is_unsettled(problem, iterate, affine)
        if (arrived := active & is_near).any():
            x = np.where(owners.spread(arrived), limit(here, affine)[0], x)
        active &= ~is_near
        if not active.any():
            break

        gap, count = problem.gap(iterate)
        gap = gap / np.maximum(count, 1)
        barrier = gap * np.clip((1 - longest_step(problem, iterate, affine, 0.0)) ** 2, 0.01, 0.5)
        direction = here.direction(problem.pairs.spread(barrier) * iterate.weight) if count.any() else affine
        steps = active * longest_step(problem, iterate, direction, 0.005)
        if (searching := active & ~(is_trusted & ~iterate.is_projected & ~problem.has_projection)).any():
            steps = _line_search(here, direction, barrier, steps, searching)
        damping = np.where(steps > 0, damping / 10, 10 * damping + 1)
        iterate = advance(problem, iterate, direction, steps)
        x = np.where(owners.spread(active), problem.sets.inside(iterate.x), x)
        is_unbounded |= active & owners.any(np.abs(x) > farthest)
        active &= ~is_unbounded & (damping < 1e3)
    return Descent(iterate, x, is_nonconvex, is_unbounded, is_undefined)


@np.errstate(all="ignore")
def project(
    sets: Sets, x: np.ndarray, metric: np.ndarray | None = None, fallback: np.ndarray | None = None
) -> np.ndarray:
    """The point y of each player's set that minimises Σ metric·(y − x)².

    `fallback` is a feasible point, if one is known. The search begins there, and it stands in should that fail.

    Raises:
        InputError: If a set is empty.
    """
    nearest = sets.project_simple(x, metric)
    if not sets.is_general.any():
        return nearest
    nearest, unclipped = np.clip(nearest, sets.lower, sets.upper), nearest
    largest = sets.owners.spread(sets.owners.max(np.abs(nearest)))  # or a row whose terms are all noise would be missed
    is_missed = sets.violation(nearest, largest) > _FEASIBLE
    is_outside = sets.is_general & (is_missed | sets.owners.any(nearest != unclipped))
    if not is_outside.any():
        return nearest
    problem = Problem(sets, None)
    objective = OwnObjective(sets.owners, weight=np.ones_like(x) if metric is None else metric, center=x)
    values, jacobian = sets.values(nearest), sets.jacobian(nearest)
    way = np.abs(values - np.clip(values, sets.row_lower, sets.row_upper)) / np.sqrt(jacobian.power(2).sum(axis=1))
    way, y = sets.owners.spread(sets.row_owners.max(np.nan_to_num(way, posinf=0.0))), nearest
    # A set can be far further off than any one of its rows, and a start that is too narrow jams.
    for length in (10 * way, 1e4 * way, 1e8 * way):
        start = problem.start(objective, nearest if fallback is None else fallback, length=length)
        y = np.where(sets.owners.spread(is_outside), descend(problem, objective, start, is_outside, 1e-10, 50).x, y)
        if not (is_outside := sets.violation(y, 1e-3 * way) > _EMPTY).any():
            return y
    if fallback is None:
        raise sets.empty(is_outside)
    return np.where(sets.owners.spread(is_outside), fallback, y)


def _line_search(
    here: Linearisation, direction: Direction, barrier: np.ndarray, steps: np.ndarray, searching: np.ndarray
) -> np.ndarray:
    """Steps that do not raise the barrier function with an exact penalty. Where nothing limits one, it may grow."""
    problem, iterate, objective, pairs = here.problem, here.iterate, here.objective, here.problem.pairs
    penalty = 2 * np.abs(problem.multipliers(iterate.dual + direction.dual, iterate.equal + direction.equal))
    weight = pairs.spread(barrier) * iterate.weight
    weight[problem.pieces] = 0.0

    def merit(steps: np.ndarray) -> np.ndarray:
        trial = advance(problem, iterate, direction, steps)
        excess = problem.sides(trial.x)
        excess[: problem.inequalities] += trial.slack[problem.rows]
        value = objective.evaluate(problem.sets.inside(trial.x))[0]
        return value + problem.row_owners.sum(penalty * np.abs(excess)) - pairs.sum(weight * np.log(trial.slack))

    level = merit(0 * steps)
    allowance = 1e-14 * (np.abs(level) + problem.owners.sum(here.terms * np.abs(iterate.x))) + here.kink_gap
    for _ in range(_MOST_TRIALS):
        found = merit(steps)
        if not (too_long := searching & ~(found <= level + allowance)).any():
            break
        steps = np.where(too_long, steps / 3, steps)
    steps = np.where(too_long, 0.0, steps)

    growing = searching & (steps == 1) & (problem.gap(iterate)[1] == 0) & problem.has_only_bounds
    growing &= level - found > -0.6 * problem.owners.sum(here.residual * direction.x)  # a parabola gives half
    room = _LONGEST / problem.owners.max(np.abs(direction.x) / here.length)
    while (growing := growing & (2 * steps <= room)).any():
        further = merit(np.where(growing, 2 * steps, steps))
        growing &= further < found - allowance
        steps, found = np.where(growing, 2 * steps, steps), np.where(growing, further, found)
    return steps
