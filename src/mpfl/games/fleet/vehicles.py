"""Vehicles, and reading them from a table."""

from dataclasses import dataclass

import numpy as np

from mpfl.games.summary import Sheet
from mpfl.games.tables.hourly import HOURS
from mpfl.games.tables.reading import read_table
from mpfl.games.tables.spec import TableSpec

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
