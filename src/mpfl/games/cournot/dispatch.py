"""What a market's strategies and prices come to: output, prices by bus, and who gains what."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mpfl.games.cournot.game import STORE_ROWS
from mpfl.games.cournot.market import Market, Rules
from mpfl.rounds.result import Result
from mpfl.storage.tables.hourly import HOURS


def shared_prices(rules: Rules, result: Result) -> tuple[np.ndarray, np.ndarray]:
    """Each day's carbon price if there is a cap, and the prices of the network's rows by day, row and hour."""
    caps, shape = rules.days * (rules.emissions_cap is not None), (rules.days, len(rules.limits), HOURS)
    return result.multipliers[:caps], result.multipliers[caps:][: np.prod(shape)].reshape(shape)


@dataclass(frozen=True)
class Clearing:
    """What is public about an outcome. Arrays have days first and hours last. Without a network there is one bus."""

    rules: Rules
    prices: np.ndarray
    consumption: np.ndarray
    flows: np.ndarray
    carbon_price: np.ndarray
    """By day, under a cap."""
    line_prices: np.ndarray
    """Of the limit of each of `Rules.lines`."""

    @classmethod
    def of(
        cls, rules: Rules, sold: np.ndarray, prices: tuple[np.ndarray, np.ndarray], fed: np.ndarray | None = None
    ) -> "Clearing":
        """From the total net output by day and hour, the `shared_prices`, and what is fed in at each bus if known."""
        price, flows = (rules.intercept - rules.slope * sold)[:, None], np.zeros((rules.days, 0, HOURS))
        if (network := rules.network) is None:
            return cls(rules, price, sold[:, None], flows, *prices)
        price = price - network.charges(rules.lines, prices[1])
        consumption = network.share[:, None] * np.maximum(rules.intercept - price, 0) / rules.slope[:, None]
        return cls(
            rules,
            price,
            consumption,
            flows if fed is None else network.flows(fed),
            prices[0],
            prices[1][:, len(network.references) :],
        )

    @cached_property
    def price(self) -> np.ndarray:
        """By day and hour, as a mean over the buses weighted by their load."""
        return self._share @ self.prices

    @property
    def consumer_surplus(self) -> np.ndarray:
        """By day: the area between the demand lines and the prices."""
        loaded = self._share > 0
        return 0.5 * (self.rules.slope * (1 / self._share[loaded] @ self.consumption[:, loaded] ** 2)).sum(axis=1)

    @cached_property
    def line_rent(self) -> np.ndarray:
        """By day and line: the flow times the price of its limit. In all, buyers pay that more than owners get."""
        rent = np.zeros(self.flows.shape[:2])
        if self.rules.network:
            rent[:, self.rules.lines] = (self.flows[:, self.rules.lines] * self.line_prices).sum(axis=2)
        return rent

    @property
    def _share(self) -> np.ndarray:
        return self.rules.network.share if self.rules.network else np.ones(1)


@dataclass(frozen=True)
class Schedule:
    """What some owners do, by day, unit or store, and hour."""

    output: np.ndarray
    delivery: np.ndarray
    """What each store delivers, less what it draws."""
    level: np.ndarray

    @classmethod
    def of(cls, market: Market, strategies: list[np.ndarray]) -> "Schedule":
        """From a strategy for each of the market's owners."""
        outputs, stored, days = [], [], market.rules.days
        for name, strategy in zip(market.owners, strategies, strict=False):
            own, count = np.reshape(strategy, (days, -1, HOURS)), np.count_nonzero(market.units.owner == name)
            outputs.append(own[:, :count])
            stores = np.count_nonzero(market.stores.owner == name)
            stored.append(own[:, count:][:, : len(STORE_ROWS) * stores].reshape(days, len(STORE_ROWS), stores, HOURS))
        draws, delivers, level = np.concatenate(stored, axis=2).swapaxes(0, 1)
        # Any level that the store stays within would do, so the lowest is reported.
        return cls(np.concatenate(outputs, axis=1), delivers - draws, level - level.min(axis=2, keepdims=True))

    def fed(self, market: Market, consumed: np.ndarray) -> np.ndarray:
        """What is fed in by day, bus and hour, given the consumers' strategy."""
        network = market.rules.network
        assert network is not None
        fed = np.zeros((len(network.buses), len(self.output), HOURS))
        for assets, output in ((market.units, self.output), (market.stores, self.delivery)):
            np.add.at(fed, market.places(assets), output.swapaxes(0, 1))
        fed[network.load > 0] -= np.reshape(consumed, (len(self.output), -1, HOURS)).swapaxes(0, 1)
        return fed.swapaxes(0, 1)

    @property
    def sold(self) -> np.ndarray:
        """The total net output, by day and hour."""
        return self.output.sum(axis=1) + self.delivery.sum(axis=1)


@dataclass(frozen=True)
class Dispatch:
    """A whole outcome."""

    market: Market
    schedule: Schedule
    clearing: Clearing

    @classmethod
    def of(cls, market: Market, result: Result) -> "Dispatch":
        """From a result of the market's game."""
        schedule = Schedule.of(market, result.x)
        fed = schedule.fed(market, result.x[-1]) if market.rules.network else None
        return cls(market, schedule, Clearing.of(market.rules, schedule.sold, shared_prices(market.rules, result), fed))

    @cached_property
    def accounts(self) -> dict[str, np.ndarray]:
        """Each by day, and by unit and then store."""
        market, units, output = self.market, self.market.units, self.schedule.output
        made, idle = output.sum(axis=2), np.zeros((len(output), len(market.stores)))
        earned = [
            output * self.clearing.prices[:, market.places(units)],
            self.schedule.delivery * self.clearing.prices[:, market.places(market.stores)],
        ]
        accounts = {
            "output": np.hstack([made, self.schedule.delivery.sum(axis=2)]),
            "revenue": np.concatenate(earned, axis=1).sum(axis=2),
            "cost": np.hstack([units.cost * made + 0.5 * units.cost_slope * (output**2).sum(axis=2), idle]),
        }
        if market.rules.carbon_tax:
            accounts["carbon_tax"] = np.hstack([market.tax * made, idle])
        accounts["profit"] = accounts["revenue"] - accounts["cost"] - accounts.get("carbon_tax", 0)
        if units.emissions is not None:
            accounts["emissions"] = np.hstack([units.emissions * made, idle])
        if market.rules.emissions_cap is not None:
            accounts["carbon_cost"] = self.clearing.carbon_price[:, None] * accounts["emissions"]
        return accounts

    @cached_property
    def surplus(self) -> dict[str, np.ndarray]:
        """By day: what each party gains, and `welfare`, their sum."""
        parts = {"consumer_surplus": self.clearing.consumer_surplus, "producer_surplus": self.accounts["profit"].sum(1)}
        if self.market.rules.network:
            parts["congestion_rent"] = self.clearing.line_rent.sum(axis=1)
        if self.market.rules.carbon_tax:
            parts["tax_revenue"] = self.accounts["carbon_tax"].sum(axis=1)
        return parts | {"welfare": np.sum(list(parts.values()), axis=0)}
