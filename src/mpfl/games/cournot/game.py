"""The market as a game."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from mpfl.game.constraints import Box
from mpfl.game.observation import Sum
from mpfl.game.player import Player
from mpfl.games.cournot.units import Ownership, Units
from mpfl.storage.tables.hourly import HOURS

OBSERVE = Sum(axis=0)


@dataclass(frozen=True)
class Demand:
    """The price in an hour is `intercept` − `slopes`·(total output), with a row of slopes for each day."""

    intercept: float
    slopes: np.ndarray

    @classmethod
    def through(cls, load: np.ndarray, reference_price: float, elasticity: float) -> "Demand":
        """The straight line on which `load` is bought at the reference price, with that elasticity there."""
        return cls(reference_price * (1 + 1 / elasticity), reference_price / (elasticity * load))

    def mean_price(self, total: np.ndarray) -> np.ndarray:
        """Each hour's price, as a mean over the days."""
        return self.intercept - self.slopes.mean(axis=0) * total


def owner_loss(output: Any, others: Any, slope: Any, intercept: Any, cost: Any, cost_slope: Any) -> Any:
    """Cost minus revenue on one day. `output` has a row for each unit and a column for each hour."""
    own = output.sum(axis=0)
    price = intercept - slope * (own + others)
    return (cost * output + 0.5 * cost_slope * output**2).sum() - price @ own


def owner(name: str, units: Units, capacity: np.ndarray, demand: Demand) -> Player:
    """The player that runs these units."""
    params = {"intercept": demand.intercept, "cost": units.cost[:, None], "cost_slope": units.cost_slope[:, None]}
    return Player(owner_loss, np.zeros_like(capacity), demand.slopes, params, Box(0.0, capacity), name)


def emissions_limit(units: Ownership, cap: float | None) -> Any:
    """The cap on one day's emissions as a shared constraint, for units in player order. Its price is carbon's."""
    if cap is None or units.emissions is None:
        return None
    from scipy.optimize import LinearConstraint

    return LinearConstraint(np.repeat(units.emissions, HOURS)[None, :], -np.inf, cap)
