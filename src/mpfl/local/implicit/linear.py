"""Solving linearised conditions that may be singular, and differencing the conditions themselves."""

from collections.abc import Callable

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from mpfl.errors import InputError, NotDifferentiable
from mpfl.local.newton.equilibration import ruiz

TOLERANCE = 1e-6
"""Equations that are missed by more than this, relative to their terms, have no solution."""
_SHIFT = 1e-10
_ROUNDING = 1e-13
_REFINEMENTS = 20
_STEP = 1e-5


class Equations:
    """A sparse square system, factorised with a slightly shifted diagonal, which refinement takes out again.

    So a singular system, such as one whose rows repeat each other, is solved wherever it has a solution.

    Args:
        matrix: The system.
        shifts: The sign of each diagonal entry's shift.
        is_dropped: The equations, and their unknowns, that are left out. `misses` still tests them.
    """

    def __init__(self, matrix: sparse.sparray, shifts: np.ndarray, is_dropped: np.ndarray) -> None:
        self._kept = kept = np.flatnonzero(~is_dropped)
        whole = sparse.csr_array(matrix)[:, kept]
        entries = whole[kept].tocoo()
        rows, self._columns = ruiz(entries.data, entries.row, entries.col, len(kept), passes=12, order=2)
        self._whole = whole @ sparse.diags_array(self._columns)
        sums = abs(self._whole).sum(axis=1)
        self.units = 1 / np.where(sums > 0, sums, 1.0)
        """Multiplies each equation so that its entries are of about size 1."""
        self.units[kept] = rows
        self._whole = sparse.diags_array(self.units) @ self._whole
        self._matrix = self._whole[kept]
        self._transposed = self._matrix.T.tocsr()
        shifted = self._matrix + sparse.diags_array(_SHIFT * shifts[kept])
        try:
            self._factors = splu(shifted.tocsc(), diag_pivot_thresh=0.01)
        except RuntimeError:
            raise NotDifferentiable("the conditions of the equilibrium are singular or not finite") from None

    def solve(self, sides: np.ndarray) -> np.ndarray:
        """For a vector, or for each column of a matrix. Dropped unknowns are zero."""
        solution = np.zeros(sides.shape)
        solution[self._kept] = (self._refined((sides.T * self.units).T[self._kept], "N").T * self._columns).T
        return solution

    def solve_transposed(self, side: np.ndarray) -> np.ndarray:
        solution = np.zeros(side.shape)
        solution[self._kept] = self._refined(side[self._kept] * self._columns, "T") * self.units[self._kept]
        return solution

    def misses(self, solution: np.ndarray, side: np.ndarray, terms: np.ndarray | None = None) -> np.ndarray:
        """For each equation, dropped ones too, whether `solution` fails it. `side` is a sum of `terms`, if given."""
        scaled = solution[self._kept] / self._columns
        sizes = (side if terms is None else terms) * self.units
        allowed = np.full(len(side), _allowed(sizes, scaled, TOLERANCE))
        allowed[self._kept] = _allowed(sizes, scaled)
        return ~(np.abs(self._whole @ scaled - side * self.units) <= allowed)

    def free_move(self, count: int) -> np.ndarray | None:
        """A direction that the system leaves free, if the first `count` unknowns or equations take part in one."""
        anywhere = np.random.default_rng(0).standard_normal(len(self.units))
        first = np.where(np.arange(len(anywhere)) < count, anywhere, 0.0)
        move = self.solve(first / self.units)
        if self.misses(move, first / self.units)[self._kept].any():
            return move
        # Players who rest on one kink each have their own multiplier, so any force can be met though they are free.
        weights = first[self._kept]
        adjoint = self._refined(weights, "T")
        missed = np.abs(self._transposed @ adjoint - weights).max(initial=0.0)
        return self.solve(anywhere / self.units) if missed > _allowed(weights, adjoint) else None

    def _refined(self, sides: np.ndarray, transposed: str) -> np.ndarray:
        matrix = self._matrix if transposed == "N" else self._transposed
        solution, residual, last = np.zeros(sides.shape), sides, np.inf
        for _ in range(_REFINEMENTS):
            if not 1e-14 * np.abs(sides).max(initial=0.0) < (size := np.abs(residual).max(initial=0.0)) < 0.7 * last:
                break
            solution += self._factors.solve(residual, transposed)
            residual, last = sides - matrix @ solution, size
        return solution


def _allowed(side: np.ndarray, solution: np.ndarray, rounding: float = _ROUNDING) -> float:
    """A singular system's answer to an impossible side is huge, and must excuse no more than its own rounding."""
    return float(TOLERANCE * np.abs(side).max(initial=0.0) + rounding * np.abs(solution).max(initial=0.0))


def slope(function: Callable[[float], np.ndarray], value: float, sizes: np.ndarray) -> np.ndarray:
    """The derivative at `value`, by differences, of a smooth function whose terms have these `sizes`."""
    step = _STEP * (abs(value) or 1.0)
    found = difference(function, value, step)
    # A value that is small beside what it is added to would be lost in the rounding of that.
    if step < _STEP and not (np.abs(found) * step > 1e-8 * sizes).any():
        found = difference(function, value, step := _STEP)
    return np.where(np.abs(found) * step > 1e-15 * sizes, found, 0.0 * found)


def difference(function: Callable[[float], np.ndarray], value: float, step: float) -> np.ndarray:
    """The central one or, if the function refuses values on one side, such as a negative tax, one on the other."""
    step = (value + step) - value
    try:
        above = function(value + step)
    except InputError:
        return (3 * function(value) - 4 * function(value - step) + function(value - 2 * step)) / (2 * step)
    try:
        return (above - function(value - step)) / (2 * step)
    except InputError:
        return (4 * above - 3 * function(value) - function(value + 2 * step)) / (2 * step)
