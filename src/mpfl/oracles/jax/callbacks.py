"""Calling Python from compiled code with 64-bit numbers.

JAX's 64-bit mode is local to a thread, and compiled code calls back on threads of its own, where JAX rounds what goes
in and what comes out to 32 bits. So each 64-bit number crosses as two 32-bit words.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback
from jax.extend import core

from mpfl.arrays import Array, PyTree

_CALLBACKS = ("pure_callback", "io_callback", "debug_callback")


def call_host(
    callback: Callable[..., Sequence[Any]], forms: Sequence[Any], arguments: Sequence[Array], via: Callable[..., Any]
) -> list[Array]:
    """`callback(*arguments)` on NumPy arrays, from inside a trace. `via` has the signature of `jax.pure_callback`."""
    given = [argument.dtype for argument in arguments]

    def host(*words: Array) -> list[np.ndarray]:
        results = callback(*(_joined(np.asarray(each), dtype) for each, dtype in zip(words, given, strict=True)))
        return [_split(np.asarray(result, form.dtype)) for result, form in zip(results, forms, strict=True)]

    word_forms = [jax.eval_shape(_split, jax.ShapeDtypeStruct(form.shape, form.dtype)) for form in forms]
    results = via(host, word_forms, *map(_split, arguments)) or ()
    return [_joined(words, form.dtype) for words, form in zip(results, forms, strict=True)]


def keeping_64_bits(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """`function`, with every callback that tracing it meets, in derivatives too, made through `call_host`."""

    def rewritten(*arguments: PyTree) -> PyTree:
        closed, outputs = jax.make_jaxpr(lambda: function(*arguments), return_shape=True)()
        return jax.tree.unflatten(jax.tree.structure(outputs), core.jaxpr_as_fun(_rewritten(closed))())

    return rewritten


def equations_in(value: Any) -> Iterator[core.JaxprEqn]:
    """The equations of a jaxpr, or of those in an equation's parameter, at every depth."""
    if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        for equation in value.eqns:
            yield equation
            yield from equations_in(tuple(equation.params.values()))
    elif isinstance(value, tuple):
        for item in value:
            yield from equations_in(item)


def calls_back(value: Any) -> bool:
    return any(equation.primitive.name in _CALLBACKS for equation in equations_in(value))


def _rewritten(value: Any) -> Any:
    if not calls_back(value):
        return value
    if isinstance(value, core.Jaxpr):
        return value.replace(eqns=list(map(_rewritten_equation, value.eqns)))
    if isinstance(value, core.ClosedJaxpr):
        return value.replace(jaxpr=_rewritten(value.jaxpr))
    return getattr(type(value), "_make", tuple)(map(_rewritten, value))


def _rewritten_equation(equation: core.JaxprEqn) -> core.JaxprEqn:
    name, params = equation.primitive.name, equation.params
    if name not in _CALLBACKS:
        return equation.replace(params={key: _rewritten(value) for key, value in params.items()})

    def callback(*arguments: np.ndarray) -> Sequence[Any]:
        with jax.enable_x64(True):
            return list(map(np.asarray, params["callback"](*jax.device_put(arguments))))

    via: Callable[..., Any]
    if name == "pure_callback":
        via = partial(jax.pure_callback, vmap_method=params["vmap_method"])
    elif name == "io_callback":
        via = partial(io_callback, ordered=params["ordered"])
    else:
        via = partial(_debug_callback, ordered=params["effect"] in _effects_of_an_ordered_callback())
    forms = [atom.aval for atom in equation.outvars]
    replacement = jax.jit(lambda *arguments: call_host(callback, forms, arguments, via))
    [call] = jax.make_jaxpr(replacement)(*(atom.aval for atom in equation.invars)).eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars)


def _debug_callback(host: Callable[..., Any], _forms: Any, *words: Array, ordered: bool) -> None:
    jax.debug.callback(host, *words, ordered=ordered)


def _effects_of_an_ordered_callback() -> Any:
    return jax.make_jaxpr(lambda: jax.debug.callback(print, ordered=True))().effects


def _is_wide(dtype: Any) -> bool:
    return dtype in (np.float64, np.int64, np.uint64, np.complex128)


def _split(array: Array) -> Array:
    """With a last axis of 32-bit words, if its numbers are wider."""
    if not _is_wide(array.dtype):
        return array
    array = np.array(array, order="C") if isinstance(array, np.ndarray) else jnp.asarray(array)
    return array[..., None].view(np.uint32)


def _joined(words: Array, dtype: Any) -> Array:
    return words.view(dtype)[..., 0] if _is_wide(dtype) else words
