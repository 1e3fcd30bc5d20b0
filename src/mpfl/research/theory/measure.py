"""Finding a game's constants."""

import math
from collections.abc import Sequence
from functools import partial

import jax
import numpy as np

from mpfl.arrays import PyTree
from mpfl.errors import InputError
from mpfl.game.game import Game
from mpfl.research.operator import Operator
from mpfl.research.reference import NEGLIGIBLE_MONOTONICITY, locate
from mpfl.research.theory import monotonicity
from mpfl.research.theory.bounds import Constants
from mpfl.rounds.result import Result
from mpfl.runners.planning import strategies_of

_RANDOM_POINTS = 5
_ASCENT_STEPS = 30
_MAX_DENSE_AT_MANY_POINTS = 256


def constants(game: Game, reference: Result | Sequence[PyTree] | None = None) -> Constants:
    """Measure μ, ℓ, L and σ², which takes every player's data.

    They are exact if the joint gradient is affine and its matrix affordable. Otherwise they are estimated: from
    products with the Jacobian if the game is large, and as the worst at a few points around the equilibrium if it is
    not affine. Estimates err on the hopeful side, and `estimated` names them.

    Args:
        game: The game.
        reference: Its equilibrium, as a result or a list like `result.x`. By default it is found.
    """
    with jax.enable_x64(True), np.errstate(all="ignore"):
        operator = Operator(game)
        points = [operator.project(operator.x0)]
        mu, ell = _monotonicity(operator, points[0])
        if math.isnan(mu):
            raise InputError("the losses' second derivatives are not finite at the start: choose another x0")

        variance = distance = math.nan
        if mu > 0:
            if reference is None:
                centre = locate(game, operator)
            else:
                centre = game.roster.ravel(strategies_of(reference, game.roster, "to measure from"), "the reference")
            distance = float(np.linalg.norm(points[0] - centre))
            if not operator.affine:
                points, mu, ell = _worst_monotonicity(operator, points + _around(operator, centre, points[0]))
            variance = _largest_variance(operator, centre, distance, points)

        tabled = operator.affine and not operator.sampled
        exact = dict.fromkeys(["mu", "ell", "variance"], tabled and operator.fits_dense)
        exact["distance"] = not operator.sampled
        curvatures = {}
        for name, per_sample in (("smoothness", False), ("sample_smoothness", True)):
            values, dense = zip(*(operator.smoothness(point, per_sample=per_sample) for point in points), strict=True)
            curvatures[name], exact[name] = float(np.nanmax(values)), tabled and dense[0]
    return Constants(
        mu,
        ell,
        curvatures["smoothness"],
        curvatures["sample_smoothness"],
        variance if mu > 0 else math.nan,
        distance if mu > 0 else math.nan,
        estimated=frozenset(name for name in exact if not exact[name]),
        constrained=operator.constrained or game.shared is not None,
    )


def _monotonicity(operator: Operator, x: np.ndarray) -> tuple[float, float]:
    if operator.fits_dense and (operator.affine or len(x) <= _MAX_DENSE_AT_MANY_POINTS):
        return monotonicity.of_matrix(operator.linearise(x)[1])
    return monotonicity.of_products(partial(operator.products, x), len(x))


def _worst_monotonicity(operator: Operator, points: list[np.ndarray]) -> tuple[list[np.ndarray], float, float]:
    """The points with finite derivatives, which leaves out a pole on a bound, and the worst μ and ℓ among them."""
    mus, ells = np.array([_monotonicity(operator, point) for point in points]).T
    finite = [point for point, mu in zip(points, mus, strict=True) if not math.isnan(mu)]
    mu = float(np.nanmin(mus))
    if abs(mu) <= NEGLIGIBLE_MONOTONICITY * np.nanmax(mus):  # as for x⁴, whose equilibrium is found only nearly
        return finite, 0.0, math.inf
    return finite, mu, float(np.nanmax(ells))


def _around(operator: Operator, centre: np.ndarray, start: np.ndarray) -> list[np.ndarray]:
    """The centre, the point halfway to the start, and feasible points about as far away as the start."""
    directions = np.random.default_rng(0).standard_normal((_RANDOM_POINTS, len(centre)))
    directions *= np.linalg.norm(start - centre) / np.linalg.norm(directions, axis=1, keepdims=True)
    return [centre, (centre + start) / 2, *map(operator.project, centre + directions)]


def _largest_variance(operator: Operator, centre: np.ndarray, radius: float, points: list[np.ndarray]) -> float:
    """Over the ball of this radius around the centre."""
    if operator.affine and operator.fits_dense:
        return _quadratic_maximum(*operator.variance(centre), operator.variance_hessian(centre), radius)
    values = np.array([operator.variance(point)[0] for point in points])
    largest, x = np.nanmax(values), points[np.nanargmax(values)]
    for _ in range(_ASCENT_STEPS):  # each step raises a convex function, and for a quadratic it is power iteration
        value, slope = operator.variance(x)
        largest, length = np.fmax(largest, value), np.linalg.norm(slope)
        if not 0 < length < np.inf:
            break
        x = operator.project(centre + radius * slope / length)
    return float(largest)


def _quadratic_maximum(value: np.ndarray, slope: np.ndarray, hessian: np.ndarray, radius: float) -> float:
    """The most of a convex quadratic on a ball, through its dual, which has one variable and no gap."""
    from scipy.optimize import minimize_scalar  # slow to import, and a sweep seldom needs it

    if radius == 0:
        return float(value)
    curvatures, axes = np.linalg.eigh(hessian * radius**2 / 2)
    slopes = axes.T @ slope * radius / 2
    length = float(np.linalg.norm(slopes))
    if length == 0:
        return float(value + curvatures[-1])

    def dual(share: float) -> float:
        return share * length + (slopes**2 / (curvatures[-1] - curvatures + share * length)).sum()

    return float(value + curvatures[-1] + minimize_scalar(dual, bounds=(0, 1), options={"xatol": 1e-12}).fun)
