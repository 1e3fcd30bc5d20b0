"""The sets that a player may confine its own strategy to. They never leave the player."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from mpfl.arrays import Array, PyTree
from mpfl.errors import InputError
from mpfl.game.rows import is_bounds, is_linear, is_nonlinear
from mpfl.game.shape import Shape

_EPSILON = np.finfo(np.float64).eps
_MOST_CYCLES = 10_000


class Constraint(ABC):
    """A closed convex set."""

    takes_metric: ClassVar[bool] = True
    """Whether `project` honours a metric that differs between coordinates."""

    @abstractmethod
    def fit(self, shape: Shape) -> "Constraint | None":
        """This set for flat strategies of `shape`, or `None` if it excludes nothing."""

    def faults(self) -> dict[str, np.ndarray]:
        """For fitted sets stacked along axis 0: what can be wrong, and which of them it is wrong with."""
        return {}

    @abstractmethod
    def project(self, point: Array, metric: Array) -> Array:
        """The point y of the fitted set that minimises Σ metric·(y − point)²."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Box(Constraint):
    """`lower ≤ x ≤ upper`. A bound is a number, an array or a pytree like the strategy, and may be infinite."""

    lower: Any = -np.inf
    upper: Any = np.inf

    def fit(self, shape: Shape) -> "Box | None":
        box = Box(shape.fill(self.lower), shape.fill(self.upper))
        return None if box.lower.max() == -np.inf and box.upper.min() == np.inf else box

    def faults(self) -> dict[str, np.ndarray]:
        return {
            "a bound of its box is NaN or None (no bound is written as infinity)": (
                np.isnan(self.lower) | np.isnan(self.upper)
            ).any(-1),
            "its box is empty: a lower bound is above its upper bound": (
                (self.lower > self.upper) | (self.lower == np.inf) | (self.upper == -np.inf)
            ).any(-1),
        }

    def project(self, point: Array, metric: Array) -> Array:
        return jnp.clip(point, self.lower, self.upper)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class FixedTotal(Constraint):
    """`lower ≤ x ≤ upper` with the coordinates adding up to `total`."""

    lower: Any
    upper: Any
    total: Any

    def fit(self, shape: Shape) -> "FixedTotal":
        return FixedTotal(shape.fill(self.lower), shape.fill(self.upper), np.float64(float(self.total)))

    def faults(self) -> dict[str, np.ndarray]:
        slack = 1e-12 * np.abs(self.total)  # a total that is meant to equal the bounds' sum may miss it by rounding
        reachable = (self.lower.sum(-1) <= self.total + slack) & (self.total - slack <= self.upper.sum(-1))
        return Box(self.lower, self.upper).faults() | {"its total cannot be reached within its bounds": ~reachable}

    def project(self, point: Array, metric: Array) -> Array:
        give = jnp.broadcast_to(1 / metric, point.shape)

        def misses_total(carry: tuple[Array, Array, Array]) -> Array:
            _, y, passes = carry
            missed = jnp.abs(y.sum() - self.total) > 1e-12 * (jnp.abs(y).sum() + jnp.abs(self.total))
            return (passes == 0) | (missed & (passes < 20))

        # A very distant point loses every digit to the shift. Shifted, it has the same projection and is nearer.
        return jax.lax.while_loop(misses_total, lambda c: (*self._shift(c[0], give), c[2] + 1), (point, point, 0))[1]

    def _shift(self, point: Array, give: Array) -> tuple[Array, Array]:
        """The point shifted until its clipped coordinates meet the total, and those coordinates."""
        # The answer is clip(point − shift·give) for the shift at which the total is met. The total is piecewise
        # linear in the shift, so Newton's method ends exactly; bisection catches the steps that leave the bracket.
        kinks = jnp.concatenate([(point - self.upper) / give, (point - self.lower) / give])
        first = (point.sum() - self.total) / give.sum()
        kinks = jnp.where(jnp.isfinite(kinks), kinks, first)

        def clipped(shift: Array) -> Array:
            return jnp.clip(point - shift * give, self.lower, self.upper)

        def refine(carry: tuple[Array, ...]) -> tuple[Array, ...]:
            shift, low, high, count, _ = carry
            y = clipped(shift)
            excess = y.sum() - self.total
            free = (y > self.lower) & (y < self.upper)
            slope = jnp.where(free, give, 0.0).sum()
            low, high = jnp.where(excess > 0, shift, low), jnp.where(excess > 0, high, shift)
            newton = shift + excess / slope
            middle = (jnp.maximum(low, kinks.min()) + jnp.minimum(high, kinks.max())) / 2
            outer = jnp.where(excess > 0, kinks.max(), kinks.min())
            beyond = shift + excess / give.sum() + 2 * (outer - shift)
            fallback = jnp.where(jnp.isfinite(high - low), middle, beyond)
            proposed = jnp.where((low < newton) & (newton < high), newton, fallback)
            rounding = 4 * _EPSILON * jnp.where(free, jnp.abs(point) + jnp.abs(y), jnp.abs(y)).sum()
            again = (jnp.abs(excess) > rounding) & (low < proposed) & (proposed < high) & (count < 200)
            return jnp.where(again, proposed, shift), low, high, count + 1, again

        shift, *_ = jax.lax.while_loop(lambda carry: carry[-1], refine, (first, -jnp.inf, jnp.inf, 0, True))
        # A distant point loses digits to the shift, so what is left of the excess is taken off separately.
        y = clipped(shift)
        share = jnp.where((y > self.lower) & (y < self.upper), give, 0.0)
        correction = jnp.where(share > 0, (y.sum() - self.total) * share / share.sum(), 0.0)
        return point - shift * give, jnp.clip(y - correction, self.lower, self.upper)


