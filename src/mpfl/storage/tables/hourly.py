"""Tables by day and hour, such as load."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import date

import numpy as np

from mpfl.errors import InputError
from mpfl.storage.tables.reading import read_table
from mpfl.storage.tables.spec import TableSpec
from mpfl.storage.tables.stamps import DAY, HOUR, TIME_COLUMNS, Stamps, clock, read_stamps
from mpfl.storage.tables.table import Table
from mpfl.summary import Sheet
from mpfl.text import counted, some

HOURS = 24
HOUR_LABELS = [f"{hour:02}:00" for hour in range(HOURS)]


@dataclass(frozen=True)
class Hourly:
    """Whole days, in the table's order."""

    values: np.ndarray
    """By day, by hour from midnight, and then by column if several were read."""
    days: list[str]
    """As they are written. The one day of a table that names none is `""`."""
    dates: list[date] | None
    notes: list[str]
    unit: str = ""
    """What the heading gives in brackets."""


def read_hourly_load(spec: TableSpec, *, positive: bool) -> Hourly:
    """Whole days of load. If it must be `positive`, a zero counts as a missing value."""
    table = read_table(spec, "load", TIME_COLUMNS)
    stamps = read_stamps(table)
    [load] = table.numbers("load", gaps=["load"])
    if positive:
        table.require("load", ~(load < 0), "must be above zero.")
        load[load == 0] = np.nan
    hourly = whole_days(table, stamps, {"load": load})
    table.note_unused()
    return Hourly(hourly.values[..., 0], hourly.days, hourly.dates, table.notes, table.unit("load"))


def whole_days(table: Table, stamps: Stamps, columns: dict[str, np.ndarray]) -> Hourly:
    """The mean of each hour. A day with a step missing or repeated is refused, unless the spec says to skip it."""
    values = np.column_stack(list(columns.values()))
    known = ~np.isnan(values).any(axis=1)
    whole: dict[str, np.ndarray] = {}
    by_times: dict[bytes, list[str]] = {}  # most days have the same times, and so need no test of their own
    skipped = []
    for day, rows in _rows_by_day(stamps):
        filled = rows[known[rows]]
        times = stamps.seconds[filled].tobytes()
        if times in by_times or not (fault := _fault(table, stamps, rows, filled)):
            whole[day] = filled
            by_times.setdefault(times, []).append(day)
        elif table.spec.skip_incomplete_days:
            skipped.append(day)
        else:
            row, problem = fault
            gap = next((name for name, column in columns.items() if np.isnan(column[row])), None)
            cause = ", as this value is missing or zero" if gap else ""
            clocks = "Did the clocks change? " if abs(len(filled) - HOURS) == 1 else ""
            advice = f"{clocks}To leave such days out, {table.spec.advice('skip_incomplete_days = true')}."
            if not day:
                advice = "For several days, add a column 'day'." if len(rows) > HOURS else ""
            table.refuse(row, gap or stamps.column, f"{f'day {day}' if day else 'the day'} {problem}{cause}. {advice}")

    if not whole:
        raise InputError(f"{table.place} has no day with a value for each of its {HOURS} hours.")
    if skipped:
        table.notes.append(f"{table.place}: left out {counted(len(skipped), 'incomplete day')}: {some(skipped)}.")
    dates = [stamps.dates[day] for day in whole] if stamps.dates else None
    means: dict[str, np.ndarray] = {}
    for days in by_times.values():
        rows = np.array([whole[day] for day in days])
        means |= zip(days, _hourly_means(stamps.seconds[rows[0]], values[rows], stamps.at_end), strict=True)
    return Hourly(np.array([means[day] for day in whole]), list(whole), dates, table.notes)


def _rows_by_day(stamps: Stamps) -> Iterator[tuple[str, np.ndarray]]:
    """The days in the table's order, each with its rows in order of time."""
    labels, firsts, days = np.unique(stamps.days, return_index=True, return_inverse=True)
    order, by_first = np.lexsort((stamps.seconds, firsts[days])), np.argsort(firsts)
    return zip(labels[by_first].tolist(), np.split(order, np.cumsum(np.bincount(days)[by_first])[:-1]), strict=True)


def _fault(table: Table, stamps: Stamps, rows: np.ndarray, filled: np.ndarray) -> tuple[int, str] | None:
    """The row at which a day stops having a value for each step, and what is wrong there. Both go by time."""

    def named(second: int) -> str:
        return clock(second) if second % HOUR else f"hour {second // HOUR}"

    seconds, first = stamps.seconds[filled], int(stamps.at_end)
    gaps = np.diff(seconds)
    if not gaps.all():
        at = int(np.argmin(gaps))
        return filled[at + 1], f"has {named(seconds[at])} twice (also in row {table.rows[filled[at]]})"
    if not stamps.at_end and DAY in seconds:
        return filled[-1], "has hour 24, but this table's hours run from 0 to 23"
    usual = int(np.sort(gaps)[len(gaps) // 2]) if len(gaps) else HOUR
    step = HOUR if HOUR % usual else usual
    expected = np.arange(first, DAY // step + first) * step
    if np.array_equal(expected, seconds) or not len(missing := np.setdiff1d(expected, seconds, assume_unique=True)):
        return None
    at = min(int(np.searchsorted(stamps.seconds[rows], missing[0])), len(rows) - 1)
    return rows[at], f"lacks {some([named(second) for second in missing.tolist()], 4)}"


def _hourly_means(seconds: np.ndarray, values: np.ndarray, at_end: bool) -> np.ndarray:
    """For days with these times. Each value counts for as long as its step lasts."""
    edges = np.append(0, seconds) if at_end else np.append(seconds, DAY)
    weighted = values * (np.diff(edges) / HOUR)[:, None]
    return np.add.reduceat(weighted, np.searchsorted(edges, np.arange(0, DAY, HOUR)), axis=1)


def hourly_sheet(name: str, columns: dict[str, np.ndarray], days: Sequence[str] = ()) -> Sheet:
    """Columns of days × hours as a table that reads back. Days without a label are numbered."""
    day, hour = np.indices(next(iter(columns.values())).shape).reshape(2, -1)
    labels = np.array(days, dtype=object)[day] if any(days) else day + 1
    return Sheet(name, name, ["day", "hour", *columns], [labels, hour, *map(np.ravel, columns.values())])


def as_compared(load: np.ndarray) -> np.ndarray:
    """To the digits on which two parties' copies must agree. Spreadsheets and Parquet files may not keep the rest."""
    return load.astype(np.float32)
