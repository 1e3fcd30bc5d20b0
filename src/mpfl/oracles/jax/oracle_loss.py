"""Users' oracles as a loss that compiled code can call and differentiate, so that every method serves them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from mpfl.arrays import Array
from mpfl.errors import PlayerFailed
from mpfl.oracles.jax.callbacks import call_host
from mpfl.oracles.jax.program import Plain
from mpfl.oracles.numpy import FlatOracle

_NO_ROW = -1
_ONE_BY_ONE = partial(jax.pure_callback, vmap_method="sequential")


@dataclass(frozen=True, eq=False)
class OracleLoss(Plain):
    """The oracles of one form. A sample is a row number, and the constants are the player's index and a checksum."""

    has_second_derivatives: bool = False
    oracles: dict[int, FlatOracle] = field(default_factory=dict, repr=False)
    failures: list[PlayerFailed] = field(default_factory=list, repr=False)

    @staticmethod
    def of(size: int, others_size: int, has_data: bool, has_second_derivatives: bool) -> "OracleLoss":
        def loss(own: Array, others: Array, *rest: Array) -> list[Array]:
            return [program.mean(rest[-2:], own, others, [row[None] for row in rest[:-2]], None)[0]]

        vectors = [jax.ShapeDtypeStruct((each,), np.float64) for each in (size, others_size)]
        number = jax.ShapeDtypeStruct((), np.int64)
        arguments = (*vectors, *[number] * has_data)
        program = OracleLoss(loss, arguments, (number, number), "oracle", False, True, has_second_derivatives)
        return program

    def each(self, method: str, index: Array, x: np.ndarray, others: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A method of `FlatOracle` for each of these players, stacked."""
        rows = zip(np.asarray(index).tolist(), np.asarray(x), np.asarray(others), strict=True)
        first, second = zip(*(getattr(self.oracles[player], method)(*row) for player, *row in rows), strict=True)
        return np.array(first), np.array(second)

    def raise_failure(self) -> None:
        if self.failures:
            raise self.failures[0]

    def mean(
        self, constants: Sequence[Array], own: Array, others: Array, sample: list[Array], weights: Array | None
    ) -> tuple[Array, Array]:
        """Inside a trace: the mean loss over the rows in `sample` that have weight, and its gradient."""
        rows = sample[0] if sample else jnp.zeros(0, np.int64)
        rows = rows if weights is None else jnp.where(weights > 0, rows, _NO_ROW)

        @jax.custom_jvp
        def evaluate(*inputs: Array) -> list[Array]:
            return self._call("evaluate", [(), own.shape], inputs)

        def derivative(inputs: tuple[Array, ...], tangents: tuple[Any, ...]) -> tuple[list[Array], list[Array]]:
            value, gradient = evaluate(*inputs)
            jacobians = self._call("second_derivatives", [(len(own), len(own)), (len(own), len(others))], inputs)
            slopes = gradient, jnp.full(len(others), jnp.nan)  # an oracle does not say how others move its value
            varied = [place for place in (0, 1) if not isinstance(tangents[place], SymbolicZero)]
            changes = [sum(each[place] @ tangents[place] for place in varied) for each in (slopes, jacobians)]
            return [value, gradient], changes

        evaluate.defjvp(derivative, symbolic_zeros=True)
        value, gradient = evaluate(own, others, rows, jnp.asarray(constants[0]))
        return value, gradient

    def _call(self, method: str, shapes: list[tuple[int, ...]], inputs: Sequence[Array]) -> list[Array]:
        def callback(own: np.ndarray, others: np.ndarray, rows: np.ndarray, index: np.ndarray) -> Sequence[Any]:
            if not self.failures and np.isfinite(own).all() and np.isfinite(others).all():
                try:
                    chosen = rows[rows != _NO_ROW] if len(rows) else None
                    return list(getattr(self.oracles[int(index)], method)(own, others, chosen))
                except PlayerFailed as failure:  # JAX would log it, and raise an error of its own
                    self.failures.append(failure)
            return [np.full(shape, np.nan) for shape in shapes]

        return call_host(callback, [jax.ShapeDtypeStruct(shape, np.float64) for shape in shapes], inputs, _ONE_BY_ONE)