@dataclass(frozen=True)
class Simplex(Constraint):
    """Non-negative coordinates that add up to `total`."""

    total: float = 1.0

    def fit(self, shape: Shape) -> FixedTotal:
        return FixedTotal(0.0, np.inf, self.total).fit(shape)

    def project(self, point: Array, metric: Array) -> Array:
        return FixedTotal(0.0, np.inf, self.total).project(point, metric)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Ball(Constraint):
    """The points within Euclidean distance `radius` of `center`."""

    radius: Any = 1.0
    center: Any = 0.0

    def fit(self, shape: Shape) -> "Ball":
        return Ball(np.float64(float(self.radius)), shape.fill(self.center))

    def faults(self) -> dict[str, np.ndarray]:
        return {
            "the radius of its ball is not a positive number": ~(self.radius > 0),
            "the center of its ball is not finite": ~np.isfinite(self.center).all(-1),
        }

    def project(self, point: Array, metric: Array) -> Array:
        offset = point - self.center
        if jnp.ndim(metric) > 0:
            # Newton's method on 1/‖y‖ − 1/radius, which is concave in the multiplier and so converges from zero.
            def refine(_: Array, multiplier: Array) -> Array:
                y = offset * metric / (metric + multiplier)
                step = (jnp.linalg.norm(y) / self.radius - 1) * (y @ y) / (y @ (y / (metric + multiplier)))
                return multiplier + jnp.where(step > 0, step, 0.0)

            offset = offset * metric / (metric + jax.lax.fori_loop(0, 20, refine, 0.0))
        inside = jnp.linalg.norm(point - self.center) <= self.radius
        return jnp.where(inside, point, self.center + offset * (self.radius / jnp.linalg.norm(offset)))


@dataclass(frozen=True)
class Projection(Constraint):
    """Any closed convex set, given by a JAX function that maps a strategy to the nearest point of the set."""

    function: Callable[[PyTree], PyTree]
    takes_metric: ClassVar[bool] = False

    def fit(self, shape: Shape) -> "Projection":
        def project_flat(point: Array) -> Array:
            nearest = self.function(shape.unravel(point))
            if Shape.of(nearest).shapes != shape.shapes:
                raise ValueError(f"the projection returns shape {Shape.of(nearest)}")
            return shape.ravel(nearest)

        return Projection(project_flat)

    def project(self, point: Array, metric: Array) -> Array:
        return self.function(point)


@dataclass(frozen=True)
class _Alternating(Projection):
    """The intersection of a projection's set with `others`, by Dykstra's alternating projections."""

    others: tuple[Constraint, ...] = ()

    def fit(self, shape: Shape) -> Projection:
        fitted = [each.fit(shape) for each in (*self.others, Projection(self.function))]
        sets = [each for each in fitted if each is not None]

        def cycle(carry: tuple[Array, ...]) -> tuple[Array, ...]:
            point, corrections, _, count = carry
            updated = []
            for each, correction in zip(sets, corrections, strict=True):
                shifted = point + correction
                point = each.project(shifted, 1.0)
                updated.append(shifted - point)
            change = jnp.abs(jnp.stack(updated) - corrections).max()
            return point, jnp.stack(updated), change > 4 * _EPSILON * jnp.abs(shifted).max(), count + 1

        def project(point: Array) -> Array:
            start = point, jnp.zeros((len(sets), shape.size)), True, 0
            return jax.lax.while_loop(lambda carry: carry[2] & (carry[3] < _MOST_CYCLES), cycle, start)[0]

        return Projection(project)


def split(constraint: Any) -> tuple[Constraint | None, list[Any]]:
    """A player's `constraint` as one set that can be projected onto, if any, and the rest of the intersection."""
    if constraint is None or isinstance(constraint, Constraint):
        return constraint, []
    parts = _parts(constraint)
    simple = [part for part in parts if isinstance(part, Constraint)]
    rows = [part for part in parts if not isinstance(part, Constraint)]
    first = next((part for part in simple if isinstance(part, Projection)), None)
    if first is None or len(simple) == 1:
        return next(iter(simple), None), simple[1:] + rows
    return _Alternating(first.function, tuple(part for part in simple if part is not first)), rows


def _parts(constraint: Any) -> list[Any]:
    if type(constraint) in (list, tuple):
        return [part for each in constraint if each is not None for part in _parts(each)]
    if isinstance(constraint, Constraint) or is_linear(constraint) or is_nonlinear(constraint):
        return [constraint]
    if is_bounds(constraint):
        return [Box(*(np.squeeze(bound) for bound in (constraint.lb, constraint.ub)))]
    if isinstance(constraint, type) or not callable(constraint):
        raise InputError(
            "its constraint must be a set such as Box(lower, upper), SciPy's LinearConstraint or NonlinearConstraint, "
            f"a projection, or a list of these: {constraint!r:.80}"
        )
    return [Projection(constraint)]
