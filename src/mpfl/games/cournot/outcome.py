"""A market's result in its own terms: prices, dispatch, profits, the mark-up and welfare."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mpfl.games.cournot.competitive import competitive_dispatch
from mpfl.games.cournot.dispatch import Clearing, Dispatch, Schedule, shared_prices
from mpfl.games.cournot.layout import Layout
from mpfl.games.cournot.market import Market, Rules
from mpfl.games.cournot.units import positions_by
from mpfl.rounds.result import Result, Status
from mpfl.storage.tables.hourly import HOURS
from mpfl.summary import Chart, Sheet, Summary

_AT_LIMIT = 1 - 1e-6


def summarize(market: Market, layout: Layout, result: Result) -> Summary:
    """The summary. Money and emissions are for one day, as a mean over the days."""
    actual = Dispatch.of(market, result)
    competitive = None if result.status is Status.INTERRUPTED else competitive_dispatch(market)
    parts = [
        _prices(actual.clearing, competitive.clearing if competitive else None, layout),
        _owners(actual, layout),
        _welfare(actual, competitive, layout),
        _network(actual.clearing, layout),
        _stores(market, actual.schedule, layout),
    ]
    return Summary.joined(parts)


def summarize_publicly(rules: Rules, layout: Layout, result: Result) -> Summary:
    """What follows from the total output and the prices of the shared constraints alone."""
    if result.total is None:
        return Summary()
    sold = np.reshape(result.total, (rules.days, -1, HOURS))[:, 0]
    clearing = Clearing.of(rules, sold, shared_prices(rules, result))
    surplus = float(clearing.consumer_surplus.mean())
    parts = [
        _prices(clearing, None, layout, compared=False),
        Summary({"consumer_surplus": surplus}, {"Consumer surplus a day": surplus}),
    ]
    parts += [_bus_prices(rules.network.buses.tolist(), clearing.prices, layout)] if rules.network else []
    return Summary.joined(parts)


def consumption_sheet(rules: Rules, strategy: np.ndarray, layout: Layout) -> Sheet:
    """What is consumed at each bus with load."""
    assert rules.network is not None
    buses = {"bus": list(map(str, rules.network.buses[rules.network.load > 0].tolist()))}
    return layout.by_name("consumption", "Consumption by bus", buses, np.reshape(strategy, (rules.days, -1, HOURS)))


def schedule_sheets(market: Market, schedule: Schedule, layout: Layout) -> list[Sheet]:
    """Each generator's and store's net output in each hour, and each store's level."""
    generators, stores = positions_by(market.units.generator), market.stores
    owners = [market.units.owner[own[0]] for own in generators.values()]
    names = {"owner": [*owners, *stores.owner], "unit": [*generators, *stores.unit]}
    output = [schedule.output[:, own].sum(axis=1, keepdims=True) for own in generators.values()]
    sheets = [layout.by_name("dispatch", "Output by unit", names, np.concatenate([*output, schedule.delivery], axis=1))]
    if len(stores):
        title = "Each store's level at the start of the hour"
        sheets.append(layout.by_name("levels", title, {"owner": stores.owner, "unit": stores.unit}, schedule.level))
    return sheets


def _prices(actual: Clearing, competitive: Clearing | None, layout: Layout, compared: bool = True) -> Summary:
    price = actual.price.ravel()
    hourly, headlines, guides = {"price": price}, {"Mean price": price.mean()}, {}
    values: dict[str, Any] = {"mean_price": price.mean()} | ({} if layout.days is None else {"days": layout.days})
    if compared:
        benchmark = guides["competitive"] = competitive.price.ravel() if competitive else price * np.nan
        hourly |= {"competitive_price": benchmark, "markup": _markup(price, benchmark)}
        values["mean_markup"] = float(_markup(price.mean(), benchmark.mean()))
        headlines |= {"Mean competitive price": benchmark.mean(), "Mark-up (%)": 100 * values["mean_markup"]}
    if len(actual.carbon_price):
        values["carbon_price"] = actual.carbon_price if layout.days else actual.carbon_price[0]
        headlines["Mean carbon price" if layout.days else "Carbon price"] = actual.carbon_price.mean()

    sold = {"output": actual.consumption.sum(axis=1).ravel()}
    sheet = layout.by_hour("prices", "Prices by hour", hourly | sold, brief=len(price) == HOURS)
    quantity, percent = layout.quantity("price", "price"), [f"{100 * at / len(price):.0f}%" for at in range(len(price))]
    falling = {name: -np.sort(-values) for name, values in {"equilibrium": price, **guides}.items()}
    curve = {"equilibrium": falling.pop("equilibrium")}
    charts = [
        layout.chart("Prices", "lines", {"equilibrium": price}, quantity, **guides),
        Chart("Price-duration curve", "lines", percent, curve, quantity, falling, "share of hours with a higher price"),
    ]
    return Summary(hourly | values, headlines, [sheet], charts)


