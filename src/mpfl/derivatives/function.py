"""An equilibrium as a function of parameters, which JAX can differentiate."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from mpfl.arrays import Array, PyTree
from mpfl.derivatives.implicit import Derivative
from mpfl.derivatives.parameters import Family
from mpfl.derivatives.solved import Solved
from mpfl.errors import InputError, NotDifferentiable
from mpfl.game.game import Game
from mpfl.game.roster import Roster

_REMEMBERED = 16
"""Solved games, between a call and its derivatives."""


def equilibrium_of(build: Callable[[PyTree], Game], **settings: Any) -> Callable[[PyTree], list[PyTree]]:
    """The function from `theta` to the equilibrium of `build(theta)`, as a list like `result.x`.

    `jax.grad`, `jax.jacfwd`, `jax.jacrev` and their kin differentiate it by the implicit function theorem, at the cost
    of one linear solve. `theta` is any pytree, and may enter losses, params, data, sets and shared constraints.

    Args:
        build: Makes the game. It gets the floating-point leaves of `theta` as JAX's arrays, in float64.
        settings: For `solve`, such as `tol` or `seed`.

    Raises:
        NotConverged: From the function, if a game is not solved.
        NotDifferentiable: From a derivative, in a continuum of equilibria, or where a constraint is on the point of
            binding.
    """
    Family(build, ())
    if "throw" in settings:
        raise InputError("equilibrium_of takes no `throw`: a game that is not solved has no equilibrium to return")

    def equilibrium(theta: PyTree) -> list[PyTree]:
        family = Family(build, theta)
        call = _Call(family, settings)
        if not any(isinstance(leaf, jax.core.Tracer) for leaf in family.leaves):
            return call.solved(family.ravel(family.leaves).tobytes()).result.x
        x = _equilibrium.bind(jnp.concatenate([jnp.ravel(leaf) for leaf in family.leaves]), call=call, mode="solve")
        return call.roster.unravel(x)

    return equilibrium


class _Call:
    """What one call of the function and its derivatives share, outside JAX."""

    def __init__(self, family: Family, settings: dict[str, Any]) -> None:
        self.family = family
        self._settings = settings
        self._roster: Roster | None = None
        self.solved = lru_cache(_REMEMBERED)(self._solve)
        self._derivative = lru_cache(_REMEMBERED)(self._differentiate)

    @property
    def roster(self) -> Roster:
        """Under `jax.jit` the shapes are needed before any value is known."""
        if self._roster is None:
            with jax.enable_x64(True), jax.core.eval_context():
                self._roster = self.family.game(np.ones(self.family.size)).roster
        return self._roster

    def run(self, mode: str, theta: Array, vector: Array = None) -> np.ndarray:
        key = np.asarray(theta, np.float64).tobytes()
        with jax.enable_x64(True):
            if mode == "linearise":
                self._derivative(key)
            if mode in ("solve", "linearise"):
                game, result, _ = self.solved(key)
                found = game.roster.ravel(result.x)
            else:
                found = getattr(self._derivative(key), mode)(np.asarray(vector, np.float64))
        if not np.isfinite(found).all() and (vector is None or np.isfinite(vector).all()):
            raise NotDifferentiable("the game's conditions have no finite derivative in the parameters")
        return found.astype(theta.dtype)

    def _solve(self, key: bytes) -> Solved:
        with jax.enable_x64(True):
            game = self.family.game(np.frombuffer(key))
        self._roster = game.roster
        return Solved.of(game, self._settings)

    def _differentiate(self, key: bytes) -> Derivative:
        derivative = Derivative(self.family, np.frombuffer(key), self.solved(key))
        derivative.require_existence()
        return derivative


# One primitive, in several modes: θ → x, the same with its derivative made ready, and the linear maps (θ, dθ) → dx and
# (θ, ∂/∂x) → ∂/∂θ. A custom_jvp could not say how its tangent, which SciPy computes, is transposed.
_equilibrium = core.Primitive("mpfl_equilibrium")
_TRANSPOSES = {"forward": "reverse", "reverse": "forward"}


def _evaluate(*arguments: Array, call: _Call, mode: str) -> Array:
    return jnp.asarray(call.run(mode, *map(np.asarray, arguments)))


def _form(theta: Any, *_: Any, call: _Call, mode: str) -> Any:
    return jax.core.ShapedArray((call.family.size if mode == "reverse" else call.roster.dimension,), theta.dtype)


def _called_back(*arguments: Array, call: _Call, mode: str) -> Array:
    form = _form(*arguments, call=call, mode=mode)
    dtype = form.dtype

    # A callback's thread may not have float64 enabled, and JAX would then round what passes. Bytes pass as they are.
    def run(*octets: Array) -> np.ndarray:
        numbers = (np.asarray(each).view(dtype).ravel() for each in octets)
        return call.run(mode, *numbers).view(np.uint8).reshape(-1, dtype.itemsize)

    octets = (jax.lax.bitcast_convert_type(each, np.uint8) for each in arguments)
    answer = jax.pure_callback(run, jax.ShapeDtypeStruct((*form.shape, dtype.itemsize), np.uint8), *octets)
    return jax.lax.bitcast_convert_type(answer, dtype)


def _jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...], *, call: _Call, mode: str) -> tuple[Array, Array]:
    bind = partial(_equilibrium.bind, call=call)
    if mode == "solve":
        return bind(*primals, mode="linearise"), bind(*primals, *tangents, mode="forward")
    if not isinstance(tangents[0], ad.Zero):
        raise InputError("equilibrium_of has first derivatives only. Take differences of those for a second one")
    return bind(*primals, mode=mode), bind(primals[0], tangents[1], mode=mode)


def _transpose(cotangent: Array, theta: Array, _: Any, *, call: _Call, mode: str) -> tuple[None, Array]:
    return None, _equilibrium.bind(theta, ad.instantiate_zeros(cotangent), call=call, mode=_TRANSPOSES[mode])


def _batched(arguments: tuple[Array, ...], axes: tuple[int | None, ...], **settings: Any) -> tuple[Array, int]:
    count = next(each.shape[axis] for each, axis in zip(arguments, axes, strict=True) if axis is not None)
    stacks = [
        [each] * count if axis is None else list(jnp.moveaxis(each, axis, 0))
        for each, axis in zip(arguments, axes, strict=True)
    ]
    return jnp.stack([_equilibrium.bind(*row, **settings) for row in zip(*stacks, strict=True)]), 0


_equilibrium.def_impl(_evaluate)
_equilibrium.def_abstract_eval(_form)
mlir.register_lowering(_equilibrium, mlir.lower_fun(_called_back, multiple_results=False), cacheable=False)
ad.primitive_jvps[_equilibrium] = _jvp
ad.primitive_transposes[_equilibrium] = _transpose
batching.primitive_batchers[_equilibrium] = _batched
