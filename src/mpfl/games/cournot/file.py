"""The keys of a `cournot` game file."""

from collections import Counter
from dataclasses import replace
from functools import cached_property, partial
from typing import Annotated, Any, Literal

from pydantic import Field

from mpfl.errors import InputError
from mpfl.game.game import Game
from mpfl.game.player import Player
from mpfl.game.roster import Roster
from mpfl.games.cournot import fitting
from mpfl.games.cournot.availability import Availability, read_availability
from mpfl.games.cournot.dispatch import Schedule
from mpfl.games.cournot.game import CONSUMERS, consumers, market_game, market_roster, owner
from mpfl.games.cournot.layout import Layout
from mpfl.games.cournot.market import Market, Rules
from mpfl.games.cournot.matpower import Case, read_generators
from mpfl.games.cournot.network import Network, read_network
from mpfl.games.cournot.outcome import consumption_sheet, schedule_sheets, summarize, summarize_publicly
from mpfl.games.cournot.solving import solve_in_parts
from mpfl.games.cournot.units import Grouping, Ownership, Stores, Units, read_ownership, read_stores, read_units
from mpfl.games.game_file import GameFile, NotNegative, Part, Positive
from mpfl.games.source import LoadedGame, require_player
from mpfl.rounds.result import Result
from mpfl.storage.description import digest
from mpfl.storage.tables.hourly import HOURS, Hourly, as_compared, hourly_sheet, read_hourly_load
from mpfl.storage.tables.spec import TableSpec
from mpfl.summary import Sheet, Summary
from mpfl.text import counted, some

MAX_VARIABLES = 50_000_000
MAX_FACTORS = 30_000_000


