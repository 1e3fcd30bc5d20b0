"""The players' optimality conditions, linearised at an iterate and factorised.

With r the gradient of the Lagrangian, c(x) + s = 0 the rows and m = τ·weight, a Newton step solves

    (K + Σ y/s over bounds + ρ)·dx + Jᵀ·dy = −r − Σ ±(m/s − y) over bounds − the change of the forces from outside
    J·dx − (s/y)·dy = −c − m/y

K is the Hessian, less the part of the player's own effect that an announced total already holds.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from mpfl.local.newton.curvature import Curvature, curvature_of
from mpfl.local.newton.iterate import Iterate, Problem
from mpfl.local.newton.kinks import SmoothedKinks
from mpfl.local.newton.kkt import Factors, Kkt
from mpfl.local.newton.matrices import Matrices
from mpfl.local.newton.projections import through_projections
from mpfl.local.objective import OwnObjective

REGULARISATION = 1e-11
"""The softness that makes rows solvable where they repeat, relative to the stiffness."""
_ROUNDING = 16 * np.finfo(np.float64).eps
_RIGID = 1e24
"""The relative weight that holds a coordinate at its bound."""
_OVERSHOOT = 0.6
"""Of a pair's product. It leaves a fifth of the slack and the dual, and not half."""


class Direction(NamedTuple):
    x: np.ndarray
    slack: np.ndarray
    dual: np.ndarray
    equal: np.ndarray


