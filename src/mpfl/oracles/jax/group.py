"""Players of the same form, stacked so that one compiled function serves them all."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from mpfl.arrays import Array, PyTree, to_numpy
from mpfl.game.constraints import Constraint
from mpfl.game.shape import Shape
from mpfl.oracles.jax.callbacks import keeping_64_bits
from mpfl.oracles.jax.derivatives import gradient_of, is_poolable, is_twice_differentiable
from mpfl.oracles.jax.kernels import kernel
from mpfl.oracles.jax.objective import Objective
from mpfl.oracles.jax.oracle_loss import OracleLoss
from mpfl.oracles.jax.program import Plain, Program, Routine, Shared, is_shared, unwrap


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Group:
    """What one player knows in private or, stacked along axis 0, what several players of the same form do."""

    index: Array
    """The place in the roster."""
    shape: Shape = field(metadata={"static": True})
    loss: Routine
    """(own, others, *sample leaves) → [loss], on flat vectors."""
    table: tuple[Any, ...]
    """The leaves of the data."""
    samples: int = field(metadata={"static": True})
    """The table's length: 1 without data, and 0 for a sampler."""
    sampler: Routine | None
    constraint: Constraint | None
    mean_sample: tuple[Any, ...] | None = None
    """Set when the gradient is affine in the sample, so that this one sample stands for the whole table."""
    row_weights: Array | None = None
    """Set when the table is padded: each row's share of the mean."""

    def __len__(self) -> int:
        return len(self.index)

    @property
    def is_jax(self) -> bool:
        """Whether the loss is written in JAX, and is not a user's `Oracle`."""
        return not isinstance(self.loss.program, OracleLoss)

    @property
    def has_second_derivatives(self) -> bool:
        """Whether the gradient has exact derivatives, in forward mode, both in `own` and in `others`."""
        program = self.loss.program
        return program.has_second_derivatives if isinstance(program, OracleLoss) else is_twice_differentiable(program)

    @property
    def vectorises(self) -> bool:
        """Whether the members, and their samples, may be run at once. Otherwise they are run in turn."""
        return all(program.vectorises for program in self._programs())

    def evaluate(self, x: np.ndarray, others: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each member's mean loss over its table, up to terms without its own strategy, and the gradient of that."""
        if isinstance(self.loss.program, OracleLoss):
            return self.loss.program.each("evaluate", self.index, x, others)
        return to_numpy(_evaluate(self, x, others))

    def second_derivatives(self, x: np.ndarray, others: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The dense Jacobians of each member's gradient in `own` and in `others`. An oracle's may be differences."""
        if isinstance(self.loss.program, OracleLoss):
            return self.loss.program.each("second_derivatives", self.index, x, others)
        return to_numpy(_second_derivatives(self, x, others))

    def squared_resolution(self, x: np.ndarray) -> float:
        """How far from `x`, squared, the members' best responses could lie unseen in the noise of black boxes."""
        if not isinstance(program := self.loss.program, OracleLoss):
            return 0.0
        oracles = (program.oracles[index] for index in np.asarray(self.index).tolist())
        return sum(oracle.squared_resolution(own) for oracle, own in zip(oracles, x, strict=True))

    def raise_failure(self) -> None:
        """Raise what a member's oracle raised inside compiled code, which was handed NaN instead."""
        if isinstance(self.loss.program, OracleLoss):
            self.loss.program.raise_failure()

    def map(self, function: Callable[..., PyTree], *rows: PyTree) -> PyTree:
        """Apply `function(member, *row)` to each member. Call it only while tracing, and differentiate inside it."""
        structure: Any
        leaves, structure = jax.tree.flatten(self, is_leaf=is_shared)

        def apply(own_leaves: list[Array], *row: PyTree) -> PyTree:
            own = iter(own_leaves)
            return function(
                structure.unflatten(unwrap(leaf) if is_shared(leaf) else next(own) for leaf in leaves), *row
            )

        def apply_to_all(*stacks: PyTree) -> PyTree:
            return jax.vmap(apply)(*stacks) if self.vectorises else jax.lax.map(lambda row: apply(*row), stacks)

        calls_back = any(program.calls_back for program in self._programs())
        stacked = [leaf for leaf in leaves if not is_shared(leaf)]
        return (keeping_64_bits(apply_to_all) if calls_back else apply_to_all)(stacked, *rows)

    def draw(self, keys: Array) -> list[Array]:
        """For one member: its sampler's sample for each key."""
        assert self.sampler is not None
        return jax.vmap(self.sampler)(keys) if self.vectorises else jax.lax.map(self.sampler, keys)

    def project(self, point: Array, metric: Array = 1.0) -> Array:
        """For one member: the nearest point of its own set."""
        return point if self.constraint is None else self.constraint.project(point, metric)

    def with_table(self, table: tuple[Any, ...], samples: int) -> "Group":
        """These players on a table of samples, with its mean where that can stand for it."""
        poolable = bool(table) and is_poolable(self.loss)
        mean = tuple(map(_mean_over_samples, table)) if poolable else None
        return replace(self, table=table, samples=samples, sampler=None, mean_sample=mean)

    def _programs(self) -> list[Program | Plain]:
        nodes = jax.tree.leaves(self, is_leaf=lambda node: isinstance(node, Routine))
        programs = [node.program for node in nodes if isinstance(node, Routine)]
        # The rules of a custom derivative show only in the gradient.
        return [*programs, gradient_of(self.loss).program] if self.is_jax else programs


@kernel
def _evaluate(group: Group, x: Array, others: Array) -> tuple[Array, Array]:
    return group.map(lambda member, x, others: Objective(member, others).value_and_gradient(x), x, others)


@kernel
def _second_derivatives(group: Group, x: Array, others: Array) -> tuple[Array, Array]:
    def jacobians(member: Group, x: Array, others: Array) -> tuple[Array, Array]:
        return jax.jacfwd(lambda x, others: Objective(member, others).gradient(x), (0, 1))(x, others)

    return group.map(jacobians, x, others)


def _mean_over_samples(leaf: Any) -> Any:
    return Shared(leaf.array.mean(0)) if isinstance(leaf, Shared) else leaf.mean(1)
