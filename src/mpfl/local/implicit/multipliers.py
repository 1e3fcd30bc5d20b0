"""The multipliers that balance the players' gradients, and which of them cannot be told from zero."""

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from mpfl.local.implicit.binding import RESOLUTION

_CLEAR = 1e-4
"""The margin that is sought for a multiplier that has a choice."""


def balance(
    columns: sparse.csr_array, residual: np.ndarray, known: np.ndarray, signs: np.ndarray, forces: np.ndarray
) -> np.ndarray:
    """The multipliers y with `columns` @ (y − `known`) + `residual` = 0, each on the side of zero that `signs` says.

    Where rows repeat each other there are many, and as few as possible are left at zero. The equations are in units of
    about 1, and so is y times `forces`.
    """
    if not len(known):
        return known
    units = 1 / np.where(forces > 0, forces, 1.0)
    scaled = columns @ sparse.diags_array(units)
    normal = splu((scaled.T @ scaled + 1e-13 * sparse.eye_array(len(known))).tocsc())
    change = np.zeros(len(known))
    for _ in range(3):
        change -= normal.solve(scaled.T @ (scaled @ change + residual))
    found = known / units + change
    is_low = (signs != 0) & (signs * found <= RESOLUTION)
    return units * (_off_zero(scaled, found, signs, is_low) if is_low.any() else found)


def _off_zero(scaled: sparse.csr_array, found: np.ndarray, signs: np.ndarray, is_low: np.ndarray) -> np.ndarray:
    """Move along the null space, by a linear program, among the multipliers that are tied to a low one."""
    from scipy.optimize import linprog
    from scipy.sparse.csgraph import connected_components

    labels = connected_components(abs(scaled).T @ abs(scaled), directed=False)[1]
    tied = np.flatnonzero(np.isin(labels, labels[is_low]))
    matrix, count, identity = scaled[:, tied], len(tied), sparse.eye_array(len(tied))
    matrix = matrix[np.flatnonzero(np.diff(matrix.indptr))]
    # In units of the margin, maximise Σ m with m ≤ 1 and m ≤ sign·(found + up − down) + debt, by the least move.
    signed, nothing = sparse.diags_array(1.0 * signs[tied]), sparse.csr_array(matrix.shape)
    solution = linprog(
        np.r_[np.full(2 * count, 1e-5), -np.abs(signs[tied]), np.full(count, 1e3)],
        sparse.hstack([-signed, signed, identity, -identity]),
        signs[tied] * found[tied] / _CLEAR,
        sparse.hstack([matrix, -matrix, nothing, nothing]),
        np.zeros(matrix.shape[0]),
        np.c_[np.zeros(4 * count), np.repeat([np.inf, np.inf, 1, np.inf], count)],
    )
    found = found.copy()
    found[tied] += _CLEAR * (solution.x[:count] - solution.x[count : 2 * count]) if solution.success else 0.0
    return found
