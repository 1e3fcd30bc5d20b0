"""Linear constraints that bind the players together. They are public, and the server prices them."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from mpfl.errors import InputError

if TYPE_CHECKING:
    from scipy.optimize import LinearConstraint
    from scipy.sparse import csr_array


@dataclass(frozen=True)
class SharedConstraints:
    """`lower ≤ matrix @ x ≤ upper` on the flat joint strategy."""

    matrix: "csr_array"
    lower: np.ndarray
    upper: np.ndarray

    @staticmethod
    def of(constraint: "LinearConstraint", dimension: int) -> "SharedConstraints":
        # SciPy takes a third of a second to import, which games without shared constraints are spared.
        from scipy.optimize import LinearConstraint
        from scipy.sparse import csr_array

        if not isinstance(constraint, LinearConstraint):
            raise InputError(f"shared must be one scipy.optimize.LinearConstraint, not a {type(constraint).__name__}")
        matrix = csr_array(constraint.A, dtype=np.float64)
        lower, upper = np.array(constraint.lb, dtype=np.float64), np.array(constraint.ub, dtype=np.float64)
        if matrix.shape[1] != dimension:
            raise InputError(f"the shared constraints have {matrix.shape[1]} columns for {dimension} variables")
        faults = {
            "has a coefficient that is not finite": ~np.isfinite(abs(matrix).sum(axis=1)),
            "has a bound that is NaN": np.isnan(lower) | np.isnan(upper),
            "has bounds that no value meets": (lower > upper) | (lower == np.inf) | (upper == -np.inf),
        }
        _refuse_rows(faults)
        return SharedConstraints(matrix, lower, upper)

    def violation(self, x: np.ndarray) -> np.ndarray:
        """By how much each row lies above (positive) or below (negative) its bounds."""
        values = self.matrix @ x
        return values - np.clip(values, self.lower, self.upper)

    def price_steps(self, prices: np.ndarray, rate: np.ndarray, x: np.ndarray) -> np.ndarray:
        """`rate` times each row's excess at `x`, or the step to zero if the price would charge for the wrong bound."""
        values = self.matrix @ x
        return np.clip(-prices, rate * (values - self.upper), rate * (values - self.lower))

    def require_complementary(self, x: np.ndarray, prices: np.ndarray, distance: float) -> None:
        """Raise `InputError` unless `x` is within `distance` of meeting every row, and of the bound that is priced."""
        values, slack = self.matrix @ x, distance * np.sqrt(self.matrix.power(2).sum(axis=1))
        faults = {
            "is violated": np.abs(self.violation(x)) > slack,
            "has a price but does not bind": (prices != 0)
            & (np.abs(values - np.where(prices > 0, self.upper, self.lower)) > slack),
        }
        _refuse_rows(faults)


def _refuse_rows(faults: dict[str, np.ndarray]) -> None:
    for fault, rows in faults.items():
        if rows.any():
            raise InputError(f"row {rows.argmax()} of the shared constraints {fault}")
