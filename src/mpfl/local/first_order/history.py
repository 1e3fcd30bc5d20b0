"""One party's memory for Anderson acceleration."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np


@dataclass
class History:
    """The latest output and residual of a fixed-point map, and a ring of the differences between successive ones.

    The players hold their own coordinates and the server holds the prices and what is observed. Inner products are
    sums over all of these parts, and one set of coefficients extrapolates each.
    """

    output: np.ndarray
    residual: np.ndarray
    outputs: np.ndarray
    residuals: np.ndarray
    added: int = 0

    @staticmethod
    def empty(memory: int, outputs: int, residuals: int) -> "History":
        rings = np.zeros((memory, outputs)), np.zeros((memory, residuals))
        return History(np.zeros(outputs), np.zeros(residuals), *rings)

    @property
    def newest(self) -> int:
        """The slot of the latest difference."""
        return (self.added - 2) % len(self.outputs)

    @property
    def next_count(self) -> int:
        """How many differences there are after the next `add`."""
        return min(self.added, len(self.outputs))

    def clear(self) -> None:
        self.added = 0

    def add(self, output: np.ndarray, residual: np.ndarray) -> np.ndarray:
        """Returns the inner products of the new difference of residuals, and of `residual`, with each difference."""
        count = self.next_count
        self.added += 1
        change = residual - self.residual
        if count:
            self.outputs[self.newest], self.residuals[self.newest] = output - self.output, change
        self.output, self.residual = output, residual
        return np.stack([self.residuals[:count] @ change, self.residuals[:count] @ residual])

    def save(self) -> dict[str, np.ndarray]:
        """A copy of what is in use."""
        count = min(max(self.added - 1, 0), len(self.outputs))
        rings = {"outputs": self.outputs[:count].copy(), "residuals": self.residuals[:count].copy()}
        return rings | {"output": self.output, "residual": self.residual, "added": np.array(self.added)}

    def restore(self, saved: Mapping[str, np.ndarray]) -> None:
        """The inverse of `save`."""
        count = len(saved["outputs"])
        self.outputs[:count], self.residuals[:count] = saved["outputs"], saved["residuals"]
        self.output, self.residual, self.added = saved["output"], saved["residual"], int(saved["added"])

    def extrapolate(self, coefficients: np.ndarray) -> np.ndarray:
        """The next point. With no coefficients, it is the latest output."""
        return self.output - coefficients @ self.outputs[: len(coefficients)]
