"""A user's function as a flat list of JAX operations, apart from the constants it closes over.

This form buys three things. Functions that differ only in their constants compare equal, so their players are
vectorised and compiled together. The part that does not depend on a player's own strategy can run once a round
instead of once a step. And a function can be seen to be affine in an argument.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, cast

import jax
import numpy as np
from jax.extend import core

from mpfl.arrays import Array

Values = dict[int, Array]
"""What is known so far, by slot. Arguments take the first slots."""


class Step(NamedTuple):
    primitive: core.Primitive
    params: dict[str, Any]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Program:
    steps: tuple[Step, ...]
    arguments: tuple[jax.ShapeDtypeStruct, ...]
    constants: tuple[int, ...]
    constant_forms: tuple[jax.ShapeDtypeStruct, ...]
    outputs: tuple[int, ...]
    signature: Hashable

    @cached_property
    def _hash(self) -> int:
        return hash(self.signature)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Program) and self.signature == other.signature)

    def advance(self, known: Values) -> Values:
        """Run every step that `known` allows. Returns what later steps and the outputs still need."""
        values, needed = dict(known), set(self.outputs)
        for step in self._pending(known):
            if all(slot in values for slot in step.inputs):
                inputs = (values[slot] for slot in step.inputs)
                results = step.primitive.bind(*inputs, **step.primitive.get_bind_params(step.params))
                values.update(zip(step.outputs, results if step.primitive.multiple_results else [results], strict=True))
            else:
                needed.update(step.inputs)
        return {slot: value for slot, value in values.items() if slot in needed}

    def finish(self, known: Values) -> list[Array]:
        """The outputs, from the remaining arguments and what `advance` returned."""
        values = self.advance(known)
        return [values[slot] for slot in self.outputs]

    def _pending(self, known: Iterable[int]) -> list[Step]:
        wanted, pending = set(self.outputs).difference(known), []
        for step in reversed(self.steps):
            if wanted.intersection(step.outputs):
                pending.append(step)
                wanted.update(slot for slot in step.inputs if slot not in known)
        return pending[::-1]

    def is_affine_in(self, arguments: Iterable[int]) -> bool:
        """Whether the outputs are provably affine in these arguments, the others being held fixed."""
        degrees = {slot: 1 if self.arguments[slot].dtype == np.float64 else 2 for slot in arguments}
        for step in self.steps:
            degree = _degree(step, [degrees.get(slot, 0) for slot in step.inputs])
            degrees.update(dict.fromkeys(step.outputs, degree))
        return all(degrees.get(slot, 0) <= 1 for slot in self.outputs)


# Linear in all their floating-point inputs together. An index or a condition that varies has degree 2 already, since
# no operation listed here makes an integer or a boolean.
_LINEAR = frozenset(
    {"add", "add_any", "sub", "neg", "reduce_sum", "cumsum", "select_n", "copy", "broadcast_in_dim", "reshape"}
    | {"squeeze", "transpose", "rev", "tile", "slice", "split", "stack", "unstack", "concatenate", "pad", "gather"}
    | {"dynamic_slice", "dynamic_update_slice", "scatter-add"}
)


def _degree(step: Step, inputs: list[int]) -> int:
    """0 for a constant result, 1 for an affine one, more for anything else."""
    name = step.primitive.name
    if not any(inputs) or name in _LINEAR or step.params.get("new_dtype") == np.float64:
        return max(inputs, default=0)
    if name in ("mul", "dot_general"):
        return min(sum(inputs), 2)
    if (name == "div" and inputs[1] == 0) or (name == "integer_pow" and step.params["y"] == 1):
        return inputs[0]
    return 2


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Routine:
    """A program with values for its constants. It is a pytree, so those of equal programs can be stacked."""

    program: Program = field(metadata={"static": True})
    constants: tuple[Any, ...]

    def known(self) -> Values:
        return {slot: unwrap(value) for slot, value in zip(self.program.constants, self.constants, strict=True)}

    def __call__(self, *arguments: Array) -> list[Array]:
        return self.program.finish(self.known() | dict(enumerate(arguments)))


@dataclass(frozen=True)
class Literal:
    """A number written in the function's source."""

    value: Any
    dtype: Any
    shape: ClassVar[tuple[()]] = ()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.value, self.dtype)


