"""Constraints that bind the players together. They are public, and the server prices them.

Every row is a function of the *usage*: a vector that is linear in each player's strategy and contribution, and that
adds up over the players. So the server needs only that sum, and the players only a price for each of its entries.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mpfl.arrays import Array
from mpfl.errors import InputError
from mpfl.game.blame import blaming
from mpfl.game.rows import bounds_of, is_linear, is_nonlinear, matrix_of, refuse_rows

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_WHAT = "the shared constraints"


@dataclass(frozen=True, eq=False)
class OnTotal:
    """A shared constraint on the flattened sum of the players' contributions, and not on the joint strategy.

    Args:
        constraint: A `scipy.optimize.LinearConstraint`, or a `NonlinearConstraint` whose function is written in JAX.
    """

    constraint: Any


class _Part(NamedTuple):
    """One of the user's constraints."""

    usage: "csr_array"
    """From the joint strategy, or from the total, to this part's entries of the usage."""
    on_total: bool
    rows: "csr_array | Callable[[Array], Array]"
    """From those entries to the rows."""
    lower: np.ndarray
    upper: np.ndarray


class SharedConstraints:
    """`lower ≤ g(usage) ≤ upper`, where usage = `on_joint` @ joint strategy + `on_total` @ sum of contributions.

    Args:
        shared: As in `Game`.
        dimension: Of the joint strategy.
        total: The size of the sum of contributions, or `None` if they cannot be added up.
        adds_strategies: Whether that sum is simply the sum of the flat strategies.
    """

    def __init__(self, shared: Any, dimension: int, total: int | None, adds_strategies: bool = False) -> None:
        from scipy import sparse

        self.given, self._adds_strategies = shared, adds_strategies
        self._parts = [
            _read(each, dimension, total) for each in (shared if type(shared) in (list, tuple) else [shared])
        ]
        self.lower, self.upper = (np.concatenate([part[side] for part in self._parts]) for side in (-2, -1))

        def stacked(on_total: bool, columns: int) -> "csr_array":
            blocks = [
                part.usage if part.on_total == on_total else sparse.csr_array((part.usage.shape[0], columns))
                for part in self._parts
            ]
            return sparse.vstack(blocks, format="csr")

        self.on_joint, self.on_total = stacked(False, dimension), stacked(True, total or 0)
        self.size: int = self.on_joint.shape[0]
        """Of the usage."""

    @property
    def is_linear(self) -> bool:
        return not any(callable(part.rows) for part in self._parts)

    @property
    def shows_strategies(self) -> bool:
        """Whether the usage holds the joint strategy itself, as a nonlinear function of that needs."""
        return any(callable(part.rows) and not part.on_total for part in self._parts)

    @property
    def matrix(self) -> "csr_array | None":
        """The rows as a matrix on the joint strategy, if they are linear in it."""
        if not self.is_linear or (self.on_total.nnz and not self._adds_strategies):
            return None
        if not self.on_total.nnz:
            return self.on_joint
        return (self._constant_jacobian @ (self.on_joint + self._for_each_player(self.on_total))).sorted_indices()

    def of_total(self) -> np.ndarray | None:
        """The usage as a dense matrix on the sum of the strategies, if it depends on nothing else."""
        if not self._adds_strategies:
            return None
        first = self.on_joint[:, : self.on_total.shape[1]]
        if self.on_joint.nnz and (self.on_joint != self._for_each_player(first)).nnz:
            return None
        return (first + self.on_total).toarray()

    def _for_each_player(self, block: "csr_array") -> "csr_array":
        from scipy import sparse

        return sparse.kron(np.ones((1, self.on_joint.shape[1] // block.shape[1])), block, "csr")

    def linearise(self, usage: np.ndarray, prices: np.ndarray | None = None) -> tuple[np.ndarray, "csr_array", Any]:
        """g and its Jacobian at `usage`, and the Hessian of `prices`·g there, which is `None` for linear rows."""
        from scipy import sparse

        if self.is_linear:
            return self._constant_jacobian @ usage, self._constant_jacobian, None
        prices = np.zeros_like(self.lower) if prices is None else prices
        entries = np.split(usage, np.cumsum([part.usage.shape[0] for part in self._parts])[:-1])
        charges = np.split(prices, np.cumsum([len(part.lower) for part in self._parts])[:-1])
        with jax.enable_x64(True):
            values, jacobians, hessians = zip(*map(_linearise, self._parts, entries, charges), strict=True)
        jacobian, hessian = (sparse.block_diag(each, "csr") for each in (jacobians, hessians))
        return np.concatenate(values), jacobian, hessian

    def violation(self, usage: np.ndarray) -> np.ndarray:
        """By how much each row lies above (positive) or below (negative) its bounds."""
        values = self.linearise(usage)[0]
        return values - np.clip(values, self.lower, self.upper)

    def require_complementary(self, usage: np.ndarray, prices: np.ndarray, slack: np.ndarray) -> None:
        """Raise `InputError` unless a usage within `slack` meets every row, and the bound of each that has a price."""
        values, jacobian, _ = self.linearise(usage)
        allowed = abs(jacobian) @ slack
        faults = {
            "is violated": np.abs(self.violation(usage)) > allowed,
            "has a price but does not bind": (prices != 0)
            & (np.abs(values - np.where(prices > 0, self.upper, self.lower)) > allowed),
        }
        refuse_rows(faults, _WHAT)

    def numbers(self) -> list[np.ndarray]:
        """What tells these rows from others, bounds apart. A function is told by its values at one point."""
        matrix = self.matrix
        if matrix is not None:
            return _entries(matrix)
        values = self.linearise(np.linspace(1, 2, self.size))[0].astype(np.float32)
        return [*_entries(self.on_joint), *_entries(self.on_total), values]

    @cached_property
    def _constant_jacobian(self) -> "csr_array":
        from scipy import sparse

        return sparse.block_diag([part.rows for part in self._parts], "csr")


def _entries(matrix: "csr_array") -> list[np.ndarray]:
    entries = matrix.tocoo()
    return [*entries.coords, entries.data]


def _read(constraint: Any, dimension: int, total: int | None) -> _Part:
    from scipy import sparse

    on_total = isinstance(constraint, OnTotal)
    if on_total:
        if total is None:
            raise InputError("OnTotal needs contributions of one shape: give the players a contribution")
        constraint, dimension = constraint.constraint, total
    if is_nonlinear(constraint):
        function = constraint.fun
        with blaming("the function of a shared NonlinearConstraint failed on a flat vector"), jax.enable_x64(True):
            count = jax.eval_shape(lambda vector: _flat(function, vector), np.zeros(dimension)).size
        return _Part(
            sparse.eye_array(dimension, format="csr"), on_total, function, *bounds_of(constraint, count, _WHAT)
        )
    if not is_linear(constraint):
        raise InputError(
            "shared must be a scipy.optimize.LinearConstraint or NonlinearConstraint, OnTotal of one, or a list of "
            f"these, not a {type(constraint).__name__}"
        )
    matrix = matrix_of(constraint, dimension, _WHAT)
    count, bounds = matrix.shape[0], bounds_of(constraint, matrix.shape[0], _WHAT)
    if on_total and len(touched := np.unique(matrix.indices)) < count:  # whichever makes the shorter message
        return _Part(sparse.eye_array(dimension, format="csr")[touched], True, matrix[:, touched], *bounds)
    return _Part(matrix, on_total, sparse.eye_array(count, format="csr"), *bounds)


def _flat(function: Callable[[Array], Any], vector: Array) -> Array:
    return jnp.ravel(jnp.asarray(function(vector), dtype=np.float64))


def _linearise(part: _Part, usage: np.ndarray, prices: np.ndarray) -> tuple[Any, ...]:
    from scipy import sparse

    if not callable(part.rows):
        return part.rows @ usage, part.rows, sparse.csr_array((len(usage),) * 2)
    values, *derivatives = _derivatives(part.rows, usage, prices)
    return np.asarray(values), *map(_sparse, map(np.asarray, derivatives))


def _sparse(derivative: np.ndarray) -> "csr_array":
    """A norm has no derivative at 0, where 0 is a subgradient."""
    from scipy import sparse

    places = np.flatnonzero(derivative != 0)
    entries = np.nan_to_num(derivative.ravel()[places]), np.divmod(places, derivative.shape[1])
    return sparse.csr_array(entries, derivative.shape)


@jax.jit(static_argnums=0)
def _derivatives(function: Callable[[Array], Any], usage: Array, prices: Array) -> tuple[Array, Array, Array]:
    def rows(usage: Array) -> Array:
        return _flat(function, usage)

    return rows(usage), jax.jacobian(rows)(usage), jax.hessian(lambda usage: prices @ rows(usage))(usage)
