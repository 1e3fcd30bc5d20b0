"""A market's result in its own terms: prices, dispatch, profits and the mark-up."""

from typing import Any

import numpy as np

from mpfl.games.cournot.competitive import competitive_price
from mpfl.games.cournot.game import Demand
from mpfl.games.cournot.units import Units, positions_by
from mpfl.rounds.result import Result
from mpfl.storage.tables.hourly import HOUR_LABELS
from mpfl.summary import Chart, Sheet, Summary


def summarize(units: Units, capacity: np.ndarray, demand: Demand, cap: float | None, result: Result) -> Summary:
    """The summary, for units in player order. Money and emissions are for one mean day."""
    output = np.concatenate(result.x)
    owners = units.by_owner()

    def per_owner(by_unit: np.ndarray) -> dict[str, np.ndarray]:
        return {owner: by_unit[own].sum(axis=0) for owner, own in owners.items()}

    price, competitive = demand.mean_price(output.sum(axis=0)), competitive_price(units, capacity, demand, cap)
    markup = _markup(price, competitive)
    energy, revenue = output.sum(axis=1), output @ price
    cost = units.cost * energy + 0.5 * units.cost_slope * (output**2).sum(axis=1)
    values: dict[str, Any] = {
        "price": price,
        "competitive_price": competitive,
        "markup": markup,
        "mean_markup": float(_markup(price.mean(), competitive.mean())),
        "output_by_owner": per_owner(output),
        "output_by_unit": {name: output[own].sum(axis=0) for name, own in positions_by(units.generator).items()},
        "profit_by_owner": per_owner(revenue - cost),
    }
    headlines = {
        "Mean price": price.mean(),
        "Mean competitive price": competitive.mean(),
        "Mark-up (%)": 100 * values["mean_markup"],
        "Output a day": energy.sum(),
    }
    accounts = {"output": energy, "revenue": revenue, "cost": cost, "profit": revenue - cost}
    if units.emissions is not None:
        accounts["emissions"] = units.emissions * energy
        values["emissions"] = headlines["Emissions a day"] = accounts["emissions"].sum()
    if cap is not None:
        values["carbon_price"] = headlines["Carbon price"] = result.multipliers[0]
        accounts["carbon_cost"] = result.multipliers[0] * accounts["emissions"]

    totals = [np.array(list(per_owner(account).values())) for account in accounts.values()]
    hourly = {"price": price, "competitive_price": competitive, "markup": markup, "output": output.sum(axis=0)}
    sheets = [
        Sheet("profits", "Owners, on a mean day", ["owner", *accounts], [list(owners), *totals], brief=True),
        Sheet("prices", "Prices by hour", ["hour", *hourly], [HOUR_LABELS, *hourly.values()], brief=True),
        dispatch_sheet(units, output),
    ]
    charts = [
        Chart("Prices", "lines", HOUR_LABELS, {"equilibrium": price}, "price", {"competitive": competitive}),
        Chart("Dispatch", "stack", HOUR_LABELS, values["output_by_owner"], "output"),
    ]
    return Summary(values, headlines, sheets, charts)


def dispatch_sheet(units: Units, output: np.ndarray) -> Sheet:
    """Each unit's output in each hour."""
    return Sheet("dispatch", "Output by unit", ["owner", "unit", *HOUR_LABELS], [units.owner, units.unit, *output.T])


def _markup(price: np.ndarray, competitive: np.ndarray) -> np.ndarray:
    """As a fraction of the competitive price, which has no meaning unless that is above zero."""
    meaningful = competitive > 1e-9 * np.abs(price)
    return np.divide(price - competitive, competitive, out=np.full(np.shape(price), np.nan), where=meaningful)
