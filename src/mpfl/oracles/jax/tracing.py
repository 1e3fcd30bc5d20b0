"""Recording a user's function as a `Program`, with a signature that is equal only for equal computations."""

import hashlib
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any, cast

import jax
import numpy as np
from jax.extend import core

from mpfl.arrays import Array
from mpfl.oracles.jax.program import Literal, Program, Routine, Step

_JAX_FOLDER = str(Path(jax.__file__).parent / "_src")


def trace(
    function: Callable[..., Sequence[Array]],
    arguments: Sequence[Array],
    *,
    origin: Sequence[Any],
    parameters: Sequence[Array] = (),
) -> Routine:
    """Record `function(*arguments, *parameters)`. The parameters become the routine's first constants.

    `origin` lists the user's objects behind it. They tell programs apart that hold code which cannot be compared.
    """
    closed = jax.make_jaxpr(lambda *inputs: function(*inputs))(*arguments, *parameters)
    recorder = _Recorder(len(arguments))
    inputs = [*range(len(arguments)), *map(recorder.constant, parameters)]
    outputs = tuple(recorder.inline(closed, inputs))
    forms = tuple(jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in closed.in_avals[: len(arguments)])
    slots, values = tuple(recorder.constants), tuple(recorder.constants.values())
    value_forms = tuple(jax.ShapeDtypeStruct(value.shape, value.dtype) for value in values)
    identity = tuple(map(_Identity, origin)) if recorder.opaque else None
    signature = (forms, slots, value_forms, tuple(recorder.signature), outputs, identity)
    program = Program(
        tuple(recorder.steps), forms, slots, value_forms, outputs, signature, recorder.multiplies_integers
    )
    return Routine(program, values)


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
        self.opaque = self.multiplies_integers = False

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
                self.signature.append((equation.primitive, self._settings(equation), operands))
                if equation.primitive.name in ("mul", "integer_pow", "dot_general", "reduce_prod"):
                    self.multiplies_integers |= jax.dtypes.issubdtype(
                        cast(Any, equation.outvars[0].aval).dtype, np.integer
                    )
            slots.update(zip(equation.outvars, results, strict=True))
        return list(map(slot_of, jaxpr.outvars))

    def _new_slots(self, count: int) -> tuple[int, ...]:
        self.slots += count
        return tuple(range(self.slots - count, self.slots))

    def _settings(self, equation: core.JaxprEqn) -> Hashable:
        params = equation.params
        if equation.primitive is core.primitives.custom_jvp_call_p:
            source = params["call_jaxpr"].jaxpr.debug_info.func_src_info
            if source.partition(" at ")[2].startswith(_JAX_FOLDER):  # such as softplus: its name fixes its derivative
                return source, self._comparable(params["call_jaxpr"])
        return tuple((name, self._comparable(value)) for name, value in params.items())

    def _comparable(self, value: Any) -> Hashable:
        if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
            closed = value if isinstance(value, core.ClosedJaxpr) else core.ClosedJaxpr(value, ())
            nested = _Recorder(len(closed.in_avals))
            outputs = tuple(nested.inline(closed, range(len(closed.in_avals))))
            self.opaque |= nested.opaque
            self.multiplies_integers |= nested.multiplies_integers
            # Its constants stay inside it, so here their values count.
            constants = tuple((slot, _digest(constant)) for slot, constant in nested.constants.items())
            return tuple(closed.in_avals), tuple(nested.signature), constants, outputs
        if type(value) in (tuple, list):
            return tuple(map(self._comparable, value))
        if callable(value) or hasattr(value, "call_wrapped"):
            self.opaque = True
            return None
        return value


def _digest(constant: Any) -> Hashable:
    is_key = jax.dtypes.issubdtype(constant.dtype, jax.dtypes.prng_key)
    array = np.asarray(jax.random.key_data(constant) if is_key else constant)
    return array.shape, array.dtype, hashlib.sha256(array.tobytes()).digest()
