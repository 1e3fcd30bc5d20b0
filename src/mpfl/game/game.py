"""Players, and how they are coupled."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, cast

import jax
import numpy as np

from mpfl.arrays import PyTree
from mpfl.errors import InputError
from mpfl.game.blame import blaming, naming
from mpfl.game.observation import Observation
from mpfl.game.player import Player
from mpfl.game.population import Players, Population, count_of
from mpfl.game.roster import Roster, shape_of
from mpfl.game.weights import is_torch


class Game:
    """A game in which each player minimises its own loss.

    Args:
        players: The players, in the order of `result.x`. An entry may be a `Population` of many.
        observe: What `others` is in a loss. By default, the other players' strategies, flattened and joined in player
            order. `Sum()`, `Mean()` or `Neighbors(weights)` make it an aggregate, and only that is sent down.
        shared: SciPy's `LinearConstraint` or `NonlinearConstraint` on the flattened joint strategy, `OnTotal` of one,
            or a list of these. The solution is then the variational equilibrium, at which all players face the same
            price for each row.
    """

    def __init__(
        self, players: Iterable[Player | Population], observe: Observation | None = None, shared: Any = None
    ) -> None:
        if not isinstance(players, Iterable):
            raise InputError("Game takes a list of players: Game([first, second, ...])")
        entries = players.entries if isinstance(players, Players) else tuple(players)
        names: list[str] = []
        forms = []
        for index, entry in enumerate(entries):
            if not isinstance(entry, Player | Population):
                raise InputError(f"entry {index} of the players is a {type(entry).__name__}, not a Player")
            first, count = len(names), count_of(entry)
            given = entry.names if isinstance(entry, Population) else None if entry.name is None else [str(entry.name)]
            names += given or map("player-{}".format, range(first, first + count))
            player = entry.player(0) if isinstance(entry, Population) else entry
            if is_torch(player.x0):
                raise InputError(f"player {names[first]!r}: a PyTorch model plays as mpfl.Learner(loss, model, data)")
            forms.append((names[first], player, count))
        if len(set(names)) < len(names):
            raise InputError(f"two players are named {Counter(names).most_common(1)[0][0]!r}")

        self.players: Sequence[Player] = (
            Players(entries) if any(isinstance(entry, Population) for entry in entries) else cast(Any, entries)
        )
        self.observe = observe
        self.shared = shared
        firsts = {name: player for name, player, _ in forms}
        strategies, counts = {name: player.x0 for name, player in firsts.items()}, [count for *_, count in forms]
        self.roster = Roster(strategies, observe, shared, _contributions(firsts), repeats=(names, counts))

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
