"""Checking a player's private parts, and tracing its functions."""

from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import jax
import numpy as np

from mpfl.arrays import Array, PyTree, namespace
from mpfl.errors import InputError
from mpfl.game.blame import blaming
from mpfl.game.constraints import Constraint, Projection, split
from mpfl.game.learner import Learner
from mpfl.game.player import Loader, Player
from mpfl.game.roster import Roster
from mpfl.game.shape import Shape, by_column, flatten, holds_numbers
from mpfl.oracles.black_box import BlackBox, FlatBlackBox
from mpfl.oracles.jax.derivatives import gradient_of
from mpfl.oracles.jax.group import Group
from mpfl.oracles.jax.oracle_loss import OracleLoss
from mpfl.oracles.jax.program import Plain, Program, Routine
from mpfl.oracles.jax.sets import TracedProjection
from mpfl.oracles.jax.tracing import trace
from mpfl.oracles.numpy import FlatOracle, Oracle, checksum


class Intake:
    """Turns players into unstacked groups, tracing each distinct function and checking each array once."""

    def __init__(self, roster: Roster) -> None:
        self.roster = roster
        self.traced: dict[Hashable, Any] = {}
        self.converted: dict[int, tuple[Any, np.ndarray, bool]] = {}
        self.traced_params: list[int] = []
        """Which leaves of the last member's params are the first constants of its loss."""

    def member(self, index: int, player: Player) -> Group:
        if isinstance(player, Learner):
            raise InputError("a Learner plays only under the method mpfl.train()")
        shape = self.roster.shapes[index]
        table: tuple[np.ndarray, ...] = ()
        sampler, samples = None, 0
        data = player.data
        if isinstance(data, Loader):
            with blaming("its loader failed"):
                data = data.load()
        if callable(data):
            sampler, structure, sample = self._once(("sampler", id(data)), lambda: self._sampler(data))
        else:
            table, structure, samples = self._table(data)
            sample = [jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype) for leaf in table]
        if not isinstance(player.params, Mapping | None):
            raise InputError(f"its params must be a dict of the loss's keyword arguments, not {player.params!r:.40}")
        constraint = self._constraint(player.constraint, shape)
        if isinstance(player.loss, BlackBox) and data is not None:
            raise InputError("a BlackBox takes no data: its function can hold what it needs")
        if isinstance(player.loss, Oracle | BlackBox):
            if sampler is not None:
                raise InputError("an Oracle takes a table as its data, or none, and not a sampler")
            loss = self._oracle(index, player, structure.unflatten(table), samples if table else 0, constraint)
            table = (self._once(("rows", samples), lambda: np.arange(samples)),) if table else ()
        else:
            loss, self.traced_params = self._loss(index, player, structure, sample)
        return Group(index, shape, loss, table, samples, sampler, constraint)

    @cached_property
    def _key(self) -> jax.ShapeDtypeStruct:
        return jax.eval_shape(jax.random.key, 0)

    def _once(self, key: Hashable, build: Callable[[], Any]) -> Any:
        if key not in self.traced:
            self.traced[key] = build()
        return self.traced[key]

    def array(self, leaf: Any) -> tuple[np.ndarray, bool]:
        """A leaf as an array of 64-bit numbers, or of booleans, and whether all of it is finite."""
        if id(leaf) not in self.converted:
            with blaming("an array of its data or params cannot be read"):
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
        leaves, structure = flatten(by_column(data))
        table: list[np.ndarray] = []
        for place, leaf in enumerate(leaves):
            array, finite = self.array(leaf)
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
        with blaming("its sampler failed on a random key"):
            sample, structure = jax.tree.flatten(jax.eval_shape(lambda key: draw(key), self._key))
            return trace(lambda key: jax.tree.leaves(draw(key)), [self._key]), structure, sample

    def _oracle(self, index: int, player: Player, data: PyTree, samples: int, constraint: Any) -> Routine:
        """Its samples are row numbers: the rows themselves stay with the oracle, outside JAX."""
        shapes, kind = self._shapes(index), FlatBlackBox if isinstance(player.loss, BlackBox) else FlatOracle
        endless, params = np.full(shapes[0].size, np.inf), dict(player.params or {})
        bounds = getattr(constraint, "lower", -endless), getattr(constraint, "upper", endless)
        oracle = kind(self.roster.names[index], player.loss, shapes, data, samples, params, bounds)
        form = shapes[0].size, shapes[1].size, bool(samples), oracle.has_second_derivatives
        program: OracleLoss = self._once(("oracle", form), lambda: OracleLoss.of(*form))
        program.oracles[index] = oracle
        return Routine(program, (np.int64(index), np.int64(oracle.checksum())))

    def _shapes(self, index: int) -> tuple[Shape, Shape]:
        """Of `own` and of `others`."""
        shape = self.roster.shapes[index]
        return shape, self.roster.view.others_shape(shape)

    def _loss(
        self, index: int, player: Player, sample_structure: Any, sample: list[jax.ShapeDtypeStruct]
    ) -> tuple[Routine, list[int]]:
        """The routine, and which leaves of the params its first constants are."""
        leaves, structure = flatten(dict(player.params or {}))
        arrays = {}
        for place, leaf in enumerate(leaves):
            if holds_numbers(leaf):
                arrays[place], finite = self.array(leaf)
                if not finite and np.isnan(arrays[place]).any():
                    raise InputError(f"params{_path(structure, place)} is NaN")
        whole = {place for place in arrays if isinstance(leaves[place], int | np.integer)}

        def traced(variables: dict[int, np.ndarray]) -> tuple[Routine, list[int]]:
            """With these params as the routine's constants, and the rest as part of the function."""
            statics = {place: leaf for place, leaf in enumerate(leaves) if place not in variables}
            forms = (*sample, *((value.shape, value.dtype) for value in variables.values()))
            fixed = tuple(
                (place, type(leaf), leaf if isinstance(leaf, int | float | str | np.number) else id(leaf))
                for place, leaf in statics.items()
            )

            def loss(own: PyTree, others: PyTree, *rest: Array) -> Any:
                values = {place: _concrete(leaf, arrays.get(place)) for place, leaf in statics.items()}
                values |= zip(variables, rest[len(sample) :], strict=True)
                params = structure.unflatten(values[place] for place in range(len(leaves)))
                return player.loss(own, others, sample_structure.unflatten(rest[: len(sample)]), **params)

            def record() -> tuple[Routine | InputError, Any]:
                try:
                    routine = _record_loss(loss, self._shapes(index), sample, list(variables.values()))
                    _require_faithful(routine, [place in whole for place in variables])
                except InputError as error:
                    return error, loss
                if isinstance(routine.program, Plain):  # a callback may read them, unseen
                    seen = [checksum(_concrete(leaf, arrays.get(place))) for place, leaf in statics.items()]
                    routine = replace(
                        routine, program=replace(routine.program, digest=f"{routine.program.digest}{seen}")
                    )
                return routine, loss  # which keeps alive the objects whose identities are in the key

            key = id(player.loss), self.roster.shapes[index], sample_structure, structure, forms, fixed
            routine, _ = self._once(key, record)
            if isinstance(routine, InputError):
                raise routine.with_traceback(None)
            return Routine(routine.program, (*variables.values(), *routine.constants[len(variables) :])), list(
                variables
            )

        # A whole number may be a quantity, an index, or a size that JAX must know while tracing, and any param may
        # steer Python code. Each reading traces more often than the one before, and the last is plain JAX's.
        if whole:
            with suppress(InputError):
                return traced({place: array * 1.0 if place in whole else array for place, array in arrays.items()})
            with suppress(InputError):
                return traced(arrays)
        if len(arrays) > len(whole):
            with suppress(InputError):
                return traced({place: array for place, array in arrays.items() if place not in whole})
        return traced({})

    def _constraint(self, constraint: Any, shape: Shape) -> Constraint | None:
        """The part of the player's set that has a projection."""
        simple, _ = split(constraint)
        if simple is None:
            return None
        with blaming(f"its constraint does not fit a strategy of shape {shape}"):
            if not isinstance(simple, Projection):
                return simple.fit(shape)
            return self._once(("projection", id(constraint), shape), lambda: TracedProjection.of(simple, shape))


