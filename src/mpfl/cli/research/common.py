"""What the research commands share: where runs take place, and how tables look."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mpfl.text import printable

if TYPE_CHECKING:
    from mpfl.game.game import Game

PAPER_METHODS = ("pearl-sgd", "c-pearl-sgd", "pearl-svrg", "c-pearl-svrg")
LOCAL_STEPS = 20


class Place(StrEnum):
    """Where whole runs take place."""

    LOCAL = "local"
    RAY = "ray"


def _where(*names: str, **settings: Any) -> Any:
    return typer.Option(*names, rich_help_panel="Where to run", **settings)


Runner = Annotated[Place, _where(case_sensitive=False, help="This process, or whole runs spread over a Ray cluster.")]
RayAddress = Annotated[str | None, _where(metavar="ADDRESS", help="The cluster for --runner ray.")]
Workers = Annotated[int, _where(min=1, max=1024, metavar="N", help="Runs at a time in this process.")]


def half_rand_k(game: "Game") -> str:
    """The paper's compressor: Rand-k with half the coordinates, here those of the smallest strategy."""
    return f"randk:{max(1, int(game.roster.sizes.min()) // 2)}"


@contextmanager
def resumable(folder: Path | None) -> Iterator[None]:
    """Say after Ctrl-C what has been kept."""
    try:
        yield
    except KeyboardInterrupt:
        kept = f" The finished runs are in {folder}, and the same command resumes from them." if folder else ""
        typer.echo(printable(f"Interrupted.{kept}"), err=True)
        raise typer.Exit(130) from None


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], *, words: Sequence[int] = (0,)) -> None:
    """The columns numbered in `words` hold text, which may wrap. The rest hold numbers, which never do."""
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for place, heading in enumerate(header):
        table.add_column(
            heading, justify="left" if place in words else "right", no_wrap=place not in words, overflow="fold"
        )
    for row in rows:
        table.add_row(*map(printable, row))
    Console(markup=False, emoji=False, highlight=False).print("", table, "", sep="")
