"""A population as one group, from its arrays and a trace of its first player."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from mpfl.arrays import is_key
from mpfl.game.blame import blaming
from mpfl.game.constraints import Ball, Box, Constraint, FixedTotal, Simplex, split
from mpfl.game.population import SETS, Population, arrays_of
from mpfl.game.shape import Shape, flatten
from mpfl.oracles.black_box import BlackBox
from mpfl.oracles.jax.group import Group
from mpfl.oracles.jax.intake import Intake
from mpfl.oracles.jax.program import Baked, Literal, Shared
from mpfl.oracles.numpy import Oracle


def stack_population(intake: Intake, first: int, population: Population) -> Group | None:
    """The group, or `None` if the players must be taken one by one.

    They must where they differ in something that no trace can take as an argument, and where one has a fault to name.
    """
    count, simple = len(population), split(population.constraint)[0]
    if isinstance(population.loss, Oracle | BlackBox) or (
        not isinstance(simple, SETS) and arrays_of(population.constraint)
    ):
        return None
    member = intake.member(first, population.player(0))
    group = repeated(member, np.arange(first, first + count))

    constants, params = list(group.loss.constants), flatten(dict(population.params or {}))[0]
    for place, leaf in enumerate(params):
        if isinstance(leaf, np.ndarray) and leaf.ndim:
            array = _common(leaf)
            if place not in intake.traced_params or np.isnan(intake.array(array)[0]).any():
                return None
            slot = intake.traced_params.index(place)
            if array is leaf:
                constants[slot] = intake.array(leaf)[0].astype(member.loss.constants[slot].dtype, copy=False)
    table = list(group.table)
    for place, leaf in enumerate(flatten(population.data)[0] if table else ()):
        if _common(leaf) is leaf:
            table[place], is_finite = intake.array(leaf)
            if not is_finite:
                return None

    constraint = group.constraint
    if isinstance(simple, SETS):
        with blaming(f"its constraint does not fit a strategy of shape {member.shape}"):
            constraint = _fitted(simple, member.shape, count)
    return replace(
        group, loss=replace(group.loss, constants=tuple(constants)), table=tuple(table), constraint=constraint
    )


def repeated(member: Group, index: np.ndarray) -> Group:
    """The group of the players at these places in the roster, who are all like the unstacked `member`."""

    def stacked(leaf: Any) -> Any:
        if isinstance(leaf, Literal):
            return Baked(leaf.value, leaf.dtype)
        return Shared(leaf) if is_key(leaf) or np.ndim(leaf) else np.full(len(index), leaf)

    return replace(jax.tree.map(stacked, member), index=index)


def _common(array: np.ndarray) -> np.ndarray:
    """The first row, if the array only repeats it, as `np.broadcast_to` does. Otherwise the array itself."""
    return array[0] if array.strides[0] == 0 else array


def _fitted(simple: Any, shape: Shape, count: int) -> Constraint | None:
    def rows(value: Any) -> np.ndarray:
        return shape.fill_rows(value, count)

    def numbers(value: Any) -> np.ndarray:
        return np.full(count, np.squeeze(value), np.float64)

    if isinstance(simple, Ball):
        return Ball(numbers(simple.radius), rows(simple.center))
    if isinstance(simple, Simplex):
        simple = FixedTotal(0.0, np.inf, simple.total)
    lower, upper = rows(simple.lower), rows(simple.upper)
    if isinstance(simple, FixedTotal):
        return FixedTotal(lower, upper, numbers(simple.total))
    return None if lower.max() == -np.inf and upper.min() == np.inf else Box(lower, upper)
