"""Vehicles, and reading them from a table."""

import re
from dataclasses import dataclass

import numpy as np

from mpfl.storage.tables.hourly import HOURS
from mpfl.storage.tables.reading import read_table
from mpfl.storage.tables.spec import TableSpec
from mpfl.storage.tables.table import Table
from mpfl.summary import Sheet

_NUMERIC = ("arrival", "departure", "energy", "rate")


@dataclass(frozen=True)
class Vehicles:
    """Each array has an entry for each vehicle. The day repeats, so a stay may run past midnight."""

    names: list[str]
    arrival: np.ndarray
    departure: np.ndarray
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
        columns = [self.names, *(getattr(self, column) for column in _NUMERIC)]
        return Sheet("vehicles", "Vehicles", ["vehicle", *_NUMERIC], columns)


def read_vehicles(spec: TableSpec) -> Vehicles:
    """A table of vehicles, each of which can meet its need."""
    table = read_table(spec, "vehicle", *_NUMERIC)
    names = table.names("vehicle", unique=True)
    arrival, departure, energy, rate = table.numbers(*_NUMERIC, clock=("arrival", "departure"))
    for column, hours in (("arrival", arrival), ("departure", departure)):
        table.require(column, (hours >= 0) & (hours <= HOURS), f"is not a time of day from 0 to {HOURS}.")
    if not spec.decimal:
        _refuse_doubtful_times(table, np.append(arrival, departure))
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


def _refuse_doubtful_times(table: Table, hours: np.ndarray) -> None:
    """Refuse times that read as decimal hours, if all of them also fit another way to write a time."""
    cells = [str(cell) for column in ("arrival", "departure") for cell in table.cells(column)]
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
        table.refuse(index, ("arrival", "departure")[side], problem)
