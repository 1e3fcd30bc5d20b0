"""`cournot`: an electricity market in which owners choose their units' hourly output."""

from typing import Any

from mpfl.game.game import Game
from mpfl.games.catalog import load


def cournot(**keys: Any) -> Game:
    """An electricity market, from the keys of its game file. A table is a path, a DataFrame or a dict of columns."""
    return load("cournot", **keys).game
