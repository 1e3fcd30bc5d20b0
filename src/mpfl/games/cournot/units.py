"""Generating units, and reading them from a table."""

from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, Self

import numpy as np

from mpfl.storage.tables.reading import read_table
from mpfl.storage.tables.spec import TableSpec
from mpfl.storage.tables.table import Table
from mpfl.summary import Sheet

Grouping = Literal["area", "zone", "bus", "unit"]
"""What makes an owner, in a MATPOWER case."""


@dataclass(frozen=True)
class Ownership:
    """What is public about the units. Each array has an entry for each unit."""

    owner: np.ndarray
    unit: np.ndarray
    emissions: np.ndarray | None
    """For each unit of output."""
    notes: list[str] = field(default_factory=list, kw_only=True)

    def by_owner(self) -> dict[str, np.ndarray]:
        """The positions of each owner's units, with owners in order of first appearance."""
        positions: dict[str, list[int]] = {}
        for position, owner in enumerate(self.owner):
            positions.setdefault(owner, []).append(position)
        return {owner: np.array(own) for owner, own in positions.items()}

    def take(self, positions: np.ndarray) -> Self:
        """Some of the units, in the order given."""
        return replace(self, **self._columns(positions))

    def in_player_order(self) -> Self:
        """The units in the order in which they stand in the joint strategy."""
        return self.take(np.concatenate(list(self.by_owner().values())))

    def sheet(self, name: str) -> Sheet:
        """The units as a table that reads back."""
        columns = self._columns(slice(None))
        return Sheet(name, "Units", list(columns), list(columns.values()))

    def _columns(self, positions: np.ndarray | slice) -> dict[str, Any]:
        values = {column.name: getattr(self, column.name) for column in fields(self)}
        return {name: value[positions] for name, value in values.items() if isinstance(value, np.ndarray)}


@dataclass(frozen=True)
class Units(Ownership):
    """Output g of a unit lies between 0 and `capacity`, and costs `cost`·g + ½ `cost_slope`·g² an hour."""

    capacity: np.ndarray
    cost: np.ndarray
    cost_slope: np.ndarray


def read_ownership(spec: TableSpec) -> Ownership:
    """The columns `owner`, `unit` and, if it is there, `emissions`."""
    table = read_table(spec, "owner", "unit")
    owner, unit, emissions, _ = _ownership(table)
    return Ownership(owner, unit, emissions, notes=table.notes)


def read_units(spec: TableSpec) -> Units:
    """A table of generators."""
    private = ("capacity", "cost", "cost_slope")
    table = read_table(spec, "owner", "unit", *private)
    owner, unit, emissions, (capacity, cost, cost_slope) = _ownership(table, *private)
    table.require("capacity", capacity >= 0, "must not be negative.")
    table.require("cost_slope", cost_slope >= 0, "must not be negative: marginal cost cannot fall with output.")
    return Units(owner, unit, emissions, capacity, cost, cost_slope, notes=table.notes)


def _ownership(table: Table, *numeric: str) -> tuple[np.ndarray, np.ndarray, np.ndarray | None, list[np.ndarray]]:
    owner = np.array(table.names("owner", unique=False), dtype=object)
    unit = np.array(table.names("unit", unique=True), dtype=object)
    if "emissions" not in table:
        return owner, unit, None, table.numbers(*numeric)
    *numbers, emissions = table.numbers(*numeric, "emissions")
    table.require("emissions", emissions >= 0, "must not be negative.")
    return owner, unit, emissions, numbers
