"""Anderson's least-squares problem, from inner products alone."""

from dataclasses import dataclass

import numpy as np
from numpy.linalg import norm

from mpfl.blas import blas_threads_for

_RELATIVE_NOISE = 1e-7
"""Of a residual, from inexact local solves."""
_LARGEST_GAIN = 20.0
"""If a residual exceeds its prediction by more than this factor, the map is taken to be curved."""
_LEAST_NEWEST_WEIGHT = 0.2


@dataclass
class LeastSquares:
    """Minimises ‖Σ αᵢrᵢ‖² + Σ (αᵢ·errorᵢ)² over weights that add up to 1, where errorᵢ is how far rᵢ may mislead.

    It works on differences of successive residuals, whose inner products keep the digits that a slow direction needs.
    """

    gram: np.ndarray
    """Of the differences, by their slots in the history."""
    norms: np.ndarray
    """Of the residuals, oldest first."""
    curvature: float = 0.0
    """The error of a residual as a guide to the next point, over its squared norm."""
    predicted: float = np.inf
    exposure: float = np.inf
    """How much of the last prediction's error a unit of `curvature` would explain."""

    @staticmethod
    def empty(memory: int) -> "LeastSquares":
        return LeastSquares(np.zeros((memory, memory)), np.zeros(0))

    def solve(self, products: np.ndarray, newest: int, residual: float, rounding: float) -> np.ndarray:
        """The coefficients γ of the differences, given what `History.add` returns, summed over all parties."""
        count = products.shape[1]
        norms = self.norms = np.append(self.norms, residual)[-count - 1 :]
        if count == 0:
            self.curvature, self.predicted = 0.0, np.inf
            return np.zeros(0)
        self.gram[newest, :count] = self.gram[:count, newest] = products[0]
        self.curvature = max(self.curvature / 2, max(residual - _LARGEST_GAIN * self.predicted, 0.0) / self.exposure)

        slots = (newest + 1 + np.arange(count)) % count
        gram, overlap = self.gram[np.ix_(slots, slots)], products[1, slots]
        noise = _RELATIVE_NOISE * norms + rounding + 1e-150
        penalty = (noise + np.minimum(self.curvature * norms, 1.0) * norms) ** 2
        # α = diff([0, γ, 1]), so the penalty is tridiagonal in γ.
        system = gram + np.diag(penalty[:-1] + penalty[1:]) - np.diag(penalty[1:-1], 1) - np.diag(penalty[1:-1], -1)
        scale, right = np.sqrt(system.diagonal()), overlap + penalty[-1] * (np.arange(count) == count - 1)
        with blas_threads_for(count):
            gamma = np.linalg.solve(system / scale / scale[:, None] + 1e-15 * np.eye(count), right / scale) / scale

        def predict() -> float:
            return float(np.sqrt(max(residual**2 - 2 * gamma @ overlap + gamma @ gram @ gamma, 0.0)))

        # On a rotating game the newest point can get no weight, and the same point would then be tried for ever.
        weight, least = 1 - gamma[-1], _LEAST_NEWEST_WEIGHT * min(1.0, predict() / (residual or 1.0))
        if abs(weight) < least:
            gamma *= (1 - np.copysign(least, weight)) / gamma[-1]
        weights = np.diff(gamma, prepend=0.0, append=1.0)
        self.predicted, self.exposure = (
            predict() + float(norm(weights * noise)),
            float(norm(weights * norms**2)) or np.inf,
        )
        return gamma[np.argsort(slots)]
