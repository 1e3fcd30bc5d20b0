"""The day and the time of each row of a table, and whether that time starts or ends the row's step."""

import re
from collections import Counter
from dataclasses import dataclass, replace
from datetime import date, datetime, timedelta
from functools import cache

import numpy as np

from mpfl.errors import InputError
from mpfl.storage.tables.table import Table
from mpfl.storage.tables.times import date_readings, interval_start, read_time_of_day, read_timestamp
from mpfl.text import fold

HOUR, DAY = 3_600, 86_400
_FURTHER = ("hour_ending", "hour_beginning", "interval_start", "interval_end", "period")
TIME_COLUMNS = ("timestamp", "datetime", "date_time", "hour", "time", *_FURTHER, "date")
_WORDS = {
    "start": {"start", "starting", "begin", "beginning", "from", "hb"},
    "end": {"end", "ending", "ended", "until", "he"},
}
_PERIODS = (48, 96, 144, 288)  # in a day, where an operator numbers its steps


@dataclass(frozen=True)
class Stamps:
    """Each array has an entry for each row."""

    column: str
    days: np.ndarray
    """Labels, as they are written."""
    seconds: np.ndarray
    """Since the day's midnight. They run up to a whole day if `at_end`, and stop short of it otherwise."""
    dates: dict[str, date]
    """Of each label, if all are dates."""
    at_end: bool = False


def read_stamps(table: Table) -> Stamps:
    """The times of a table that has one of the `TIME_COLUMNS`."""
    column = _time_column(table)
    texts = table.texts(column)
    if intervals := bool(interval_start(texts[0])):
        texts = [interval_start(text) or "" for text in texts]
        table.require(column, np.array(texts) != "", "is not an interval like the first row's.")

    if table.spec.time_zone or read_timestamp(texts[0])[0]:
        days, hours = read_timestamps(table, column, texts)
    else:
        days = _day_labels(table, column)
        hours = _starts(table, column, texts) if intervals else _hours(table, column, days)
    table.require(column, (hours >= 0) & (hours <= 24), "is not an hour from 0 to 24.")
    stamps = Stamps(column, np.array(days), (hours * HOUR).round().astype(int), _closest_dates(days))
    if intervals:
        return stamps
    stamps = _with_closing_midnights(stamps) if table.spec.stamps != "start" else stamps
    return _as_ends(stamps) if (table.spec.stamps or _convention(table, stamps)) == "end" else stamps


def _time_column(table: Table) -> str:
    """The one that the game file names, or else the first that is there. `date` comes last unless it has times."""
    named = [name for name in TIME_COLUMNS[:-1] if name in map(fold, table.spec.columns)]
    column = next(name for name in (*named, *TIME_COLUMNS) if name in table)
    if column in _FURTHER and not named and "date" in table:
        timed = any(read_timestamp(str(cell))[1] > 0 for cell in table.cells("date")[:2])
        return "date" if timed else column
    return column


def read_timestamps(table: Table, column: str, texts: list[str]) -> tuple[list[str], np.ndarray]:
    """Each timestamp's date as it is written, and its hours since midnight, in the table's `time_zone` if any."""
    if table.spec.time_zone:
        texts = [_local_time(table, column, index, text) for index, text in enumerate(texts)]
    days, hours = zip(*map(read_timestamp, texts), strict=True)
    table.require(column, ~np.isnan(hours), "is not a timestamp like 2024-01-31 18:00.")
    return list(days), np.array(hours)


def _local_time(table: Table, column: str, index: int, text: str) -> str:
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        moment = None
    if moment is None or moment.tzinfo is None:
        table.refuse(index, column, f"to be moved to time_zone, {text!r} must be written like 2024-01-31T18:00+01:00.")
    return f"{moment.astimezone(table.spec.time_zone):%Y-%m-%d %H:%M:%S}"


def _day_labels(table: Table, column: str) -> list[str]:
    # With both, `day` is a day of the month or week, and only `date` tells the days apart.
    names = ["date"] if "date" in table and column != "date" else ["year", "month", "day"]
    if names[-1] not in table:
        return [""] * len(table)

    @cache
    def label(*parts: str) -> str:
        return re.sub(r"[ T]00:00(:00)?$", "", "-".join(parts))

    return list(map(label, *(table.texts(name) for name in names if name in table)))


def _starts(table: Table, column: str, texts: list[str]) -> np.ndarray:
    hours = np.array([read_time_of_day(f"{text}:00" if text.isdecimal() else text) for text in texts])
    table.require(column, ~np.isnan(hours), "is not an interval like 18:00 - 19:00.")
    return hours


