"""The derivatives in the players' optimality conditions, and what follows from them alone."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from mpfl.local.newton.curvature import Curvature, curvature_of
from mpfl.local.newton.iterate import Iterate, Problem
from mpfl.local.newton.kkt import Kkt
from mpfl.local.objective import OwnObjective
from mpfl.oracles.jax.kinks import Smoothing


@dataclass
class Matrices:
    """`own_effect` is the part of the Hessian that an announced total already holds."""

    sources: tuple[object, ...]
    hessian: sparse.csr_array
    own_effect: sparse.csr_array | None
    cross: sparse.csr_array | None
    jacobian: sparse.csr_array

    @staticmethod
    def at(
        problem: Problem,
        objective: OwnObjective,
        iterate: Iterate,
        jacobian: sparse.csr_array,
        smoothing: Smoothing | None,
        in_total: bool,
    ) -> "Matrices":
        """The last ones, if none of their parts has changed."""
        x, coupling = problem.sets.inside(iterate.x), objective.coupling
        own, cross = objective.losses.hessians(x, objective.others, smoothing) if objective.losses else (None, None)
        rows = problem.sets.hessian(iterate.x, problem.by_row(problem.multipliers(iterate.dual, iterate.equal)))
        charges = coupling.curvature(x, objective.prices) if coupling is not None and objective.is_priced else None
        seen = coupling.sensitivity(x).seen if coupling is not None and in_total else None
        sources, known = (own, rows, charges, seen, jacobian), problem.matrices.get(in_total)
        if isinstance(known, Matrices) and all(a is b for a, b in zip(known.sources, sources, strict=True)):
            return known
        parts = [each for each in (own, rows, charges) if each is not None]
        hessian = sum(parts[1:], parts[0]) if parts else sparse.csr_array((len(x), len(x)))
        own_effect = None if seen is None or coupling is None else cross @ seen / coupling.divisor
        known = problem.matrices[in_total] = Matrices(sources, hessian, own_effect, cross, jacobian)
        return known

    @cached_property
    def matrix(self) -> sparse.csr_array:
        return self.hessian if self.own_effect is None else self.hessian - self.own_effect

    @cached_property
    def kkt(self) -> Kkt:
        return Kkt(self.matrix, self.jacobian)

    @cached_property
    def diagonal(self) -> np.ndarray:
        return np.abs(self.hessian.diagonal())

    @cached_property
    def sizes(self) -> tuple[sparse.csr_array, sparse.csr_array | None, sparse.csr_array]:
        return abs(self.hessian), None if self.cross is None else abs(self.cross), abs(self.jacobian)

    @cached_property
    def curvature(self) -> Curvature:
        return curvature_of(self.hessian, self.diagonal)

    @cached_property
    def is_singular(self) -> np.ndarray:
        if self.own_effect is None:
            return self.curvature.least <= 0
        return curvature_of(self.matrix, self.diagonal + np.abs(self.own_effect.diagonal())).least <= 0
