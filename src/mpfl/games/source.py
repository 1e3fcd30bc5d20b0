"""What every way of describing a game has to offer: a built-in name, a game file or a Python file."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from mpfl.errors import InputError
from mpfl.game.game import Game
from mpfl.game.player import Player
from mpfl.game.roster import Roster
from mpfl.methods import auto
from mpfl.rounds.method import Method
from mpfl.rounds.result import Result
from mpfl.solving import solve
from mpfl.summary import Sheet, Summary
from mpfl.text import some, suggest

# A start, a checkpoint, a reference and a budget of bits are all about one run of the whole game.
_IN_PARTS = {"tol", "max_rounds", "seed", "throw", "runner", "progress"}


@dataclass(frozen=True)
class LoadedGame:
    """A game, and how to put a result of it into its own terms."""

    whole: Game | Callable[[], Game]
    """The game, or a function that builds it if that is dear and `solve` has no need of it."""
    description: str
    """One line on what was read."""
    summarize: Callable[[Result], Summary] = lambda _: Summary()
    notes: list[str] = field(default_factory=list)
    """What was left out or assumed in reading, for the user to see."""
    inputs: list[Path] = field(default_factory=list)
    """The files that were read, which no output may replace."""
    solve_in_parts: Callable[..., Result] | None = None
    """A quicker way to a result of `game`, which takes the options of `mpfl.solve` that `_IN_PARTS` lists."""

    @cached_property
    def game(self) -> Game:
        """The whole game."""
        return self.whole() if callable(self.whole) else self.whole

    def solve(self, method: Method | None = None, **options: Any) -> Result:
        """Like `mpfl.solve(game, method, **options)`, but quicker for a game that has independent parts."""
        given = {name for name, value in options.items() if value is not None}
        if self.solve_in_parts and method in (None, auto()) and given <= _IN_PARTS:
            return self.solve_in_parts(**options)
        return solve(self.game, method, **options)


Share = Callable[[Path], Path | str]
"""Writes one party's files into an empty folder, and returns the spec that loads them."""


class Source(ABC):
    """A description of a game, of which each party to a federation needs only a part."""

    @abstractmethod
    def build(self) -> LoadedGame:
        """The whole game, from every player's data."""

    @abstractmethod
    def build_roster(self) -> Roster:
        """The public description, from no player's private data."""

    @abstractmethod
    def build_player(self, name: str) -> tuple[Player, list[str]]:
        """One player, from its own data alone, and what was left out or assumed in reading that."""

    @abstractmethod
    def shares(self) -> tuple[Share, dict[str, Share]]:
        """The coordinator's share of the files, and each player's."""

    def terms(self) -> dict[str, Any]:
        """The settings beyond the roster on which all parties must agree, as JSON values."""
        return {}

    def inputs(self) -> list[Path]:
        """The tables that the description names."""
        return []

    def own_sheets(self, name: str, strategy: Any) -> list[Sheet]:
        """One player's strategy as tables, from its own data alone."""
        return []

    def public_summary(self, result: Result) -> Summary:
        """A result in the game's own terms, as far as its total and its multipliers tell without any player's data."""
        return Summary()


def require_player(name: str, names: Collection[str]) -> None:
    """Refuse a name that is not a player's."""
    if name not in names:
        raise InputError(f"The game has no player {name!r}, only {some(list(names))}.{suggest(name, names)}")


def player_named(game: Game, name: str) -> Player:
    """One player of a whole game."""
    require_player(name, game.roster.names)
    return replace(game.players[game.roster.names.index(name)], name=name)
