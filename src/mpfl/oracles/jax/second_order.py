"""A group's second derivatives, as sparse matrices, with its kinks smoothed."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mpfl.arrays import Array, to_numpy
from mpfl.oracles.jax.derivatives import OTHERS, OWN, gradient_of
from mpfl.oracles.jax.group import Group
from mpfl.oracles.jax.kernels import kernel
from mpfl.oracles.jax.kinks import Smoothing, kink_sizes, smoothed_loss, structure_of
from mpfl.oracles.jax.objective import Objective
from mpfl.oracles.jax.stacking import members_of
from mpfl.oracles.sparsity import MOST_ENTRIES, Entries, Jacobians, TooDense

_MOST_OPERATIONS = 4e9
"""For one member's Hessian: (variables + observed values) × (the same + variables × samples)."""
_SMALL_WORK = 2**14
"""Up to this many values, a gradient is taken with its derivatives, which spares a compilation."""


class Smoothed(NamedTuple):
    """What a loss with smoothed kinks gives at a point, and how a given change moves that."""

    gradient: Array
    pieces: Array
    weights: Array
    """The loss's derivative in each lift."""
    gradient_change: Array
    pieces_change: Array


class SecondOrder:
    """Arrays have a row for each member of the group, which has a table and no sampler."""

    def __init__(self, group: Group, others: int) -> None:
        self.group, self._size, self._others = group, group.shape.size, others
        self.kink_sizes = kink_sizes(group)
        self.is_analytic = structure_of(group.loss.program).is_analytic
        self.is_quadratic = degree(group, OWN) <= 1
        """In the player's own strategy."""
        self.is_constant = degree(group, OWN, OTHERS) <= 1
        """Whether the second derivatives are."""
        inputs, work = self._size + others, self._size + others + rows_read(group) + int(self.kink_sizes.sum())
        self._jacobians = Jacobians(len(group), inputs, self._size, work, is_constant=self.is_constant)
        is_small = len(group) * inputs * work <= _SMALL_WORK and group.loss.program.specialised
        self._identity = jax.device_put(np.eye(inputs)) if is_small and not len(self.kink_sizes) else None
        self._known: tuple[Entries, Entries] | None = None

    def is_affordable(self) -> bool:
        """Whether the second derivatives exist, and fit the limits on work and memory."""
        group, inputs = self.group, self._size + self._others
        if inputs * (inputs + self._size * rows_read(group)) > _MOST_OPERATIONS or not group.has_second_derivatives:
            return False
        if len(group) * inputs * self._size > MOST_ENTRIES:
            x, others = np.split(np.random.default_rng(0).uniform(0.1, 1, (len(group), inputs)), [self._size], axis=1)
            ones = np.ones((len(group), self.kink_sizes.sum()))
            try:
                self.hessians(x, others, Smoothing(ones, ones, ones, 0 * ones, ones < 0) if ones.size else None)
            except TooDense:
                return False
        return True

    def evaluate(self, x: np.ndarray, others: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """As `Group.evaluate`."""
        if self._identity is None:
            return self.group.evaluate(x, others)
        value, gradient, _ = _products(self.group, x, others, None, self._identity)
        return np.asarray(value), np.asarray(gradient)

    def hessians(self, x: np.ndarray, others: np.ndarray, smoothing: Smoothing | None) -> tuple[Entries, Entries]:
        """The gradient's Jacobians in `x` and in `others`."""
        if self._known is not None and self.is_constant:
            return self._known

        def products(directions: np.ndarray, members: np.ndarray | None) -> np.ndarray:
            group, own, seen, smoothed = members_of(members, self.group, x, others, smoothing)
            return np.asarray(_products(group, own, seen, smoothed, directions)[2])

        if self.group.is_jax:
            entries = self._jacobians(products)
        else:
            entries = Entries.of(np.concatenate(self.group.second_derivatives(x, others), axis=2))
        # At the edge of its domain a loss can have a slope but no curvature, as x^1.5 has at 0.
        entries = entries._replace(values=np.nan_to_num(entries.values, posinf=0.0, neginf=0.0))
        self._known = (
            entries.columns_between(0, self._size),
            entries.columns_between(self._size, self._size + others.size),
        )
        return self._known

    def smoothed(self, x: np.ndarray, others: np.ndarray, smoothing: Smoothing, change: tuple[Array, ...]) -> Smoothed:
        """`change` is one of `x`, of `others`, of the shares and of the lifts."""
        return to_numpy(_smoothed(self.group, x, others, smoothing, change))


def degree(group: Group, *arguments: int) -> float:
    """A bound on the gradient's degree as a polynomial in these arguments."""
    return gradient_of(group.loss).program.degree_in(arguments) if group.loss.program.specialised else math.inf


def rows_read(group: Group) -> int:
    """How many samples one gradient of a member reads."""
    return 1 if group.mean_sample is not None else group.samples


@kernel
def _products(group: Group, x: Array, others: Array, smoothing: Smoothing | None, directions: Array) -> Array:
    def products(member: Group, x: Array, others: Array, smoothing: Smoothing | None) -> tuple[Array, Array, Array]:
        def gradient(point: Array) -> tuple[Array, Array]:
            own, seen = point[: len(x)], point[len(x) :]
            if smoothing is None:
                return Objective(member, seen).value_and_gradient(own)[::-1]
            return jax.value_and_grad(lambda own: smoothed_loss(member, own, seen, smoothing)[0])(own)[::-1]

        def along(direction: Array) -> tuple[Array, Array, Array]:
            return jax.jvp(gradient, (jnp.concatenate([x, others]),), (direction,), has_aux=True)

        if member.loss.program.specialised:
            slope, changes, value = jax.vmap(along, out_axes=(None, 0, None))(directions)
            return value, slope, changes
        slopes, changes, values = jax.lax.map(along, directions)  # a callback in its rule need not accept a batch
        return values[0], slopes[0], changes

    return group.map(products, x, others, smoothing)


@kernel
def _smoothed(group: Group, x: Array, others: Array, smoothing: Smoothing, change: tuple[Array, ...]) -> Smoothed:
    def smoothed(member: Group, x: Array, others: Array, smoothing: Smoothing, change: tuple[Array, ...]) -> Smoothed:
        def loss(x: Array, others: Array, share: Array, lift: Array) -> tuple[Array, Array]:
            return smoothed_loss(member, x, others, smoothing._replace(share=share, lift=lift))

        def gradient(*point: Array) -> tuple[tuple[Array, Array], Array]:
            (slope, weights), pieces = jax.grad(loss, (0, 3), has_aux=True)(*point)
            return (slope, pieces), weights

        point = x, others, smoothing.share, smoothing.lift
        (slope, pieces), changes, weights = jax.jvp(gradient, point, change, has_aux=True)
        return Smoothed(slope, pieces, weights, *changes)

    return group.map(smoothed, x, others, smoothing, change)
