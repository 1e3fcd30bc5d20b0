"""The server's part of an equilibrium's derivative: the conditions that tie the players together.

Its unknowns are the total (under `Sum` and `Mean`), the usage, the usage's prices and the multipliers of the shared
rows that bind. Its equations, in the same order, are

    total = Σ contributions      usage = Σ usages      prices = multipliers·∇rows(usage)      rows(usage) = bounds
"""

import numpy as np
from scipy import sparse

from mpfl.game.shared import SharedConstraints
from mpfl.local.implicit.binding import RESOLUTION, Sides


def usage_prices(shared: SharedConstraints | None, usage: np.ndarray, multipliers: np.ndarray) -> np.ndarray:
    return np.zeros(0) if shared is None else multipliers @ shared.linearise(usage)[1]


class CouplingConditions:
    """Linearises at once.

    Args:
        shared: The shared rows.
        total: At the equilibrium. It is empty unless players observe it.
        usage: At the equilibrium.
        multipliers: Of all the rows.
        reach: The size of the terms that each entry of the total, and then of the usage, adds up.
        energy: The size of the losses.
    """

    def __init__(
        self,
        shared: SharedConstraints | None,
        total: np.ndarray,
        usage: np.ndarray,
        multipliers: np.ndarray,
        reach: np.ndarray,
        energy: float,
    ) -> None:
        self._usage, self._multipliers, width, nothing = usage, multipliers, len(usage), np.zeros(0)
        values, jacobian, hessian = shared.linearise(usage, multipliers) if shared else (nothing, _blank(0, 0), None)
        scale = abs(jacobian) @ reach[len(total) :]
        lower, upper = (shared.lower, shared.upper) if shared else (nothing, nothing)
        self.rows = Sides.binding(values, lower, upper, scale)
        binding, identity, count = jacobian[self.rows.places], sparse.eye_array(width), len(self.rows.places)
        self.matrix = sparse.block_array(
            [
                [sparse.eye_array(len(total)), None, None, None],
                [None, identity, None, None],
                [None, None if hessian is None else -hessian, identity, -binding.T],
                [None, binding, None, _blank(count, count)],
            ],
            format="csr",
        )
        size, self.outputs = self.matrix.shape[0], len(total) + width
        self.sums = sparse.eye_array(size, self.outputs, format="csr")
        """Puts what the players add up among the equations."""
        announced = np.r_[np.arange(len(total)), self.outputs + np.arange(width)]
        self.announced = sparse.eye_array(size, format="csr")[announced]
        """Picks the total and the prices from the unknowns."""
        is_free = np.abs(multipliers * scale)[self.rows.places] <= RESOLUTION / 10 * energy
        self.is_weak = np.r_[np.zeros(size - count, bool), is_free & (self.rows.signs != 0)]
        self.shifts = np.r_[np.zeros(size - count), -np.ones(count)]
        self.sizes = np.r_[reach, np.abs(multipliers) @ abs(jacobian), scale[self.rows.places]]
        """Of each equation's terms."""

    def residual(self, shared: SharedConstraints | None) -> np.ndarray:
        """The part of the equations that depends on the rows, for these or slightly different ones."""
        if shared is None:
            return np.zeros(self.outputs)
        values, jacobian, _ = shared.linearise(self._usage)
        excess = self.rows.excess(values, shared.lower, shared.upper, self._multipliers[self.rows.places])
        return np.r_[np.zeros(self.outputs), -(self._multipliers @ jacobian), excess]

    def of_multipliers(self, change: np.ndarray) -> np.ndarray:
        """From a change of the unknowns, that of every row's multiplier."""
        every = np.zeros(len(self._multipliers))
        every[self.rows.places] = change[len(change) - len(self.rows.places) :]
        return every

    def row(self, equation: int) -> int:
        """The shared row of one of the last equations."""
        return int(self.rows.places[equation - self.matrix.shape[0]])


def _blank(rows: int, columns: int) -> sparse.csr_array:
    return sparse.csr_array((rows, columns))
