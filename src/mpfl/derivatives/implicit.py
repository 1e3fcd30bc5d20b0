"""An equilibrium's derivative by the implicit function theorem: dz = −(∂R/∂z)⁻¹·∂R/∂θ·dθ."""

from contextlib import suppress

import numpy as np
from scipy import sparse

from mpfl.derivatives.linearised import CONTINUUM, Linearised
from mpfl.derivatives.parameters import Family
from mpfl.derivatives.solved import Solved
from mpfl.derivatives.tracing import Traced
from mpfl.errors import NotDifferentiable
from mpfl.local.implicit.linear import slope


class Derivative:
    """Of the flat strategies in the flat parameters, at a solved game. Use it with float64 enabled.

    JAX takes ∂R/∂θ for the leaves of θ that it can follow through `build`. For each other number, R is evaluated for
    two more games. Neither way solves anything. A derivative `like` this one, at other parameters, spares it the trace.
    """

    def __init__(self, family: Family, theta: np.ndarray, solved: Solved, like: "Derivative | None" = None) -> None:
        self._family, self._theta = family, theta
        self.linearised = Linearised(*solved)
        # A trace of all the parameters at once holds for any values of them.
        self._record = like._traced[0].record if like and like._is_traced_whole else None
        leaves = [leaf for leaf, place in enumerate(family.places) if place.stop > place.start]
        self._traced: list[Traced] = self._trace(leaves)
        self._differenced = self._difference()

    def forward(self, directions: np.ndarray) -> np.ndarray:
        """For a vector, or for each column of a matrix."""
        return self.linearised.strategies(self.linearised.move(self._change(directions)))

    def reverse(self, weights: np.ndarray) -> np.ndarray:
        adjoint = self.linearised.adjoint(weights)
        gradient = adjoint @ self._differenced
        for each in self._traced:
            gradient[each.places] = each.reverse(adjoint)
        return gradient

    def require_existence(self) -> None:
        """Raise `NotDifferentiable` unless the equilibrium is isolated, and moves smoothly with every parameter."""
        if self.linearised.free_move is not None:
            raise NotDifferentiable(CONTINUUM)
        if self.linearised.may_be_rough:
            size = np.where(np.isfinite(self._theta), np.abs(self._theta), 0.0)
            direction = np.random.default_rng(0).uniform(0.5, 1, len(size)) * np.where(size > 0, size + size.mean(), 1)
            self.linearised.require_smooth(self._change(direction))

    @property
    def _is_traced_whole(self) -> bool:
        return len(self._traced) == 1 and len(self._traced[0].places) == len(self._theta)

    def _change(self, directions: np.ndarray) -> np.ndarray:
        return self._differenced @ directions + sum(each.forward(directions) for each in self._traced)

    def _trace(self, leaves: list[int]) -> list[Traced]:
        """As many of the leaves as JAX can follow, found by halving."""
        with suppress(Exception):  # such as NumPy's or SciPy's refusal of a traced value
            return [Traced(self._family, self._theta, leaves, self.linearised, self._record)] if leaves else []
        self._record, half = None, len(leaves) // 2
        return self._trace(leaves[:half]) + self._trace(leaves[half:]) if half else []

    def _difference(self) -> sparse.csr_array:
        theta, linearised = self._theta, self.linearised
        is_left = np.isfinite(theta)
        for each in self._traced:
            is_left[each.places] = False

        def column(place: int) -> sparse.csc_array:
            def residual(value: float) -> np.ndarray:
                return linearised.residual(self._family.game(np.where(np.arange(len(theta)) == place, value, theta)))

            return sparse.csc_array(slope(residual, theta[place], linearised.sizes)[:, None])

        places = np.flatnonzero(is_left)
        columns = sparse.hstack([sparse.csc_array((len(linearised.sizes), 0)), *map(column, places.tolist())])
        return sparse.csr_array(columns @ sparse.eye_array(len(theta), format="csr")[places])
