"""The report: one HTML file that needs no other file, no script and no network."""

import base64
import json
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jinja2

from mpfl.files import atomic_write
from mpfl.report.charts import draw_chart, draw_convergence
from mpfl.report.wording import (
    data_size,
    excerpt,
    explanation,
    gains_sheet,
    shown,
    strategies_sheet,
    traffic,
    verdict,
)
from mpfl.rounds.result import Result
from mpfl.storage.results import to_json
from mpfl.summary import Summary

MAX_ROWS = 200
MAX_COLUMNS = 30


def write_report(
    result: Result,
    path: str | os.PathLike[str],
    summary: Summary | None = None,
    *,
    title: str = "Game",
    notes: Sequence[str] = (),
) -> None:
    """Write the verdict, the game's own pictures and tables, the gains from deviating, convergence and traffic."""
    summary, gains = summary or Summary(), gains_sheet(result)
    player_rounds = len(result.names) * max(result.rounds, 1)
    costs = traffic(result) | {
        "Up, per player and round": data_size(result.bits_up / player_rounds),
        "Down, per player and round": data_size(result.bits_down / player_rounds),
    }
    _write(
        "result",
        Path(path),
        replace(summary, sheets=summary.sheets or [strategies_sheet(result)]),
        title=title,
        notes=notes,
        result=result,
        verdict=verdict(result),
        explanation=explanation(result),
        settings=json.dumps(to_json(result.settings), ensure_ascii=False, indent=2),
        succeeded=result.status.is_success,
        gains=gains and excerpt(gains, rows=MAX_ROWS, columns=MAX_COLUMNS),
        convergence={along: draw_convergence(result.history, along) for along in ("round", "bits")},
        costs=costs | {name.replace("_", " ").capitalize(): shown(count) for name, count in result.transport.items()},
    )


def write_comparison(
    path: Path, summary: Summary, *, title: str, failures: Sequence[str], notes: Sequence[str]
) -> None:
    """Write several runs side by side: the summary's first table, then its pictures and its other tables."""
    first, *others = summary.sheets
    overview = excerpt(first, rows=MAX_ROWS, columns=MAX_COLUMNS)
    _write(
        "comparison",
        path,
        replace(summary, sheets=others),
        title=title,
        notes=notes,
        failures=failures,
        overview=overview,
    )


def _write(kind: str, path: Path, summary: Summary, **content: Any) -> None:
    loader = jinja2.PackageLoader("mpfl.report", "")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= {"shown": shown, "image": _image}
    page = environment.get_template(f"{kind}.html.jinja").render(
        headlines=summary.headlines,
        charts=[(chart.title, draw_chart(chart)) for chart in summary.charts],
        tables=[(sheet, excerpt(sheet, rows=MAX_ROWS, columns=MAX_COLUMNS)) for sheet in summary.sheets],
        **content,
    )
    with atomic_write(path) as file:
        file.write(page.encode())


def _image(svg: bytes) -> str:
    """As an image, an SVG can run nothing and cannot restyle the page."""
    return "data:image/svg+xml;base64," + base64.b64encode(svg).decode()
