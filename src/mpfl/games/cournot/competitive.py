"""The outcome if every owner took the price as given: the benchmark for the mark-up and for welfare."""

from dataclasses import replace

import numpy as np

from mpfl.games.cournot.dispatch import Clearing, Dispatch, Schedule
from mpfl.games.cournot.market import Market
from mpfl.games.cournot.solving import solve_in_parts

_HALVINGS = 60  # a bracket shrinks to rounding error


def competitive_dispatch(market: Market) -> Dispatch | None:
    """The dispatch that maximises welfare under the same limits, or nothing if it was not found."""
    rules = market.rules
    if rules.network or len(market.stores) or market.has_ramps:
        units, stores = (
            replace(each, owner=np.full(len(each), "planner", object)) for each in (market.units, market.stores)
        )
        merged = Market(replace(rules, states_sales=True), units, stores, market.capacity)  # type: ignore[arg-type]
        result = solve_in_parts(merged, competitive=True, throw=False, progress=False)
        return replace(Dispatch.of(merged, result), market=market) if result.converged else None
    output, carbon_price = _under_the_cap(market)
    none = output[:, :0]
    return Dispatch(market, Schedule(output, none, none), Clearing.of(rules, output.sum(axis=1), (carbon_price, none)))


def _under_the_cap(market: Market) -> tuple[np.ndarray, np.ndarray]:
    """The merit order's output at each day's lowest carbon price that keeps to the cap, and that price."""
    rules, rates = market.rules, market.units.emissions
    cost = np.tile(market.units.cost + market.tax, (rules.days, 1))
    if rules.emissions_cap is None or rates is None or not rates.any():
        return _merit_order(market, cost), np.zeros(rules.days)

    def at(carbon_price: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        output = _merit_order(market, cost + carbon_price[:, None] * rates)
        return output, output.sum(axis=2) @ rates - rules.emissions_cap

    # At the upper end, no unit that emits would run by choice at any price that consumers pay.
    low = np.zeros(rules.days)
    high = low + 2 * max(((rules.intercept - cost[0, rates > 0]) / rates[rates > 0]).max(), 0)
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        too_low = at(middle)[1] > 0
        low, high = np.where(too_low, middle, low), np.where(too_low, high, middle)
    (dirty, above), (clean, below) = at(low), at(high)
    return clean + _fraction(-below, above - below)[:, None, None] * (dirty - clean), high


def _merit_order(market: Market, cost: np.ndarray) -> np.ndarray:
    """Each unit's output where supply meets demand in every hour, for costs by day and unit."""
    intercept, slope, least = market.rules.intercept, market.rules.slope, market.least
    rise, lowest = market.units.cost_slope[:, None], min(cost.min(), 0.0) - 1
    most = np.minimum(market.capacity, least + ((intercept - lowest) / slope)[:, None])  # all that could be sold

    def supply(price: np.ndarray) -> np.ndarray:
        margin = price[:, None] - cost[..., None]
        return np.clip(np.divide(margin, rise, out=most * (margin > 0), where=rise > 0), least, most)

    low, high = np.full_like(slope, lowest), np.full_like(slope, intercept)
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        too_high = intercept - slope * supply(middle).sum(axis=1) < middle
        low, high = np.where(too_high, low, middle), np.where(too_high, middle, high)

    # A unit of constant marginal cost that sets the price jumps from nothing to its capacity within the bracket.
    below, above = supply(low), supply(high)
    wanted = (intercept - high) / slope - below.sum(axis=1)
    return below + _fraction(wanted, (above - below).sum(axis=1))[:, None] * (above - below)


def _fraction(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return np.clip(np.divide(part, whole, out=np.zeros_like(whole), where=whole > 0), 0, 1)
