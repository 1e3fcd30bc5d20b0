"""Reading the coefficients of separable quadratic losses from their traces."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

from mpfl.arrays import Array, to_numpy
from mpfl.game.constraints import Box, FixedTotal
from mpfl.local.soft_terms import SOFT
from mpfl.oracles.jax.derivatives import OTHERS, OWN
from mpfl.oracles.jax.group import Group
from mpfl.oracles.jax.objective import Objective
from mpfl.oracles.jax.second_order import degree
from mpfl.oracles.jax.stacking import members_of

_BLOCK_VALUES = 2**14
"""A block's arrays then stay in the processor's cache."""


class Quadratics(NamedTuple):
    """Players whose gradient is `linear` + `own`·x + `cross`·total, coordinate by coordinate.

    Arrays have a column for each player, or one for all.
    """

    linear: np.ndarray
    own: np.ndarray
    cross: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    amount: np.ndarray | None
    """What each player's coordinates must add up to."""


class Unfit(Exception):
    """The players are not of this kind."""


def block_width(size: int, players: int) -> int:
    return min(players, max(1, _BLOCK_VALUES // size))


def read_quadratics(group: Group, divisor: int, players: int) -> Iterator[Quadratics]:
    """The group in blocks. Raises `Unfit` unless its losses are such, and strictly convex at a fixed total."""
    constraint, size = group.constraint, group.shape.size
    if (
        group.sampler is not None
        or degree(group, OWN, OTHERS) > 1
        or not isinstance(constraint, Box | FixedTotal | None)
    ):
        raise Unfit
    group, width = to_numpy(group), block_width(size, len(group))
    probe = np.random.default_rng(0).uniform(1, 2, size)
    for start in range(0, len(group), width):
        count = min(width, len(group) - start)
        [block] = members_of(np.minimum(start + np.arange(width), len(group) - 1), group)  # one shape compiles once
        linear, own, cross, own_probed, cross_probed = (
            np.asarray(each)[:count] for each in _coefficients(block, probe)
        )
        is_diagonal = (
            np.allclose(probed, probe * each, rtol=1e-13, atol=0)
            for probed, each in ((own_probed, own), (cross_probed, cross))
        )
        cross = cross / divisor
        if not (all(is_diagonal) and (own > np.maximum(cross, 0)).all() and np.isfinite(linear + own + cross).all()):
            raise Unfit
        if (np.abs(own + (players - 1) * cross) < SOFT * own).any():  # only soft terms resist a move of everyone
            raise Unfit
        bounds = (np.full((1, size), side) for side in (-np.inf, np.inf))
        if block.constraint is not None:
            bounds = (side[:count] for side in (block.constraint.lower, block.constraint.upper))
        amount = block.constraint.total[:count] if isinstance(block.constraint, FixedTotal) else None
        yield Quadratics(*map(_columns, (linear, own - cross, cross, *bounds)), amount)  # type: ignore[call-arg]


def _columns(rows: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray((rows[:1] if (rows == rows[0]).all() else rows).T)


@jax.jit
def _coefficients(group: Group, probe: Array) -> tuple[Array, ...]:
    """The gradient at zero, and its changes with all of `own` and all of `others`, by ones and by `probe`."""

    def read(member: Group) -> tuple[Array, ...]:
        zeros = 0 * probe
        linear, change = jax.linearize(lambda x, others: Objective(member, others).gradient(x), zeros, zeros)
        return linear, *(change(*moves) for each in (zeros + 1, probe) for moves in ((each, zeros), (zeros, each)))

    return group.map(read)