class CournotFile(GameFile):
    """Costs, capacities, ramps, availability and stores are the owners' own.

    Public are the load, the network, who owns which unit, what it emits under a cap, and each owner's number of stores.
    """

    family = "cournot"

    generators: TableSpec | None = None
    load: TableSpec
    reference_price: Positive
    elasticity: Positive
    schedule: Literal["mean-day", "each-day"] = "mean-day"
    emissions_cap: NotNegative | None = None
    carbon_tax: NotNegative | None = None
    availability: TableSpec | None = None
    storage: TableSpec | None = None
    network: TableSpec | None = None
    units: dict[Literal["power", "price"], Annotated[str, Field(max_length=20)]] = {}  # noqa: RUF012
    owners: Grouping | None = None
    roster: TableSpec | None = None
    """Every unit's owner and emissions: for a case, or where `generators` has only one owner's rows."""
    stores: dict[str, Annotated[int, Field(ge=1, le=100_000)]] | None = None
    """How many each owner has, where `storage` has only one owner's rows."""

    def build(self) -> LoadedGame:
        market, notes = self._market(None)
        rules = market.rules
        counts = {"owner": len(market.owners), "unit": len(set(market.units.generator)), "store": len(market.stores)}
        counts |= {"bus": len(rules.network.buses) if rules.network else 0, "day": len(rules.slopes)}
        description = f"Cournot market: {some([counted(count, noun) for noun, count in counts.items() if count])}"
        summary = partial(summarize, market, self._layout(market.units))
        return LoadedGame(
            partial(self._whole_game, market),
            description,
            summary,
            notes,
            self.inputs(),
            partial(solve_in_parts, market),
        )

    def build_roster(self) -> Roster:
        self._require_room()
        return market_roster(self._rules, self._ownership, self._store_counts)

    def build_player(self, name: str) -> tuple[Player, list[str]]:
        if name == CONSUMERS and self._network:
            return consumers(self._rules), self._load.notes + self._network.notes
        market, notes = self._market(name)
        return owner(name, market), notes

    def public_keys(self) -> dict[str, Any]:
        keys = self.model_dump(include={"reference_price", "elasticity", "emissions_cap"})
        keys |= self.model_dump(include={"schedule", "carbon_tax"}, exclude_defaults=True)
        return keys | ({"stores": self._store_counts} if self._store_counts else {})

    def terms(self) -> dict[str, Any]:
        days = as_compared(self._load.values).tolist()
        days = days if self._rules.each_day else sorted(days)  # their order does not change the mean day
        terms = super().terms() | {"load": {"days": len(days), "digest": digest(days)}}
        if network := self._network:
            terms["network"] = digest(network.buses, network.load, network.ends, network.reactance, network.limit)
        return terms

    def own_sheets(self, name: str, strategy: Any) -> list[Sheet]:
        if name == CONSUMERS and self._network:
            return [consumption_sheet(self._rules, strategy, self._layout())]
        market, _ = self._market(name)
        return schedule_sheets(market, Schedule.of(market, [strategy]), self._layout())

    def public_summary(self, result: Result) -> Summary:
        return summarize_publicly(self._rules, self._layout(), result)

    def parts(self) -> tuple[Part, dict[str, Part]]:
        (market, _), load, own = self._market(None), self._load, {}
        available = self._availability(market.units)
        for name in market.owners:
            units, stores = market.units.of(name), market.stores.of(name)
            tables = [units.sheet("generators"), stores.sheet("storage"), *available.sheets(units, load)]
            own[name] = Part.naming([sheet for sheet in tables if len(sheet)])
        emissions = None if self.emissions_cap is None else market.units.emissions
        roster = Ownership(owner=market.units.owner, unit=market.units.unit, emissions=emissions)
        public = Part.naming([roster.sheet("roster"), hourly_sheet("load", {"load": load.values}, load.days)])
        if not self._network:
            return public, own
        public = Part(public.keys | {"network": "network.m"}, public.sheets, {"network.m": self._network.as_case()})
        return public, own | {CONSUMERS: Part({}, [])}

    def _whole_game(self, market: Market) -> Game:
        self._require_room()
        return market_game(market)

    def _require_room(self) -> None:
        rules = self._rules
        if rules.network and rules.days * HOURS * len(rules.limits) * len(rules.network.buses) > MAX_FACTORS:
            raise InputError(
                f"{self._place}: as one game, the lines × buses × hours of this market exceed the limit of "
                f"{MAX_FACTORS:,}. `mpfl solve` without --start, --checkpoint, --max-bits or --method solves it in "
                "parts, and so does `mpfl.games.load(...).solve()`."
            )

    def _market(self, name: str | None) -> tuple[Market, list[str]]:
        """With the units and stores of one owner or of all, and the notes on reading them."""
        if name is not None:
            require_player(name, dict.fromkeys([*self._ownership.owner, *self._store_counts]))
        units, stores, rules = self._units(name), self._stores(name), self._rules
        if rules.days * HOURS * (len(units) + 3 * len(stores)) > MAX_VARIABLES:
            size = f"{counted(rules.days, 'day')} of {counted(len(units) + len(stores), 'unit')}"
            raise InputError(f"{self._place}: {size} are more than the limit of {MAX_VARIABLES:,} numbers to choose.")
        for key in ("emissions_cap", "carbon_tax"):
            if len(units) and getattr(self, key) is not None:
                self._require_emissions(key, units)

        available = self._availability(units)
        market = Market(rules, units, stores, available.capacity(units, len(rules.slopes) if rules.each_day else None))
        fitting.require_feasible(market, self._place)
        notes = units.notes + stores.notes + self._load.notes + available.notes
        return market, notes + (rules.network.notes if rules.network else [])

    def _require_emissions(self, key: str, units: Ownership) -> None:
        if units.emissions is None:
            raise InputError(f"{self._place}: {key} needs a column 'emissions' in the generators or roster.")

    def _layout(self, units: Units | None = None) -> Layout:
        days = [day or str(number) for number, day in enumerate(self._load.days, start=1)]
        named: list[dict[Any, str]] = [{"power": self._load.unit}, units.measures if units else {}, self.units]
        measures = {str(measure): unit for each in named for measure, unit in each.items() if unit}
        return Layout(days if self._rules.each_day else None, measures)

    @cached_property
    def _load(self) -> Hourly:
        return read_hourly_load(self.load, positive=True)

    @cached_property
    def _network(self) -> Network | None:
        return read_network(Case(self.network)) if self.network else None

    @cached_property
    def _rules(self) -> Rules:
        # Demand is the straight line on which the load is bought at the reference price, with that elasticity there.
        return Rules(
            self.reference_price * (1 + 1 / self.elasticity),
            self.reference_price / (self.elasticity * self._load.values),
            self.schedule == "each-day",
            self.emissions_cap,
            self.carbon_tax or 0.0,
            bool(self.stores or self.storage or self.network),
            self._network,
        )

    @cached_property
    def _ownership(self) -> Ownership:
        """From the roster alone, if that names the units as they are."""
        units = self._listed.in_player_order() if self._listed and not self._from_case else self._units(None)
        if self.emissions_cap is not None:
            self._require_emissions("emissions_cap", units)
        return units

    @cached_property
    def _store_counts(self) -> dict[str, int]:
        return self.stores or dict(Counter(self._stores(None).owner))

    @cached_property
    def _listed(self) -> Ownership | None:
        return read_ownership(self.roster) if self.roster else None

    @property
    def _from_case(self) -> bool:
        return self.generators is not None and self.generators.path.suffix.lower() == ".m"

    @cached_property
    def _generators(self) -> tuple[Units, list[str]]:
        """As the file has them, and the names of those that were left out."""
        generators = self.needed("generators", self.generators)
        if not self._from_case:
            if self.owners:
                raise InputError(f"{self._place}: 'owners' is for a MATPOWER case. A table has a column 'owner'.")
            return read_units(generators, located=self.network is not None), []
        if (self.owners is None) == (self.roster is None):
            choices = 'owners = "area", "zone", "bus" or "unit", or else a roster table with the columns unit and owner'
            raise InputError(f"{self._place}: a MATPOWER case names no owners. Give either {choices}.")
        case = Case(generators)
        units, idle = read_generators(case, self.owners or "unit")
        if self.network:
            return units, idle
        if lines := counted(len(case.rows("branch")), "line") * bool(case.rows("branch")):
            units.notes.append(f'{case.path}: its network of {lines} is not used. Add network = "{case.path.name}".')
        return replace(units, bus=None), idle

    def _units(self, name: str | None) -> Units:
        """One owner's or all, in player order."""
        roster = self._listed
        if roster and not self.generators and name is not None and name not in roster.owner:
            return Units.none()
        (units, idle), path = self._generators, self.needed("generators", self.generators).path
        if roster:
            roster = fitting.for_a_case(roster, units, idle) if self._from_case else roster
            paths = path, self.needed("roster", self.roster).path
            units = fitting.as_listed(units, roster, name, paths, owned=not self._from_case)
        else:
            units = units.in_player_order() if name is None else units.of(name)
        return fitting.on_network(units, self._network, path) if self._network else units

    def _stores(self, name: str | None) -> Stores:
        """One owner's or all, in player order."""
        stores = Stores.none()
        if self.storage:
            stores = read_stores(self.storage, located=self.network is not None)
            stores = fitting.beside(stores, self._units(name), self.storage.path)
            stores = fitting.on_network(stores, self._network, self.storage.path) if self._network else stores
        stores = stores if name is None else stores.of(name)
        found, listed = Counter(stores.owner), self.stores or {}
        for each in [*found, *listed] if self.stores else ():
            if name in (None, each) and found[each] != listed.get(each, 0):
                counts = f"{counted(listed.get(each, 0), 'store')} for {each!r}, and 'storage' has {found[each]}"
                raise InputError(f"{self._place}: 'stores' lists {counts}.")
        return stores

    def _availability(self, units: Units) -> Availability:
        if self.availability is None or not self.generators:
            return Availability()
        every, idle = self._generators
        return read_availability(self.availability, units, [*every.generator, *idle], self._load)
