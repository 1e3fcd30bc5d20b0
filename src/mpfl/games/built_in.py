"""The paper's games, which are made from a seed and read no files."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from mpfl.errors import InputError
from mpfl.game.game import Game
from mpfl.game.player import Player
from mpfl.game.roster import Roster
from mpfl.games.source import LoadedGame, Share, Source, player_named
from mpfl.text import counted, some, suggest


class BuiltIn(Source):
    """A game that anyone can make, so no part of it is private."""

    def __init__(self, builder: Callable[..., Game], arguments: Mapping[str, Any]) -> None:
        self.name, self.builder = builder.__name__, builder
        parameters = inspect.signature(builder).parameters
        for key in arguments:
            if key not in parameters:
                hint = suggest(key, parameters) or f" It has {some(list(parameters), 20)}."
                raise InputError(f"{self.name} has no setting {key!r}.{hint}")
        try:
            self.game = builder(**arguments)
        except (TypeError, ValueError) as error:
            raise InputError(f"{self.name} with {dict(arguments)}: {error}") from error

    def build(self) -> LoadedGame:
        return LoadedGame(self.game, f"The {self.name} game: {counted(len(self.game.players), 'player')}")

    def build_roster(self) -> Roster:
        return self.game.roster

    def build_player(self, name: str) -> tuple[Player, list[str]]:
        return player_named(self.game, name), []

    def shares(self) -> tuple[Share, dict[str, Share]]:
        return lambda _: self.name, dict.fromkeys(self.game.roster.names, lambda _: self.name)
