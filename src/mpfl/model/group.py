"""Players of the same form, checked and stacked so that one compiled function serves them all."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np

from mpfl.arrays import Array, PyTree, namespace
from mpfl.errors import InputError
from mpfl.model.constraints import Constraint, Projection
from mpfl.model.derivatives import is_poolable
from mpfl.model.partition import Partition, classify
from mpfl.model.player import Loader, Player
from mpfl.model.program import Baked, Literal, Routine, Shared, trace, unwrap
from mpfl.model.roster import Roster
from mpfl.model.shape import Shape, flatten, holds_numbers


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


def build_groups(roster: Roster, indices: Sequence[int], players: Sequence[Player]) -> tuple[list[Group], Partition]:
    """Check and stack `players`, who stand at `indices` in the roster. Needs float64 enabled."""
    tracer = _Tracer(roster)
    members = []
    for index, player in zip(indices, players, strict=True):
        try:
            members.append(jax.tree.flatten(tracer.member(index, player)))
        except InputError as error:
            raise InputError(f"player {roster.names[index]!r}: {error}") from error.__cause__
    classes = classify(structure for _, structure in members).values()
    groups = [_stack(roster, [members[place] for place in places]) for places in classes]
    return groups, Partition(roster.sizes[np.asarray(indices)], classes)


def _stack(roster: Roster, members: list[tuple[list[Any], Any]]) -> Group:
    columns = zip(*(leaves for leaves, _ in members), strict=True)
    group: Group = members[0][1].unflatten(map(_stack_leaf, columns))
    for fault, faulty in (group.constraint.faults() if group.constraint else {}).items():
        if faulty.any():
            raise InputError(f"player {roster.names[group.index[faulty.argmax()]]!r}: {fault}")
    return group if group.sampler else group.with_table(group.table, group.samples)


def _stack_leaf(column: tuple[Any, ...]) -> Any:
    first = column[0]
    if isinstance(first, Literal) and all(isinstance(leaf, Literal) and leaf == first for leaf in column):
        return Baked(first.value, first.dtype)
    if len(column) > 1 and np.ndim(first) > 0 and all(leaf is first for leaf in column):
        return Shared(first)
    if isinstance(first, jax.Array):  # which may be a random key, that NumPy cannot hold
        return jax.numpy.stack(column) if jax.dtypes.issubdtype(first.dtype, jax.dtypes.prng_key) else np.array(column)
    if len(column) == 1:
        return np.asarray(first)[None]
    return np.array([np.asarray(leaf) for leaf in column] if isinstance(first, Literal) else column)


@contextmanager
def _blaming(what: str) -> Iterator[None]:
    """Report a failure inside a user's function as bad input."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"{what}: {type(error).__name__}: {reason}") from error


