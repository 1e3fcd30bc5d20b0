"""Spectral projected gradient (Birgin, Martínez and Raydan) in a diagonal metric, for many players at once.

It is plain NumPy over a function that evaluates and one that projects, so it compiles nothing and serves any oracle.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

Evaluate = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
"""From strategies to a loss for each player and the gradients, shaped like the strategies."""
Project = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""From points and a metric to the feasible y that minimise Σ metric·(y − point)²."""

RUNAWAY = 1e40
"""A search on a loss that is unbounded below ends here, while its squares are still finite."""
_EPSILON = np.finfo(np.float64).eps
_ARMIJO = 0.1
_REMEMBERED_VALUES = 10
_PATIENCE = 40
"""Evaluations without a smaller gradient, after which noise or a kink is taken to have ended a search."""


class Minimum(NamedTuple):
    """Where the searches ended. `value`, `start_value` and `evaluations` have an entry for each player."""

    y: np.ndarray
    value: np.ndarray
    """loss + linear·y. It is NaN, and `y` is the start, if the loss or its gradient is not finite there."""
    gradient: np.ndarray
    """Of the whole objective at `y`."""
    start_value: np.ndarray
    evaluations: np.ndarray


class Segments:
    """Sums over each player's coordinates and back, for a matrix with a row per player or a flat vector of `sizes`."""

    def __init__(self, sizes: np.ndarray | None = None) -> None:
        self._sizes = sizes
        self._starts = None if sizes is None else np.cumsum(sizes) - sizes

    def dot(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.einsum("ij,ij->i", a, b) if self._starts is None else np.add.reduceat(a * b, self._starts)

    def spread(self, values: np.ndarray) -> np.ndarray:
        return values[:, None] if self._sizes is None else np.repeat(values, self._sizes)


@np.errstate(all="ignore")
def minimise(
    evaluate: Evaluate,
    project: Project,
    start: np.ndarray,
    metric: np.ndarray,
    *,
    linear: np.ndarray | float = 0.0,
    weight: np.ndarray | float = 0.0,
    center: np.ndarray | float = 0.0,
    sizes: np.ndarray | None = None,
    tol: float = 1e-8,
    max_evaluations: int = 1000,
) -> Minimum:
    """Minimise each player's loss(y) + linear·y + ½ Σ weight·(y − center)², evaluating it only inside its set.

    Args:
        evaluate: The losses and their gradients. A point at which either is not finite is stepped back from.
        project: The projection onto the players' sets.
        start: A row for each player or, with `sizes`, their strategies joined. It need not be feasible.
        metric: Roughly the objective's curvature along each coordinate, positive and shaped like `start`.
        linear: The linear term.
        weight: The weight of the proximal term.
        center: Its center.
        sizes: The number of coordinates of each player, if the arrays are flat.
        tol: A search ends when its projected gradient has fallen by this factor.
        max_evaluations: Or after so many evaluations.
    """
    segments = Segments(sizes)
    dot, spread = segments.dot, segments.spread
    linear = np.broadcast_to(linear, start.shape)

    def objective(y: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        value, gradient = evaluate(y)
        offset = y - center
        pull = weight * offset
        return value + dot(linear, y), dot(pull, offset) / 2, gradient + linear + pull

    y = project(start, metric)
    value, proximal, gradient = objective(y)
    defined = np.isfinite(value + dot(gradient, np.zeros_like(y)))
    start_value = value = np.where(defined, value, np.nan)
    gradient = np.where(spread(defined), gradient, 0.0)
    players = len(value)
    step, evaluations, patience = np.ones(players), np.ones(players, dtype=np.int64), defined * _PATIENCE
    first_slope, least_slope = np.full(players, np.nan), np.full(players, np.inf)
    heights = np.zeros((_REMEMBERED_VALUES, players))  # the objective at the latest points, less its value at y

    for count in range(1, max_evaluations):
        descent = spread(step * (patience > 0)) * gradient / metric
        trial = project(y - descent, metric)
        move = trial - y
        length, size = dot(move, metric * move), dot(y, metric * y)
        slope = np.sqrt(length) / np.minimum(step, 1.0)
        # A set that couples the coordinates rounds the step before it takes most of it back.
        rounding = _EPSILON**2 * (size + dot(descent * (move != 0), metric * descent))
        searching = (patience > 0) & (length > rounding) & ~(slope <= tol * first_slope) & (dot(y, y) < RUNAWAY**2)
        if not searching.any():
            break

        new_value, new_proximal, new_gradient = objective(trial)
        curvature = dot(move, new_gradient - gradient)
        change = new_value - value + new_proximal - proximal
        # Near the minimum a difference of values drowns in rounding long before the trapezoid rule does.
        expected, drowned = length / step, 1e-7 * (np.abs(value) + size)
        change = np.where((expected < drowned) & (change < 10 * drowned), curvature / 2 - expected, change)
        finite = np.isfinite(new_value + curvature)
        accepted = searching & finite & (change <= heights.max(0) - _ARMIJO * expected)

        secant = np.where(curvature > 0, length / curvature, 4 * step)
        retreat = np.where(finite, np.clip(secant, step / 100, step / 2), step / 10)
        step = np.where(accepted, np.minimum(secant, 1e12), retreat)
        first_slope = np.where(accepted & np.isnan(first_slope), slope, first_slope)
        improved = accepted & ((slope < least_slope) | (change < -drowned))
        least_slope = np.where(accepted, np.minimum(slope, least_slope), least_slope)
        patience = searching * np.where(improved, _PATIENCE, patience - 1)
        evaluations += searching
        heights -= np.where(accepted, change, 0.0)
        heights[count % _REMEMBERED_VALUES] = 0.0
        value, proximal = np.where(accepted, new_value, value), np.where(accepted, new_proximal, proximal)
        moved = spread(accepted)
        y, gradient = np.where(moved, trial, y), np.where(moved, new_gradient, gradient)
    return Minimum(y, value, gradient, start_value, evaluations)
