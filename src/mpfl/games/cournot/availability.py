"""The share of its capacity that a unit can use in each hour."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np

from mpfl.errors import InputError
from mpfl.games.cournot.units import Units, positions_by
from mpfl.storage.tables.hourly import HOURS, Hourly, hourly_sheet, whole_days
from mpfl.storage.tables.reading import read_table
from mpfl.storage.tables.spec import TableSpec
from mpfl.storage.tables.stamps import TIME_COLUMNS, read_stamps
from mpfl.storage.tables.table import Table
from mpfl.summary import Sheet
from mpfl.text import counted, fold, some, suggest


@dataclass(frozen=True)
class Availability:
    """For each generator that varies, an array with a row for each day of the load."""

    shares: dict[str, np.ndarray] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def capacity(self, units: Units, days: int | None) -> np.ndarray:
        """By day, unit and hour, or without `days` for the mean day. A generator loses its dearest segments first."""
        capacity = np.tile(units.capacity[:, None], (days or 1, 1, HOURS))
        for name, own in positions_by(units.generator).items():
            if name in self.shares:
                share = self.shares[name] if days else self.shares[name].mean(axis=0, keepdims=True)
                own = own[np.argsort(units.cost[own], kind="stable")]
                sizes = units.capacity[own, None]
                capacity[:, own] = np.clip(sizes.sum() * share[:, None] - (sizes.cumsum(axis=0) - sizes), 0, sizes)
        return capacity

    def sheets(self, units: Units, load: Hourly) -> list[Sheet]:
        """These units' columns, if they have any, as a table that reads back."""
        own = {name: shares for name, shares in self.shares.items() if name in units.generator}
        return [hourly_sheet("availability", own, load.days)] if own else []


def read_availability(spec: TableSpec, units: Units, others: Collection[str], load: Hourly) -> Availability:
    """The columns of `units`, on the days of the load. A column for one of the `others` is passed over."""
    table = read_table(spec, TIME_COLUMNS)
    stamps = read_stamps(table)
    names = _unit_columns(table, list(dict.fromkeys(units.generator)), others)
    if not names:
        return Availability(notes=table.notes)

    columns = dict(zip(names, table.numbers(*names, gaps=names), strict=True))
    for name, shares in columns.items():
        table.require(name, ~((shares < 0) | (shares > 1)), "is not a share of the capacity, from 0 to 1.")
        if np.isinf(units.capacity[units.generator == name]).any():
            raise InputError(f"{table.place}: unit {name!r} has no finite capacity to take a share of.")
    hourly = whole_days(table, stamps, columns)
    values = hourly.values[_days_of(load, hourly, table.place)]
    return Availability(dict(zip(names, np.moveaxis(values, -1, 0), strict=True)), table.notes)


def _unit_columns(table: Table, own: list[str], others: Collection[str]) -> list[str]:
    """The units that have a column. Any other column is refused, since a mistyped unit would always be available."""
    calendar = {*TIME_COLUMNS, "year", "month", "day", "minute"}
    names = [name for name in own if name in table and not table.used.intersection(table.positions(name))]
    known = {at for name in (*names, *others) if name in table for at in table.positions(name)}
    for at, heading in enumerate(table.headings):
        if heading and at not in known | table.used and fold(heading) not in calendar:
            raise InputError(f"{table.place}: the column {heading!r} is not a unit.{suggest(heading, own)}")
    return names


def _days_of(load: Hourly, hourly: Hourly, place: str) -> list[int]:
    """Where each day of the load stands in another table. A table that names no day holds for every day."""
    if hourly.days == [""] or (load.days == [""] and len(hourly.days) == 1):
        return [0] * len(load.days)
    positions: dict[object, int] = {fold(day): at for at, day in enumerate(hourly.days)}
    positions |= {date: at for at, date in enumerate(hourly.dates or [])}
    dates: Sequence[object] = load.dates or [None] * len(load.days)
    found = [positions.get(fold(day), positions.get(date, -1)) for day, date in zip(load.days, dates, strict=True)]
    if absent := [day or "(not named)" for day, at in zip(load.days, found, strict=True) if at < 0]:
        raise InputError(
            f"{place} lacks {counted(len(absent), 'day')} of the load: {some(absent)}. It has {some(hourly.days, 3)}. "
            "A table of 24 hours that names no day holds for every day."
        )
    return found
