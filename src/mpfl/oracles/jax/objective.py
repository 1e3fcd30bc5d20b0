"""One player's mean loss as a function of its own strategy, with the others frozen."""

import math
from functools import partial, reduce
from typing import Any, cast

import jax
import jax.numpy as jnp

from mpfl import randomness
from mpfl.arrays import Array
from mpfl.oracles.jax.derivatives import OTHERS, OWN, SAMPLE, gradient_of, is_quadratic
from mpfl.oracles.jax.oracle_loss import OracleLoss
from mpfl.oracles.jax.program import Program, Routine, Values

Batch = Array
"""Row numbers of a table, or random keys for a sampler, to be handed back to the `Objective` that drew them."""
_LARGEST_UNROLLED_BATCH = 16
_MOST_GRADIENT_VALUES_AT_ONCE = 2**22


class Objective:
    """What an estimator may ask of a player's loss. Strategies are flat vectors, and it lives inside a JAX trace.

    Whatever depends only on the others is computed once, here, and not at each local step.
    """

    def __init__(self, member: Any, others: Array) -> None:
        """`member` is one player of a `Group`, as `Group.map` hands it over."""
        self.samples = member.samples
        self._member = member
        self._poolable = member.mean_sample is not None
        self._loss = member.loss.program
        self._others = others
        self._loss_known = _freeze(member.loss, others) if self._loss.specialised else {}
        self._columns: Values = dict(enumerate(member.table, SAMPLE))
        if member.mean_sample is not None:
            gradient = gradient_of(member.loss)
            mean = dict(enumerate(member.mean_sample, SAMPLE))
            self._gradient = cast(Program, gradient.program)
            self._gradient_known = _freeze(gradient, others)
            self._loss_at_mean = self._loss.advance(self._loss_known | mean)
            self._gradient_at_mean = self._gradient.advance(self._gradient_known | mean)

    def value_and_gradient(self, own: Array) -> tuple[Array, Array]:
        """The mean loss, up to terms without `own`, and its gradient."""
        if self._poolable:
            return self._loss.finish(self._loss_at_mean | {OWN: own})[0], self.gradient(own)
        return self._mean(own, self._columns, self._member.row_weights)

    def gradient(self, own: Array) -> Array:
        """The gradient of the mean loss over the whole table."""
        if self._poolable:
            return self._gradient.finish(self._gradient_at_mean | {OWN: own})[0]
        return self._mean(own, self._columns, self._member.row_weights)[1]

    def draw(self, stream: Array, steps: int, size: int) -> Batch:
        """`steps` mini-batches of `size` samples, drawn with replacement and stacked along axis 0."""
        if self._member.sampler is not None:
            return randomness.as_key(randomness.words(stream, (steps, size)))
        if self._poolable and self.samples <= steps * size:
            self._columns = self._reduced_columns()
        return randomness.integers(stream, (steps, size), self.samples)

    def batch_gradient(self, own: Array, batch: Batch | None) -> Array:
        """The gradient of the mean loss over a mini-batch, or over the whole table for `None`."""
        if batch is None:
            return self.gradient(own)
        if self._poolable:
            return self._gradient.finish(self._gradient_known | self._pool(batch) | {OWN: own})[0]
        if self._member.sampler is not None:
            return self._mean(own, dict(enumerate(self._member.draw(batch), SAMPLE)))[1]
        return self._mean(own, self._take(batch))[1]

    def batch_difference(self, own: Array, anchor: Array, batch: Batch | None) -> Array:
        """A mini-batch's gradient at `own` less the same batch's at `anchor`."""
        gradient = partial(self.batch_gradient, batch=batch)
        if is_quadratic(self._member.loss):
            # The terms that would cancel are then never computed.
            return jax.jvp(gradient, (anchor,), (own - anchor,))[1]
        return gradient(own) - gradient(anchor)

    def _mean(self, own: Array, columns: Values, weights: Array | None = None) -> tuple[Array, Array]:
        """The value and the gradient of the mean loss over these samples."""
        if self._loss.specialised:
            return jax.value_and_grad(self._mean_loss)(own, columns, weights)
        loss, sample = self._member.loss, list(columns.values())
        if isinstance(self._loss, OracleLoss):
            return self._loss.mean(loss.constants, own, self._others, sample, weights)

        # Differentiated innermost, as its author would: a custom rule may close over the sample.
        def one(sample: list[Array]) -> tuple[Array, Array]:
            return jax.value_and_grad(lambda own: loss(own, self._others, *sample)[0])(own)

        if not sample:
            return one([])
        count = len(sample[0])
        shares = jnp.full(count, 1 / count) if weights is None else weights
        if self._member.vectorises and count * len(own) <= _MOST_GRADIENT_VALUES_AT_ONCE:
            return jax.tree.map(partial(jnp.matmul, shares), jax.vmap(one)(sample))

        def add(total: tuple[Array, Array], row: tuple[Array, list[Array]]) -> tuple[tuple[Array, Array], None]:
            return jax.tree.map(lambda total, term: total + row[0] * term, total, one(row[1])), None

        return jax.lax.scan(add, (jnp.zeros(()), jnp.zeros_like(own)), (shares, sample))[0]

    def _mean_loss(self, own: Array, columns: Values, weights: Array | None) -> Array:
        def loss(sample: Values) -> Array:
            return self._loss.finish(self._loss_known | sample | {OWN: own})[0]

        if not columns:
            return loss({})
        losses = jax.vmap(loss)(columns)
        return losses.mean() if weights is None else losses @ weights

    def _take(self, rows: Array) -> Values:
        return {slot: column.at[rows].get(mode="promise_in_bounds") for slot, column in self._columns.items()}

    def _pool(self, rows: Array) -> Values:
        """The mean of these rows."""
        if len(rows) > _LARGEST_UNROLLED_BATCH:
            return {slot: jnp.mean(values, axis=0) for slot, values in self._take(rows).items()}
        # Written out, the fetches fuse with the sum, and the batch is never copied.
        return jax.tree.map(lambda *values: reduce(jnp.add, values) / len(rows), *map(self._take, rows))

    def _reduced_columns(self) -> Values:
        """The table with each sample's work on the others done, if that leaves less to fetch for a sample."""

        def reduce(sample: Values) -> Values:
            values = self._gradient.advance(self._gradient_known | sample)
            return {slot: value for slot, value in values.items() if slot not in self._gradient_known}

        reduced = jax.vmap(reduce)(self._columns)
        return reduced if _values_per_row(reduced) <= _values_per_row(self._columns) else self._columns


def _freeze(routine: Routine, others: Array) -> Values:
    return cast(Program, routine.program).advance(routine.known() | {OTHERS: others})


def _values_per_row(columns: Values) -> int:
    return sum(math.prod(column.shape[1:]) for column in columns.values())
