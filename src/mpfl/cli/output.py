"""A result on the terminal, as JSON, and in the folder of `--out`."""

import json
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

import numpy as np
import typer
from rich import box
from rich.console import Console
from rich.table import Table

from mpfl.errors import InputError
from mpfl.games.source import LoadedGame
from mpfl.report.wording import (
    Excerpt,
    excerpt,
    explanation,
    shown,
    strategies_sheet,
    traffic,
    verdict,
)
from mpfl.rounds.result import Result
from mpfl.storage.results import FILES, describe, result_destination, to_json, write_json, write_result
from mpfl.summary import Summary
from mpfl.text import printable

MAX_ROWS = 24
MAX_COLUMNS = 7


@contextmanager
def stdout_kept_clean(wanted: bool) -> Iterator[None]:
    """Send to standard error whatever a user's code prints, in this process or in one that it starts."""
    if not wanted:
        yield
        return
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def summarize_and_save(loaded: LoadedGame, result: Result, folder: Path | None) -> Summary:
    """The game's summary. Given a folder, the result is saved first, so that a fault in a summary cannot lose it."""
    destination = folder and result_destination(folder, loaded.inputs)
    if destination:
        with destination.saving() as draft:
            write_result(result, draft)
    with np.errstate(all="ignore"):  # a diverged run's numbers overflow
        summary = loaded.summarize(result)
        if destination:
            with destination.saving(same_run=True) as draft:
                write_summary(result, summary, draft, loaded.description, loaded.notes)
    return summary


def write_summary(result: Result, summary: Summary, folder: Path, title: str, notes: Sequence[str] = ()) -> None:
    """Write the summary's values and tables, and the report."""
    from mpfl.report.page import write_report

    write_json(folder / "summary.json", to_json(summary.values))
    for sheet in summary.sheets:
        if sheet.file_name in FILES or (folder / sheet.file_name).exists():
            raise InputError(f"The summary's table {sheet.name!r} needs another name: {sheet.file_name} is taken.")
        sheet.write(folder)
    write_report(result, folder / "report.html", summary, title=title, notes=notes)


def print_notes(notes: Sequence[str]) -> None:
    """Say on standard error what was left out or assumed in reading."""
    for note in notes:
        typer.echo(f"Note: {printable(note)}", err=True)


def print_json(result: Result, summary: Summary, notes: Sequence[str] = (), **more: object) -> None:
    """Print the result as one JSON object."""
    x = result.x and dict(zip(result.names, result.x, strict=True))
    content = {"x": x, "summary": summary.values, "notes": list(notes), **more}
    typer.echo(json.dumps(describe(result) | to_json(content), allow_nan=False))


def print_result(result: Result, summary: Summary, title: str, folder: Path | None = None) -> None:
    """Print the game's short tables, then its headline figures and the verdict, which stay on the screen."""
    console = Console(markup=False, emoji=False, highlight=False)
    console.print(printable(title), style="bold", soft_wrap=True)
    for sheet in summary.sheets or [strategies_sheet(result)]:
        if sheet.brief:
            _print_table(console, excerpt(sheet, rows=MAX_ROWS, columns=MAX_COLUMNS))

    figures = dict(summary.headlines)
    if len(result.multipliers) and not summary.sheets:
        figures["Prices of shared constraints"] = result.multipliers
    if result.check:
        figures["Largest gain from deviating"] = f"{result.check.gains.max():.2g}"
    grid = Table.grid(padding=(0, 2))
    for caption, value in (figures | traffic(result)).items():
        grid.add_row(shown(caption), shown(value))
    console.print("", grid, "", sep="")
    console.print(verdict(result), style="bold green" if result.status.is_success else "bold red")
    console.print(explanation(result), soft_wrap=True)
    if folder:
        console.print(printable(f"Saved in {folder}. Open {folder / 'report.html'} in a browser."), soft_wrap=True)


def print_comparison(summary: Summary, title: str, failures: Sequence[str], folder: Path | None) -> None:
    """Print several runs' headline figures side by side, and say which runs failed."""
    console = Console(markup=False, emoji=False, highlight=False)
    console.print(printable(title), style="bold", soft_wrap=True)
    _print_table(console, excerpt(summary.sheets[0], rows=MAX_ROWS, columns=MAX_COLUMNS))
    console.print()
    for failure in failures:
        console.print(printable(failure), style="bold red", soft_wrap=True)
    if folder:
        console.print(printable(f"Saved in {folder}. Open {folder / 'report.html'} in a browser."), soft_wrap=True)


def _print_table(console: Console, part: Excerpt) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading, numeric in zip(part.header, part.numeric, strict=True):
        table.add_column(heading, justify="right" if numeric else "left", overflow="fold")
    for row in part.rows:
        table.add_row(*row)
    if console.measure(table, options=console.options.update_width(2 * console.width)).maximum > console.width:
        for column, heading in zip(table.columns, part.header, strict=True):
            column.header = heading.replace("_", " ")  # to wrap between its words
    console.print(f"\n{printable(part.title)}", style="bold")
    console.print(table)
    if part.left_out:
        console.print(f"and {part.left_out}, which --out saves", style="dim")
