"""Anderson acceleration: the next point is built from the combination of past points with the least residual."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import equinox as eqx
import numpy as np
from numpy.linalg import norm

from mpfl.validation import require_count

_SHORTEST_MEMORY, _LONGEST_MEMORY = 12, 300
_MOST_STORED_VALUES = 2**22
_LEAST_NEWEST_WEIGHT = 0.2
_ALIGNED, _LEAST_REPULSION = 0.7, 0.01


class Anderson(eqx.Module):
    """The accelerating server. `memory` is how many past rounds it keeps; by default the game's size decides."""

    memory: int | None = None

    def __check_init__(self) -> None:
        if self.memory is not None:
            require_count("memory", self.memory, most=2000)

    def capacity(self, dimension: int) -> int:
        """With more rounds in memory than there are variables, an affine game is solved exactly."""
        if self.memory is not None:
            return self.memory + 1
        affordable = max(_SHORTEST_MEMORY, _MOST_STORED_VALUES // dimension)
        return min(dimension + 2 + dimension // 4, _LONGEST_MEMORY, affordable)


class Extrapolation(NamedTuple):
    move: np.ndarray
    """From the newest point to the best combination of points."""
    residual: np.ndarray
    """The residual predicted there."""
    doubt: float
    """How far off that prediction may be."""


@dataclass
class History:
    """Past residuals, the moves that led to them and their Gram matrix, in a ring of fixed size.

    Points are stored as moves, since differences of stored points would lose their last digits.
    """

    residuals: np.ndarray
    moves: np.ndarray
    gram: np.ndarray
    count: int = 0
    written: int = 0

    @staticmethod
    def empty(capacity: int, dimension: int) -> "History":
        return History(np.zeros((capacity, dimension)), np.zeros((capacity, dimension)), np.zeros((capacity, capacity)))

    @property
    def is_filling(self) -> bool:
        """Whether nothing has been forgotten yet, and there is room to learn every direction."""
        return self.count == self.written < len(self.gram) > self.moves.shape[1]

    def clear(self) -> None:
        self.count = self.written = 0

    def forget_all_but_newest(self) -> None:
        self.count = 1

    def forget_older_half(self) -> None:
        self.count = min(self.count, max(2, math.ceil(self.count / 2)))

    def add(self, move: np.ndarray, residual: np.ndarray) -> None:
        slot = self.written % len(self.gram)
        self.count, self.written = min(self.count + 1, len(self.gram)), self.written + 1
        self.moves[slot], self.residuals[slot] = move, residual
        self.gram[slot, self._filled] = self.gram[self._filled, slot] = self.residuals[self._filled] @ residual

    def shift(self, constant: np.ndarray, slope: float) -> None:
        """Add `constant` + `slope`·(point − newest point) to the residual of each point."""
        change = constant.copy()
        for slot in self._slots[::-1]:
            self.residuals[slot] += change
            change -= slope * self.moves[slot]
        residuals = self.residuals[self._filled]
        self.gram[self._filled, self._filled] = residuals @ residuals.T

    def gain(self) -> float:
        """How much the last move changed the residual, per unit of its length. NaN if there was none."""
        if self.count < 2:
            return math.nan
        before, last = self._slots[-2:]
        return float(norm(self.residuals[last] - self.residuals[before]) / (norm(self.moves[last]) or math.nan))

    def is_repelled(self) -> bool:
        """Whether the residual points along the last move, and grew along it."""
        if self.count < 2:
            return False
        before, last = self._slots[-2:]
        move, residual = self.moves[last], self.residuals[last]
        aligned = (v @ move > _ALIGNED * norm(v) * norm(move) for v in (residual, residual - self.residuals[before]))
        return self.gain() > _LEAST_REPULSION and all(aligned)

    def extrapolate(self, distrust: float) -> Extrapolation:
        """Combine the points, taking each residual to be off by the fraction `distrust`."""
        slots, norms = self._slots, np.maximum(self._norms, 1e-140)
        correlation = self.gram[np.ix_(slots, slots)] / norms / norms[:, None]
        inverse_norms = norms.min() / norms
        weights = np.linalg.solve(correlation + distrust**2 * np.eye(self.count), inverse_norms) * inverse_norms
        weights /= weights.sum()
        # On a rotating game the newest point can get no weight, and the same point would then be tried for ever.
        combined = math.sqrt(max(weights * norms @ correlation @ (weights * norms), 0.0))
        least = _LEAST_NEWEST_WEIGHT * min(1.0, combined / norms[-1])
        if abs(weights[-1]) < least:
            share = (math.copysign(least, weights[-1]) - weights[-1]) / (1 - weights[-1])
            weights *= 1 - share
            weights[-1] += share
        by_slot = np.zeros((2, self._filled.stop))
        by_slot[0, slots[1:]], by_slot[1, slots] = -np.cumsum(weights)[:-1], weights
        return Extrapolation(
            by_slot[0] @ self.moves[self._filled],
            by_slot[1] @ self.residuals[self._filled],
            distrust * float(norm(weights * norms)),
        )

    def magnification(self, slope: float, weights: np.ndarray) -> np.ndarray:
        """The most distance per unit of residual between the newest point and recent ones, plain and weighted.

        `slope` times the displacement is added to each stored difference of residuals.
        """
        slots, norms = self._slots, self._norms
        displacement, largest = np.zeros(self.moves.shape[1]), np.zeros(2)
        for age in range(1, self.count):
            if age > 3 and norms[-age - 1] > 1e4 * norms[-1]:
                break
            displacement += self.moves[slots[-age]]
            change = norm(self.residuals[slots[-1]] - self.residuals[slots[-age - 1]] + slope * displacement)
            largest = np.fmax(largest, np.array([norm(displacement), norm(displacement * weights)]) / change)
        return largest

    @property
    def _slots(self) -> np.ndarray:
        """The slots in use, oldest first."""
        return np.arange(self.written - self.count, self.written) % len(self.gram)

    @property
    def _filled(self) -> slice:
        return slice(min(self.written, len(self.gram)))

    @property
    def _norms(self) -> np.ndarray:
        return np.sqrt(self.gram.diagonal()[self._slots])
