"""Games written in Python: `file.py` or `file.py:name`."""

import sys
import threading
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from mpfl.errors import InputError
from mpfl.files import atomic_write
from mpfl.game.game import Game
from mpfl.game.player import Player
from mpfl.game.roster import Roster
from mpfl.games.source import LoadedGame, Share, Source, player_named, require_player
from mpfl.rounds.result import Result
from mpfl.storage.inputs import require_file
from mpfl.summary import Summary
from mpfl.text import counted, some, suggest

MAX_BYTES = 64 << 20
_running = threading.RLock()
"""All game files run under one module name, so threads take turns."""


class PythonFile(Source):
    """A file that defines `game`, or else `roster` and `player(name)`. Loading it runs it.

    `game` and `roster` may be functions. `summary(result)`, `files(name)`, `reveal` and `keys` are optional.
    """

    def __init__(self, path: Path, name: str | None, arguments: Mapping[str, Any]) -> None:
        require_file(path, max_bytes=MAX_BYTES)
        self.path, self.name, self.arguments = path, name, arguments
        self.defined = _run(path)
        self.in_parts = name is None and "roster" in self.defined and callable(self.defined.get("player"))

    def build(self) -> LoadedGame:
        game = self._game()
        description = f"{self.path.name}: {counted(len(game.players), 'player')}"
        return LoadedGame(game, description, self._summarize, inputs=[self.path])

    def build_roster(self) -> Roster:
        return self._value("roster", Roster) if self.in_parts else self._game().roster

    def build_player(self, name: str) -> tuple[Player, list[str]]:
        if not self.in_parts:
            return player_named(self._game(), name), []
        require_player(name, self.build_roster().names)
        return self._player(name), []

    def terms(self) -> dict[str, Any]:
        """Names this common may be a script's own, such as its random `keys`, so only these types count."""
        reveal, keys = self.defined.get("reveal"), self.defined.get("keys")
        pins = isinstance(keys, dict) and keys and all(isinstance(each, str) for each in keys.values())
        return ({"reveal": True} if reveal is True else {}) | ({"keys": keys} if pins else {})

    def shares(self) -> tuple[Share, dict[str, Share]]:
        if not self.in_parts:
            raise InputError(
                f"{self.path} builds all its players at once, so it cannot be split. Define `roster` and "
                "`player(name)`, and `files(name)` for the files that each player reads."
            )
        public = [self.path.name, *self._files(None)]
        players: dict[str, Share] = {
            name: partial(self._copy, public, self._files(name)) for name in self.build_roster().names
        }
        return partial(self._copy, public, []), players

    def _game(self) -> Game:
        if self.name or "game" in self.defined:
            return self._value(self.name or "game", Game, **self.arguments)
        if self.arguments:
            raise InputError(f"{self.path} has no function `game` to take {some(list(self.arguments))}.")
        if self.in_parts:
            roster = self.build_roster()
            return Game(
                [self._player(name) for name in roster.names], roster.observe, roster.shared and roster.shared.given
            )
        games = [name for name, value in self.defined.items() if isinstance(value, Game)]
        if len(games) != 1:
            found = f"defines the games {some(games)}" if games else "defines no `game`"
            raise InputError(f"{self.path} {found}. Name a game, or a function that returns one, as {self.path}:NAME.")
        return self.defined[games[0]]

    def _player(self, name: str) -> Player:
        player = self._value("player", Player, name)
        if player.name != name:
            raise InputError(f"{self.path}: player({name!r}) returns a player named {player.name!r}. Pass name=name.")
        return player

    def _summarize(self, result: Result) -> Summary:
        if not callable(self.defined.get("summary")):
            return Summary()
        summary = self._value("summary", (dict, Summary), result)
        return summary if isinstance(summary, Summary) else Summary(summary, headlines=summary)

    def _files(self, name: str | None) -> list[str]:
        files = list(map(str, self._value("files", list, name))) if "files" in self.defined else []
        for file in map(Path, files):
            if file.is_absolute() or ".." in file.parts or not (self.path.parent / file).is_file():
                raise InputError(f"{self.path}: files({name!r}) lists {file}, which is not a file in its folder.")
        return files

    def _copy(self, public: list[str], own: list[str], folder: Path) -> Path:
        for name in [*public, *own]:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(folder / name, private=name in own) as file:
                file.write((self.path.parent / name).read_bytes())
        return folder / self.path.name

    def _value(self, name: str, kind: type | tuple[type, ...], /, *args: Any, **kwargs: Any) -> Any:
        """What the file defines under a name, or what it returns if it is a function."""
        if name not in self.defined:
            raise InputError(f"{self.path} defines no `{name}`.{suggest(name, self.defined)}")
        value = self.defined[name]
        if callable(value):
            with blamed_on(self.path):
                value = value(*args, **kwargs)
        elif kwargs:
            raise InputError(f"{self.path}: `{name}` must be a function to take {some(list(kwargs))}.")
        if not isinstance(value, kind):
            expected = (kind[0] if isinstance(kind, tuple) else kind).__name__
            raise InputError(f"{self.path}: `{name}` gives a {type(value).__name__}, where a {expected} is needed.")
        return value


def _run(path: Path) -> dict[str, Any]:
    """Run the file as `python` would, but not as `__main__`, and return what it defines."""
    module = ModuleType("__mpfl_game__")
    module.__file__ = str(path.resolve())
    if (folder := str(path.resolve().parent)) not in sys.path:
        sys.path.insert(0, folder)
    # Dataclasses look their module up while they are defined. Once it is gone, its functions travel to other
    # processes by value.
    with _running:
        outer, sys.modules[module.__name__] = sys.modules.get(module.__name__), module
        try:
            with blamed_on(path):
                exec(compile(path.read_bytes(), module.__file__, "exec"), vars(module))
        finally:
            del sys.modules[module.__name__]
            if outer:  # the file that is loading this one
                sys.modules[module.__name__] = outer
    return vars(module)


@contextmanager
def blamed_on(path: Path) -> Iterator[None]:
    """Turn whatever the user's code raises into one line that names its place in the file."""
    try:
        yield
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(path.resolve())]
        problem = str(error).strip().partition("\n")[0]
        if isinstance(error, SyntaxError) and not lines:
            lines, problem = [error.lineno], error.msg
        kind = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
        raise InputError(f"{path}{f', line {lines[-1]}' if lines else ''}: {kind}{problem}") from error
