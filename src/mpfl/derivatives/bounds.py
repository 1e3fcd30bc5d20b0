"""Bounds on parameters, in the forms that users of SciPy and of JAX write them."""

from contextlib import suppress
from typing import Any

import jax
import numpy as np

from mpfl.arrays import PyTree
from mpfl.derivatives.parameters import Family
from mpfl.errors import InputError
from mpfl.game.constraints import Box
from mpfl.game.rows import is_bounds


def read_bounds(bounds: Any, family: Family, theta: PyTree) -> np.ndarray:
    """The flat lower bounds over the flat upper ones."""
    if bounds is None or isinstance(bounds, Box) or is_bounds(bounds):
        bounds = (None, None) if bounds is None else tuple(vars(bounds).values())[:2]
        readings = [_as_sides]
    else:
        readings = [_as_sides, _as_pairs]
    found = []
    for reading in readings:
        with suppress(TypeError, ValueError):
            sides = reading(bounds, family, theta)
            if sides.shape == (2, family.size) and (sides[0] <= sides[1]).all():
                found.append(sides)
    # With two parameters both readings may fit, and the way of writing has to say which is meant.
    if len(found) == 2 and not np.array_equal(found[0], found[1]):
        found = [sides for sides in found if (sides[0] < sides[1]).any()]
        if len(found) == 2 and all(type(each) is not type(bounds) for each in bounds):
            found = found[1:] if isinstance(bounds, list) else found[:1]
        if len(found) == 2:
            raise InputError(
                "these bounds could be (lower, upper) or a pair for each parameter: write Box(lower, upper)"
            )
    if not found:
        raise InputError(
            "bounds must be (lower, upper), each a number, None or a pytree like theta, or a (lower, upper) pair for "
            "each parameter, and no lower bound may be above its upper one"
        )
    return found[0]


def _as_sides(bounds: Any, family: Family, theta: PyTree) -> np.ndarray:
    if isinstance(bounds, dict):
        raise TypeError
    lower, upper = bounds
    return np.array([_filled(lower, -np.inf, family, theta), _filled(upper, np.inf, family, theta)])


def _as_pairs(bounds: Any, family: Family, theta: PyTree) -> np.ndarray:
    if isinstance(bounds, dict):
        if not (isinstance(theta, dict) and bounds.keys() <= theta.keys()):
            raise TypeError
        sides = ({key: bounds.get(key, (None, None))[side] for key in theta} for side in (0, 1))
        return _as_sides(tuple(sides), family, theta)
    return np.array(
        [[-np.inf if low is None else low, np.inf if high is None else high] for low, high in bounds], float
    ).T


def _filled(bound: Any, missing: float, family: Family, theta: PyTree) -> np.ndarray:
    def fill(value: Any, leaf: Any) -> np.ndarray:
        return np.broadcast_to(np.array(missing if value is None else value, float), np.shape(leaf))

    if bound is None or np.isscalar(bound) or (hasattr(bound, "shape") and bound.size in (1, family.size)):
        return fill(bound if bound is None else np.ravel(bound), np.zeros(family.size))
    structure: Any = jax.tree.structure(theta)
    values = structure.flatten_up_to(bound)
    pairs = zip(values, jax.tree.leaves(theta), strict=True)
    return family.ravel([fill(value, leaf) for value, leaf in pairs if any(leaf is each for each in family.leaves)])