@jax.tree_util.register_static
class Baked(Literal):
    """A literal that all players of a group have in common, and that the compiler therefore gets to see."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Shared:
    """An array that all players of a group have in common, stored once."""

    array: Array


def unwrap(value: Any) -> Array:
    if isinstance(value, Literal):
        return np.asarray(value)
    return value.array if isinstance(value, Shared) else value


def trace(
    function: Callable[..., Sequence[Array]],
    arguments: Sequence[Array],
    *,
    origin: Any,
    parameters: Sequence[Array] = (),
) -> Routine:
    """Record `function(*arguments, *parameters)`. The parameters become the routine's first constants.

    `origin` is the user's function. It tells programs apart when they hold something that cannot be compared.
    """
    closed = jax.make_jaxpr(lambda *inputs: function(*inputs))(*arguments, *parameters)
    recorder = _Recorder(len(arguments))
    inputs = [*range(len(arguments)), *map(recorder.constant, parameters)]
    outputs = tuple(recorder.inline(closed, inputs))
    forms = tuple(jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in closed.in_avals[: len(arguments)])
    slots, values = tuple(recorder.constants), tuple(recorder.constants.values())
    value_forms = tuple(jax.ShapeDtypeStruct(value.shape, value.dtype) for value in values)
    identity = (_Identity(origin), str(closed)) if recorder.opaque else None
    signature = (forms, slots, value_forms, tuple(recorder.signature), outputs, identity)
    return Routine(Program(tuple(recorder.steps), forms, slots, value_forms, outputs, signature), values)


class _Identity:
    """Compares by identity, and keeps its object alive so that the identity is not reused."""

    def __init__(self, target: Any) -> None:
        self.target = target

    def __hash__(self) -> int:
        return id(self.target)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self.target is other.target


class _Recorder:
    def __init__(self, arguments: int) -> None:
        self.slots = arguments
        self.steps: list[Step] = []
        self.constants: dict[int, Any] = {}
        self.signature: list[Hashable] = []
        self.opaque = False

    def constant(self, value: Any) -> int:
        (slot,) = self._new_slots(1)
        self.constants[slot] = value
        return slot

    def inline(self, closed: core.ClosedJaxpr, inputs: Sequence[int]) -> list[int]:
        jaxpr = closed.jaxpr
        slots = dict(zip(jaxpr.invars, inputs, strict=True))
        slots.update(zip(jaxpr.constvars, map(self.constant, closed.consts), strict=True))

        def slot_of(atom: Any) -> int:
            if not isinstance(atom, core.Literal):
                return slots[atom]
            value = np.asarray(atom.val, cast(Any, atom.aval).dtype)
            return self.constant(value if value.ndim else Literal(value.item(), value.dtype))

        for equation in jaxpr.eqns:
            operands = tuple(map(slot_of, equation.invars))
            if equation.primitive is core.primitives.jit_p:
                results: Sequence[int] = self.inline(equation.params["jaxpr"], operands)
            else:
                results = self._new_slots(len(equation.outvars))
                self.steps.append(Step(equation.primitive, equation.params, operands, results))
                self.signature.append((equation.primitive, self._comparable(equation), operands))
            slots.update(zip(equation.outvars, results, strict=True))
        return list(map(slot_of, jaxpr.outvars))

    def _new_slots(self, count: int) -> tuple[int, ...]:
        self.slots += count
        return tuple(range(self.slots - count, self.slots))

    def _comparable(self, equation: core.JaxprEqn) -> Hashable:
        params = equation.params
        if equation.primitive.name.startswith("scatter"):  # its nested program follows from the primitive's name
            params = {name: value for name, value in params.items() if name != "update_jaxpr"}
        if any(core.jaxprs_in_params(params)) or any(map(callable, params.values())):
            self.opaque = True
            return None
        return tuple(params.items())
