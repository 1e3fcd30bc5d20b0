"""The form of a strategy, and its conversion to and from a flat vector."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import compress
from numbers import Real
from operator import attrgetter
from typing import Any

import equinox as eqx
import jax
import numpy as np

from mpfl.arrays import Array, PyTree, namespace
from mpfl.errors import InputError

_MOST_OUTPUTS = 64


def is_numeric(leaf: Any) -> bool:
    """Whether a leaf is a number or an array, and not, say, a network's activation function."""
    return hasattr(leaf, "__array__") or (isinstance(leaf, Real) and not isinstance(leaf, bool))


def flatten(tree: PyTree) -> tuple[list[Any], Any]:
    """Flatten a pytree, taking a list of plain numbers as the array that its author meant."""
    return jax.tree.flatten(tree, is_leaf=_is_number_list)


def by_column(data: PyTree) -> PyTree:
    """A data frame as a dict of its columns, and anything else as it is."""
    return {name: data[name] for name in data.columns} if hasattr(data, "columns") else data


def _is_number_list(node: Any) -> bool:
    if type(node) is not list or not node:
        return False
    return all(isinstance(item, Real) or _is_number_list(item) for item in node)


def holds_numbers(leaf: Any) -> bool:
    """Whether a leaf from `flatten` is to become an array."""
    return isinstance(leaf, list) or is_numeric(leaf)


def _variables(tree: PyTree) -> tuple[list[Any], list[bool], Any]:
    """A strategy's leaves, which of them are to be chosen, and its structure.

    Inside an Equinox module only arrays are: a Python number there is a setting, such as a dropout rate.
    """
    outer: Any
    nodes, outer = jax.tree.flatten(tree, is_leaf=lambda node: _is_number_list(node) or isinstance(node, eqx.Module))
    if not any(isinstance(node, eqx.Module) for node in nodes):
        return nodes, list(map(holds_numbers, nodes)), outer
    leaves, chosen = [], []
    for node in nodes:
        inside = isinstance(node, eqx.Module)
        for leaf in jax.tree.leaves(node) if inside else [node]:
            leaves.append(leaf)
            chosen.append(hasattr(leaf, "__array__") if inside else holds_numbers(leaf))
    skeleton = outer.unflatten(node if isinstance(node, eqx.Module) else 0 for node in nodes)
    return leaves, chosen, jax.tree.structure(skeleton)