def _owners(actual: Dispatch, layout: Layout) -> Summary:
    market, schedule = actual.market, actual.schedule
    owners = positions_by(np.append(market.units.owner, market.stores.owner))
    generators = positions_by(np.append(market.units.generator, market.stores.unit))
    hourly = np.concatenate([schedule.output, schedule.delivery], axis=1).swapaxes(0, 1).reshape(-1, schedule.sold.size)
    accounts = {name: _summed(account.mean(axis=0), owners) for name, account in actual.accounts.items()}
    values: dict[str, Any] = {
        "output_by_owner": _summed(hourly, owners),
        "output_by_unit": _summed(hourly, generators),
        "profit_by_owner": accounts["profit"],
    }
    headlines = {"Output a day": sum(accounts["output"].values())}
    if "emissions" in accounts:
        values["emissions"] = headlines["Emissions a day"] = sum(accounts["emissions"].values())
    columns = [list(owners), *(list(account.values()) for account in accounts.values())]
    sheets = [
        Sheet("profits", "Owners, on a mean day", ["owner", *accounts], columns, brief=True),
        *schedule_sheets(market, schedule, layout),
    ]
    chart = layout.chart("Dispatch", "stack", values["output_by_owner"], layout.quantity("output", "power"))
    return Summary(values, headlines, sheets, [chart])


def _welfare(actual: Dispatch, competitive: Dispatch | None, layout: Layout) -> Summary:
    ours = {name: float(by_day.mean()) for name, by_day in actual.surplus.items()}
    theirs = {name: float(competitive.surplus[name].mean()) if competitive else np.nan for name in ours}
    loss = theirs["welfare"] - ours["welfare"]
    values = ours | {f"competitive_{name}": value for name, value in theirs.items()} | {"deadweight_loss": loss}
    headlines = {"Consumer surplus a day": ours["consumer_surplus"], "Welfare a day": ours["welfare"]}
    columns: list[Any] = [list(ours), list(ours.values()), list(theirs.values())]
    sheets = [Sheet("welfare", "Welfare, on a mean day", ["part", "equilibrium", "competitive"], columns, brief=True)]
    if layout.days is not None:
        price = actual.clearing.price
        daily = {"mean_price": price.mean(axis=1), "peak_price": price.max(axis=1)}
        daily["competitive_price"] = competitive.clearing.price.mean(axis=1) if competitive else price[:, 0] * np.nan
        daily |= {
            name: actual.accounts[name].sum(axis=1) for name in ("output", "emissions") if name in actual.accounts
        }
        daily |= {"carbon_price": actual.clearing.carbon_price} if len(actual.clearing.carbon_price) else {}
        daily |= actual.surplus
        sheets.append(Sheet("days", "By day", ["day", *daily], [layout.days, *daily.values()], len(price) > 1))
    return Summary(values, headlines | {"Deadweight loss a day": loss}, sheets)


def _network(clearing: Clearing, layout: Layout) -> Summary:
    if (network := clearing.rules.network) is None:
        return Summary()
    lines, flows = np.array(network.lines, dtype=object), clearing.flows.swapaxes(0, 1).reshape(-1, clearing.price.size)
    loading, rent = np.abs(flows) / network.limit[:, None], clearing.line_rent.mean(axis=0)
    hours = np.count_nonzero(loading >= _AT_LIMIT, axis=1)
    congested = np.argsort(-hours, kind="stable")[: np.count_nonzero(hours)]
    values: dict[str, Any] = {
        "flows": dict(zip(lines, flows, strict=True)),
        "congested_hours": dict(zip(lines[congested], hours[congested].tolist(), strict=True)),
        "congestion_rent": float(rent.sum()),
    }
    sheets = [layout.by_name("flows", "Flows, from the first bus to the second", {"line": lines}, clearing.flows)]
    charts = []
    if len(congested):
        columns = {"line": lines, "limit": network.limit, "hours_at_limit": hours, "rent": rent}
        kept = [column[congested] for column in columns.values()]
        sheets.insert(
            0, Sheet("congestion", "Congested lines, with their rent on a mean day", list(columns), kept, True)
        )
        used = dict(zip(lines[congested], 100 * loading[congested], strict=True))
        charts.append(layout.chart("Congested lines", "map", used, "flow (% of the limit)"))
    headlines = {"Congestion rent a day": values["congestion_rent"], "Congested lines": len(congested)}
    by_bus = _bus_prices(network.buses.tolist(), clearing.prices, layout)
    return Summary.joined([by_bus, Summary(values, headlines, sheets, charts)])


def _bus_prices(buses: Sequence[int], prices: np.ndarray, layout: Layout) -> Summary:
    by_bus = dict(zip(map(str, buses), prices.swapaxes(0, 1).reshape(len(buses), -1), strict=True))
    sheet = layout.by_name("bus_prices", "Prices by bus", {"bus": list(by_bus)}, prices)
    named = {f"bus {bus}": row for bus, row in by_bus.items()}
    chart = layout.chart("Prices by bus", "map", named, layout.quantity("price", "price"))
    return Summary({"price_by_bus": by_bus}, sheets=[sheet], charts=[chart])


def _stores(market: Market, schedule: Schedule, layout: Layout) -> Summary:
    if not len(market.stores):
        return Summary()
    levels = dict(zip(market.stores.unit, schedule.level.swapaxes(0, 1).reshape(len(market.stores), -1), strict=True))
    chart = layout.chart("Storage levels", "lines", levels, layout.quantity("energy stored", "power", "h"))
    return Summary({"storage_level": levels}, charts=[chart])


def _summed(rows: np.ndarray, groups: dict[str, np.ndarray]) -> dict[str, Any]:
    return {name: rows[own].sum(axis=0) for name, own in groups.items()}


def _markup(price: np.ndarray, competitive: np.ndarray) -> np.ndarray:
    """As a fraction of the competitive price, which has no meaning unless that is above zero."""
    meaningful = competitive > 1e-9 * np.abs(price)
    return np.divide(price - competitive, competitive, out=np.full(np.shape(price), np.nan), where=meaningful)
