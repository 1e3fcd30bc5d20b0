"""Markets with ramps and stores, drawn at random, with ties, idle hours and limits that stand for none."""

import numpy as np

from mpfl.games.cournot.market import Market, Rules
from mpfl.games.cournot.units import Stores, Units

HOUR = np.arange(24)


def random_market(seed, days=2):
    """The market, and for each day the arguments of `central_market.solve_day`."""
    rng = np.random.default_rng(seed)
    count, stores, power, price = rng.integers(2, 40), rng.integers(0, 4), *10 ** rng.uniform(-1, 2, 2)

    def sometimes(value, otherwise):
        return np.where(rng.random(np.shape(otherwise)) < rng.choice([0, 0.2, 0.9]), value, otherwise)

    def owners(number, among):
        return np.array([f"owner-{each}" for each in np.sort(rng.integers(0, among, number))], object)

    capacity, among = power * rng.lognormal(0, 1, count), rng.integers(1, 9)
    cost = price * sometimes(0.5, rng.uniform(0, 1.5, count))
    varies = rng.random(count) < rng.choice([0, 0.3])
    units = {
        "owner": owners(count, among),
        "unit": np.arange(count).astype(str),
        "capacity": np.where(~varies & (rng.random(count) < 0.03), 1e3 * capacity, capacity),
        "cost": cost,
        "cost_slope": sometimes(0, price * rng.uniform(0, 0.5, count) / capacity),
        "min_output": sometimes(0.3 * ~varies, np.zeros(count)) * capacity,
        "ramp": sometimes(np.inf, capacity * rng.choice([0.01, 0.02, 0.05, 0.1, 0.25, 0.5], count)),
    }
    units["ramp"][0] = capacity[0] / 10
    size = power * rng.lognormal(0, 1, stores)
    held = {"owner": owners(stores, among + 1), "unit": np.arange(stores).astype(str), "power": size}
    held |= {"energy": size * rng.integers(1, 8, stores), "efficiency": sometimes(1, rng.uniform(0.6, 0.98, stores))}

    sun = np.maximum(-np.cos(HOUR * np.pi / 12), 0).round(3) * rng.uniform(0, 1, (days, count, 1))
    available = np.where(varies[:, None], sun, 1.0)
    shape = 1 - rng.uniform(0, 0.5) * np.cos((HOUR - 4) * np.pi / 12) + rng.normal(0, 0.03, (days, 24))
    load, elasticity = capacity.sum() * rng.uniform(0.3, 1) * shape, rng.uniform(0.1, 1)
    rules = Rules(price * (1 + 1 / elasticity), price / (elasticity * load), each_day=True, states_sales=bool(stores))
    market = Market(rules, Units(**units), Stores(**held), units["capacity"][:, None] * available)
    order = np.argsort([market.owners.index(each) for each in held["owner"]], kind="stable").astype(int)
    market = Market(rules, market.units, market.stores.take(order), market.capacity)
    common = {"units": units, "stores": held, "reference_price": price, "elasticity": elasticity}
    return market, [common | {"load": day, "available": share} for day, share in zip(load, available, strict=True)]
