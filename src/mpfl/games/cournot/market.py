"""A market's data: the rules that everyone knows, and what the owners hold."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np

from mpfl.games.cournot.network import Network
from mpfl.games.cournot.units import Assets, Stores, Units
from mpfl.storage.tables.hourly import HOURS


@dataclass(frozen=True)
class Rules:
    """What is public. The price in an hour is `intercept` − slope·(total output), before congestion charges."""

    intercept: float
    slopes: np.ndarray
    """By day of the load and hour."""
    each_day: bool = False
    emissions_cap: float | None = None
    carbon_tax: float = 0.0
    states_sales: bool = False
    """Whether each owner's net output is a variable of its own, as it must be with stores or a network."""
    network: Network | None = None
    watched: tuple[int, ...] | None = None
    """The lines whose limits the game has, if not all."""

    @cached_property
    def slope(self) -> np.ndarray:
        """By scheduled day and hour. An owner's mean loss over the days is its loss on a day of the mean slope."""
        return self.slopes if self.each_day else self.slopes.mean(axis=0, keepdims=True)

    @property
    def days(self) -> int:
        """How many days have a schedule of their own."""
        return len(self.slope)

    @property
    def has_closed_form(self) -> bool:
        """Whether the shared rows are few enough for a dense matrix of each period's responses."""
        return self.network is None or self.watched is not None

    @cached_property
    def lines(self) -> np.ndarray:
        """The positions of the lines whose limits the game has."""
        assert self.network is not None
        return np.flatnonzero(np.isfinite(self.network.limit)) if self.watched is None else np.array(self.watched, int)

    @cached_property
    def limits(self) -> np.ndarray:
        """Of the network's rows in an hour: 0 for each island's balance, and then the lines'."""
        if self.network is None:
            return np.zeros(0)
        return np.append(np.zeros(len(self.network.references)), self.network.limit[self.lines])

    @cached_property
    def measured(self) -> np.ndarray:
        """From what is fed in at each bus to the rows of a contribution: the network's rows, or the buses if fewer."""
        if self.network is None:
            return np.zeros((0, 1))
        return np.eye(len(self.network.buses)) if self._by_bus else self.network.rows(self.lines)

    @cached_property
    def limited(self) -> np.ndarray:
        """From those to the network's rows."""
        assert self.network is not None
        return self.network.rows(self.lines) if self._by_bus else np.eye(len(self.limits))

    def measure(self, fed: np.ndarray) -> np.ndarray:
        """`measured` @ `fed`."""
        return fed if self._by_bus else self.measured @ fed

    @property
    def _by_bus(self) -> bool:
        return self.network is not None and self.watched is None and len(self.network.buses) < len(self.limits)

    def shaped(self, by_day: np.ndarray) -> np.ndarray:
        """An array by scheduled day as the game has it: for the mean day, without that axis."""
        return by_day if self.each_day else by_day[0]


@dataclass(frozen=True)
class Market:
    """The rules, with the units and stores of every owner or of one. Both are in player order."""

    rules: Rules
    units: Units
    stores: Stores
    capacity: np.ndarray
    """What is available, by scheduled day, unit and hour."""

    @property
    def owners(self) -> list[str]:
        """In player order: those with generators come first."""
        return list(dict.fromkeys([*self.units.owner, *self.stores.owner]))

    @property
    def least(self) -> np.ndarray:
        """What each unit must make, shaped like `capacity`. It is never more than is available."""
        return np.minimum(self.units.least[:, None], self.capacity)

    @property
    def tax(self) -> np.ndarray:
        """The carbon tax on each unit's output."""
        return (
            np.zeros(len(self.units)) if self.units.emissions is None else self.rules.carbon_tax * self.units.emissions
        )

    @property
    def ramps(self) -> np.ndarray:
        """Each unit's ramp. It is infinite if the unit's capacity would not let it move by more."""
        ramp = np.inf if self.units.ramp is None else self.units.ramp
        return np.where(ramp < self.units.capacity, ramp, np.inf)

    @property
    def is_ramp_limited(self) -> np.ndarray:
        """For each unit."""
        return np.isfinite(self.ramps)

    @property
    def has_ramps(self) -> bool:
        """Whether any unit's ramp can bind."""
        return bool(self.is_ramp_limited.any())

    @staticmethod
    def public(rules: Rules) -> "Market":
        """Without any owner."""
        return Market(rules, Units.none(), Stores.none(), np.zeros((rules.days, 0, HOURS)))

    def reach(self) -> tuple[np.ndarray, np.ndarray]:
        """The least and the most that each unit can make, given its ramp and its limits in the day's other hours."""
        least, most = self.least, self.capacity.copy()
        if self.units.ramp is not None:
            for hour, beside in [*pairwise(reversed(range(HOURS))), *pairwise(range(HOURS))]:
                least[..., beside] = np.maximum(least[..., beside], least[..., hour] - self.units.ramp)
                most[..., beside] = np.minimum(most[..., beside], most[..., hour] + self.units.ramp)
        return least, most

    def places(self, assets: Assets) -> np.ndarray:
        """Where each unit's bus stands in the network. One that is cut off makes nothing, so any place will do."""
        network = self.rules.network
        if network is None or assets.bus is None:
            return np.zeros(len(assets), int)
        return network.positions(np.where(np.isin(assets.bus, network.buses), assets.bus, network.buses[0]))

    def of(self, owner: str) -> "Market":
        """With one owner's units and stores only."""
        capacity = self.capacity[:, self.units.owner == owner]
        return Market(self.rules, self.units.of(owner), self.stores.of(owner), capacity)

    def on(self, days: np.ndarray) -> "Market":
        """With some of the scheduled days only."""
        if not self.rules.each_day:
            return self
        return replace(self, rules=replace(self.rules, slopes=self.rules.slopes[days]), capacity=self.capacity[days])
