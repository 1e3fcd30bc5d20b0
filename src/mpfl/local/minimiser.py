"""A player's local solver: spectral projected gradient (Birgin, Martínez and Raydan) in a diagonal metric."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mpfl.arrays import Array
from mpfl.game.constraints import Box
from mpfl.oracles.jax.group import Group
from mpfl.oracles.jax.kernels import kernel
from mpfl.oracles.jax.objective import Objective

_EPSILON = np.finfo(np.float64).eps
_TOLERANCE = 1e-8
_LEAST_METRIC = 1e-6
_MOST_EVALUATIONS = 1000
_PATIENCE = 100
RUNAWAY = 1e40
"""A search on a loss that is unbounded below ends here, while its squares are still finite."""
_REMEMBERED_VALUES = 10


class Problem(NamedTuple):
    """Minimise loss(y; others) + linear·y + ½ Σ weight·(y − center)² over the player's set."""

    others: Array
    linear: Array
    center: Array
    weight: Array
    start: Array
    metric: Array
    """Roughly the objective's curvature along each coordinate."""


class Solution(NamedTuple):
    y: Array
    """NaN if the loss or its gradient is not finite at the start."""
    value: Array
    """loss + linear·y at `y`."""
    start_value: Array
    evaluations: Array


class _Search(NamedTuple):
    y: Array
    gradient: Array
    value: Array
    heights: Array
    """The objective at the latest accepted points, less its value at `y`."""
    step: Array
    evaluations: Array
    start_value: Array
    first_slope: Array
    least_slope: Array
    patience: Array


@kernel
def minimise(group: Group, problems: Problem) -> Solution:
    """Solve each member's problem. The loss is only ever evaluated inside the member's set."""
    return group.map(_minimise, problems)


def _minimise(member: Group, problem: Problem) -> Solution:
    objective = Objective(member, problem.others)
    metric = problem.metric if member.constraint is None or member.constraint.takes_metric else problem.metric.max()
    mixes_coordinates = not isinstance(member.constraint, Box | None)
    if mixes_coordinates:  # the rounding of one coordinate's vast step would drown the others' steps
        metric = jnp.maximum(metric, _LEAST_METRIC * metric.max())

    def iterate(search: _Search) -> _Search:
        # The first pass has step 0, and so only evaluates the start: one copy of the loss compiles sooner than two.
        first = search.evaluations == 0
        unprojected = search.y - search.step * search.gradient / metric
        y = member.project(unprojected, metric)
        value, gradient = objective.value_and_gradient(y)
        value += problem.linear @ y
        gradient += problem.linear + problem.weight * (y - problem.center)

        move = y - search.y
        length, descent, ascent = move @ (metric * move), move @ search.gradient, move @ gradient
        # A projected step descends by at least length/step. Rounding across the set's boundary can hide that.
        hidden = jnp.where(first, 0.0, jnp.maximum(descent + length / search.step, 0.0))
        descent, ascent = descent - hidden, ascent - hidden
        measured = value - search.value + (problem.weight * move) @ ((y + search.y) / 2 - problem.center)
        # Near the minimum, a difference of values drowns in rounding long before the trapezoid rule does.
        drowned = jnp.abs(descent) < 1e-7 * (jnp.abs(value) + y @ (metric * y))
        plausible = measured < 1e-6 * (jnp.abs(value) + y @ (metric * y))
        change = jnp.where(drowned & plausible, (descent + ascent) / 2, measured)
        finite = jnp.isfinite(value) & jnp.isfinite(ascent)
        accepted = finite & (first | (change <= search.heights.max() + 1e-4 * descent))

        secant = jnp.where(ascent > descent, length / (ascent - descent), 4 * search.step)
        retreat = jnp.where(finite, jnp.clip(secant, search.step / 100, search.step / 2), search.step / 10)
        step = jnp.where(first, 1.0, jnp.where(accepted, jnp.minimum(secant, 1e12), retreat))

        counts = accepted & ~first
        slope = jnp.where(counts, jnp.sqrt(length) / jnp.minimum(search.step, 1.0), jnp.inf)
        first_slope = jnp.where(jnp.isinf(search.first_slope), slope, search.first_slope)
        rounding = 2 * _EPSILON * jnp.abs(y)
        if mixes_coordinates:
            rounding = 8 * _EPSILON * (jnp.abs(y) + jnp.abs(unprojected - search.y)).max()
        at_rest = ~first & (jnp.abs(move) <= rounding).all()
        done = at_rest | (counts & (slope <= _TOLERANCE * first_slope)) | (first & ~finite)
        done |= accepted & (jnp.abs(y).max() > RUNAWAY)
        patience = jnp.where(done, 0, jnp.where(slope < search.least_slope, _PATIENCE, search.patience - 1))
        heights = jnp.append(search.heights[1:] - change, 0.0)
        return _Search(
            jnp.where(accepted, y, jnp.where(first, jnp.nan, search.y)),
            jnp.where(accepted, gradient, search.gradient),
            jnp.where(accepted, value, search.value),
            jnp.where(counts, heights, search.heights),
            step,
            search.evaluations + 1,
            jnp.where(first, value, search.start_value),
            first_slope,
            jnp.minimum(slope, search.least_slope),
            patience,
        )

    heights = jnp.zeros(_REMEMBERED_VALUES)
    start = _Search(problem.start, jnp.zeros_like(problem.start), 0.0, heights, 0.0, 0, 0.0, np.inf, np.inf, _PATIENCE)
    end = jax.lax.while_loop(lambda s: (s.patience > 0) & (s.evaluations < _MOST_EVALUATIONS), iterate, start)
    return Solution(end.y, end.value, end.start_value, end.evaluations)


@kernel
def evaluate(group: Group, x: Array, others: Array) -> tuple[Array, Array]:
    """Each member's loss and gradient at the point of its set nearest to `x`."""
    return group.map(
        lambda member, x, others: Objective(member, others).value_and_gradient(member.project(x)), x, others
    )
