"""μ and ℓ of a linear map J: the least of ⟨Jv, v⟩/‖v‖², and the most of ‖Jv‖²/⟨Jv, v⟩."""

import math
import warnings
from collections.abc import Callable

import numpy as np

from mpfl.research.reference import NEGLIGIBLE_MONOTONICITY

_ITERATIONS = 500

Products = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
"""v → (Jv, Jᵀv)."""


def of_matrix(jacobian: np.ndarray) -> tuple[float, float]:
    """Exactly. The eigenvalues of J itself would give wrong values, unless it is symmetric."""
    if not np.isfinite(jacobian).all():
        return math.nan, math.nan
    values, axes = np.linalg.eigh((jacobian + jacobian.T) / 2)
    mu = _beyond_rounding(values[0], np.abs(jacobian).max())
    if mu <= 0:
        return mu, math.inf
    whitened = jacobian @ (axes / np.sqrt(values))
    return mu, float(np.linalg.eigvalsh(whitened.T @ whitened)[-1])


def of_products(products: Products, dimension: int) -> tuple[float, float]:
    """Without the matrix. These are Rayleigh quotients, so μ errs upwards and ℓ downwards."""
    from scipy.sparse.linalg import LinearOperator, lobpcg  # slow to import, and only large games need it

    start = np.random.default_rng(0).standard_normal(dimension)
    scale = float(np.linalg.norm(products(start)[0]) / np.linalg.norm(start))
    if not 0 < scale < math.inf:
        return (0.0, math.inf) if scale == 0 else (math.nan, math.nan)

    def linear(function: Callable[[np.ndarray], np.ndarray]) -> LinearOperator:
        return LinearOperator((dimension, dimension), lambda vector: function(vector.ravel()), dtype=np.float64)

    def extreme(matrix: LinearOperator, metric: LinearOperator | None, largest: bool) -> float:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # of stopping short of `tol`
            values = lobpcg(matrix, start[:, None].copy(), metric, tol=1e-7, maxiter=_ITERATIONS, largest=largest)[0]
        return scale * float(values[0])

    symmetric = linear(lambda vector: np.add(*products(vector)) / (2 * scale))
    mu = _beyond_rounding(extreme(symmetric, None, largest=False), scale)
    if mu <= 0:
        return mu, math.inf
    return mu, extreme(linear(lambda vector: products(products(vector)[0] / scale)[1] / scale), symmetric, largest=True)


def _beyond_rounding(mu: float, scale: float) -> float:
    return float(mu) if abs(mu) > NEGLIGIBLE_MONOTONICITY * scale else 0.0
