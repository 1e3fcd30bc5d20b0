"""`personalized`: sites that each fit their own model, drawn towards the mean of the others'."""

from typing import Any

from mpfl.game.game import Game
from mpfl.games.catalog import load


def personalized(**keys: Any) -> Game:
    """Personalised federated learning, from the keys of its game file. Tables are given as for `cournot`."""
    return load("personalized", **keys).game