@dataclass(frozen=True)
class Shape:
    """A pytree's structure, the shapes of the leaves that a player chooses, and its other leaves as they are."""

    structure: Any
    shapes: tuple[tuple[int, ...], ...]
    statics: tuple[tuple[int, Any], ...] = ()

    @staticmethod
    def of(tree: PyTree) -> "Shape":
        if type(tree) is np.ndarray:
            return Shape.array(tree.shape)
        leaves, chosen, structure = _variables(tree)
        return Shape(
            structure,
            tuple(np.shape(leaf) for leaf in compress(leaves, chosen)),
            tuple((place, leaf) for place, leaf in enumerate(leaves) if not chosen[place]),
        )

    @staticmethod
    @lru_cache(maxsize=4096)
    def array(shape: tuple[int, ...]) -> "Shape":
        return Shape(jax.tree.structure(0), (shape,))

    @cached_property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes))

    @cached_property
    def _is_array(self) -> bool:
        return len(self.shapes) == self.structure.num_nodes == 1

    def __str__(self) -> str:
        return ", ".join(map(str, self.shapes))

    def ravel(self, tree: PyTree) -> Array:
        """The numbers of a pytree of this shape, as one float64 vector."""
        leaves = [tree] if type(tree) is np.ndarray else list(compress(*_variables(tree)[:2]))
        xp = namespace(*leaves)
        return xp.concatenate([xp.asarray(leaf, dtype=np.float64).ravel() for leaf in leaves])

    def read(self, tree: PyTree, what: str) -> np.ndarray:
        """Like `ravel`, for a user's pytree that may not fit. `what` names it in the error.

        It may also be flat, or be a saved module, in which the settings have become numbers like the rest.
        """
        given = Shape.of(tree)
        vector = given.ravel(tree) if given.shapes else np.zeros(0)
        if given.size != self.size:
            settings = {place for place, leaf in self.statics if is_numeric(leaf)}
            skipped = {place for place, _ in self.statics} - settings
            kept = [place not in settings for place in range(self.structure.num_leaves) if place not in skipped]
            if settings and len(kept) == len(given.shapes):
                vector = vector[np.repeat(kept, list(map(math.prod, given.shapes)))]
                given = replace(given, shapes=tuple(compress(given.shapes, kept)))
        if given.size != self.size or (len(self.shapes[0]) > 1 < len(given.shapes[0]) and given.shapes != self.shapes):
            raise InputError(f"{what} has shape {given}, but x0 has shape {self}")
        return vector

    def unravel(self, vector: Array) -> PyTree:
        """The inverse of `ravel`."""
        if self._is_array:  # a black box is called a million times
            return vector.reshape(vector.shape[:-1] + self.shapes[0])
        leaves = self._leaves(vector)
        for place, leaf in self.statics:
            leaves.insert(place, leaf)
        return self.structure.unflatten(leaves)

    def on_flat(self, function: Callable[[PyTree], PyTree]) -> Callable[[Array], Array]:
        """A function of a strategy, from a flat vector to a flat vector."""

        def flat(vector: Array) -> Array:
            value = function(self.unravel(vector))
            return Shape.of(value).ravel(value)

        return flat

    def unravel_rows(self, rows: np.ndarray) -> list[PyTree]:
        """A strategy for each row, as views of it."""
        if self._is_array and self.shapes[0]:
            stack = rows.reshape(len(rows), *self.shapes[0])
            return list(stack) if isinstance(stack, np.ndarray) else _unstacked(stack)
        return list(map(self.unravel, rows))

    def fill(self, value: PyTree) -> np.ndarray:
        """A number per coordinate, from what broadcasts to each leaf or from a pytree like this one."""
        filled = np.empty(self.size)
        for leaf, leaf_value in zip(self._leaves(filled), self._by_leaf(value), strict=True):
            leaf[...] = leaf_value
        return filled

    def fill_rows(self, value: PyTree, count: int) -> np.ndarray:
        """Like `fill`, with a row for each of `count` players. The arrays of `value` have that leading axis."""
        filled = np.empty((count, self.size))
        for leaf, given in zip(self._leaves(filled), map(np.asarray, self._by_leaf(value)), strict=True):
            leaf[...] = np.expand_dims(given, tuple(range(1, 1 + leaf.ndim - given.ndim))) if given.ndim else given
        return filled

    def _by_leaf(self, value: PyTree) -> list[Any]:
        if not isinstance(value, np.ndarray | float | int):
            leaves, _, structure = _variables(value)
            if structure == self.structure:
                fixed = dict(self.statics)
                return [leaf for place, leaf in enumerate(leaves) if place not in fixed]
        return [value] * len(self.shapes)

    def summed(self, axis: int | None) -> "Shape":
        """The shape left by summing each leaf over `axis`."""
        if axis is None:
            return self
        if any(not -len(shape) <= axis < len(shape) for shape in self.shapes):
            raise InputError(f"a strategy of shape {self} has no axis {axis} to sum over")
        return replace(self, shapes=tuple(tuple(np.delete(shape, axis).tolist()) for shape in self.shapes))

    def sum_rows(self, rows: Array, axis: int | None) -> Array:
        """Sum each row's strategy over `axis`."""
        if axis is None:
            return rows
        sums = [leaf.sum(axis if axis < 0 else axis + 1).reshape(len(rows), -1) for leaf in self._leaves(rows)]
        return namespace(rows).concatenate(sums, axis=1)

    def spread_rows(self, sums: np.ndarray, axis: int | None) -> np.ndarray:
        """The transpose of `sum_rows`: repeat each entry for every coordinate that adds into it."""
        if axis is None:
            return sums
        rows = np.empty((len(sums), self.size))
        for leaf, leaf_sums in zip(self._leaves(rows), self.summed(axis)._leaves(sums), strict=True):
            leaf[...] = np.expand_dims(leaf_sums, axis if axis < 0 else axis + 1)
        return rows

    def _leaves(self, flat: Array) -> list[Array]:
        leaves, start = [], 0
        for shape in self.shapes:
            end = start + math.prod(shape)
            leaves.append(flat[..., start:end].reshape((*flat.shape[:-1], *shape)))
            start = end
        return leaves


def sizes_of(shapes: Iterable[Shape]) -> np.ndarray:
    """How many numbers each holds."""
    return np.fromiter(map(attrgetter("size"), shapes), np.int64)


def _unstacked(stack: Array) -> list[Array]:
    """In levels, since compiling one operation with thousands of outputs takes minutes."""
    if len(stack) <= _MOST_OUTPUTS:
        return list(jax.numpy.unstack(stack))
    whole = len(stack) - len(stack) % _MOST_OUTPUTS
    blocks = _unstacked(stack[:whole].reshape(-1, _MOST_OUTPUTS, *stack.shape[1:]))
    return [row for block in [*blocks, stack[whole:]] for row in jax.numpy.unstack(block)]