def _record_loss(
    loss: Callable[..., Any], shapes: tuple[Shape, Shape], sample: list[Any], parameters: list[Any]
) -> Routine:
    def flat_loss(own: Array, others: Array, *rest: Array) -> list[Array]:
        value = loss(shapes[0].unravel(own), shapes[1].unravel(others), *rest)
        if not holds_numbers(value) or np.shape(value) != ():
            found = f"shape {np.shape(value)}" if holds_numbers(value) else type(value).__name__
            raise InputError(f"its loss must return a scalar, but returns {found}")
        return [namespace(own).asarray(value, dtype=np.float64)]

    with blaming("its loss failed when called as loss(own, others, sample, **params)"):
        vectors = [np.zeros(shape.size) for shape in shapes]
        routine = trace(flat_loss, [*vectors, *sample], parameters=parameters)
    with blaming("its loss cannot be differentiated"):
        gradient_of(routine)
    return routine


def _require_faithful(routine: Routine, whole: list[bool]) -> None:
    """Refuse a trace in which traced params may not act as Python's values would. `whole` marks the integers."""
    program, gradient = routine.program, gradient_of(routine).program
    if whole and (program.calls_back or gradient.calls_back):
        raise InputError("a callback may close over its params")
    if any(whole):
        # An int64 overflows, and x**k has another derivative at 0 for a float k.
        integers = any(
            form.dtype == np.int64 for form, marked in zip(program.constant_forms, whole, strict=False) if marked
        )
        places = np.flatnonzero(whole).tolist()
        if not isinstance(program, Program) or program.raises_to(places) or (integers and program.multiplies_integers):
            raise InputError("its whole numbers need Python's arithmetic")


def _concrete(leaf: Any, array: np.ndarray | None) -> Any:
    """A param as the loss gets it when it is not traced: a number as it is, and an array in 64 bits."""
    if isinstance(leaf, np.integer):
        return int(leaf)
    return leaf if array is None or isinstance(leaf, int | float) else array


def _path(structure: Any, place: int) -> str:
    """How to write the way to a leaf, such as `['demand']`."""
    paths = jax.tree.leaves_with_path(structure.unflatten(range(structure.num_leaves)))
    return jax.tree_util.keystr(paths[place][0])
