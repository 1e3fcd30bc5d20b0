"""Drawing the figures into a folder."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import matplotlib.style
import pandas as pd

from mpfl.errors import InputError
from mpfl.research import plots
from mpfl.research.paper import figures
from mpfl.research.paper.experiments import Experiments
from mpfl.research.paper.layout import mark_as_quick
from mpfl.research.sweep.outcome import write_frame
from mpfl.storage.folder import Destination

FIGURES = {
    "figure-2": figures.figure_2,
    "figure-3": figures.figure_3,
    "figure-4": figures.figure_4,
    "appendix-c": figures.appendix_c,
    "default-solver": figures.default_solver,
}


def reproduce(
    out: str | os.PathLike[str],
    names: Iterable[str] | None = None,
    *,
    quick: bool = False,
    announce: Callable[[Path], None] = lambda _: None,
    **placement: Any,
) -> pd.DataFrame:
    """Draw figures as PNG and PDF with their data beside them, and return the table of their claims.

    A full reproduction keeps its finished runs in `out/runs`, and resumes from them. It replaces no file that it did
    not write itself.

    Args:
        out: The folder.
        names: Which of `FIGURES` to draw. By default, all.
        quick: Draw small versions, marked as such, whose claims are measured but not judged.
        announce: Called with each PNG file once it is written.
        placement: `runner`, `workers`, `ray_address` and `progress`, as for `sweep`.
    """
    chosen, out = list(FIGURES if names is None else dict.fromkeys(map(_find, names))), Path(out)
    # Drawing one figure again must not replace the table of them all.
    stem = "claims" if len(chosen) == len(FIGURES) else f"{'-'.join(chosen)}-claims"
    places = {name: Destination(out, name) for name in (*chosen, stem)}
    for name in chosen:
        places[name].prepare(name + ending for ending in (".png", ".pdf", ".csv", "-runs.csv"))
    places[stem].prepare([f"{stem}.csv", f"{stem}.md"])

    experiments = Experiments(quick, {"checkpoint": None if quick else out / "runs"} | placement)
    rows = []
    for name in chosen:
        # The figures' margins are made for the default style.
        with matplotlib.style.context("default"):
            exhibit = FIGURES[name](experiments)
            if quick:
                mark_as_quick(exhibit.figure)
            with places[name].saving() as folder:
                for kind in ("png", "pdf"):
                    plots.save(exhibit.figure, folder / f"{name}.{kind}", dpi=110, draft=quick)
                write_frame(folder / f"{name}.csv", exhibit.curves)
                if exhibit.runs is not None:
                    write_frame(folder / f"{name}-runs.csv", exhibit.runs)
        announce(out / f"{name}.png")
        for claim in exhibit.claims:
            held = "not judged" if quick else claim.verdict
            rows.append({"figure": name, "claim": claim.statement, "measured": claim.measured, "held": held})
    table = pd.DataFrame(rows)
    lines = [[heading.capitalize() for heading in table], ["---"] * table.shape[1], *table.to_numpy()]
    with places[stem].saving() as folder:
        write_frame(folder / f"{stem}.csv", table)
        (folder / f"{stem}.md").write_bytes("".join(f"| {' | '.join(line)} |\n" for line in lines).encode())
    return table


def _find(name: str) -> str:
    """A figure by its name, or by the end of it, such as `3`."""
    word = name.strip().lower().removeprefix("figure").removeprefix("fig").lstrip("-_ ")
    for known in FIGURES:
        if word in (known, known.removeprefix("figure-"), known.removeprefix("appendix-")):
            return known
    raise InputError(f"there is no figure {name!r}: choose from {', '.join(FIGURES)}")
