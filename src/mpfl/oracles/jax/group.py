"""Players of the same form, stacked so that one compiled function serves them all."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax

from mpfl.arrays import Array, PyTree
from mpfl.game.constraints import Constraint
from mpfl.game.shape import Shape
from mpfl.oracles.jax.derivatives import is_poolable
from mpfl.oracles.jax.program import Routine, Shared, unwrap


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

    def map(self, function: Callable[..., PyTree], *rows: PyTree) -> PyTree:
        """Apply `function(member, *row)` to each member, vectorised. Call it only while tracing."""
        axes = jax.tree.map(lambda node: None if _is_shared(node) else 0, self, is_leaf=_is_shared)

        def apply(member: Group, *row: PyTree) -> PyTree:
            return function(jax.tree.map(unwrap, member, is_leaf=_is_shared), *row)

        return jax.vmap(apply, in_axes=(axes, *[0] * len(rows)))(self, *rows)

    def project(self, point: Array, metric: Array = 1.0) -> Array:
        """For one member: the nearest point of its own set."""
        return point if self.constraint is None else self.constraint.project(point, metric)

    def with_table(self, table: tuple[Any, ...], samples: int) -> "Group":
        """These players on a table of samples, with its mean where that can stand for it."""
        poolable = bool(table) and is_poolable(self.loss)
        mean = tuple(map(_mean_over_samples, table)) if poolable else None
        return replace(self, table=table, samples=samples, sampler=None, mean_sample=mean)


def _is_shared(node: Any) -> bool:
    return isinstance(node, Shared)


def _mean_over_samples(leaf: Any) -> Any:
    return Shared(leaf.array.mean(0)) if isinstance(leaf, Shared) else leaf.mean(1)
