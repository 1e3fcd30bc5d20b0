"""A charging game's result in its own terms: the load curve, prices and bills."""

from typing import Any

import numpy as np

from mpfl.games.charging.game import Feeder
from mpfl.games.charging.vehicles import Vehicles
from mpfl.rounds.result import Result
from mpfl.storage.tables.hourly import HOUR_LABELS, HOURS
from mpfl.summary import Chart, Sheet, Summary


def summarize(vehicles: Vehicles, feeder: Feeder, wear: float, result: Result) -> Summary:
    """The summary, beside what would happen if every vehicle charged at its full rate on arrival."""
    charge = np.array(result.x)
    fleet, rushed = charge.sum(axis=0), vehicles.at_full_rate(vehicles.energy / vehicles.rate).sum(axis=0)
    price, total, rushed_total = feeder.price(fleet), feeder.base_load + fleet, feeder.base_load + rushed

    hourly = {"base_load": feeder.base_load, "fleet_load": fleet, "total_load": total, "price": price}
    accounts = {"energy": vehicles.energy, "bill": charge @ price, "wear": 0.5 * wear * (charge**2).sum(axis=1)}
    prices, guides = {"energy price": price}, {"if all charge on arrival": rushed_total}
    if feeder.limit is not None:
        hourly["feeder_price"] = result.multipliers
        accounts["feeder_cost"] = charge @ result.multipliers
        prices["with the feeder's price"] = price + result.multipliers
        guides["feeder limit"] = np.full(HOURS, feeder.limit)

    totals = [
        ("peak_load", "Peak load", total.max()),
        ("peak_load_on_arrival", "Peak if all charge on arrival", rushed_total.max()),
        ("bill", "Fleet's bill", fleet @ price),
        ("bill_on_arrival", "Bill if all charge on arrival", rushed @ feeder.price(rushed)),
    ]
    values: dict[str, Any] = hourly | {key: value for key, _, value in totals}
    sheets = [
        Sheet("hours", "Load and price by hour", ["hour", *hourly], [HOUR_LABELS, *hourly.values()], brief=True),
        Sheet("bills", "Cost by vehicle", ["vehicle", *accounts], [vehicles.names, *accounts.values()]),
        schedule_sheet(vehicles.names, charge),
    ]
    load = f"load ({feeder.unit})" if feeder.unit else "load"
    charts = [
        Chart("Load curve", "stack", HOUR_LABELS, {"base load": feeder.base_load, "vehicles": fleet}, load, guides),
        Chart("Prices", "lines", HOUR_LABELS, prices, "price"),
    ]
    return Summary(values, {caption: value for _, caption, value in totals}, sheets, charts)


def schedule_sheet(names: list[str], charge: np.ndarray) -> Sheet:
    """Each vehicle's energy in each hour."""
    return Sheet("schedule", "Charging by vehicle", ["vehicle", *HOUR_LABELS], [names, *charge.T])
