"""SciPy's constraint objects, checked: `lower ≤ f(x) ≤ upper`, a row for each entry of f."""

import sys
from typing import TYPE_CHECKING, Any

import numpy as np

from mpfl.errors import InputError

if TYPE_CHECKING:
    from scipy.sparse import csr_array


def is_linear(constraint: Any) -> bool:
    """Whether this is a `scipy.optimize.LinearConstraint`."""
    return _is_scipys(constraint, "LinearConstraint")


def is_nonlinear(constraint: Any) -> bool:
    """Whether this is a `scipy.optimize.NonlinearConstraint`."""
    return _is_scipys(constraint, "NonlinearConstraint")


def is_bounds(constraint: Any) -> bool:
    """Whether this is a `scipy.optimize.Bounds`."""
    return _is_scipys(constraint, "Bounds")


def _is_scipys(constraint: Any, name: str) -> bool:
    # Whoever made one has imported the module, which takes a third of a second that others are spared.
    return "scipy.optimize" in sys.modules and isinstance(constraint, getattr(sys.modules["scipy.optimize"], name))


def matrix_of(constraint: Any, columns: int, what: str) -> "csr_array":
    """The matrix of a `LinearConstraint` on `columns` variables. `what` names the constraints in errors."""
    from scipy.sparse import csr_array

    matrix = csr_array(constraint.A, dtype=np.float64, copy=True)
    if matrix.shape[1] != columns:
        raise InputError(f"{what} have {matrix.shape[1]} columns for {columns} variables")
    if not np.isfinite(matrix.data).all():
        refuse_rows({"has a coefficient that is not finite": ~np.isfinite(abs(matrix).sum(axis=1))}, what)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    return matrix


def bounds_of(constraint: Any, rows: int, what: str) -> tuple[np.ndarray, np.ndarray]:
    """A lower and an upper bound for each of the constraint's `rows`."""
    try:
        lower, upper = (np.full(rows, np.ravel(bound), dtype=np.float64) for bound in (constraint.lb, constraint.ub))
    except (TypeError, ValueError):
        raise InputError(f"{what} need a bound for each of their {rows} rows, or one for all") from None
    faults = {
        "has a bound that is NaN": np.isnan(lower) | np.isnan(upper),
        "has bounds that no value meets": (lower > upper) | (lower == np.inf) | (upper == -np.inf),
    }
    refuse_rows(faults, what)
    return lower, upper


def refuse_rows(faults: dict[str, np.ndarray], what: str) -> None:
    """Raise `InputError` for the first row that has one of these faults."""
    for fault, rows in faults.items():
        if rows.any():
            raise InputError(f"row {rows.argmax()} of {what} {fault}")
