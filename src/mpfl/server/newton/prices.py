"""The shared rows, written as c(usage) ≤ 0 and c(usage) = 0, with their slacks and prices under the barrier."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from mpfl.game.shared import SharedConstraints
from mpfl.local.newton.iterate import sides_of
from mpfl.local.newton.steps import shortened


class Prices(NamedTuple):
    """An entry for each side: first the inequalities, then the equalities, whose slack and weight are zero."""

    price: np.ndarray
    slack: np.ndarray
    weight: np.ndarray

    def products(self) -> np.ndarray:
        """slack·price/weight of the inequalities."""
        return (self.slack * self.price / self.weight)[self.weight > 0]

    def longest_step(self, move: "Prices", keep: float) -> float:
        shrinking = np.maximum(-move.slack / self.slack, -move.price / self.price)[self.weight > 0]
        return float(shortened(shrinking.max(initial=0.0), keep))

    def moved(self, move: "Prices", step: float) -> "Prices":
        return Prices(self.price + step * move.price, self.slack + step * move.slack, self.weight)


@dataclass(frozen=True)
class Rows:
    """The sides at a usage."""

    values: np.ndarray
    jacobian: sparse.csr_array
    hessian: sparse.csr_array | None

    def on_usage(self, price: np.ndarray) -> np.ndarray:
        """What a unit of each usage costs at these prices."""
        return self._transposed @ price

    def scale(self, reach: np.ndarray) -> np.ndarray:
        """How far each side could move, if the usage could move by `reach`."""
        return self._magnitudes @ reach

    @cached_property
    def _transposed(self) -> sparse.csc_array:
        return self.jacobian.T

    @cached_property
    def _magnitudes(self) -> sparse.csr_array:
        return abs(self.jacobian)


class SharedRows:
    def __init__(self, shared: SharedConstraints | None) -> None:
        self._shared, nothing = shared, np.zeros(0)
        self._sides, self._bounds, self.inequalities = sides_of(
            *((nothing, nothing) if shared is None else (shared.lower, shared.upper))
        )
        self._by_row, self._no_rows = self._sides.T, Rows(nothing, self._sides, None)

    def at(self, usage: np.ndarray, price: np.ndarray | None = None) -> Rows:
        if self._shared is None:
            return self._no_rows
        values, jacobian, hessian = self._shared.linearise(usage, None if price is None else self.by_row(price))
        return Rows(self._sides @ values - self._bounds, self._sides @ jacobian, hessian)

    def by_row(self, price: np.ndarray) -> np.ndarray:
        """Positive at an upper bound, negative at a lower one."""
        return self._by_row @ price

    def violation(self, values: np.ndarray) -> np.ndarray:
        """Of each side."""
        return np.where(np.arange(len(values)) < self.inequalities, np.maximum(values, 0.0), np.abs(values))

    def first(self, usage: np.ndarray, reach: np.ndarray, energy: float) -> Prices:
        """Prices at which the rows together weigh as much as the players' losses."""
        rows = self.at(usage)
        values, scale, is_paired = rows.values, rows.scale(reach), np.arange(len(rows.values)) < self.inequalities
        slack = np.where(-values > scale / 100, -values, np.abs(values) + np.where(scale > 0, scale / 2, 1.0))
        weight = is_paired * (energy or 1.0) / max(len(values), 1)
        return Prices(weight / slack, slack * is_paired, weight)
