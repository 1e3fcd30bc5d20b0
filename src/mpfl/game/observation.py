"""What players see of each other.

An `Observation` is the user's choice. Bound to a game's shapes it gives a `View`: a linear map from the joint strategy
to the table that the server sends down, and the rule by which a player reads `others` from that table.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import equinox as eqx
import jax
import numpy as np

from mpfl.arrays import Array, Part, namespace, to_numpy
from mpfl.errors import InputError
from mpfl.game.partition import Partition, classify
from mpfl.game.shape import Shape, sizes_of

if TYPE_CHECKING:
    from scipy.sparse import csr_array


class View(Part):
    personal: ClassVar[bool] = False
    """Whether the table has a row for each player, and not one row for all."""
    complete: ClassVar[bool] = False
    """Whether the table is the joint strategy itself, so that players follow it from each other's steps."""

    @abstractmethod
    def table(self, joint: Array) -> Array:
        """The matrix that the server keeps the players informed of."""

    @abstractmethod
    def others_shape(self, own: Shape) -> Shape:
        """The shape of `others` for a player whose strategy has shape `own`."""

    @abstractmethod
    def others(self, table: Array, own: Array, shape: Shape, players: Array) -> Array:
        """Flat `others` for these players, a row each, from their strategies and their part of the table."""


class OnContributions(View):
    """A view whose methods take the players' contributions in place of their strategies."""

    inner: View
    form: Shape = eqx.field(static=True)
    """Of any one player's contribution."""

    @property
    def personal(self) -> bool:  # type: ignore[override]
        return self.inner.personal

    def table(self, joint: Array) -> Array:
        return self.inner.table(joint)

    def others_shape(self, own: Shape) -> Shape:
        return self.inner.others_shape(self.form)

    def others(self, table: Array, own: Array, shape: Shape, players: Array) -> Array:
        return self.inner.others(table, own, shape, players)


class Observation(ABC):
    """What `others` is in the players' losses."""

    @abstractmethod
    def bind(self, names: Sequence[str], shapes: Sequence[Shape]) -> View: ...


@dataclass(frozen=True)
class Everything(Observation):
    """The other players' strategies, flattened and joined in player order."""

    def bind(self, names: Sequence[str], shapes: Sequence[Shape]) -> View:
        sizes = sizes_of(shapes)
        return _JointView(np.cumsum(sizes) - sizes, int(sizes.sum()))


class _JointView(View):
    starts: Array
    dimension: int = eqx.field(static=True)
    complete: ClassVar[bool] = True

    def table(self, joint: Array) -> Array:
        return joint[None]

    def others_shape(self, own: Shape) -> Shape:
        return Shape.array((self.dimension - own.size,))

    def others(self, table: Array, own: Array, shape: Shape, players: Array) -> Array:
        width = self.dimension - shape.size
        return namespace(table).where(self._before(players, width), table[:, :width], table[:, shape.size :])

    def _before(self, players: Array, width: int) -> Array:
        return namespace(self.starts, players).arange(width) < self.starts[players][:, None]


@dataclass(frozen=True)
class Sum(Observation):
    """The sum of the other players' strategies.

    Args:
        axis: Sum each strategy over this axis first. With `axis=0`, owners whose strategies have shape
            `(units, hours)` may differ in their number of units, and each sees the others' total by hour.
    """

    axis: int | None = None

    def bind(self, names: Sequence[str], shapes: Sequence[Shape]) -> View:
        _require_equal_shapes(self, names, shapes, self.axis)
        classes = classify(shapes)
        partition = Partition(sizes_of(shapes), classes.values())
        distinct = tuple(shapes[places[0]] for places in classes.values())
        return _TotalView(partition, distinct, self.axis, self.divisor(len(names)))

    def divisor(self, players: int) -> int:
        return 1


@dataclass(frozen=True)
class Mean(Sum):
    """The mean of the other players' strategies. `axis` is as in `Sum`."""

    def divisor(self, players: int) -> int:
        if players < 2:
            raise InputError("Mean() needs at least two players")
        return players - 1


class _TotalView(View):
    partition: Partition
    shapes: tuple[Shape, ...] = eqx.field(static=True)
    axis: int | None = eqx.field(static=True)
    divisor: int = eqx.field(static=True)

    def table(self, joint: Array) -> Array:
        blocks = zip(self.shapes, self.partition.split(joint), strict=True)
        return sum(shape.sum_rows(rows, self.axis).sum(0, keepdims=True) for shape, rows in blocks)

    def others_shape(self, own: Shape) -> Shape:
        return own.summed(self.axis)

    def others(self, table: Array, own: Array, shape: Shape, players: Array) -> Array:
        return (table - shape.sum_rows(own, self.axis)) / self.divisor


@dataclass(frozen=True, eq=False)
class Neighbors(Observation):
    """For player i, Σ_j weights[i, j]·x_j over the other players j.

    Args:
        weights: A square matrix, dense or SciPy sparse. Its diagonal is not used, since `others` never contains a
            player's own strategy.
    """

    weights: Any

    def links(self) -> "csr_array":
        """The weights without their diagonal."""
        from scipy import sparse  # slow to import, and only this observation needs it

        weights = sparse.csr_array(self.weights, dtype=np.float64)
        return (sparse.tril(weights, -1) + sparse.triu(weights, 1)).tocsr()

    def bind(self, names: Sequence[str], shapes: Sequence[Shape]) -> View:
        _require_equal_shapes(self, names, shapes, None)
        if np.shape(self.weights) != (len(names), len(names)):
            raise InputError(f"the neighbour weights have shape {np.shape(self.weights)} for {len(names)} players")
        links = self.links().tocoo()
        if not np.isfinite(links.data).all():
            raise InputError(f"player {names[links.row[np.argmin(np.isfinite(links.data))]]!r}: a weight is not finite")
        return _GraphView(links.row, links.col, links.data, len(names))


class _GraphView(View):
    receivers: Array
    senders: Array
    weights: Array
    players: int = eqx.field(static=True)
    personal: ClassVar[bool] = True

    def table(self, joint: Array) -> Array:
        return to_numpy(_weighted_sums(joint.reshape(self.players, -1), self.senders, self.receivers, self.weights))

    def others_shape(self, own: Shape) -> Shape:
        return own

    def others(self, table: Array, own: Array, shape: Shape, players: Array) -> Array:
        return table


@jax.jit
def _weighted_sums(rows: Array, sources: Array, targets: Array, weights: Array) -> Array:
    return jax.ops.segment_sum(weights[:, None] * rows[sources], targets, len(rows))


def _require_equal_shapes(choice: Observation, names: Sequence[str], shapes: Sequence[Shape], axis: int | None) -> None:
    firsts = [places[0] for places in classify(shapes).values()]
    for index in firsts:
        try:
            summed, expected = shapes[index].summed(axis), shapes[0].summed(axis)
        except InputError as error:
            raise InputError(f"player {names[index]!r}: {error}") from None
        if summed.shapes != expected.shapes:
            hint = (
                ". If they differ in their number of units, use axis=0 or a contribution"
                if isinstance(choice, Sum) and jax.tree_util.treedef_is_leaf(expected.structure)  # so no learner
                else ""
            )
            raise InputError(
                f"{type(choice).__name__} cannot add the strategy of player {names[index]!r}, of shape "
                f"{shapes[index]}, to that of player {names[0]!r}, of shape {shapes[0]}{hint}"
            )
