"""A user's function as a flat list of JAX operations, apart from the constants it closes over.

This form buys three things. Functions that differ only in their constants compare equal, so their players are
vectorised and compiled together. The part that does not depend on a player's own strategy can run once a round
instead of once a step. And a function can be seen to be affine in an argument.
"""

import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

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
    multiplies_integers: bool
    """Whether it could overflow, or take a negative power of a whole number, where Python would not."""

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

    def degree_in(self, arguments: Iterable[int]) -> float:
        """A bound on the outputs' degree as polynomials in these arguments. It is infinite if they may not be such."""
        degrees = {slot: 1 if self.arguments[slot].dtype == np.float64 else math.inf for slot in arguments}
        for step in self.steps:
            degrees.update(dict.fromkeys(step.outputs, _degree(step, [degrees.get(slot, 0) for slot in step.inputs])))
        return max(degrees.get(slot, 0) for slot in self.outputs)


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