def _hours(table: Table, column: str, days: list[str]) -> np.ndarray:
    [hours] = table.numbers(column, clock=[column])
    table.require(column, hours < 20_000, "looks like a spreadsheet's serial date. Format the column as dates.")
    if (hours % 1).any():
        return hours
    if "minute" in table:
        return hours + table.numbers("minute")[0] / 60
    steps = int(np.median(list(Counter(days).values())))
    if days[0] and steps in _PERIODS and hours.max() >= steps - 1:
        table.notes.append(f"{table.place}: took {table.heading(column)!r} to number {steps} steps of each day.")
        return np.minimum(hours * 24 / steps, 24)  # a day on which the clocks go back repeats its last step
    return hours


def _closest_dates(days: list[str]) -> dict[str, date]:
    """Of day first and month first, the reading in which the days lie closest together."""
    return min(date_readings(days), key=lambda dates: max(dates.values()) - min(dates.values()), default={})


def _with_closing_midnights(stamps: Stamps) -> Stamps:
    """Write 00:00 as 24:00 if it always follows the later hours of its own date, as in 01:00, …, 23:00, 00:00."""
    midnights, seconds = np.flatnonzero(stamps.seconds == 0), stamps.seconds
    if not len(midnights) or midnights[0] == 0 or (seconds == DAY).any():
        return stamps
    closing = (stamps.days[midnights] == stamps.days[midnights - 1]) & (seconds[midnights - 1] >= DAY - HOUR)
    ascending = np.count_nonzero(np.diff(seconds) < 0) <= len(midnights)
    return replace(stamps, seconds=np.where(seconds == 0, DAY, seconds)) if closing.all() and ascending else stamps


def _convention(table: Table, stamps: Stamps) -> str:
    """Whether times name the start or the end of a step: from the heading, or else from how the days run."""
    heading, seconds = table.heading(stamps.column), stamps.seconds
    words = set(re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", heading).lower()))
    said = [side for side, signs in _WORDS.items() if words & signs]
    first, last = _first_and_last(stamps)

    def doubt(reason: str) -> InputError:
        fix = table.spec.advice('stamps = "start"')
        return InputError(
            f"{table.place}, column {heading!r}: does a time name the start or the end of its step? {reason}. "
            f'To say which, {fix}, or with "end".'
        )

    if (seconds == DAY).any() and np.count_nonzero(seconds == DAY) >= np.count_nonzero(seconds == 0):
        if said == ["start"]:
            raise doubt("The heading says the start, but days run to 24")
        return "end"
    if said == ["end"] and first == 0 and last != 0:
        raise doubt("The heading says the end, but the first day begins at 0")
    if len(said) == 1:
        return said[0]
    step = np.diff(np.unique(seconds)).min(initial=HOUR)
    if first == step and last == 0:
        table.notes.append(f"{table.place}: took each time as the end of its step, since days run up to midnight.")
        return "end"
    if first != 0 and (first == step or last == 0) and stamps.days[0]:
        raise doubt(f"The table runs from {clock(first)} on its first day to {clock(last)} on its last")
    return "start"


def _first_and_last(stamps: Stamps) -> tuple[int, int]:
    """The time of day of the earliest and of the latest row."""
    days = sorted(stamps.dates, key=stamps.dates.__getitem__) or stamps.days
    return stamps.seconds[stamps.days == days[0]].min(), stamps.seconds[stamps.days == days[-1]].max()


def _as_ends(stamps: Stamps) -> Stamps:
    """Give each 00:00 to the day before, as its 24:00."""
    labels, dates = list(dict.fromkeys(stamps.days.tolist())), dict(stamps.dates)
    if dates:
        label_of = {day: label for label, day in dates.items()}
        eves = {label: max(day, date(1, 1, 2)) - timedelta(days=1) for label, day in dates.items()}
        before = {label: label_of.get(eve, str(eve)) for label, eve in eves.items()}
        dates |= {before[label]: eve for label, eve in eves.items()}
    else:
        before = dict(zip(labels, [labels[0] and f"before {labels[0]}", *labels], strict=False))
    days = [day if second else before[day] for day, second in zip(stamps.days.tolist(), stamps.seconds, strict=True)]
    return Stamps(stamps.column, np.array(days), np.where(stamps.seconds == 0, DAY, stamps.seconds), dates, True)


def clock(seconds: int) -> str:
    """A time of day, like `18:30`."""
    return f"{seconds // HOUR:02}:{seconds % HOUR // 60:02}"
