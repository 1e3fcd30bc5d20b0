"""`mpfl init`."""

import os
import shlex
from enum import StrEnum
from importlib import resources
from pathlib import Path
from typing import Annotated

import typer

from mpfl.errors import InputError
from mpfl.files import atomic_write


class Kind(StrEnum):
    """The folders under `templates`."""

    COURNOT = "cournot"
    PERSONALIZED = "personalized"
    CHARGING = "charging"
    PYTHON = "python"


def init(
    kind: Annotated[Kind, typer.Argument(case_sensitive=False, help="A family of games, or a game in Python.")],
    folder: Annotated[Path, typer.Argument(metavar="DIR", file_okay=False, help="Where to write it.")],
) -> None:
    """Write a small working game to edit. No existing file is replaced."""
    templates = resources.files("mpfl.cli").joinpath("templates", kind).iterdir()
    files = {folder / template.name.removesuffix(".template"): template for template in templates}
    if taken := sorted(str(path) for path in files if os.path.lexists(path)):
        raise InputError(f"Nothing was written, because it would replace {', '.join(taken)}. Choose another folder.")

    folder.mkdir(parents=True, exist_ok=True)
    for path, template in sorted(files.items()):
        with atomic_write(path) as file:
            file.write(template.read_bytes())
        typer.echo(f"Wrote {path}")
    game = next(path for path in files if path.stem == "game")
    typer.echo(f"Solve it with: mpfl solve {shlex.quote(str(game))} --out {shlex.quote(str(folder / 'out'))}")
