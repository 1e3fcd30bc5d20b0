"""Derivatives from a function's values alone, whatever its noise, without leaving a box."""

import math
from collections.abc import Callable
from itertools import combinations, takewhile
from typing import NamedTuple

import numpy as np

_FIRST_STEP, _RATIO, _MOST_STEPS = 0.1, 3.7, 14
"""Steps fall from a share of the variable's scale. The ratio is no whole number, or rounded values would agree."""
_EXACT, _RESOLVED = 1e-10, 1e-3
"""Errors, relative to the slope's terms: one that ends the search, and one below which a rise is put down to noise."""


class Slope(NamedTuple):
    value: float
    error: float
    curvature: float
    step: float
    noise: float
    """In the function's values."""


def scales(x: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """A length for each variable, to start the steps from."""
    return np.minimum(np.maximum(np.abs(x), 1.0), upper - lower)


def slope(rise: Callable[[float], float], scale: float, room: tuple[float, float], thorough: bool = False) -> Slope:
    """The derivative at 0 of `rise`, which is 0 there and is called only within the `room` below and above.

    Polynomials are laid through the values at ever shorter steps, as in Ridders' method, and the one is taken whose
    successor differs least from it. Only a `thorough` search is sure to see the noise.
    """
    nodes: list[tuple[float, float]] = []
    found: list[Slope] = []
    best, noise = 0, 0.0
    for level in range(_MOST_STEPS if scale > 0 else 0):
        step = _FIRST_STEP * scale / _RATIO**level
        side = math.copysign(step, room[1] - room[0])
        pair = [(offset, rise(offset)) for offset in ((step, -step) if step <= min(room) else (side, side / 2))]
        if not all(math.isfinite(value) for _, value in pair):
            nodes, found = [], []
            continue
        if nodes and not any(value for _, value in pair):  # below the digits that the function gives
            noise = max(noise, min((abs(value) for _, value in nodes if value), default=0.0))
            break
        nodes = [*nodes[-4:], *pair]
        value, curvature = _interpolated(nodes)
        found.append(Slope(value, math.inf, curvature, step, 0.0))
        if len(found) < 2:
            continue
        change = abs(value - found[-2].value)
        found[-2] = found[-2]._replace(error=change)
        if change <= _EXACT * (abs(value) + abs(curvature) * scale) and not thorough:
            return found[-1]._replace(error=change, step=found[-2].step)
        noise = max(each.error * each.step for each in found[-3:-1]) / _RATIO
        best = min(range(len(found) - 1), key=lambda place: found[place].error)
        terms = abs(found[best].value) + abs(found[best].curvature) * found[best].step
        if len(found) > best + 3 + thorough and found[best].error <= _RESOLVED * terms:
            break
    if not found:
        return Slope(0.0 if scale == 0 else math.nan, 0.0, 0.0, 0.0, 0.0)
    errors = [(each.error if each.error < math.inf else 0.0) + noise / each.step for each in found[:-1] or found]
    return found[int(np.argmin(errors))]._replace(error=min(errors), noise=noise)


def _interpolated(nodes: list[tuple[float, float]]) -> tuple[float, float]:
    """The first two derivatives at 0 of the polynomial through the origin and these points, by Neville's scheme."""
    offsets = [offset for offset, _ in nodes]
    fits = [(value / offset, 0.0) for offset, value in nodes]
    for gap in range(1, len(nodes)):
        fits = [
            ((b * p - a * q) / (b - a), (b * dp - a * dq + q - p) / (b - a))
            for a, b, (p, dp), (q, dq) in zip(offsets, offsets[gap:], fits, fits[1:], strict=False)
        ]
    return fits[0][0], 2 * fits[0][1]


def straddle(point: np.ndarray, steps: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """Two rows: values of each variable that are two steps apart, around the point as far as the box allows."""
    middle = np.clip(point, lower + steps, upper - steps)
    return np.clip(np.stack([middle - steps, middle + steps]), lower, upper)


def jacobian(function: Callable[[np.ndarray], np.ndarray], point: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """By differences between the `ends` of `straddle`."""
    columns = []
    for place, (low, high) in enumerate(ends.T.tolist()):
        below, above = (function(moved(point, place, end)) for end in (low, high))
        columns.append((above - below) / (high - low) if high > low else 0 * above)
    return np.array(columns).T


def mixed_derivatives(function: Callable[[np.ndarray], float], ends: np.ndarray, rows: int) -> np.ndarray:
    """Above its diagonal, the first `rows` of the Hessian in the middle of the `ends` of `straddle`.

    An entry takes two calls: the second difference along a diagonal, less those along its two sides.
    """
    middle, steps = ends.mean(0), (ends[1] - ends[0]) / 2
    level, free = function(middle), np.flatnonzero(steps).tolist()

    def second_difference(*places: int) -> float:
        points = np.array([middle, middle])
        points[:, places] = ends[:, places]
        return (function(points[0]) - level) + (function(points[1]) - level)

    along, hessian = {place: second_difference(place) for place in free}, np.zeros((rows, len(middle)))
    for row, column in takewhile(lambda pair: pair[0] < rows, combinations(free, 2)):
        hessian[row, column] = second_difference(row, column) - along[row] - along[column]
        hessian[row, column] /= 2 * steps[row] * steps[column]
    return hessian


def moved(point: np.ndarray, place: int, value: float) -> np.ndarray:
    """A copy with one entry replaced."""
    copy = point.copy()
    copy[place] = value
    return copy
