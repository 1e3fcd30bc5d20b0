"""The method that also differentiates an equilibrium, where nobody holds the whole game."""

from collections.abc import Callable
from dataclasses import replace
from numbers import Real

from mpfl.errors import InputError
from mpfl.game.player import Player
from mpfl.game.roster import Roster
from mpfl.methods import auto
from mpfl.rounds.method import Method
from mpfl.server.differentiating import Differentiating, Nearby
from mpfl.validation import require_number


def with_sensitivity(
    name: str,
    value: float,
    roster: Callable[[float], Roster],
    player: Callable[[float, str], Player] | None = None,
    method: Method | None = None,
) -> Method:
    """The default method, and two more rounds of sums for the derivatives of the total and the prices in a setting.

    They become `result.sensitivity`. In a federation each party builds this method, which is how a player agrees to it.

    Args:
        name: Of the public setting.
        value: Its value in the game that is solved.
        roster: The public description at another value.
        player: The player of a name at another value. A coordinator needs none.
        method: `auto()`, with any settings.
    """
    require_number("the size of the setting's value", abs(value) if isinstance(value, Real) else value)
    method = auto() if method is None else method
    if method.name != "auto" or method.server is None:
        raise InputError(f"a sensitivity from sums needs the default method, and not {method.name}")
    return replace(method, server=Differentiating(method.server, str(name), float(value), Nearby(roster, player)))
