"""Whether a game is worth an accelerator."""

from contextlib import AbstractContextManager, nullcontext

import jax
import numpy as np

from mpfl.game.game import Game
from mpfl.game.player import Loader
from mpfl.game.population import entries_of

_MOST_VALUES_OF_A_SMALL_GAME = 2**20


def placed(game: Game) -> AbstractContextManager[object]:
    """A small game runs on the CPU, since launching a GPU's kernels takes longer than its work.

    Learners stay where JAX puts them, and so does any game inside `jax.default_device`.
    """
    if jax.default_backend() == "cpu" or jax.config.jax_default_device or not is_small(game):  # type: ignore[attr-defined]
        return nullcontext()
    try:
        return jax.default_device(jax.devices("cpu")[0])
    except RuntimeError:  # JAX_PLATFORMS leaves it out
        return nullcontext()


def is_small(game: Game) -> bool:
    """By its strategies, data and params. Data that is drawn or loaded later may be of any size."""
    if game.roster.trains:
        return False
    held = jax.tree.leaves([(each.data, each.params) for _, each in entries_of(game.players)])
    if any(callable(leaf) or isinstance(leaf, Loader) for leaf in held):
        return False
    return game.roster.dimension + sum(map(np.size, held)) <= _MOST_VALUES_OF_A_SMALL_GAME
