"""Checking a player's private parts, and tracing its functions."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

import jax
import numpy as np

from mpfl.arrays import Array, PyTree, namespace
from mpfl.errors import InputError
from mpfl.game.constraints import Constraint, Projection
from mpfl.game.player import Loader, Player
from mpfl.game.roster import Roster
from mpfl.game.shape import Shape, flatten, holds_numbers
from mpfl.oracles.jax.derivatives import gradient_of
from mpfl.oracles.jax.group import Group
from mpfl.oracles.jax.program import Routine
from mpfl.oracles.jax.sets import TracedProjection
from mpfl.oracles.jax.tracing import trace


@contextmanager
def _blaming(what: str) -> Iterator[None]:
    """Report a failure inside a user's function as bad input."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        if isinstance(error, jax.errors.JAXTypeError):
            reason += ". Write it with jax.numpy, not NumPy or math, and with jnp.where in place of `if`, min and max"
        raise InputError(f"{what}: {type(error).__name__}: {reason}") from error


class Intake:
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
        """A leaf as an array of 64-bit numbers, or of booleans, and whether all of it is finite."""
        if id(leaf) not in self.converted:
            with _blaming("an array of its data or params cannot be read"):
                array = np.asarray(leaf)
            if array.dtype.kind not in "biuf":
                raise InputError(f"its data and params must hold real numbers, not {array.dtype}")
            if array.dtype.kind == "f":
                array = array.astype(np.float64, copy=False)
            elif array.dtype.kind != "b" and np.can_cast(array.dtype, np.int64):  # else 200² in int16 is negative
                array = array.astype(np.int64, copy=False)
            self.converted[id(leaf)] = leaf, array, bool(np.isfinite(array).all())
        return self.converted[id(leaf)][1:]

    def _table(self, data: PyTree) -> tuple[tuple[np.ndarray, ...], Any, int]:
        if hasattr(data, "columns"):  # a data frame
            data = {name: data[name] for name in data.columns}
        leaves, structure = flatten(data)
        table: list[np.ndarray] = []
        for place, leaf in enumerate(leaves):
            array, finite = self._array(leaf)
            if array.ndim == 0 or len(array) == 0:
                raise InputError(
                    f"data{_path(structure, place)} has no samples along axis 0. "
                    "Give a column for each field; constants go in params"
                )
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
            return trace(lambda key: jax.tree.leaves(draw(key)), [self._key], origin=[draw]), structure, sample

    def _loss(self, player: Player, shape: Shape, sample_structure: Any, sample: list[jax.ShapeDtypeStruct]) -> Routine:
        if not isinstance(player.params, Mapping | None):
            raise InputError(f"its params must be a dict of the loss's keyword arguments, not {player.params!r:.40}")
        leaves, structure = flatten(dict(player.params or {}))
        arrays = {}
        for place, leaf in enumerate(leaves):
            if holds_numbers(leaf):
                arrays[place], finite = self._array(leaf)
                if not finite and np.isnan(arrays[place]).any():
                    raise InputError(f"params{_path(structure, place)} is NaN")

        def traced(variables: dict[int, np.ndarray]) -> Routine:
            statics = {place: leaf for place, leaf in enumerate(leaves) if place not in variables}
            forms = (*sample, *((value.shape, value.dtype) for value in variables.values()))
            fixed = tuple((place, leaf if isinstance(leaf, int | str) else id(leaf)) for place, leaf in statics.items())

            def loss(own: PyTree, others: PyTree, *rest: Array) -> Any:
                values = statics | dict(zip(variables, rest[len(sample) :], strict=True))
                params = structure.unflatten(values[place] for place in range(len(leaves)))
                return player.loss(own, others, sample_structure.unflatten(rest[: len(sample)]), **params)

            def record() -> Routine | InputError:
                shapes = shape, self.roster.view.others_shape(shape)
                origin = [player.loss, *(leaf for leaf in statics.values() if not isinstance(leaf, int | str))]
                try:
                    return _record_loss(loss, shapes, sample, list(variables.values()), origin)
                except InputError as error:
                    return error

            routine = self._once((id(player.loss), shape, sample_structure, structure, forms, fixed), record)
            if isinstance(routine, InputError):
                raise routine
            return Routine(routine.program, (*variables.values(), *routine.constants[len(variables) :]))

        # A whole number may be a quantity, an index, or a size that JAX must know while tracing. Each reading compiles
        # more often than the one before, and a 64-bit integer is not to be trusted with products as Python's is.
        whole = {place for place in arrays if isinstance(leaves[place], int | np.integer)}
        if whole:
            with suppress(InputError):
                return traced({place: array * 1.0 if place in whole else array for place, array in arrays.items()})
            with suppress(InputError):
                if not (routine := traced(arrays)).program.multiplies_integers:
                    return routine
        return traced({place: array for place, array in arrays.items() if place not in whole})

    def _constraint(self, constraint: Any, shape: Shape) -> Constraint | None:
        if constraint is None:
            return None
        if not isinstance(constraint, Constraint) and (isinstance(constraint, type) or not callable(constraint)):
            raise InputError(f"its constraint must be a set such as Box(lower, upper), or a projection: {constraint!r}")
        with _blaming(f"its constraint does not fit a strategy of shape {shape}"):
            if isinstance(constraint, Constraint) and not isinstance(constraint, Projection):
                return constraint.fit(shape)
            function = constraint.function if isinstance(constraint, Projection) else constraint
            return self._once(
                ("projection", id(function), shape), lambda: TracedProjection.of(Projection(function), shape)
            )


def _record_loss(
    loss: Callable[..., Any], shapes: tuple[Shape, Shape], sample: list[Any], parameters: list[Any], origin: list[Any]
) -> Routine:
    def flat_loss(own: Array, others: Array, *rest: Array) -> list[Array]:
        value = loss(shapes[0].unravel(own), shapes[1].unravel(others), *rest)
        if not holds_numbers(value) or np.shape(value) != ():
            found = f"shape {np.shape(value)}" if holds_numbers(value) else type(value).__name__
            raise InputError(f"its loss must return a scalar, but returns {found}")
        return [namespace(own).asarray(value, dtype=np.float64)]

    with _blaming("its loss failed when called as loss(own, others, sample, **params)"):
        vectors = [np.zeros(shape.size) for shape in shapes]
        routine = trace(flat_loss, [*vectors, *sample], origin=origin, parameters=parameters)
    with _blaming("its loss cannot be differentiated"):
        gradient_of(routine)
    return routine


def _path(structure: Any, place: int) -> str:
    """How to write the way to a leaf, such as `['demand']`."""
    paths = jax.tree.leaves_with_path(structure.unflatten(range(structure.num_leaves)))
    return jax.tree_util.keystr(paths[place][0])
