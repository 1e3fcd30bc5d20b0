"""From what the user names, a spec, to a game or to one party's part of it.

A spec is a built-in name, the path of a `.toml` game file, or `file.py[:name]`.
"""

import os
import re
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from mpfl.errors import InputError
from mpfl.game.player import Player
from mpfl.game.roster import Roster
from mpfl.games.built_in import BuiltIn
from mpfl.games.python_file import PythonFile
from mpfl.games.source import LoadedGame, Source
from mpfl.summary import Sheet
from mpfl.text import some, suggest

Spec = str | os.PathLike[str]

_BUILT_IN = {"quadratic": "mpfl.games.quadratic:quadratic", "spectrum": "mpfl.games.spectrum:spectrum"}
_FAMILIES = {
    "cournot": "mpfl.games.cournot.file:CournotFile",
    "personalized": "mpfl.games.personalized.file:PersonalizedFile",
    "charging": "mpfl.games.charging.file:ChargingFile",
}


def load(spec: Spec, /, **settings: Any) -> LoadedGame:
    """The whole game. `settings` replace keys of a game file, or go to the function that builds the game."""
    loaded = open_source(spec, settings).build()
    return replace(loaded, inputs=[Path(spec), *loaded.inputs])


def load_roster(spec: Spec) -> Roster:
    """The public description. It loads from the coordinator's files, a player's, or the whole game's."""
    return open_source(spec, {}).build_roster()


def load_terms(spec: Spec) -> dict[str, Any]:
    """The settings beyond the roster on which all parties must agree, such as the order of features, as JSON values."""
    return open_source(spec, {}).terms()


def load_player(spec: Spec, name: str) -> Player:
    """One player, for which no other player's files are needed."""
    return open_source(spec, {}).build_player(name)[0]


def own_sheets(spec: Spec, name: str, strategy: Any) -> list[Sheet]:
    """One player's strategy in the game's terms, such as a site's model in its own units, from its own files."""
    return open_source(spec, {}).own_sheets(name, strategy)


def open_source(spec: Spec, settings: dict[str, Any]) -> Source:
    """The description that a spec names."""
    text = os.fspath(spec)
    if text in _BUILT_IN:
        return BuiltIn(resolve_name(_BUILT_IN[text]), settings)
    if text in _FAMILIES and settings:
        return resolve_name(_FAMILIES[text]).from_keys(settings)
    if python := re.fullmatch(r"(.*\.py)(?::(\w+))?", text, re.IGNORECASE):
        return PythonFile(Path(python[1]), python[2], settings)
    path = Path(text)
    if path.suffix.lower() == ".toml":
        return _open_game_file(path, settings)

    if path.is_dir() and (inside := sorted(str(file) for file in path.glob("*") if file.suffix in (".toml", ".py"))):
        raise InputError(f"{text} is a folder. Name the game file in it: {some(inside)}.")
    if text in _FAMILIES:
        raise InputError(f"A {text} game needs its tables. `mpfl init {text} DIR` writes a game file to start from.")
    raise InputError(
        f"{text!r} is not a game: give a .toml file, file.py[:name], or one of {some(list(_BUILT_IN))}."
        + suggest(text, _BUILT_IN)
    )


def _open_game_file(path: Path, settings: dict[str, Any]) -> Source:
    from mpfl.games.game_file import read_keys  # Pydantic is slow to import, and only game files need it

    # TOML has no null, so on the command line "none" stands for it.
    keys = read_keys(path) | {key: None if _is_none(value) else value for key, value in settings.items()}
    families = f"one of {some(list(_FAMILIES))}"
    if "game" not in keys:
        typo = next((f" Is {key!r} meant to be it?" for key in keys if suggest(key, ["game"])), "")
        raise InputError(f"{path}: The key 'game' is missing. It names the family, {families}.{typo}")
    family = str(keys.pop("game"))
    if family not in _FAMILIES:
        raise InputError(f"{path}: game = {family!r} is not {families}.{suggest(family, _FAMILIES)}")
    return resolve_name(_FAMILIES[family]).from_keys(keys, path)


def _is_none(value: Any) -> bool:
    return isinstance(value, str) and value == "none"
