"""Dealing a whole game's files out to a coordinator and its players."""

import os
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

from mpfl.errors import InputError
from mpfl.games.catalog import Spec, open_source
from mpfl.games.source import Share

MAX_PLAYERS = 2_000  # every folder repeats the roster


@dataclass(frozen=True)
class Split:
    """The spec that each party loads its part from."""

    coordinator: str
    players: dict[str, str]


def split(spec: Spec, folder: str | os.PathLike[str]) -> Split:
    """Write `coordinator/` and `players/NAME/` into a new or empty folder, each with only what that party may know."""
    folder = Path(folder)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is not an empty folder. Choose a new one, so that no party gets an older file.")
    coordinator, players = open_source(spec, {}).shares()
    if len(players) > MAX_PLAYERS:
        raise InputError(f"{spec} has {len(players):,} players, and at most {MAX_PLAYERS:,} can be split into folders.")

    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".") as scratch:

        def deal(share: Share, place: Path) -> str:
            (scratch / place).mkdir(parents=True)
            written = share(scratch / place)
            return written if isinstance(written, str) else str(folder / written.relative_to(scratch))

        places = _folder_names(list(players))
        specs = {name: deal(share, Path("players", places[name])) for name, share in players.items()}
        dealt = Split(deal(coordinator, Path("coordinator")), specs)
        for part in list(Path(scratch).iterdir()):
            part.rename(folder / part.name)
    return dealt


def _folder_names(names: list[str]) -> dict[str, str]:
    """A name that any file system takes for each player, numbered if two would be alike."""
    safe = [re.sub(r"[^\w-]", "_", name)[:60] for name in names]
    if len({name.casefold() for name in safe}) < len(names):
        safe = [f"{number}-{name}" for number, name in enumerate(safe, start=1)]
    return dict(zip(names, safe, strict=True))
