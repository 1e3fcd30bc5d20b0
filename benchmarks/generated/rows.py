"""Convex constraints drawn around a given point, each with a multiplier that is complementary to it.

Everything is drawn in units of about 1. `units` then says how the constraint that mpfl gets is written: its argument is
`units` times the point.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.nn import logsumexp
from scipy.optimize import LinearConstraint, NonlinearConstraint
from scipy.sparse import csr_array
from scipy.special import softmax

import mpfl
from benchmarks.generated.case import pick

AT_LEAST, SLACK, AT_MOST, EQUAL = -1, 0, 1, 2
ISOTROPIC = {"total", "ball", "ball and box", "projection"}
"""The sets that need one unit for all their coordinates."""


class Rows(NamedTuple):
    """Constraints as mpfl takes them, and each row's gradient at the point and multiplier."""

    constraints: list
    normals: np.ndarray
    prices: np.ndarray

    def __add__(self, other):
        normals, prices = np.vstack([self.normals, other.normals]), np.r_[self.prices, other.prices]
        return Rows(self.constraints + other.constraints, normals, prices)


class Drawer:
    """`margins` is `"wide"`, `"narrow"` (some slacks and prices are tiny) or `"none"` (some rows bind at no price)."""

    def __init__(self, rng, margins="wide", redundant=False):
        self.rng, self.margins, self.redundant = rng, margins, redundant

    def draw(self, name, point, units):
        return getattr(self, name.replace(" ", "_"))(point, units)

    def none(self, point, units):
        return Rows([], np.zeros((0, len(point))), np.zeros(0))

    def box(self, point, units):
        lower, upper, prices = self._bounds(point, self._sides(len(point), 0.35), one_sided=0.2)
        return Rows([mpfl.Box(lower * units, upper * units)], np.eye(len(point)), prices)

    def total(self, point, units):
        lower, upper, prices = self._bounds(point, self._sides(len(point), 0.35), one_sided=0.0)
        constraint = mpfl.FixedTotal(lower * units, upper * units, (point * units).sum())
        normals = np.vstack([np.eye(len(point)), np.ones(len(point))])
        return Rows([constraint], normals, np.r_[prices, self.rng.standard_normal()])

    def polytope(self, point, units):
        """More rows than coordinates, of which fewer bind."""
        size = len(point)
        sides = self._sides(2 * size, 1.0, equal=0.2) * (np.arange(2 * size) < self.rng.integers(size))
        return self._linear(self.rng.standard_normal((2 * size, size)), self.rng.permutation(sides), point, units)

    def polytope_and_box(self, point, units):
        matrix = self.rng.standard_normal((2, len(point)))
        return self.box(point, units) + self._linear(matrix, self._sides(2, 0.6, equal=0.3), point, units)

    def ramps(self, point, units):
        steps = np.diff(np.eye(len(point)), axis=0)
        return self.box(point, units) + self._linear(steps, self._sides(len(steps), 0.3), point, units, sparse=True)

    def storage(self, point, units):
        """Bounds on every running sum, the last of which is fixed."""
        sides = np.r_[self._sides(len(point) - 1, 0.25), EQUAL]
        return self.box(point, units) + self._linear(np.tri(len(point)), sides, point, units, sparse=True)

    def ball(self, point, units):
        offset = self.rng.standard_normal(len(point))
        distance = np.linalg.norm(offset)
        _, radius, price = self._upper_bounds(np.array([distance]))
        return Rows([mpfl.Ball(radius[0] * units[0], (point - offset) * units)], offset[None] / distance, price)

    def ball_and_box(self, point, units):
        return self.ball(point, units) + self.box(point, units)

    def projection(self, point, units):
        """A box or a ball, of which mpfl is told only how to project onto it."""
        rows = pick(self.rng, [self.box, self.ball])(point, units)
        known = rows.constraints[0]

        def project(own):
            if isinstance(known, mpfl.Box):
                return jnp.clip(own, known.lower, known.upper)
            squared = jnp.maximum(((own - known.center) ** 2).sum(), known.radius**2)
            return known.center + (own - known.center) * known.radius / jnp.sqrt(squared)

        project.onto = known  # for whoever checks the answer
        return rows._replace(constraints=[project])

    def nonlinear(self, point, units):
        """An ellipsoid, a weighted sum of squares and a soft maximum, each scaled to about 1."""
        size = len(point)
        matrix, center = self.rng.standard_normal((4, size)) / np.sqrt(size), point + self.rng.standard_normal(size)
        weights, image = self.rng.uniform(0.2, 2, size) / size, matrix @ (point - center)

        def function(argument):
            offset = argument / units - center
            return jnp.stack([((matrix @ offset) ** 2).sum(), weights @ offset**2, logsumexp(matrix @ offset)])

        values = np.array([image @ image, weights @ (point - center) ** 2, np.logaddexp.reduce(image)])
        normals = np.array([2 * image @ matrix, 2 * weights * (point - center), softmax(image) @ matrix])
        _, upper, prices = self._upper_bounds(values, most=max(size - 1, 1))
        return Rows([NonlinearConstraint(function, -np.inf, upper)], normals, prices)

    def nonlinear_and_box(self, point, units):
        return self.nonlinear(point, units) + self.box(point, units)

    def linear(self, point, units):
        """A few dense rows, as shared constraints have."""
        count = int(self.rng.integers(1, min(6, len(point) + 1)))
        matrix = self.rng.standard_normal((count, len(point))) + self.rng.choice([0, 2], (count, 1))
        return self._linear(matrix, self._sides(count, 0.75, equal=0.25), point, units, one_sided=0.8)

    def _linear(self, matrix, sides, point, units, sparse=False, one_sided=0.4):
        lower, upper, prices = self._bounds(matrix @ point, sides, one_sided)
        if self.redundant:  # a multiple of one row, and the sum of two
            mix = np.zeros((2, len(matrix)))
            mix[0, np.abs(prices).argmax()] = 3.0
            mix[1, np.argsort(-prices)[:2]] = 1.0
            lower, upper = (
                np.r_[each, [(row[row > 0] * each[row > 0]).sum() for row in mix]] for each in (lower, upper)
            )
            matrix, prices = np.vstack([matrix, mix @ matrix]), np.r_[prices, 0.0, 0.0]
        written = csr_array(matrix / units) if sparse else matrix / units
        return Rows([LinearConstraint(written, lower, upper)], matrix, prices)

    def _sides(self, count, binding, equal=0.0):
        sides = np.where(self.rng.random(count) < equal, EQUAL, self.rng.choice([AT_LEAST, AT_MOST], count))
        return sides * (self.rng.random(count) < binding)

    def _upper_bounds(self, values, most=1):
        binding = self.rng.random(len(values)) < 0.55
        return self._bounds(values, AT_MOST * (binding & (binding.cumsum() <= most)), one_sided=0.0, touching=False)

    def _bounds(self, values, sides, one_sided, touching=True):
        """Lower bounds, upper bounds and prices. Only if `touching` may a slack row come to bind."""
        rng, count = self.rng, len(values)
        below, above, prices = rng.uniform(0.1, 3, count), rng.uniform(0.1, 3, count), rng.uniform(0.05, 1, count)
        if self.margins != "wide":
            shrunk = 10 ** rng.uniform(-7, -3, count) * (self.margins == "narrow")
            factors = np.where(rng.random(count) < 0.3, shrunk, 1.0)
            prices, above = prices * factors, np.where((sides == SLACK) & touching, above * factors, above)
        opened = rng.random(count) < one_sided
        lower = np.where((sides == AT_LEAST) | (sides == EQUAL), values, values - below)
        upper = np.where(sides >= AT_MOST, values, values + above)
        lower = np.where(opened & ((sides == AT_MOST) | (sides == SLACK)), -np.inf, lower)
        upper = np.where(opened & (sides == AT_LEAST), np.inf, upper)
        return lower, upper, prices * np.where(sides == EQUAL, rng.choice([-1, 1], count), sides)
