"""`charging`: electric vehicles that choose when to charge, at a price that rises with the total load."""

from typing import Any

from mpfl.game.game import Game
from mpfl.games.catalog import load


def charging(**keys: Any) -> Game:
    """Electric vehicles that charge, from the keys of their game file. Tables are given as for `cournot`."""
    return load("charging", **keys).game