class _Tracer:
    """Turns players into unstacked groups, tracing each distinct function and checking each array once."""

    def __init__(self, roster: Roster) -> None:
        self.roster = roster
        self.traced: dict[Hashable, Any] = {}
        self.converted: dict[int, tuple[Any, np.ndarray, bool]] = {}

    def member(self, index: int, player: Player) -> Group:
        shape = self.roster.shapes[index]
        table: tuple[np.ndarray, ...] = ()
        sampler, samples = None, 0
        data = player.data
        if isinstance(data, Loader):
            with _blaming("its loader failed"):
                data = data.load()
        if callable(data):
            sampler, structure, sample = self._once(("sampler", id(data)), lambda: self._sampler(data))
        else:
            table, structure, samples = self._table(data)
            sample = [jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype) for leaf in table]
        loss = self._loss(player, shape, structure, sample)
        return Group(index, shape, loss, table, samples, sampler, self._constraint(player.constraint, shape))

    @cached_property
    def _key(self) -> jax.ShapeDtypeStruct:
        return jax.eval_shape(jax.random.key, 0)

    def _once(self, key: Hashable, build: Callable[[], Any]) -> Any:
        if key not in self.traced:
            self.traced[key] = build()
        return self.traced[key]

    def _array(self, leaf: Any) -> tuple[np.ndarray, bool]:
        """A leaf as an array with float64 for floats, and whether all of it is finite."""
        if id(leaf) not in self.converted:
            with _blaming("an array of its data or params cannot be read"):
                array = np.asarray(leaf)
            if array.dtype.kind not in "biuf":
                raise InputError(f"its data and params must hold real numbers, not {array.dtype}")
            if array.dtype.kind == "f":
                array = array.astype(np.float64, copy=False)
            self.converted[id(leaf)] = leaf, array, bool(np.isfinite(array).all())
        return self.converted[id(leaf)][1:]

    def _table(self, data: PyTree) -> tuple[tuple[np.ndarray, ...], Any, int]:
        leaves, structure = flatten(data)
        table: list[np.ndarray] = []
        for place, leaf in enumerate(leaves):
            array, finite = self._array(leaf)
            if array.ndim == 0 or len(array) == 0:
                raise InputError(f"data{_path(structure, place)} has no samples along axis 0; constants go in params")
            if table and len(array) != len(table[0]):
                raise InputError(
                    f"data{_path(structure, place)} has {len(array)} samples, "
                    f"but data{_path(structure, 0)} has {len(table[0])}"
                )
            if not finite:
                row = np.argwhere(~np.isfinite(array))[0, 0]
                raise InputError(f"data{_path(structure, place)} is NaN or infinite in sample {row}")
            table.append(array)
        return tuple(table), structure, len(table[0]) if table else 1

    def _sampler(self, draw: Callable[[Any], PyTree]) -> tuple[Routine, Any, list[jax.ShapeDtypeStruct]]:
        with _blaming("its sampler failed on a random key"):
            sample, structure = jax.tree.flatten(jax.eval_shape(lambda key: draw(key), self._key))
            return trace(lambda key: jax.tree.leaves(draw(key)), [self._key], origin=draw), structure, sample

    def _loss(self, player: Player, shape: Shape, sample_structure: Any, sample: list[jax.ShapeDtypeStruct]) -> Routine:
        leaves, structure = flatten(dict(player.params or {}))
        for place, leaf in enumerate(leaves):
            if holds_numbers(leaf):
                array, finite = self._array(leaf)
                if not finite and np.isnan(array).any():
                    raise InputError(f"params{_path(structure, place)} is NaN")

        def traced(is_variable: Callable[[Any], bool]) -> Routine:
            values = [self._array(leaf)[0] for leaf in leaves if is_variable(leaf)]
            statics = {place: leaf for place, leaf in enumerate(leaves) if not is_variable(leaf)}
            forms = (*sample, *((value.shape, value.dtype) for value in values))
            fixed = tuple((place, leaf if isinstance(leaf, int | str) else id(leaf)) for place, leaf in statics.items())

            def flat_loss(own: Array, others: Array, *rest: Array) -> list[Array]:
                variables = iter(rest[len(sample) :])
                params = structure.unflatten(
                    statics[i] if i in statics else next(variables) for i in range(len(leaves))
                )
                row = sample_structure.unflatten(rest[: len(sample)])
                value = player.loss(shape.unravel(own), others_shape.unravel(others), row, **params)
                if not holds_numbers(value) or np.shape(value) != ():
                    found = f"shape {np.shape(value)}" if holds_numbers(value) else type(value).__name__
                    raise InputError(f"its loss must return a scalar, but returns {found}")
                return [namespace(own).asarray(value, dtype=np.float64)]

            def record() -> Routine | InputError:
                vectors = [np.zeros(shape.size), np.zeros(others_shape.size)]
                try:
                    with _blaming("its loss failed"):
                        return trace(flat_loss, [*vectors, *sample], origin=player.loss, parameters=values)
                except InputError as error:
                    return error

            routine = self._once((id(player.loss), shape, sample_structure, structure, forms, fixed), record)
            if isinstance(routine, InputError):
                raise routine
            return Routine(routine.program, (*values, *routine.constants[len(values) :]))

        others_shape = self._once(("others", shape), lambda: self.roster.view.others_shape(shape))
        try:
            return traced(holds_numbers)
        except InputError:
            # Whole numbers may be sizes or slice bounds, which JAX must know while tracing.
            if not any(isinstance(leaf, int | np.integer) for leaf in leaves):
                raise
            return traced(lambda leaf: holds_numbers(leaf) and not isinstance(leaf, int | np.integer))

    def _constraint(self, constraint: Any, shape: Shape) -> Constraint | None:
        if constraint is None:
            return None
        if not isinstance(constraint, Constraint) and not callable(constraint):
            raise InputError(f"its constraint must be a set such as Box(lower, upper), or a projection: {constraint!r}")
        with _blaming(f"its constraint does not fit a strategy of shape {shape}"):
            if isinstance(constraint, Constraint) and not isinstance(constraint, Projection):
                return constraint.fit(shape)
            function = constraint.function if isinstance(constraint, Projection) else constraint
            return self._once(("projection", id(function), shape), lambda: Projection(function).fit(shape))


def _path(structure: Any, place: int) -> str:
    """How to write the way to a leaf, such as `['demand']`."""
    paths = jax.tree.leaves_with_path(structure.unflatten(range(structure.num_leaves)))
    return jax.tree_util.keystr(paths[place][0])
