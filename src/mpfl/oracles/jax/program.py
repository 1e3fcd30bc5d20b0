"""A user's function as a flat list of JAX operations, apart from the constants it closes over.

This form buys three things. Functions that differ only in their constants compare equal, so their players are
vectorised and compiled together. The part that does not depend on a player's own strategy can run once a round
instead of once a step. And a function can be seen to be affine in an argument. It is only a speed-up: a function for
which it is not provably the same computation stays a `Plain` one.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
from jax.extend import core

from mpfl.arrays import Array
from mpfl.oracles.jax.callbacks import equations_in

Values = dict[int, Array]
"""What is known so far, by slot. Arguments take the first slots."""


class Step(NamedTuple):
    primitive: core.Primitive
    params: dict[str, Any]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    settings: Hashable
    """The params, in a form that is equal only for equal operations."""

    def run(self, values: Values) -> Values:
        inputs = (values[slot] for slot in self.inputs)
        results = self.primitive.bind(*inputs, **self.primitive.get_bind_params(self.params))
        return dict(zip(self.outputs, results if self.primitive.multiple_results else [results], strict=True))


@dataclass(frozen=True, eq=False)
class Program:
    steps: tuple[Step, ...]
    arguments: tuple[jax.ShapeDtypeStruct, ...]
    constants: tuple[int, ...]
    constant_forms: tuple[jax.ShapeDtypeStruct, ...]
    outputs: tuple[int, ...]
    signature: Hashable
    multiplies_integers: bool
    """Whether it could overflow, or take a negative power of a whole number, where Python would not."""
    specialised: ClassVar[bool] = True
    calls_back: ClassVar[bool] = False
    vectorises: ClassVar[bool] = True

    @cached_property
    def _hash(self) -> int:
        return hash(self.signature)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Program) and self.signature == other.signature)

    def run(self, arguments: Sequence[Array], constants: Sequence[Array]) -> list[Array]:
        return self.finish(dict(zip(self.constants, constants, strict=True)) | dict(enumerate(arguments)))

    def advance(self, known: Values) -> Values:
        """Run every step that `known` allows. Returns what later steps and the outputs still need."""
        values, needed = dict(known), set(self.outputs)
        for step in self._pending(known):
            if all(slot in values for slot in step.inputs):
                values.update(step.run(values))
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

    def degree_in(self, arguments: Iterable[int]) -> float:
        """A bound on the outputs' degree as polynomials in these arguments. It is infinite if they may not be such."""
        degrees = {slot: 1 if self.arguments[slot].dtype == np.float64 else math.inf for slot in arguments}
        for step in self.steps:
            degrees.update(dict.fromkeys(step.outputs, _degree(step, [degrees.get(slot, 0) for slot in step.inputs])))
        return max(degrees.get(slot, 0) for slot in self.outputs)

    def raises_to(self, constants: Iterable[int]) -> bool:
        """Whether an exponent may depend on the constants at these places."""
        dependent = {self.constants[place] for place in constants}
        for step in self.steps:
            if dependent.intersection(step.inputs):
                nested = (equation.primitive.name for equation in equations_in(tuple(step.params.values())))
                if "pow" in nested or (step.primitive.name == "pow" and step.inputs[1] in dependent):
                    return True
                dependent.update(step.outputs)
        return False


@dataclass(frozen=True, eq=False)
class Plain:
    """A function that is called as it stands, each time that it is needed. It is equal only to itself."""

    function: Callable[..., Sequence[Array]] = field(repr=False)
    arguments: tuple[jax.ShapeDtypeStruct, ...]
    constant_forms: tuple[jax.ShapeDtypeStruct, ...]
    digest: str
    """Of what can be seen of it. It is the same in any process, and tells a checkpoint of a change."""
    calls_back: bool
    vectorises: bool
    """Whether `jax.vmap` accepts it, and it has no effects, which that would repeat or merge."""
    specialised: ClassVar[bool] = False

    def run(self, arguments: Sequence[Array], constants: Sequence[Array]) -> list[Array]:
        return list(self.function(*arguments, *constants))

    def degree_in(self, arguments: Iterable[int]) -> float:
        return math.inf


# Linear in all their floating-point inputs together. An index or a condition that varies has infinite degree already,
# since no operation listed here makes an integer or a boolean.
_LINEAR = frozenset(
    {"add", "add_any", "sub", "neg", "reduce_sum", "cumsum", "select_n", "copy", "broadcast_in_dim", "reshape"}
    | {"squeeze", "transpose", "rev", "tile", "slice", "split", "stack", "unstack", "concatenate", "pad", "gather"}
    | {"dynamic_slice", "dynamic_update_slice", "scatter-add"}
)


def _degree(step: Step, inputs: list[float]) -> float:
    name = step.primitive.name
    if not any(inputs) or name in _LINEAR or step.params.get("new_dtype") == np.float64:
        return max(inputs, default=0)
    if name in ("mul", "dot_general"):
        return sum(inputs)
    if name == "div" and inputs[1] == 0:
        return inputs[0]
    power = {"square": 2, "integer_pow": step.params.get("y", 0)}.get(name, 0)
    return power * inputs[0] if power > 0 else math.inf


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Routine:
    """A program with values for its constants. It is a pytree, so those of equal programs can be stacked."""

    program: Program | Plain = field(metadata={"static": True})
    constants: tuple[Any, ...]

    def known(self) -> Values:
        """The constants of a specialised program, by slot."""
        assert isinstance(self.program, Program)
        return dict(zip(self.program.constants, map(unwrap, self.constants), strict=True))

    def __call__(self, *arguments: Array) -> list[Array]:
        return self.program.run(arguments, list(map(unwrap, self.constants)))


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


def is_shared(node: Any) -> bool:
    return isinstance(node, Shared)


def unwrap(value: Any) -> Array:
    if isinstance(value, Literal):
        return np.asarray(value)
    return value.array if isinstance(value, Shared) else value
