"""Players, and how they are coupled."""

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from mpfl.arrays import PyTree
from mpfl.errors import InputError
from mpfl.game.blame import blaming, naming
from mpfl.game.observation import Observation
from mpfl.game.player import Player
from mpfl.game.roster import Roster, shape_of
from mpfl.game.weights import is_torch


class Game:
    """A game in which each player minimises its own loss.

    Args:
        players: The players, in the order of `result.x`.
        observe: What `others` is in a loss. By default, the other players' strategies, flattened and joined in player
            order. `Sum()`, `Mean()` or `Neighbors(weights)` make it an aggregate, and only that is sent down.
        shared: SciPy's `LinearConstraint` or `NonlinearConstraint` on the flattened joint strategy, `OnTotal` of one,
            or a list of these. The solution is then the variational equilibrium, at which all players face the same
            price for each row.
    """

    def __init__(self, players: Iterable[Player], observe: Observation | None = None, shared: Any = None) -> None:
        if not isinstance(players, Iterable):
            raise InputError("Game takes a list of players: Game([first, second, ...])")
        self.players = tuple(players)
        self.observe = observe
        self.shared = shared
        strategies = {}
        for index, player in enumerate(self.players):
            if not isinstance(player, Player):
                raise InputError(f"entry {index} of the players is a {type(player).__name__}, not a Player")
            name = f"player-{index}" if player.name is None else str(player.name)
            if name in strategies:
                raise InputError(f"two players are named {name!r}")
            if is_torch(player.x0):
                raise InputError(f"player {name!r}: a PyTorch model plays as mpfl.Learner(loss, model, data)")
            strategies[name] = player.x0
        self.roster = Roster(
            strategies, observe, shared, _contributions(dict(zip(strategies, self.players, strict=True)))
        )

    def __repr__(self) -> str:
        return f"<Game of {len(self.players)} players, {self.roster.dimension} variables>"


def _contributions(players: dict[str, Player]) -> dict[str, PyTree] | None:
    """For each player, a value shaped like its contribution, unless they all contribute their strategies."""
    if all(player.contribution is None for player in players.values()):
        return None
    forms: dict[Any, PyTree] = {}

    def form(name: str, player: Player) -> PyTree:
        function, shape = player.contribution, shape_of(player.x0, name, "x0")
        if function is None:
            return player.x0
        if (id(function), shape) not in forms:
            with naming(name), blaming("its contribution failed when called with its strategy"), jax.enable_x64(True):
                found = jax.eval_shape(lambda flat: function(shape.unravel(flat)), np.zeros(shape.size))
            forms[id(function), shape] = jax.tree.map(lambda leaf: np.zeros(leaf.shape), found)
        return forms[id(function), shape]

    return {name: form(name, player) for name, player in players.items()}
