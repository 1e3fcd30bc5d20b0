"""A generated game as a function of parameters, and its equilibrium's derivative by differences of tight solves."""

from dataclasses import replace
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

import mpfl
from benchmarks.generated import flat


def family_of(generated):
    """θ[0] tilts each player's loss, θ[1] scales every other one, and θ[2] moves bounds and totals."""
    game, convex, random = generated.game, generated.convex, np.random.default_rng(0)
    x = mpfl.solve(game, max_rounds=100).x
    sizes = [np.abs(flat(own)) + (1e-2 * np.abs(flat(x)).mean()) for own in x]
    tilts = [random.standard_normal(len(size)) for size in sizes]

    @cache
    def changed(loss):
        def new_loss(own, others, sample, tilt, unit, factor, **params):
            # A loss that levels off, as in logit pricing, would have no minimum under a tilt that does not.
            place = ravel_pytree(own)[0] / unit
            return factor * loss(own, others, sample, **params) + tilt @ (place if convex else jnp.arctan(place))

        return new_loss

    def widened(constraint, amount):
        match constraint:
            case list():
                return [widened(each, amount) for each in constraint]
            case mpfl.Box(lower, upper) if np.ndim(lower):
                return mpfl.Box(lower - amount * np.abs(np.nan_to_num(lower, neginf=0)), upper)
            case mpfl.Box(lower, upper):
                return mpfl.Box(
                    lower, jax.tree.map(lambda bound: bound + amount * np.nan_to_num(bound, posinf=0), upper)
                )
            case mpfl.FixedTotal(lower, upper, total):
                return mpfl.FixedTotal(lower, upper, total * (1 + amount))
        return constraint

    def build(theta):
        players = [
            replace(
                player,
                loss=changed(player.loss),
                params=player.params | {"tilt": theta[0] * tilt, "unit": size, "factor": 1 + theta[1] * (index % 2)},
                constraint=widened(player.constraint, theta[2]),
            )
            for index, (player, tilt, size) in enumerate(zip(game.players, tilts, sizes, strict=True))
        ]
        return mpfl.Game(players, game.observe, game.shared)

    return build


class Difference(NamedTuple):
    slope: np.ndarray
    uncertainty: float
    """Its distance from the extrapolation at the step before."""
    bend: float
    """By how much the slopes on the two sides differ, less what curvature explains."""
    size: float
    """What errors are relative to: the slope's norm, but at least 1e-4 of the equilibrium's."""


def differences(build, direction):
    """Along `direction` from θ = 0: central differences of tight solves, with Richardson's extrapolation.

    The first step moves the equilibrium by about 1e-3 of its size. It is quartered until two extrapolations agree, so a
    constraint that begins to bind nearby is left behind. A solve that stalls short of 1e-11 counts for what it reached,
    and one that loses its way from `x0` is begun again from the equilibrium.
    """

    def solved(step, start=None):
        return mpfl.solve(build(step * direction), tol=1e-11, max_rounds=100, throw=False, start=start)

    def at(step):
        result = solved(step)
        return flat((result if result.status in ("converged", "stalled") else solved(step, origin.x)).x)

    origin = solved(0.0)
    here, slopes, bends, found = flat(origin.x), [], [], []
    first = min(1e-2, 1e-9 * np.linalg.norm(here) / (np.linalg.norm(at(1e-6) - here) or 1e-300))
    for step in first / 4.0 ** np.arange(12):
        below, above = at(-step), at(step)
        slopes.append((above - below) / (2 * step))
        bends.append((above - 2 * here + below) / step)
        if len(slopes) > 2:
            last, slope = ((16 * short - long) / 15 for long, short in pairwise(slopes[-3:]))
            bend, size = np.linalg.norm(4 * bends[-1] - bends[-2]) / 3, max(map(np.linalg.norm, (slope, 1e-4 * here)))
            found.append(Difference(slope, np.linalg.norm(slope - last), bend, size or 1.0))
            if found[-1].uncertainty <= 1e-7 * size:
                break
    return min(found, key=lambda each: each.uncertainty)
