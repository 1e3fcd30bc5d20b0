"""A pytree of parameters as a flat vector, and the games that it builds."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from mpfl.arrays import Array, PyTree
from mpfl.errors import InputError
from mpfl.game.game import Game


class Family:
    """The games `build(theta)`, for every `theta` of one form. Only its floating-point leaves vary."""

    def __init__(self, build: Callable[[PyTree], Game], theta: PyTree) -> None:
        if not callable(build):
            raise InputError(f"build must be a function from parameters to a Game, not a {type(build).__name__}")
        self._build = build
        varying, self._fixed = eqx.partition(theta, _is_real)
        self._structure: Any
        self.leaves, self._structure = jax.tree.flatten(varying)
        self._shapes = [np.shape(leaf) for leaf in self.leaves]
        ends = np.cumsum([0, *map(np.size, self.leaves)]).tolist()
        self.places = [slice(start, end) for start, end in pairwise(ends)]
        """Of each leaf in the vector."""
        self.size: int = ends[-1]

    def ravel(self, leaves: list[Any]) -> np.ndarray:
        return np.concatenate([np.zeros(0), *(np.asarray(leaf, np.float64).ravel() for leaf in leaves)])

    def split(self, vector: Array) -> list[Array]:
        return [vector[place].reshape(shape) for place, shape in zip(self.places, self._shapes, strict=True)]

    def assemble(self, leaves: list[Array]) -> PyTree:
        return eqx.combine(self._structure.unflatten(leaves), self._fixed)

    def game(self, vector: np.ndarray) -> Game:
        return self.game_of(self.split(vector))

    def game_of(self, leaves: list[Array]) -> Game:
        """`build` always gets JAX's arrays, so that it need not tell being differentiated from being solved."""
        try:
            game = self._build(self.assemble([jnp.asarray(leaf) for leaf in leaves]))
        except jax.errors.JaxRuntimeError:
            # While the caller computes with a NumPy array in float32, JAX fails on that same array in float64.
            game = self._build(self.assemble(leaves))
        if not isinstance(game, Game):
            raise InputError(f"build must return a Game, not a {type(game).__name__}")
        return game


def _is_real(leaf: Any) -> bool:
    return isinstance(leaf, float) or (eqx.is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.floating))
