"""Players' functions of their own strategy alone, such as contributions and nonlinear rows, with their derivatives."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import sparse

from mpfl.arrays import Array, PyTree
from mpfl.game.blame import blaming, naming
from mpfl.game.roster import Roster
from mpfl.game.shape import Shape
from mpfl.oracles.jax.group import Group
from mpfl.oracles.jax.kernels import kernel
from mpfl.oracles.jax.population import repeated
from mpfl.oracles.jax.program import Routine
from mpfl.oracles.jax.stacking import members_of, stack
from mpfl.oracles.jax.tracing import trace
from mpfl.oracles.sparsity import Entries, Jacobians, assemble


class Function(NamedTuple):
    player: int
    """The place in the roster."""
    start: int
    """Where the player's strategy begins in a flat vector."""
    function: Callable[[PyTree], PyTree]
    players: int = 1
    """How many players in a row have it."""


class Functions:
    """The functions' flattened values, joined, as one function of a flat vector of `dimension` strategies.

    `what` names such a function in errors.
    """

    def __init__(self, roster: Roster, functions: Sequence[Function], dimension: int, what: str) -> None:
        traced: dict[Any, tuple[Routine, int]] = {}
        members, sizes = [], []
        for player, _, function, _ in functions:
            shape = roster.shapes[player]
            if (id(function), shape) not in traced:
                with naming(roster.names[player]), blaming(f"{what} failed when called with its strategy"):
                    traced[id(function), shape] = _trace(function, shape)
            routine, size = traced[id(function), shape]
            members.append(Group(player, shape, routine, (), 1, None, None))
            sizes.append(size)
        counts = np.array([each.players for each in functions], dtype=int)
        self.sizes = np.array(sizes, dtype=int) * counts
        self._shape = int(self.sizes.sum()), dimension
        starts, rows = np.array([each.start for each in functions]), np.cumsum(self.sizes) - self.sizes
        single = np.flatnonzero(counts == 1)
        self._stacks = [
            _Stack(group, starts[single[places]], rows[single[places]], sizes[single[places[0]]])
            for group, places in zip(*stack(roster, [members[place] for place in single]), strict=True)
        ]
        for place in np.flatnonzero(counts > 1):
            member, size, own = members[place], sizes[place], np.arange(counts[place])
            group = repeated(member, member.index + own)
            self._stacks.append(_Stack(group, starts[place] + own * member.shape.size, rows[place] + own * size, size))
        self.is_linear = all(each.is_linear for each in self._stacks)
        self._jacobian: sparse.csr_array | None = None
        self._offset: np.ndarray | None = None

    def values(self, x: np.ndarray) -> np.ndarray:
        if not self.is_linear:
            return self._evaluate(x)
        if self._offset is None:
            self._offset = self._evaluate(np.zeros_like(x))
        return self.jacobian(x) @ x + self._offset

    def jacobian(self, x: np.ndarray) -> sparse.csr_array:
        if self._jacobian is None or not self.is_linear:
            blocks = [each.jacobian(x).placed(each.rows[:, 0], each.columns[:, 0]) for each in self._stacks]
            self._jacobian = assemble(blocks, self._shape)
        return self._jacobian

    def hessian(self, x: np.ndarray, weights: np.ndarray) -> sparse.csr_array | None:
        """That of `weights` · values, or `None` if the functions are linear."""
        curved = [each for each in self._stacks if not each.is_linear]
        blocks = [each.hessian(x, weights).placed(each.columns[:, 0], each.columns[:, 0]) for each in curved]
        return assemble(blocks, (len(x), len(x))) if curved else None

    def _evaluate(self, x: np.ndarray) -> np.ndarray:
        values = np.empty(self._shape[0])
        for each in self._stacks:
            values[each.rows] = _values(each.group, x[each.columns])
        return values


class _Stack:
    """Functions of one form. They stand as the `loss` of a group, which compiles them together.

    Where a derivative is NaN, as a norm's is at 0, it counts as 0, which is a subgradient there.
    """

    def __init__(self, group: Group, starts: np.ndarray, rows: np.ndarray, outputs: int) -> None:
        size = group.shape.size
        self.group, self.is_linear = group, group.loss.program.degree_in([0]) <= 1
        self.columns, self.rows = starts[:, None] + np.arange(size), rows[:, None] + np.arange(outputs)
        self._by_rows = self.is_linear and outputs < size
        """Whether the Jacobian is found from products with its transpose, of which fewer are needed."""
        shape = (outputs, size) if self._by_rows else (size, outputs)
        self._jacobians = Jacobians(len(group), *shape, is_constant=self.is_linear)
        self._hessians = Jacobians(len(group), size, size)

    def jacobian(self, x: np.ndarray) -> Entries:
        def products(directions: np.ndarray, members: np.ndarray | None) -> np.ndarray:
            multiply: Callable[..., Array] = _first_transposed if self._by_rows else _first
            return np.nan_to_num(multiply(*members_of(members, self.group, x[self.columns]), directions))

        found = self._jacobians(products)
        return Entries(found.columns, found.rows, found.values) if self._by_rows else found

    def hessian(self, x: np.ndarray, weights: np.ndarray) -> Entries:
        def products(directions: np.ndarray, members: np.ndarray | None) -> np.ndarray:
            group, own, by_row = members_of(members, self.group, x[self.columns], weights[self.rows])
            return np.nan_to_num(_second(group, own, by_row, directions))

        return self._hessians(products)


def _trace(function: Callable[[PyTree], PyTree], shape: Shape) -> tuple[Routine, int]:
    sizes = []

    def flat(x: Array) -> list[Array]:
        values = shape.on_flat(function)(x)
        sizes.append(len(values))
        return [values]

    return trace(flat, [np.zeros(shape.size)]), sizes[0]


def _along(function: Callable[[Array], Array], x: Array, directions: Array) -> Array:
    return jax.vmap(lambda direction: jax.jvp(function, (x,), (direction,))[1])(directions)


@kernel
def _values(group: Group, x: Array) -> Array:
    return group.map(lambda member, x: member.loss(x)[0], x)


@kernel
def _first(group: Group, x: Array, directions: Array) -> Array:
    return group.map(lambda member, x: _along(lambda x: member.loss(x)[0], x, directions), x)


@kernel
def _first_transposed(group: Group, x: Array, weights: Array) -> Array:
    return group.map(lambda member, x: jax.vmap(jax.vjp(lambda x: member.loss(x)[0], x)[1])(weights)[0], x)


@kernel
def _second(group: Group, x: Array, weights: Array, directions: Array) -> Array:
    def products(member: Group, x: Array, weights: Array) -> Array:
        return _along(jax.grad(lambda x: member.loss(x)[0] @ weights), x, directions)

    return group.map(products, x, weights)
