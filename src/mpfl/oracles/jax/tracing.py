"""Recording a user's function as a `Program`, with a signature that is equal only for equal computations."""

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from typing import Any, cast

import jax
import numpy as np
from jax.extend import core

from mpfl import hashing
from mpfl.arrays import Array, is_key
from mpfl.oracles.jax.callbacks import calls_back, equations_in
from mpfl.oracles.jax.program import Literal, Plain, Program, Routine, Step

_HIGHEST_ORDER = 3
"""Of any derivative that mpfl takes: the Hessian of a gradient's variance."""


def trace(
    function: Callable[..., Sequence[Array]], arguments: Sequence[Array], *, parameters: Sequence[Array] = ()
) -> Routine:
    """Record `function(*arguments, *parameters)`. The parameters become the routine's first constants.

    A function with effects, or with code that cannot be compared, such as a callback, is kept as it is.
    """
    # JAX would remember the trace of `function` itself, although what that closes over may have changed.
    closed = jax.make_jaxpr(lambda *inputs: function(*inputs))(*arguments, *parameters)
    forms = tuple(map(_form, closed.in_avals[: len(arguments)]))
    recorder = _Recorder(len(arguments), _HIGHEST_ORDER)
    inputs = [*range(len(arguments)), *map(recorder.constant, parameters)]
    try:
        outputs = tuple(recorder.inline(closed, inputs))
    except _Opaque:
        return Routine(_plain(function, closed, len(arguments)), tuple(parameters))
    slots, values = tuple(recorder.constants), tuple(recorder.constants.values())
    value_forms = tuple(map(_form, values))
    signature = (forms, slots, value_forms, tuple(recorder.signature), outputs)
    program = Program(
        tuple(recorder.steps), forms, slots, value_forms, outputs, signature, recorder.multiplies_integers
    )
    return Routine(program, values)


def _form(value: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(value.shape, value.dtype)


def _plain(function: Callable[..., Sequence[Array]], closed: core.ClosedJaxpr, arguments: int) -> Plain:
    forms = tuple(map(_form, closed.in_avals))
    vectorises = not any(equation.effects for equation in equations_in(closed))
    if vectorises:
        try:
            jax.eval_shape(jax.vmap(function), *(jax.ShapeDtypeStruct((2, *form.shape), form.dtype) for form in forms))
        except Exception:  # such as a callback without a vmap_method
            vectorises = False
    arrays = [_digest(each) for each in closed.consts if not isinstance(each, jax.Ref | jax.core.Tracer)]
    digest = hashing.digest(hashing.without_addresses(closed), str(arrays)).hex()
    return Plain(function, forms[:arguments], forms[arguments:], digest, calls_back(closed), vectorises)


class _Opaque(Exception):
    """The function does more than its list of operations shows."""


class _Recorder:
    def __init__(self, arguments: int, order: int) -> None:
        self.slots = arguments
        self.order = order
        """Up to which order custom derivatives enter the signature."""
        self.steps: list[Step] = []
        self.constants: dict[int, Any] = {}
        self.signature: list[Hashable] = []
        self.multiplies_integers = False

    def constant(self, value: Any) -> int:
        (slot,) = self._new_slots(1)
        self.constants[slot] = value
        return slot

    def inline(self, closed: core.ClosedJaxpr, inputs: Sequence[int]) -> list[int]:
        jaxpr = closed.jaxpr
        if any(isinstance(constant, jax.Ref | jax.core.Tracer) for constant in closed.consts):
            raise _Opaque
        slots = dict(zip(jaxpr.invars, inputs, strict=True))
        slots.update(zip(jaxpr.constvars, map(self.constant, closed.consts), strict=True))

        def slot_of(atom: Any) -> int:
            if not isinstance(atom, core.Literal):
                return slots[atom]
            value = np.asarray(atom.val, cast(Any, atom.aval).dtype)
            return self.constant(value if value.ndim else Literal(value.item(), value.dtype))

        for equation in jaxpr.eqns:
            if equation.effects:
                raise _Opaque
            operands = tuple(map(slot_of, equation.invars))
            if equation.primitive is core.primitives.jit_p:
                results: Sequence[int] = self.inline(equation.params["jaxpr"], operands)
            else:
                results = self._new_slots(len(equation.outvars))
                settings = self._settings(equation)
                self.steps.append(Step(equation.primitive, equation.params, operands, results, settings))
                self.signature.append((equation.primitive, settings, operands))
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
            return self._comparable(params["call_jaxpr"]), _rule(equation, self.order) if self.order else None
        return tuple((name, self._comparable(value)) for name, value in params.items())

    def _comparable(self, value: Any) -> Hashable:
        if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
            closed = value if isinstance(value, core.ClosedJaxpr) else core.ClosedJaxpr(value, ())
            nested = _Recorder(len(closed.in_avals), self.order)
            outputs = tuple(nested.inline(closed, range(len(closed.in_avals))))
            self.multiplies_integers |= nested.multiplies_integers
            # Its constants stay inside it, so here their values count.
            constants = tuple((slot, _digest(constant)) for slot, constant in nested.constants.items())
            return tuple(closed.in_avals), tuple(nested.signature), constants, outputs
        if type(value) in (tuple, list) or any(equations_in(value)):
            return tuple(map(self._comparable, value))
        is_code = (callable(value) and not isinstance(value, type)) or hasattr(value, "call_wrapped")
        if is_code or not isinstance(value, Hashable):
            raise _Opaque
        return value


@lru_cache(maxsize=256)
def _rule(equation: core.JaxprEqn, order: int) -> Hashable:
    """The signature of a `custom_jvp`'s rule, found by applying it. So all uses of softplus, say, compare equal."""
    if equation.params["symbolic_zeros"]:  # the rule may differ with the arguments that vary
        raise _Opaque
    primitive, forms = equation.primitive, [atom.aval for atom in equation.invars]
    real = [place for place, form in enumerate(forms) if jax.dtypes.issubdtype(cast(Any, form).dtype, np.inexact)]

    def derivative(primals: list[Array], tangents: list[Array]) -> Any:
        def call(*varied: Array) -> Any:
            inputs = dict(enumerate(primals)) | dict(zip(real, varied, strict=True))
            return primitive.bind(*inputs.values(), **primitive.get_bind_params(equation.params))

        return jax.jvp(call, [primals[place] for place in real], tangents)

    try:
        closed = jax.make_jaxpr(derivative)(forms, [forms[place] for place in real])
    except Exception:  # such as a rule that closes over a value of the trace that has ended
        raise _Opaque from None
    return _Recorder(0, order - 1)._comparable(closed)


def _digest(constant: Any) -> Hashable:
    array = np.asarray(jax.random.key_data(constant) if is_key(constant) else constant)
    return array.shape, array.dtype, hashing.digest(array)
