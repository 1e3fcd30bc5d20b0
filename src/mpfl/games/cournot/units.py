"""Generating units and stores, and reading them from tables."""

from dataclasses import MISSING, dataclass, field, fields, replace
from typing import Any, Literal, Self

import numpy as np

from mpfl.storage.tables.reading import read_table
from mpfl.storage.tables.spec import TableSpec
from mpfl.storage.tables.table import Table
from mpfl.summary import Sheet

Grouping = Literal["area", "zone", "bus", "unit"]
"""What makes an owner, in a MATPOWER case."""


@dataclass(frozen=True, kw_only=True)
class Assets:
    """The columns of a table of things that have owners. A column that the table lacks is `None`."""

    owner: np.ndarray
    unit: np.ndarray
    bus: np.ndarray | None = None
    notes: list[str] = field(default_factory=list)

    @classmethod
    def none(cls) -> Self:
        """A table without rows."""
        needed = [each.name for each in fields(cls) if each.default is MISSING and each.default_factory is MISSING]
        columns: dict[str, Any] = {name: np.zeros(0, object if name in ("owner", "unit") else float) for name in needed}
        return cls(**columns, bus=np.zeros(0, int))

    def __len__(self) -> int:
        return len(self.unit)

    def take(self, positions: np.ndarray) -> Self:
        """Some of the units, in the order given."""
        return replace(self, **self._columns(positions))

    def of(self, owner: str) -> Self:
        """One owner's units, which may be none."""
        return self.take(np.flatnonzero(self.owner == owner))

    def in_player_order(self) -> Self:
        """The units in the order in which they stand in the joint strategy."""
        return self.take(np.concatenate(list(positions_by(self.owner).values())))

    def sheet(self, name: str) -> Sheet:
        """The units as a table that reads back."""
        columns = self._columns(slice(None))
        return Sheet(name, "Units", list(columns), list(columns.values()))

    def _columns(self, positions: np.ndarray | slice) -> dict[str, Any]:
        values = {column.name: getattr(self, column.name) for column in fields(self)}
        return {name: value[positions] for name, value in values.items() if isinstance(value, np.ndarray)}


@dataclass(frozen=True, kw_only=True)
class Ownership(Assets):
    """What is public about the generating units."""

    emissions: np.ndarray | None = None
    """For each unit of output."""


@dataclass(frozen=True, kw_only=True)
class Units(Ownership):
    """Output g of a unit lies between `min_output` and `capacity`, and costs `cost`·g + ½ `cost_slope`·g² an hour."""

    capacity: np.ndarray
    cost: np.ndarray
    cost_slope: np.ndarray
    min_output: np.ndarray | None = None
    ramp: np.ndarray | None = None
    part_of: np.ndarray | None = None
    """The generator of whose cost curve the unit is a segment."""
    measures: dict[str, str] = field(default_factory=dict)
    """The units of measure that the table's headings give."""

    @property
    def generator(self) -> np.ndarray:
        """The name under which each unit's output is reported."""
        return self.unit if self.part_of is None else self.part_of

    @property
    def least(self) -> np.ndarray:
        """`min_output`, or zero."""
        return np.zeros(len(self)) if self.min_output is None else self.min_output


@dataclass(frozen=True, kw_only=True)
class Stores(Assets):
    """A store draws or delivers up to `power`, holds up to `energy`, and keeps `efficiency` times what it draws."""

    power: np.ndarray
    energy: np.ndarray
    efficiency: np.ndarray


def positions_by(labels: np.ndarray) -> dict[Any, np.ndarray]:
    """Where each label stands, in order of first appearance."""
    positions: dict[Any, list[int]] = {}
    for position, label in enumerate(labels.tolist()):
        positions.setdefault(label, []).append(position)
    return {label: np.array(own) for label, own in positions.items()}


def read_ownership(spec: TableSpec) -> Ownership:
    """The columns `owner`, `unit` and, if it is there, `emissions`."""
    table = read_table(spec, "owner", "unit")
    columns = _columns(table, [], ["emissions"])
    table.note_unused()
    return Ownership(**columns)


def read_units(spec: TableSpec, *, located: bool) -> Units:
    """A table of generators. If they are `located` on a network, each needs a bus."""
    needed = ["capacity", "cost", *["bus"] * located]
    table = read_table(spec, "owner", "unit", *needed)
    columns = _columns(table, needed, ["cost_slope", "emissions", "min_output", "ramp"])
    columns.setdefault("cost_slope", np.zeros(len(table)))
    for name, unlimited in (("min_output", 0.0), ("ramp", np.inf)):
        if name in columns:
            columns[name][np.isnan(columns[name])] = unlimited
    if "min_output" in columns:
        table.require("min_output", columns["min_output"] <= columns["capacity"], "is above the unit's capacity.")
    if "part_of" in table:
        columns["part_of"] = np.array(table.names("part_of", unique=False), dtype=object)
        first = {name: own[0] for name, own in positions_by(columns["part_of"]).items()}
        owners = columns["owner"][[first[name] for name in columns["part_of"]]]
        table.require("part_of", owners == columns["owner"], "has another owner in an earlier row.")
        if "ramp" in columns:
            whole = columns["part_of"] == columns["unit"]
            table.require(
                "ramp", whole | np.isinf(columns["ramp"]), "is on a segment, and only a whole unit has a ramp."
            )
    table.note_unused()
    return Units(**columns, measures={"power": table.unit("capacity"), "price": table.unit("cost")})


def read_stores(spec: TableSpec, *, located: bool) -> Stores:
    """A table of stores. If they are `located` on a network, each needs a bus."""
    needed = ["power", "energy", "efficiency", *["bus"] * located]
    table = read_table(spec, "owner", "unit", *needed)
    columns = _columns(table, needed, [])
    share = columns["efficiency"]
    table.require("efficiency", (share > 0) & (share <= 1), "must be above 0 and at most 1, such as 0.9 for 90%.")
    table.note_unused()
    return Stores(**columns)


def _columns(table: Table, needed: list[str], optional: list[str]) -> dict[str, Any]:
    """The names, and those of the numeric columns that are there. Only a cost may be negative."""
    names = {name: np.array(table.names(name, unique=name == "unit"), dtype=object) for name in ("owner", "unit")}
    numeric = needed + [name for name in optional if name in table]
    numbers = table.numbers(*numeric, gaps=["ramp", "min_output"], limits=["capacity", "ramp"])
    columns = dict(zip(numeric, numbers, strict=True))
    for name, values in columns.items():
        reason = ": marginal cost cannot fall with output" * (name == "cost_slope")
        table.require(name, ~(values < 0) | (name == "cost"), f"must not be negative{reason}.")
    if "bus" in columns:
        table.require("bus", (columns["bus"] % 1 == 0) & (columns["bus"] < 1e15), "is not the number of a bus.")
        columns["bus"] = columns["bus"].astype(int)
    return names | columns | {"notes": table.notes}
