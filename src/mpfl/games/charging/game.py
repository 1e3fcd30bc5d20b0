"""Charging as a game."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from mpfl.game.constraints import FixedTotal
from mpfl.game.population import Population
from mpfl.game.shared import OnTotal
from mpfl.games.charging.vehicles import Vehicles
from mpfl.storage.tables.hourly import HOURS


@dataclass(frozen=True)
class Feeder:
    """The price in an hour is `base_price` + `price_slope`·(base load + the fleet's load)."""

    base_load: np.ndarray
    base_price: float
    price_slope: float
    limit: float | None
    """On base load plus the fleet's load, in each hour."""
    unit: str = ""
    """Of the load, if its table names one."""

    def price(self, fleet_load: np.ndarray | float) -> np.ndarray:
        """Each hour's price."""
        return self.base_price + self.price_slope * (self.base_load + fleet_load)

    def constraint(self) -> Any:
        """The limit as a shared constraint, with a row for each hour."""
        if self.limit is None:
            return None
        from scipy.optimize import LinearConstraint

        return OnTotal(LinearConstraint(np.eye(HOURS), -np.inf, self.limit - self.base_load))


def vehicle_loss(charge: Any, others: Any, _: None, idle_price: Any, price_slope: Any, wear: Any) -> Any:
    """The day's bill and wear. `idle_price` is each hour's price if no vehicle charges."""
    return (idle_price + price_slope * (charge + others) + 0.5 * wear * charge) @ charge


def drivers(vehicles: Vehicles, feeder: Feeder, wear: float) -> Population:
    """The vehicles as players, each of which starts by charging evenly over its stay."""
    most = vehicles.at_full_rate(vehicles.stay)
    reach = most.sum(axis=1)
    need = np.minimum(vehicles.energy, reach)
    even = most * (need / reach)[:, None]
    idle_price = np.broadcast_to(feeder.price(0.0), most.shape)
    params = {"idle_price": idle_price, "price_slope": feeder.price_slope, "wear": wear}
    return Population(vehicle_loss, even, None, params, FixedTotal(0.0, most, need), names=vehicles.names)
