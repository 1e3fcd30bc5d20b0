"""Small tools for code that runs both inside a compiled loop and eagerly on NumPy arrays."""

from collections.abc import Callable, Hashable
from functools import lru_cache, partial
from types import ModuleType
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

Array = Any
"""A NumPy array, a JAX array or a tracer."""
PyTree = Any


class Part(eqx.Module):
    """An immutable pytree whose methods are plain bound methods.

    Equinox builds a module for each method that is looked up. That slows uncompiled rounds by a third: 0.56 s against
    0.43 s for 200 rounds of an accelerated method on the quadratic game.
    """

    __getattribute__ = object.__getattribute__


def namespace(*arrays: Array) -> ModuleType:
    """`jax.numpy` while tracing, else NumPy, which spares eager code a compilation for each operation."""
    return jnp if any(isinstance(array, jax.core.Tracer) for array in arrays) else np


def is_key(leaf: Any) -> bool:
    """Whether it is an array of random keys, which NumPy cannot hold."""
    return isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def to_numpy(tree: PyTree) -> PyTree:
    """Fetch a compiled function's results, unless they are being traced."""
    return jax.tree.map(lambda leaf: namespace(leaf).asarray(leaf), tree)


def compile_with(function: Callable[..., Any], *fixed: PyTree) -> Callable[..., Any]:
    """Compile `function` with its leading arguments bound, which may hold other things than arrays.

    Equal structures share one compilation, and a call does not pay for flattening them again.
    """
    leaves, structure = jax.tree.flatten(fixed)
    given = [leaf for leaf in leaves if eqx.is_array(leaf)]
    moved = iter(jax.device_put([leaf for leaf in given if not isinstance(leaf, jax.Array)]))  # each has its cost
    arrays = [leaf if isinstance(leaf, jax.Array) else next(moved) for leaf in given]
    statics = tuple(_ARRAY if eqx.is_array(leaf) else leaf for leaf in leaves)
    return partial(_jitted(function, structure, statics), arrays)


_ARRAY = object()


@lru_cache(maxsize=1024)
def _jitted(function: Callable[..., Any], structure: Any, statics: tuple[Hashable, ...]) -> Callable[..., Any]:
    def bound(arrays: list[Array], *arguments: PyTree) -> PyTree:
        remaining = iter(arrays)
        fixed = structure.unflatten(next(remaining) if leaf is _ARRAY else leaf for leaf in statics)
        return function(*fixed, *arguments)

    bound.__name__ = function.__name__
    # On a GPU the compiler would otherwise drop a message's rounding to float32.
    return jax.jit(bound, compiler_options={"xla_allow_excess_precision": False})
