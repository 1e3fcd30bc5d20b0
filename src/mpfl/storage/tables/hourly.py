"""Hourly load, from days and hours or from timestamps."""

import math
import re
from dataclasses import dataclass
from datetime import datetime

import numpy as np

from mpfl.errors import InputError
from mpfl.storage.tables.reading import read_table
from mpfl.storage.tables.spec import TableSpec
from mpfl.storage.tables.spelling import TIME_OF_DAY, read_time_of_day
from mpfl.storage.tables.table import Table
from mpfl.summary import Sheet
from mpfl.text import counted, some

HOURS = 24
HOUR_LABELS = [f"{hour:02}:00" for hour in range(HOURS)]

_DAY_COLUMNS = ("day", "date")
_TIME_COLUMNS = ("timestamp", "datetime", "date_time", "hour", "time", "date")
# A date only tells which rows make up one day, so it does not matter whether 01/02/2024 is in January or February.
_DATE = (
    r"(\d{1,4}[-/.] ?\d{1,2}[-/.] ?\d{1,4}|\d{1,2}\.?[- ][^\W\d]{3,9}\.?[- ]\d{2,4}|[^\W\d]{3,9}\.? \d{1,2},? \d{4})"
)
_TIMESTAMP = re.compile(rf"(?P<day>{_DATE})((T|,? )(?P<time>{TIME_OF_DAY}) ?(Z|[A-Z]{{3,4}}|[+-]\d\d(:?\d\d)?)?)?")


@dataclass(frozen=True)
class HourlyLoad:
    """Load with a row for each day and a column for each hour, from midnight."""

    values: np.ndarray
    notes: list[str]


def read_hourly_load(spec: TableSpec, *, positive: bool) -> HourlyLoad:
    """Read whole days of load. A day with a missing or repeated hour is refused unless the spec says to skip it."""
    table = read_table(spec, "load", _TIME_COLUMNS)
    [load] = table.numbers("load")
    if positive:
        table.require("load", load > 0, "must be above zero.")

    column = next(name for name in _TIME_COLUMNS if name in table)
    days, hours = _days_and_hours(table, column)
    table.require(column, (hours >= 0) & (hours <= HOURS), f"is not an hour from 0 to {HOURS}.")
    table.require(column, hours == hours.round(), "is not on the hour. Average the load over each hour first.")
    first_hour = int(np.count_nonzero(hours == HOURS) >= np.count_nonzero(hours == 0))

    rows_by_day: dict[str, list[int]] = {}
    for index, day in enumerate(days):
        rows_by_day.setdefault(day, []).append(index)

    whole, skipped = [], []
    for day, rows in rows_by_day.items():
        fault = _fault(table, rows, hours, first_hour)
        if not fault:
            whole.append(load[rows][np.argsort(hours[rows])])
        elif spec.skip_incomplete_days:
            skipped.append(day)
        else:
            advice = _advice(spec, hours, rows) if day else "For several days, add a column 'day'."
            table.refuse(fault[0], column, f"{f'day {day}' if day else 'the day'} {fault[1]}. {advice}")

    if not whole:
        raise InputError(f"{table.place} has no day with each of its {HOURS} hours once.")
    if skipped:
        table.notes.append(f"{table.place}: left out {counted(len(skipped), 'incomplete day')}: {some(skipped)}.")
    return HourlyLoad(np.array(whole), table.notes)


def _advice(spec: TableSpec, hours: np.ndarray, rows: list[int]) -> str:
    """What to do about the incomplete day in these rows."""
    cause = "Did the clocks change? " if abs(len(rows) - HOURS) == 1 else ""
    if rows[0] == 0 and (hours[0], hours[-1]) == (1, 0):
        cause = "If each time is the end of its hour, write midnight as 24:00 of the day before. "
    return f"{cause}To leave such days out, {spec.advice('skip_incomplete_days = true')}."


def hourly_sheet(name: str, load: np.ndarray) -> Sheet:
    """Days of load as a table that `read_hourly_load` reads back."""
    days, hours = np.indices(load.shape).reshape(2, -1)
    return Sheet(name, "Load", ["day", "hour", "load"], [days + 1, hours, load.ravel()])


def as_compared(load: np.ndarray) -> np.ndarray:
    """To the digits on which two parties' copies must agree. Spreadsheets and Parquet files may not keep the rest."""
    return load.astype(np.float32)


def _days_and_hours(table: Table, column: str) -> tuple[list[str], np.ndarray]:
    texts = table.texts(column)
    if not (table.spec.time_zone or _TIMESTAMP.fullmatch(texts[0])):
        [hours] = table.numbers(column, clock=[column])
        table.require(column, hours < 20_000, "looks like a spreadsheet's serial date. Format the column as dates.")
        # With both, `day` is a day of the month or week, and only `date` tells the days apart.
        day_column = next((name for name in reversed(_DAY_COLUMNS) if name in table), None)
        if not day_column:
            return [""] * len(table), hours
        parts = [table.texts(name) for name in ("year", "month") if name in table and day_column == "day"]
        return ["-".join(day) for day in zip(*parts, table.texts(day_column), strict=True)], hours

    if table.spec.time_zone:
        texts = [_local_time(table, column, index, text) for index, text in enumerate(texts)]
    stamps = [_TIMESTAMP.fullmatch(text) for text in texts]
    # Spreadsheets write midnight as the date alone.
    hours = np.array([read_time_of_day((stamp["time"] or "0:00").strip()) if stamp else math.nan for stamp in stamps])
    table.require(column, ~np.isnan(hours), "is not a timestamp like 2024-01-31 18:00.")
    return [stamp["day"] for stamp in stamps if stamp], hours


def _local_time(table: Table, column: str, index: int, text: str) -> str:
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        moment = None
    if moment is None or moment.tzinfo is None:
        table.refuse(index, column, f"to be moved to time_zone, {text!r} must be written like 2024-01-31T18:00+01:00.")
    return f"{moment.astimezone(table.spec.time_zone):%Y-%m-%d %H:%M:%S}"


def _fault(table: Table, rows: list[int], hours: np.ndarray, first_hour: int) -> tuple[int, str] | None:
    """The row at which a day stops having each hour once, and what is wrong there."""
    expected = range(first_hour, first_hour + HOURS)
    seen: dict[int, int] = {}
    for index, hour in zip(rows, hours[rows].astype(int).tolist(), strict=True):
        if hour in seen:
            return index, f"has hour {hour} twice (also in row {table.rows[seen[hour]]})"
        if hour not in expected:
            return index, f"has hour {hour}, but this table's hours run from {expected[0]} to {expected[-1]}"
        seen[hour] = index
    missing = [hour for hour in expected if hour not in seen]
    return (seen.get(missing[0] + 1, rows[-1]), f"lacks hour {some(missing)}") if missing else None
