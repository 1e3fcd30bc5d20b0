"""`mpfl reproduce`."""

from pathlib import Path
from typing import Annotated

import typer

from mpfl.cli.research import common
from mpfl.text import printable


def reproduce(
    out: Annotated[Path, typer.Option(metavar="DIR", file_okay=False, help="Save the figures and their data here.")],
    figures: Annotated[
        list[str] | None,
        typer.Argument(metavar="[FIGURE]...", help="2, 3, 4, appendix-c or default-solver. By default, all of them."),
    ] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Draw small versions, and judge no claims.")] = False,
    runner: common.Runner = common.Place.LOCAL,
    ray_address: common.RayAddress = None,
    workers: common.Workers = 1,
) -> None:
    """Draw the paper's figures, and test its claims against the runs. In full, this takes several minutes."""
    with common.resumable(None if quick else out / "runs"):
        from mpfl.research import paper

        claims = paper.reproduce(
            out,
            figures or None,
            quick=quick,
            announce=lambda path: typer.echo(printable(f"Drew {path}")),
            runner=runner.value,
            ray_address=ray_address,
            workers=workers,
        )
    common.print_table([heading.capitalize() for heading in claims], claims.to_numpy(), words=range(claims.shape[1]))
