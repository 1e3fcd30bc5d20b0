"""Numbers and tables as a reader wants them, on a terminal or on a page."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from mpfl.game.shape import Shape
from mpfl.rounds.result import Result, Status
from mpfl.summary import Sheet
from mpfl.text import counted, printable, some


@dataclass(frozen=True)
class Excerpt:
    """As much of a table as is worth showing, as text."""

    title: str
    header: list[str]
    rows: list[list[str]]
    numeric: list[bool]
    left_out: str


def excerpt(sheet: Sheet, *, rows: int, columns: int) -> Excerpt:
    """The table's first rows and columns. A column's numbers of one unit share their decimal places."""
    kept = list(zip(*sheet.rows(rows), strict=True))[:columns]
    texts = [list(map(shown, column)) if sheet.mixed_units else _column(column) for column in kept]
    hidden = [(len(sheet) - rows, "more row"), (len(sheet.header) - columns, "more column")]
    return Excerpt(
        sheet.title,
        [printable(str(heading)) for heading in sheet.header[:columns]],
        [list(row) for row in zip(*texts, strict=True)],
        [not all(isinstance(value, str) for value in column) for column in kept],
        " and ".join(counted(count, noun) for count, noun in hidden if count > 0),
    )


def _column(values: tuple[Any, ...]) -> list[str]:
    if not all(isinstance(value, float) for value in values):
        return [shown(value) for value in values]
    sizes = [abs(value) for value in values if math.isfinite(value)]
    largest = max(sizes, default=0)
    spec = f"z,.{max(0, 4 - math.floor(math.log10(largest)))}f" if 1e-3 <= largest < 1e15 else "z.2e"
    if largest == 0:
        spec = "z.0f"
    return [format(value, spec) if math.isfinite(value) else shown(value) for value in values]


def shown(value: Any) -> str:
    """A number to five figures, a few entries of a collection, or text without control characters."""
    if hasattr(value, "iloc"):
        value = value.to_dict()
    if hasattr(value, "__array__"):
        value = np.asarray(value).item() if np.size(value) == 1 else np.ravel(value).tolist()
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, Integral):
        return f"{int(value):,}"
    if isinstance(value, Real):
        number = float(value)
        return "n/a" if math.isnan(number) else f"{number:,.0f}" if 1e4 <= abs(number) < 1e15 else f"{number:z,.5g}"
    if isinstance(value, Mapping):
        return "(" + some([f"{printable(str(key))}: {shown(item)}" for key, item in value.items()]) + ")"
    if isinstance(value, list | tuple):
        return some([*map(shown, value[:6]), *value[6:]], 6)
    return "none" if value is None else printable(str(value))


def data_size(bits: float) -> str:
    """Bits as bytes, with a decimal prefix."""
    power = min(int(math.log10(max(bits / 8, 1))) // 3, 4)
    return f"{bits / 8 / 1000**power:.4g} {['B', 'kB', 'MB', 'GB', 'TB'][power]}"


def verdict(result: Result) -> str:
    """The status as a heading."""
    if result.converged:
        return "Equilibrium found"
    if result.settings.get("method", {}).get("name") == "train":
        return "Trained" if result.status.is_success else "Training ended early"
    headings = {Status.COMPLETED: "Budget run, with no tolerance to meet", Status.STOPPED: "Stopped by the callback"}
    return headings.get(result.status, "Not an equilibrium")


def explanation(result: Result) -> str:
    """The run's message as a sentence."""
    message = printable(result.message)
    return message[:1].upper() + message[1:].removesuffix(".") + "."


def traffic(result: Result) -> dict[str, str]:
    """What the run cost, by caption."""
    return {
        "Rounds": shown(result.rounds),
        "Sent up": data_size(result.bits_up),
        "Sent down": data_size(result.bits_down),
        "Sample gradients": shown(result.oracle_calls),
    } | ({"Privacy spent": "ε = {:.3g}, δ = {:g}".format(*max(result.privacy.values()))} if result.privacy else {})


def gains_sheet(result: Result) -> Sheet | None:
    """Each player's gain from deviating alone, the discontent and the largest gains first."""
    if (check := result.check) is None:
        return None
    order = np.lexsort((-check.gains, check.content))
    columns = [np.array(check.names, dtype=object), check.gains, check.distances, check.content]
    header = ["player", "gain", "distance from a best response", "content"]
    return Sheet("check", "Gain from deviating alone", header, [column[order] for column in columns])


def strategies_sheet(result: Result) -> Sheet:
    """The start of each strategy, for a game that has no tables of its own. Without strategies, that of the total."""
    if result.x is None:
        total = None if result.total is None else Shape.of(result.total).ravel(result.total)
        return Sheet(
            "total", "The strategies stay with the players", ["players", "total"], [["all"], [total]], brief=True
        )
    strategies = [each.ravel() if type(each) is np.ndarray else Shape.of(each).ravel(each) for each in result.x]
    return Sheet("strategies", "Strategies", ["player", "strategy"], [result.names, strategies], brief=True)