class Linearisation:
    """Evaluates at once, and is factorised by `factorise`.

    Args:
        problem: The players' problems.
        iterate: The point.
        objective: With what the players observe and pay.
        in_total: Whether `others` is an announced total less the player's own part, which then moves with it.
        shift: The announced `others` less `objective.others`, at which the loss is linearised.
    """

    def __init__(
        self,
        problem: Problem,
        iterate: Iterate,
        objective: OwnObjective,
        in_total: bool = False,
        shift: np.ndarray | None = None,
    ) -> None:
        self.problem, self.iterate, self.objective, self._in_total = problem, iterate, objective, in_total
        self.x = x = problem.sets.inside(iterate.x)
        self.value, gradient = objective.loss(x)
        self._kinks = SmoothedKinks(problem, iterate, x, objective.others) if problem.has_kinks else None
        self.kink_gap = 0.0 if self._kinks is None else self._kinks.gap
        if self._kinks is not None:
            gradient = np.where(self._is_kinked, self._kinks.gradient, gradient)
        self.is_undefined = ~np.isfinite(self.value) | problem.owners.any(~np.isfinite(gradient))
        if self.is_undefined.any():
            gradient = np.where(problem.owners.spread(self.is_undefined), 0.0, gradient)
        self.gradient, self._force = gradient, objective.force(x)
        self._multipliers = problem.multipliers(iterate.dual, iterate.equal)
        self.jacobian = problem.jacobian(iterate.x)
        self._bound_force = problem.on_coordinates(problem.bound_signs * iterate.dual[problem.bounds])
        self.residual = gradient + self._force + self._multipliers @ self.jacobian + self._bound_force
        self._shift = 0.0 if shift is None else shift
        self._shift_force = 0.0 if shift is None or self.cross is None else self.cross @ shift
        self.excess = problem.sides(iterate.x)
        self.excess[: problem.inequalities] += iterate.slack[problem.rows]

    @property
    def cross(self) -> sparse.csr_array | None:
        """The gradient's Jacobian in `others`."""
        return self._matrices.cross

    @property
    def curvature(self) -> Curvature:
        """Of the Hessian alone."""
        return self._matrices.curvature

    @cached_property
    def is_nonconvex(self) -> np.ndarray:
        """For each player, whether its problem curves downwards here. Smoothed kinks can do so in a convex loss."""
        if not (self.curvature.least < 0).any():
            return np.zeros(self.problem.owners.players, bool)
        falls = self.curvature.least * np.where(self._matrices.diagonal > 0, self._matrices.diagonal, np.inf)
        return self.problem.owners.any((falls < -REGULARISATION * self.stiffness) & ~self.problem.is_fixed)

    @property
    def has_unsound_kink(self) -> bool:
        return self._kinks is not None and self._kinks.is_unsound(self.length)

    @property
    def on_concave_kink(self) -> np.ndarray:
        """For each player."""
        return np.zeros(self.problem.owners.players, bool) if self._kinks is None else self._kinks.on_concave_kink()

    @cached_property
    def is_singular(self) -> np.ndarray:
        """For each player, whether K alone may not determine its step."""
        problem, losses = self.problem, self.objective.losses
        is_singular = problem.owners.any(self._matrices.is_singular & ~problem.is_fixed)
        return is_singular if losses is None else is_singular | losses.is_kinked

    @cached_property
    def length(self) -> np.ndarray:
        """For each coordinate. It shrinks with the strategy, so that a distant start is forgotten."""
        x, first, owners = np.abs(self.iterate.x), self.iterate.length, self.problem.owners
        shrunk = np.sqrt(owners.mean((x / first) ** 2))
        return x + first * owners.spread(np.where(shrunk > 0, np.clip(shrunk, 1e-30, 1.0), 1.0))

    @cached_property
    def loss_terms(self) -> np.ndarray:
        """For each coordinate, the size of the terms that make up the loss's gradient."""
        hessian, cross, _ = self._matrices.sizes
        smooth = hessian @ np.abs(self.x) + (0.0 if cross is None else cross @ np.abs(self.objective.others))
        if self.problem.has_kinks:  # whose smoothing has a curvature that grows without bound
            smooth = np.where(self._is_kinked, self._first_stiffness * self.length, smooth)
        return np.abs(self.gradient) + smooth

    @cached_property
    def terms(self) -> np.ndarray:
        """The same for all the forces that the residual is the balance of."""
        rows = np.abs(self._multipliers) @ self._matrices.sizes[2]
        return self.loss_terms + np.abs(self._force) + rows + np.abs(self._bound_force)

    @cached_property
    def stiffness(self) -> np.ndarray:
        """For each coordinate, a curvature that is natural for it even where the loss has none."""
        diagonal = self._matrices.diagonal * (~self._is_kinked if self.problem.has_kinks else 1.0)
        stiffness = np.maximum(diagonal, self.terms / self.length)
        if self.objective.weight is not None:
            stiffness += self.objective.weight
        return np.where((stiffness > 1e-250) & (stiffness < 1e250), stiffness, self._first_stiffness)

    def factorise(self, regularisation: np.ndarray, convexify: bool = False, halving: np.ndarray | None = None) -> None:
        """`regularisation` is each coordinate's proximal weight. With `convexify`, every step is a descent.

        Newton's method only halves a slack and a dual that both vanish. Pairs marked as `halving` aim below zero.
        """
        problem, iterate, matrices, stiffness = self.problem, self.iterate, self._matrices, self.stiffness
        slack, dual, bounds, rows = iterate.slack, iterate.dual, problem.bounds, problem.rows
        excess = self.excess * (np.abs(self.excess) > _ROUNDING * (matrices.sizes[2] @ np.abs(iterate.x)))
        residual = self.residual - self._bound_force
        if self._kinks is not None:
            residual = residual + self._kinks.force(None)

        self.target = self._held_at(residual)
        """The bound at which a coordinate is held, and NaN if it is free."""
        is_held = ~np.isnan(self.target)
        diagonal = problem.on_coordinates(dual[bounds] / slack[bounds]) + regularisation
        diagonal += _RIGID * stiffness * is_held + (0.0 if self.objective.weight is None else self.objective.weight)
        residual = np.where(is_held, diagonal * (iterate.x - self.target), residual + self._shift_force)
        matrix = matrices.matrix
        if problem.sets.projections:
            matrix = matrix + through_projections(problem.sets, iterate.x, self.residual, stiffness, residual)
        kkt = Kkt(matrix, self.jacobian) if problem.sets.projections else matrices.kkt
        softness = np.concatenate([slack[rows] / dual[rows], np.zeros(len(iterate.equal))])
        # Rows that repeat each other would make the system singular.
        least = REGULARISATION * (kkt.squares @ (1 / stiffness))
        softness = np.where(softness + least > 0, softness + least, 1.0)
        self.descent = np.zeros_like(residual)
        """A direction of negative curvature that the rows and bounds allow, if `convexify` found one."""
        if convexify and (self.curvature.least < 0).any():
            diagonal = diagonal + self._convexifying(matrix, diagonal, softness)

        self.factors = Factors(kkt, np.concatenate([diagonal, -softness]), stiffness)
        padding = np.zeros(len(iterate.equal))
        self._constant = np.concatenate([-residual, np.concatenate([slack[rows], padding]) - excess])
        self._overshoot: np.ndarray | float = 0.0
        if halving is not None and halving.any():
            self._overshoot = -_OVERSHOOT * slack * dual * halving
            self._constant += self._side(self._overshoot)

    def free_moves(self) -> tuple[np.ndarray, np.ndarray]:
        """dx at a zero barrier if nothing else moves, and its change for each unit of barrier."""
        size = len(self.x)
        return self.factors.solve(self._constant)[:size], self.factors.solve(self._side(self.iterate.weight))[:size]

    def _side(self, product: np.ndarray) -> np.ndarray:
        """What aiming at these products, and not at zero, adds to the right-hand side."""
        problem, iterate, bounds, rows = self.problem, self.iterate, self.problem.bounds, self.problem.rows
        force = problem.on_coordinates(problem.bound_signs * product[bounds] / iterate.slack[bounds])
        if self._kinks is not None:
            force += self._kinks.force(product[problem.pieces])
        return -np.concatenate([force, product[rows] / iterate.dual[rows], np.zeros(len(iterate.equal))])

    def direction(
        self, product: np.ndarray | None, observed: np.ndarray | None = None, force: np.ndarray | float = 0.0
    ) -> Direction:
        """The Newton step to this `product` of each pair, or to zero.

        `observed` is the change of `others` if the player stood still, and `force` that of its prices.
        """
        problem, iterate, size = self.problem, self.iterate, len(self.x)
        slack, dual, bounds, rows = iterate.slack, iterate.dual, problem.bounds, problem.rows
        side = self._constant + (0.0 if product is None else self._side(product))
        product = self._overshoot + (np.zeros_like(slack) if product is None else product)
        side[:size] -= force if observed is None or self.cross is None else self.cross @ observed + force
        dx, multipliers = np.split(self.factors.solve(side), [size])
        dx[problem.is_fixed] = 0.0

        ds, dy = np.empty_like(slack), np.empty_like(dual)
        ds[bounds] = -problem.bound_signs * dx[problem.bound_places]
        dy[bounds] = (product[bounds] - dual[bounds] * ds[bounds]) / slack[bounds] - dual[bounds]
        dy[rows] = multipliers[: problem.inequalities]
        ds[rows] = (product[rows] - slack[rows] * dy[rows]) / dual[rows] - slack[rows]
        if self._kinks is not None:
            others, coupling = self._shift + (0.0 if observed is None else observed), self.objective.coupling
            if self._in_total and coupling is not None:
                others = others - coupling.sensitivity(self.x).seen @ dx / coupling.divisor
            ds[problem.pieces], dy[problem.pieces] = self._kinks.steps(dx, others, product[problem.pieces])
        if iterate.is_idle.any():
            ds[iterate.is_idle] = dy[iterate.is_idle] = 0.0
        return Direction(dx, ds, dy, multipliers[problem.inequalities :])

    def squared_residual(self) -> float:
        """Of all the conditions but the pairs' products, in the units of the start."""
        problem, iterate, stiffness = self.problem, self.iterate, self._first_stiffness
        x, sets, step = iterate.x, problem.sets, (self.residual + self._shift_force) / stiffness
        if (is_clipped := problem.is_fixed | problem.owners.spread(iterate.is_projected)).any():
            step = np.where(is_clipped, np.clip(step, x - sets.upper, x - sets.lower), step)
        for stacked in sets.projections:
            places = stacked.coordinates
            point = x[places] - self.residual[places] / stiffness[places].mean(1, keepdims=True)
            step[places] = x[places] - sets.projection_derivatives(stacked, point)[0]
        scale = self.jacobian.power(2) @ iterate.length**2
        scale[: problem.inequalities] += iterate.slack[problem.rows] ** 2 * _ROUNDING
        total = ((step / iterate.length) ** 2).sum() + (self.excess**2 / np.where(scale > 0, scale, 1.0)).sum()
        if self._kinks is not None:
            weight = iterate.weight[problem.pieces]
            total += ((self._kinks.excess / weight)[weight > 0] ** 2).sum()
        return float(total)

    @cached_property
    def _matrices(self) -> Matrices:
        smoothing = None if self._kinks is None else self._kinks.smoothing
        return Matrices.at(self.problem, self.objective, self.iterate, self.jacobian, smoothing, self._in_total)

    @cached_property
    def _first_stiffness(self) -> np.ndarray:
        return self.problem.owners.spread(self.iterate.energy) / self.iterate.length**2

    def _held_at(self, residual: np.ndarray) -> np.ndarray:
        problem, x, sets = self.problem, self.iterate.x, self.problem.sets
        target = np.where(problem.is_fixed, sets.lower, np.nan)
        if self.iterate.is_projected.any():
            step = np.where(problem.owners.spread(self.iterate.is_projected), residual / self.stiffness, np.nan)
            target = np.where(step > x - sets.lower, sets.lower, np.where(step < x - sets.upper, sets.upper, target))
        return target

    def _convexifying(self, matrix: sparse.csr_array, diagonal: np.ndarray, softness: np.ndarray) -> np.ndarray:
        """The diagonal that turns the least eigenvalue of the system, with its rows eliminated, to its opposite."""
        stiffness, jacobian = self.stiffness, self.jacobian
        firm = 1 / (softness + 1e-6 * (jacobian.power(2) @ (1 / stiffness)))
        rows = jacobian.T @ sparse.diags_array(firm) @ jacobian
        found = curvature_of(matrix + rows + sparse.diags_array(np.minimum(diagonal, 1e6 * stiffness)), stiffness)
        self.descent = found.direction
        return 2 * np.maximum(-found.least, 0.0) * stiffness

    @cached_property
    def _is_kinked(self) -> np.ndarray:
        assert self.problem.losses is not None
        return self.problem.owners.spread(self.problem.losses.is_kinked)
