"""Losses that JAX never traces: their authors supply the derivatives, on NumPy arrays."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from mpfl import hashing
from mpfl.arrays import PyTree
from mpfl.errors import PlayerFailed
from mpfl.game.shape import Shape, flatten, holds_numbers
from mpfl.oracles.differences import jacobian, scales, straddle

_DIFFERENCE_STEP = 1e-4


class Oracle(ABC):
    """A loss that gives its own value and gradient. Pass an instance to `Player` in place of a JAX function.

    `own` and `others` have the same form as in a JAX loss, with NumPy arrays of float64 as leaves. `batch` holds some
    rows of the player's `data`, or all of them, in the form of `data`; it is `None` for a player without data. The
    player's `params` come as keyword arguments. The same arguments must give the same answer.
    """

    @abstractmethod
    def value_and_gradient(self, own: PyTree, others: PyTree, batch: PyTree, /, **params: Any) -> tuple[float, PyTree]:
        """The mean loss over `batch`, and its gradient in `own`, in the form of `own`."""

    def second_derivatives(
        self, own: PyTree, others: PyTree, batch: PyTree, /, **params: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        """Optional: the Jacobians of the flattened gradient in the flattened `own` and in the flattened `others`."""
        raise NotImplementedError


@dataclass(frozen=True)
class FlatOracle:
    """One player's oracle on flat vectors, with its answers checked. Whatever goes wrong is a `PlayerFailed`."""

    name: str
    oracle: Any
    shapes: tuple[Shape, Shape]
    data: PyTree
    samples: int
    params: dict[str, Any]
    bounds: tuple[np.ndarray, np.ndarray]
    """Of the player's set. Differences stay within them."""

    @property
    def has_second_derivatives(self) -> bool:
        return type(self.oracle).second_derivatives is not Oracle.second_derivatives

    def evaluate(self, x: np.ndarray, others: np.ndarray, rows: np.ndarray | None = None) -> tuple[float, np.ndarray]:
        """The mean loss over these rows, or over all, and its gradient."""
        shape = self.shapes[0]
        with self._blaming("value_and_gradient"):
            value, gradient = self.oracle.value_and_gradient(*self._arguments(x, others, rows), **self.params)
            return self._scalar(value), shape.read(gradient, "the gradient")

    def second_derivatives(
        self, x: np.ndarray, others: np.ndarray, rows: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The gradient's Jacobians in `x` and in `others`: the oracle's own, or else central differences."""
        if not self.has_second_derivatives:
            return self._differences(lambda x, others: self.evaluate(x, others, rows)[1], x, others)
        with self._blaming("second_derivatives"):
            given = self.oracle.second_derivatives(*self._arguments(x, others, rows), **self.params)
            own, seen = (np.asarray(each.toarray() if hasattr(each, "toarray") else each, float) for each in given)
            for matrix, expected in ((own, (len(x), len(x))), (seen, (len(x), len(others)))):
                if matrix.shape != expected and (min(expected) > 1 or matrix.size != np.prod(expected)):
                    raise ValueError(f"a Jacobian has shape {matrix.shape}, and not {expected}")
            return own.reshape(len(x), len(x)), seen.reshape(len(x), len(others))

    def squared_resolution(self, x: np.ndarray) -> float:
        """How far from `x`, squared, a best response could lie unseen in the noise of the gradient."""
        return 0.0

    def checksum(self) -> int:
        """Of the oracle's class, the data and the params. The oracle's own attributes may change as it works."""
        return checksum((type(self.oracle).__qualname__, self.data, self.params))

    def _arguments(self, x: np.ndarray, others: np.ndarray, rows: np.ndarray | None) -> tuple[PyTree, PyTree, PyTree]:
        whole = rows is None or np.array_equal(rows, np.arange(self.samples))
        batch = self.data if whole else jax.tree.map(lambda column: column[rows], self.data)
        # Copies, which the oracle may write to.
        return self.shapes[0].unravel(np.array(x)), self.shapes[1].unravel(np.array(others)), batch

    def _differences(
        self, gradient: Callable[[np.ndarray, np.ndarray], np.ndarray], x: np.ndarray, others: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The Jacobians of `gradient`."""
        ends = straddle(x, _DIFFERENCE_STEP * scales(x, *self.bounds), *self.bounds)
        seen = jacobian(lambda z: gradient(x, z), others, self._around(others, _DIFFERENCE_STEP))
        return jacobian(lambda y: gradient(y, others), x, ends), seen.reshape(len(x), len(others))

    @staticmethod
    def _around(others: np.ndarray, share: float) -> np.ndarray:
        """Steps of this `share` of each scale, which keep the signs, since a loss may be undefined beyond zero."""
        signs = np.where(others < 0, -np.inf, 0.0), np.where(others < 0, 0.0, np.inf)
        return straddle(others, share * scales(others, *signs), *signs)

    @staticmethod
    def _scalar(value: Any) -> float:
        if not isinstance(value, float) and (value is None or np.size(value) != 1):
            found = "is None" if value is None else f"has shape {np.shape(value)}"
            raise TypeError(f"the value must be a scalar, but {found}")
        return float(value if isinstance(value, float) else np.asarray(value).item())

    @contextmanager
    def _blaming(self, method: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise PlayerFailed.by(self.name, f"{type(self.oracle).__name__}.{method}", error) from error


def checksum(tree: PyTree) -> int:
    """A CRC-32 of the numbers and the text in a pytree, which is the same in any process."""
    parts: list[Any] = []
    for leaf in flatten(tree)[0]:
        if isinstance(leaf, str | int):
            parts.append(str(leaf))
        elif holds_numbers(leaf) and (array := np.ascontiguousarray(leaf)).dtype.kind in "biufc":
            parts.append(array)
    return hashing.crc(*parts)
