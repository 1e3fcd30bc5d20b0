"""The keys of a `cournot` game file."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from mpfl.errors import InputError
from mpfl.game.game import Game
from mpfl.game.player import Player
from mpfl.game.roster import Roster
from mpfl.games.cournot.availability import Availability, read_availability
from mpfl.games.cournot.game import OBSERVE, Demand, emissions_limit, owner
from mpfl.games.cournot.matpower import Case, read_generators
from mpfl.games.cournot.outcome import dispatch_sheet, summarize
from mpfl.games.cournot.units import Grouping, Ownership, Units, positions_by, read_ownership, read_units
from mpfl.games.game_file import GameFile, NotNegative, Part, Positive
from mpfl.games.source import LoadedGame, require_player
from mpfl.storage.description import digest
from mpfl.storage.tables.hourly import HOURS, Hourly, as_compared, hourly_sheet, read_hourly_load
from mpfl.storage.tables.spec import TableSpec
from mpfl.summary import Sheet
from mpfl.text import counted, some


class CournotFile(GameFile):
    """Costs and capacities are the owners' own. The load, who owns which unit, and what it emits are public."""

    family = "cournot"

    generators: TableSpec | None = None
    load: TableSpec
    reference_price: Positive
    elasticity: Positive
    emissions_cap: NotNegative | None = None
    availability: TableSpec | None = None
    roster: TableSpec | None = None
    """Every unit's owner and emissions: for a case, or where `generators` has only one owner's rows."""
    owners: Grouping | None = None

    def build(self) -> LoadedGame:
        units, load = self._units(), self._load()
        demand, available = self._demand(load), self._availability(units, load)
        capacity = available.capacity(units, len(load.days)).mean(axis=1)
        players = [owner(name, units.take(own), capacity[own], demand) for name, own in units.by_owner().items()]
        game = Game(players, OBSERVE, self._shared(units))
        sizes = [counted(len(players), "owner"), counted(len(units.unit), "unit"), counted(len(load.values), "day")]
        summary = partial(summarize, units, capacity, demand, self.emissions_cap)
        return LoadedGame(
            game, f"Cournot market: {some(sizes)}", summary, units.notes + load.notes + available.notes, self.inputs()
        )

    def build_roster(self) -> Roster:
        units = self._ownership()
        strategies = {name: np.zeros((len(own), HOURS)) for name, own in units.by_owner().items()}
        return Roster(strategies, OBSERVE, self._shared(units))

    def build_player(self, name: str) -> tuple[Player, list[str]]:
        units, load = self._units(name), self._load()
        available = self._availability(units, load)
        capacity = available.capacity(units, len(load.days)).mean(axis=1)
        return owner(name, units, capacity, self._demand(load)), units.notes + load.notes + available.notes

    def public_keys(self) -> dict[str, Any]:
        return self.model_dump(include={"reference_price", "elasticity", "emissions_cap"})

    def terms(self) -> dict[str, Any]:
        days = sorted(as_compared(self._load().values).tolist())  # their order does not change the game
        return super().terms() | {"load": {"days": len(days), "digest": digest(days)}}

    def own_sheets(self, name: str, strategy: Any) -> list[Sheet]:
        return [dispatch_sheet(self._units(name), strategy)]

    def parts(self) -> tuple[Part, dict[str, Part]]:
        units, load = self._units(), self._load()
        available, own = self._availability(units, load), {}
        for name in units.by_owner():
            sheets = [units.of(name).sheet("generators"), *available.sheets(units.of(name), load)]
            own[name] = Part({sheet.name: sheet.file_name for sheet in sheets}, sheets)
        emissions = None if self.emissions_cap is None else units.emissions
        sheets = [
            Ownership(owner=units.owner, unit=units.unit, emissions=emissions).sheet("roster"),
            hourly_sheet("load", {"load": load.values}, load.days),
        ]
        return Part({sheet.name: sheet.file_name for sheet in sheets}, sheets), own

    def _availability(self, units: Units, load: Hourly) -> Availability:
        if self.availability is None:
            return Availability()
        every, idle = self._table()
        return read_availability(self.availability, units, [*every.generator, *idle], load)

    def _load(self) -> Hourly:
        return read_hourly_load(self.load, positive=True)

    def _demand(self, load: Hourly) -> Demand:
        return Demand.through(load.values, self.reference_price, self.elasticity)

    def _shared(self, units: Ownership) -> Any:
        if self.emissions_cap is not None and units.emissions is None:
            raise InputError(f"{self._place}: emissions_cap needs a column 'emissions' in the generators or roster.")
        return emissions_limit(units, self.emissions_cap)

    def _is_case(self) -> bool:
        return self.generators is not None and self.generators.path.suffix.lower() == ".m"

    def _ownership(self) -> Ownership:
        if self._is_case():
            return self._units()
        return read_ownership(
            self.roster or self.needed("generators", self.generators), located=False
        ).in_player_order()

    def _table(self) -> tuple[Units, list[str]]:
        generators = self.needed("generators", self.generators)
        if not self._is_case():
            if self.owners:
                raise InputError(f"{self._place}: 'owners' is for a MATPOWER case. A table has a column 'owner'.")
            return read_units(generators, located=False), []
        if (self.owners is None) == (self.roster is None):
            choices = 'owners = "area", "zone", "bus" or "unit", or else a roster table with the columns unit and owner'
            raise InputError(f"{self._place}: a MATPOWER case names no owners. Give either {choices}.")
        case = Case(generators)
        units, idle = read_generators(case, self.owners or "unit")
        if lines := len(case.rows("branch")):
            units.notes.append(f"{case.path}: its network of {counted(lines, 'line')} is not used.")
        return replace(units, bus=None), idle

    def _units(self, name: str | None = None) -> Units:
        """All the units, or one owner's, in player order."""
        units, idle = self._table()
        if self.roster:
            return self._as_listed(units, read_ownership(self.roster, located=False), name, idle)
        if name is None:
            return units.in_player_order()
        require_player(name, units.by_owner())
        return units.take(units.by_owner()[name])

    def _as_listed(self, units: Units, roster: Ownership, name: str | None, idle: list[str]) -> Units:
        """The units that the roster lists for an owner or for all, with the roster's order, owners and emissions."""
        generators, listing = self.needed("generators", self.generators).path, self.needed("roster", self.roster).path
        roster = roster.take(np.flatnonzero(~np.isin(roster.unit.astype(str), idle)))
        if units.part_of is not None and self._is_case():  # the roster lists whole generators
            segments = positions_by(units.part_of)
            listed = [units.unit[segments[unit]] if unit in segments else [unit] for unit in roster.unit]
            roster = roster.take(np.repeat(np.arange(len(roster)), list(map(len, listed))))
            roster = replace(roster, unit=np.concatenate(listed).astype(object))
        owner_of = dict(zip(roster.unit, roster.owner, strict=True))
        for unit, stated in zip(units.unit, units.owner, strict=True):
            if unit not in owner_of or not (self._is_case() or owner_of[unit] == stated):
                raise InputError(f"{listing} does not list unit {unit!r} of {generators} under its owner.")
        if name is not None:
            require_player(name, roster.by_owner())
        roster = roster.in_player_order() if name is None else roster.take(roster.by_owner()[name])
        positions = {unit: position for position, unit in enumerate(units.unit)}
        if absent := [unit for unit in roster.unit if unit not in positions]:
            raise InputError(f"{generators} lacks {counted(len(absent), 'unit')} of {listing}: {some(absent)}.")
        units = units.take(np.array([positions[unit] for unit in roster.unit]))
        emissions = units.emissions if roster.emissions is None else roster.emissions
        return replace(units, owner=roster.owner, emissions=emissions, notes=units.notes + roster.notes)
