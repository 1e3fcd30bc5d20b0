"""Vehicles, and reading them from a table."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from mpfl.storage.tables.hourly import HOURS
from mpfl.storage.tables.reading import read_table
from mpfl.storage.tables.spec import TableSpec
from mpfl.storage.tables.stamps import read_timestamps
from mpfl.storage.tables.table import Table
from mpfl.storage.tables.times import date_readings, read_timestamp
from mpfl.summary import Sheet
from mpfl.text import counted, some

_TIMES = ("arrival", "departure")
_NUMERIC = (*_TIMES, "energy", "rate")


@dataclass(frozen=True)
class Vehicles:
    """Each array has an entry for each vehicle. The day repeats, so a stay may run past midnight."""

    names: list[str]
    arrival: np.ndarray
    departure: np.ndarray
    """A day after `arrival` for a vehicle that is always plugged in."""
    energy: np.ndarray
    rate: np.ndarray
    notes: list[str]

    @property
    def stay(self) -> np.ndarray:
        """The hours plugged in."""
        return self.departure - self.arrival + HOURS * (self.departure < self.arrival)

    def at_full_rate(self, hours: np.ndarray) -> np.ndarray:
        """The energy drawn in each hour of the day, on charging for so many hours from arrival."""
        start, end = self.arrival[:, None], (self.arrival + hours)[:, None]
        slots = np.arange(2 * HOURS)
        overlap = np.maximum(np.minimum(end, slots + 1) - np.maximum(start, slots), 0)
        return self.rate[:, None] * (overlap[:, :HOURS] + overlap[:, HOURS:])

    def least_by_span(self) -> np.ndarray:
        """The energy that the fleet must draw within a span of hours: entry `[h, n]` is for n + 1 hours from hour h."""
        most = np.ascontiguousarray(self.at_full_rate(self.stay).T)
        slack, least = most.sum(axis=0) - self.energy, np.empty((HOURS, HOURS))
        for first in range(HOURS):
            unmet = -slack
            for further in range(HOURS):
                unmet += most[(first + further) % HOURS]
                least[first, further] = np.maximum(unmet, 0).sum()
        return least

    def take(self, positions: list[int]) -> "Vehicles":
        """Some of the vehicles, in the order given."""
        arrival, departure, energy, rate = (getattr(self, column)[positions] for column in _NUMERIC)
        return Vehicles([self.names[position] for position in positions], arrival, departure, energy, rate, self.notes)

    def sheet(self) -> Sheet:
        """The vehicles as a table that reads back."""
        always = self.departure > HOURS
        times = np.where(always, 0.0, self.arrival), np.where(always, HOURS, self.departure)
        columns: list[Any] = [self.names, *times, self.energy, self.rate]
        return Sheet("vehicles", "Vehicles", ["vehicle", *_NUMERIC], columns)


def read_vehicles(spec: TableSpec) -> Vehicles:
    """A table of vehicles, each of which can meet its need."""
    table = read_table(spec, "vehicle", *_NUMERIC)
    names = table.names("vehicle", unique=True)
    if all(read_timestamp(str(table.cells(column)[0]))[0] for column in _TIMES):
        (arrival, departure), (energy, rate) = _dated_times(table, names), table.numbers("energy", "rate")
    else:
        arrival, departure, energy, rate = table.numbers(*_NUMERIC, clock=_TIMES)
        for column, hours in zip(_TIMES, (arrival, departure), strict=True):
            table.require(column, (hours >= 0) & (hours <= HOURS), f"is not a time of day from 0 to {HOURS}.")
        if not spec.decimal:
            _refuse_doubtful_times(table, np.append(arrival, departure))
    table.note_unused()
    table.require("energy", energy >= 0, "must not be negative.")
    table.require("rate", rate > 0, "must be above zero.")

    vehicles = Vehicles(names, arrival, departure, energy, rate, table.notes)
    stay = vehicles.stay
    table.require("departure", stay > 0, f"is also the time of arrival. For the whole day, write 0 and {HOURS}.")
    table.require(
        "energy",
        energy <= rate * stay * (1 + 1e-9),  # a need typed as exactly rate × stay passes, however that rounds
        lambda row: (
            f"vehicle {names[row]!r} needs {energy[row]:g}, but {stay[row]:g} hours at a rate of {rate[row]:g} "
            f"give only {rate[row] * stay[row]:g}."
        ),
    )
    return vehicles


def _dated_times(table: Table, names: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """The times of day in a log of sessions, which are all laid on the one day that repeats."""
    (came, arrival), (left, departure) = (read_timestamps(table, column, table.texts(column)) for column in _TIMES)
    for column, hours in zip(_TIMES, (arrival, departure), strict=True):
        table.require(column, hours <= HOURS, "has no time of day.")
    nights = [
        np.array([(dates[last] - dates[first]).days for first, last in zip(came, left, strict=True)])
        for dates in date_readings(came + left)
    ]
    if not nights:
        table.refuse(0, "arrival", "the dates of arrival and departure are not all valid and written alike.")
    # Read with day and month the wrong way round, one night would last a month.
    stay = HOURS * min(nights, key=lambda counts: np.abs(counts).sum()) + departure - arrival
    table.require("departure", stay > 0, "is not after the arrival.")
    if (days := len(set(came))) > 1:
        table.notes.append(f"{table.place}: the arrivals of {days:,} dates are all taken to be on the same day.")
    if longer := [names[row] for row in np.flatnonzero(stay > HOURS)]:
        stays = counted(len(longer), "stay")
        table.notes.append(f"{table.place}: cut {stays} of over {HOURS} hours to the whole day: {some(longer)}.")
    return arrival, np.where(stay >= HOURS, arrival + HOURS, departure)


def _refuse_doubtful_times(table: Table, hours: np.ndarray) -> None:
    """Refuse times that read as decimal hours, if all of them also fit another way to write a time."""
    cells = [str(cell) for column in _TIMES for cell in table.cells(column)]
    if hours.max() <= 1 and not any(":" in cell for cell in cells):
        doubtful, other = np.flatnonzero(hours % 1).tolist(), "a spreadsheet's fraction of a day"
    elif all(re.fullmatch(r"\d+([.,][0-5]\d)?", cell) for cell in cells):
        doubtful = [index for index, cell in enumerate(cells) if re.search("[.,](15|30|45)", cell)]
        other = "hours and minutes"
    else:
        return
    if doubtful:
        cell, (side, index) = cells[doubtful[0]], divmod(doubtful[0], len(table))
        fix = table.spec.advice('decimal = ","' if "," in cell else 'decimal = "."')
        problem = f"{cell!r} could be {other}. Write times like 18:30 or, for decimal hours, {fix}."
        table.refuse(index, _TIMES[side], problem)
