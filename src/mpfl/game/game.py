"""Players, and how they are coupled."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from mpfl.errors import InputError
from mpfl.game.observation import Observation
from mpfl.game.player import Player
from mpfl.game.roster import Roster

if TYPE_CHECKING:
    from scipy.optimize import LinearConstraint


class Game:
    """A game in which each player minimises its own loss.

    Args:
        players: The players, in the order of `result.x`.
        observe: What `others` is in a loss. By default, the other players' strategies, flattened and joined in player
            order. `Sum()`, `Mean()` or `Neighbors(weights)` make it an aggregate, and only that is sent down.
        shared: A `scipy.optimize.LinearConstraint` on the flattened joint strategy. The solution is then the
            variational equilibrium, at which all players face the same price for each row.
    """

    def __init__(
        self, players: Iterable[Player], observe: Observation | None = None, shared: "LinearConstraint | None" = None
    ) -> None:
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
            strategies[name] = player.x0
        self.roster = Roster(strategies, observe, shared)

    def __repr__(self) -> str:
        return f"<Game of {len(self.players)} players, {self.roster.dimension} variables>"
