"""The keys of a `charging` game file."""

from functools import partial
from typing import Any

import numpy as np

from mpfl.errors import InputError
from mpfl.game.game import Game
from mpfl.game.observation import Sum
from mpfl.game.player import Player
from mpfl.game.roster import Roster
from mpfl.games.charging.game import Feeder, drivers
from mpfl.games.charging.outcome import schedule_sheet, summarize
from mpfl.games.charging.vehicles import Vehicles, read_vehicles
from mpfl.games.game_file import GameFile, Names, NotNegative, Number, Part, Positive
from mpfl.games.source import LoadedGame, require_player
from mpfl.storage.tables.hourly import HOUR_LABELS, HOURS, as_compared, hourly_sheet, read_hourly_load
from mpfl.storage.tables.spec import TableSpec
from mpfl.summary import Sheet
from mpfl.text import counted


class ChargingFile(GameFile):
    """A vehicle's hours, need and rate are its own. The base load, the prices and the limit are public."""

    family = "charging"

    vehicles: TableSpec | None = None
    base_load: TableSpec
    base_price: Number = 0.0
    price_slope: Positive
    wear: NotNegative = 0.0
    feeder_limit: Number | None = None
    roster: Names | None = None
    """Every vehicle's name, where `vehicles` has only one party's rows."""

    def build(self) -> LoadedGame:
        vehicles, (feeder, notes) = self._vehicles(self.roster), self._feeder()
        self._require_room(vehicles, feeder)
        game = Game([drivers(vehicles, feeder, self.wear)], Sum(), feeder.constraint())
        description = f"Charging: {counted(len(vehicles.names), 'vehicle')}"
        summary = partial(summarize, vehicles, feeder, self.wear)
        return LoadedGame(game, description, summary, vehicles.notes + notes, self.inputs())

    def build_roster(self) -> Roster:
        names = self.roster or self._vehicles(None).names
        return Roster(dict.fromkeys(names, np.zeros(HOURS)), Sum(), self._feeder()[0].constraint())

    def build_player(self, name: str) -> tuple[Player, list[str]]:
        if self.roster:
            require_player(name, self.roster)
        vehicles, (feeder, notes) = self._vehicles([name]), self._feeder()
        return drivers(vehicles, feeder, self.wear).player(0), vehicles.notes + notes

    def public_keys(self) -> dict[str, Any]:
        return self.model_dump(include={"base_price", "price_slope", "wear", "feeder_limit"})

    def terms(self) -> dict[str, Any]:
        by_hour = map(str, as_compared(self._feeder()[0].base_load))
        return super().terms() | {"base_load": dict(zip(HOUR_LABELS, map(float, by_hour), strict=True))}

    def own_sheets(self, name: str, strategy: Any) -> list[Sheet]:
        return [schedule_sheet([name], np.array([strategy]))]

    def parts(self) -> tuple[Part, dict[str, Part]]:
        vehicles = self._vehicles(self.roster)
        base_load = hourly_sheet("base_load", {"load": self._feeder()[0].base_load[None, :]})
        own = {
            name: Part({"vehicles": {"path": "vehicles.csv", "decimal": "."}}, [vehicles.take([position]).sheet()])
            for position, name in enumerate(vehicles.names)
        }
        return Part({"base_load": base_load.file_name, "roster": vehicles.names}, [base_load]), own

    def _require_room(self, vehicles: Vehicles, feeder: Feeder) -> None:
        """Refuse a limit that leaves less, in some span of hours, than the vehicles cannot get outside it."""
        if feeder.limit is None:
            return
        need = vehicles.least_by_span()
        room = np.array([np.roll(feeder.limit - feeder.base_load, -first).cumsum() for first in range(HOURS)])
        first, last = np.unravel_index(np.argmax(need - room), need.shape)
        if need[first, last] - room[first, last] > 1e-9 * (vehicles.rate.sum() + abs(feeder.limit)):
            span = f"from {HOUR_LABELS[first]} to {HOUR_LABELS[(first + last + 1) % HOURS]}"
            raise InputError(
                f"{self._place}: the vehicles need {need[first, last]:g} {'in all' if last == HOURS - 1 else span}, "
                f"but feeder_limit leaves only {room[first, last]:g} above the base load."
            )

    def _vehicles(self, names: list[str] | None) -> Vehicles:
        spec = self.needed("vehicles", self.vehicles)
        vehicles = read_vehicles(spec)
        if names is None:
            return vehicles
        self.match_roster(str(spec.path), vehicles.names, self.roster, wanted=names)
        positions = {name: position for position, name in enumerate(vehicles.names)}
        return vehicles.take([positions[name] for name in names])

    def _feeder(self) -> tuple[Feeder, list[str]]:
        load = read_hourly_load(self.base_load, positive=False)
        # Sorted, so that parties who list the days in different orders get the same mean to the last bit.
        base, days = np.sort(load.values, axis=0).mean(axis=0), len(load.values)
        if self.feeder_limit is not None and base.max() > self.feeder_limit:
            peak = f"the base load alone is {base.max():g} at {HOUR_LABELS[base.argmax()]}"
            raise InputError(f"{self._place}: {peak}, above feeder_limit = {self.feeder_limit:g}.")
        averaged = [f"{self.base_load.path}: the base load is the mean of its {days:,} days."] if days > 1 else []
        return Feeder(base, self.base_price, self.price_slope, self.feeder_limit, load.unit), load.notes + averaged
