"""The outcome if every owner took the price as given: the yardstick for the mark-up."""

import numpy as np

from mpfl.games.cournot.game import Demand
from mpfl.games.cournot.units import Units

_HALVINGS = 60  # a bracket shrinks to rounding error


def competitive_price(units: Units, capacity: np.ndarray, demand: Demand, cap: float | None) -> np.ndarray:
    """Each hour's price when units run wherever it covers their marginal cost, carbon included."""
    if cap is None or units.emissions is None:
        return _clear(units, capacity, units.cost, demand)[0]
    from scipy.optimize import brentq

    rates = units.emissions

    def excess(carbon_price: float) -> float:
        return float(rates @ _clear(units, capacity, units.cost + carbon_price * rates, demand)[1].sum(axis=1)) - cap

    carbon_price = 0.0
    if excess(0.0) > 0:
        # At this carbon price, no unit that emits would run at any price that consumers pay.
        prohibitive = 2 * ((demand.intercept - units.cost[rates > 0]) / rates[rates > 0]).max()
        carbon_price = brentq(excess, 0.0, prohibitive, maxiter=500)
    return _clear(units, capacity, units.cost + carbon_price * rates, demand)[0]


def _clear(units: Units, capacity: np.ndarray, cost: np.ndarray, demand: Demand) -> tuple[np.ndarray, np.ndarray]:
    """The prices at which supply meets demand, and each unit's output."""
    slope, rise = demand.slopes.mean(axis=0), units.cost_slope[:, None]
    capacity = np.minimum(capacity, (demand.intercept - min(cost.min(), 0.0) + 1) / slope)  # all that could be sold

    def supply(price: np.ndarray) -> np.ndarray:
        margin = price - cost[:, None]
        return np.clip(np.divide(margin, rise, out=capacity * (margin > 0), where=rise > 0), 0, capacity)

    low, high = np.full_like(slope, min(cost.min(), 0.0) - 1), np.full_like(slope, demand.intercept)
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        too_high = demand.intercept - slope * supply(middle).sum(axis=0) < middle
        low, high = np.where(too_high, low, middle), np.where(too_high, middle, high)

    # A unit of constant marginal cost that sets the price jumps from nothing to its capacity within the bracket.
    least, most = supply(low), supply(high)
    wanted, jump = (demand.intercept - high) / slope - least.sum(axis=0), (most - least).sum(axis=0)
    share = np.clip(np.divide(wanted, jump, out=np.zeros_like(jump), where=jump > 0), 0, 1)
    return high, least + share * (most - least)
