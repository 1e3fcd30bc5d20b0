"""The market as a game.

An owner's strategy has a column for each hour, and rows for the output of its units, then for what its stores draw,
what they deliver, and what they hold at the start of the hour. If `Rules.states_sales`, a last row has its net output,
which keeps its Newton system sparse. Under `each-day` an axis of days comes first.

A contribution has a row for the net output and, on a network, those of `Rules.measured`.
"""

from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np

from mpfl.game.constraints import Box
from mpfl.game.game import Game
from mpfl.game.observation import Sum
from mpfl.game.player import Player
from mpfl.game.roster import Roster
from mpfl.game.shared import OnTotal
from mpfl.games.cournot.closed_form.strategy import closed_form_of
from mpfl.games.cournot.closed_form.work import Party
from mpfl.games.cournot.market import Market, Rules
from mpfl.games.cournot.units import Ownership
from mpfl.storage.tables.hourly import HOURS

if TYPE_CHECKING:
    from scipy.sparse import sparray

_UNREACHABLE = 100
"""A capacity of this many times what consumers would take for free is never used."""
CONSUMERS = "consumers"
STORE_ROWS = (-1.0, 1.0, 0.0)
"""How a store's three rows count in its owner's output."""


def owner_loss(
    own: Any, others: Any, slope: Any, intercept: Any, cost: Any, cost_slope: Any, sign: Any, conduct: Any
) -> Any:
    """Cost minus revenue if `conduct` is 1. `sign` says how each row counts in what the owner sells.

    If `conduct` is 0, the revenue is the area under the demand line, so a sole owner does what price takers would.
    """
    sold = (sign * own).sum(axis=-2)
    rest = others if others.ndim == sold.ndim else others[..., 0, :]
    price = intercept - slope * (0.5 * (1 + conduct) * sold + conduct * rest)
    return (cost * own + 0.5 * cost_slope * own**2).sum() - (price * sold).sum()


def consumers_loss(own: Any, others: Any, slope: Any, share: Any) -> Any:
    """What consumers pay at the market's price, minus what the power is worth to them. `own` has a row for each bus."""
    return (slope * (0.5 * (own**2 / share).sum(axis=-2) - others[..., 0, :] * own.sum(axis=-2))).sum()


def market_game(market: Market, *, competitive: bool = False) -> Game:
    """The whole game."""
    rules, rows = market.rules, rows_by_owner(market)
    players = [owner(name, market.of(name), competitive) for name in rows]
    players += [consumers(rules)] if rules.network else []
    game = Game(players, _observation(rules), _shared(rules, market.units, rows))
    game.roster.closed_form = closed_form_of(rules)
    return game


def market_roster(rules: Rules, units: Ownership, stores: Mapping[str, int]) -> Roster:
    """The public description, from the number of each owner's stores."""
    rows = _rows(rules, units, stores)
    counts = rows | ({CONSUMERS: np.count_nonzero(rules.network.load)} if rules.network else {})
    strategies = {name: rules.shaped(np.zeros((rules.days, count, HOURS))) for name, count in counts.items()}
    contribution = rules.shaped(np.zeros((rules.days, 1 + len(rules.measured), HOURS)))
    contributions = dict.fromkeys(strategies, contribution) if rules.states_sales else None
    roster = Roster(strategies, _observation(rules), _shared(rules, units, rows), contributions)
    roster.closed_form = closed_form_of(rules)
    return roster


def rows_by_owner(market: Market) -> dict[str, int]:
    """How many rows each owner's strategy has, in player order."""
    return _rows(market.rules, market.units, Counter(market.stores.owner))


def _rows(rules: Rules, units: Ownership, stores: Mapping[str, int]) -> dict[str, int]:
    counts = Counter(units.owner) + Counter({name: len(STORE_ROWS) * count for name, count in stores.items()})
    return {name: count + rules.states_sales for name, count in counts.items()}


def owner(name: str, market: Market, competitive: bool = False) -> Player:
    """The player that holds all of this market's units and stores."""
    rules, units, stores = market.rules, market.units, market.stores
    used = len(units) + len(STORE_ROWS) * len(stores)
    rows = used + rules.states_sales

    def column(*parts: np.ndarray) -> np.ndarray:
        joined = np.concatenate(parts)
        return np.pad(joined, (0, rows - len(joined)))[:, None]

    lower, upper = np.zeros((2, rules.days, rows, HOURS))
    upper += column(np.zeros(len(units)), stores.power, stores.power, stores.energy)
    least, most = market.reach()
    is_fixed = most <= least  # stated as that, since the solver needs room between bounds that differ
    lower[:, : len(units)], upper[:, : len(units)] = np.where(is_fixed, most, [market.least, market.capacity])
    start, sign = lower.copy(), column(np.ones(len(units)), np.repeat(STORE_ROWS, len(stores)))
    sales, contribution = sign, None
    if rules.states_sales:
        sales = (np.arange(rows) == used)[:, None].astype(float)
        start[:, used], lower[:, used], upper[:, used] = lower.sum(axis=1), -np.inf, np.inf
        # The solver sizes a linear cost's steps by its bounds, so one that stands for no limit must be none.
        upper[:, : len(units)][most > _UNREACHABLE * rules.intercept / rules.slope.min()] = np.inf
        places = column(market.places(units), np.tile(market.places(stores), 2))[:, 0]
        contribution = _product(np.vstack([sales.T, rules.measured[:, places] * sign.T]))

    bounds = Box(rules.shaped(lower) if lower.any() else 0.0, rules.shaped(upper))
    params = {
        "intercept": rules.intercept,
        "cost": column(units.cost + market.tax),
        "cost_slope": column(units.cost_slope),
        "sign": sales,
        "conduct": float(not competitive),
    }
    constraint = [bounds, _own_rows(market, (sign - sales).T)] if rules.states_sales or market.has_ramps else bounds
    slopes = rules.slopes[None] if rules.each_day else rules.slopes
    stated = owner_loss, rules.shaped(start), slopes, params, constraint, name, contribution
    return Party(*stated).made_from(market, competitive)


def consumers(rules: Rules) -> Player:
    """The player that buys at each bus with load, and takes the prices as given. It holds only public data."""
    assert rules.network is not None
    loaded = rules.network.load > 0
    share = rules.network.share[loaded, None]
    start = rules.shaped(share * (0.5 * rules.intercept / rules.slope)[:, None])  # halfway along the demand line
    contribution = _product(np.vstack([0 * share.T, -rules.measured[:, loaded]]))
    slopes = rules.shaped(rules.slope)[None]
    stated = consumers_loss, start, slopes, {"share": share}, Box(0.0, np.inf), CONSUMERS, contribution
    return Party(*stated).made_from(Market.public(rules))


def _product(matrix: np.ndarray) -> Any:
    return lambda own: jnp.matmul(matrix, own)


def _own_rows(market: Market, unsold: np.ndarray) -> Any:
    """Ramps, the level of each store, and the sum that is the owner's sales, in that order for each day."""
    from scipy import sparse

    units, stores, limited = market.units, market.stores, np.flatnonzero(market.is_ramp_limited)
    draws, delivers, holds = len(units) + np.arange(len(STORE_ROWS) * len(stores)).reshape(len(STORE_ROWS), -1)
    now = np.eye(HOURS)
    change = np.roll(now, 1, axis=1) - now  # to the next hour, and from the last to the first

    def on(rows: np.ndarray, hours: np.ndarray, weights: Any = 1.0) -> Any:
        count = len(rows)
        picked = sparse.coo_array((weights * np.ones(count), (np.arange(count), rows)), (count, unsold.size))
        return sparse.kron(picked, hours, "csr")

    blocks = [on(limited, change[:-1])]
    if len(stores):
        blocks.append(on(holds, change) - on(draws, now, stores.efficiency) + on(delivers, now))
    if market.rules.states_sales:
        blocks.append(sparse.kron(unsold, now, "csr"))
    matrix = sparse.vstack(blocks)
    ramp = market.ramps[limited].repeat(HOURS - 1)
    return _daily(market.rules, matrix, np.pad(ramp, (0, matrix.shape[0] - len(ramp))))


def _daily(rules: Rules, matrix: "sparray", limit: np.ndarray) -> Any:
    """On each scheduled day, these rows are within `limit` of zero."""
    from scipy import sparse
    from scipy.optimize import LinearConstraint

    repeated = sparse.kron(sparse.eye_array(rules.days, format="coo"), matrix, "csr")
    repeated.eliminate_zeros()
    return LinearConstraint(repeated, -np.tile(limit, rules.days), np.tile(limit, rules.days))


def _observation(rules: Rules) -> Sum:
    return Sum() if rules.states_sales else Sum(axis=int(rules.each_day))


def _shared(rules: Rules, units: Ownership, rows: Mapping[str, int]) -> Any:
    """A row for each day's emissions if they are capped, and then the network's. `rows` counts each owner's."""
    constraints = [_emissions_limit(rules, units, rows)] if rules.emissions_cap is not None else []
    if rules.network:
        from scipy import sparse

        hourly = sparse.kron(np.pad(rules.limited, ((0, 0), (1, 0))), sparse.eye_array(HOURS), "csr")
        constraints.append(OnTotal(_daily(rules, hourly, rules.limits.repeat(HOURS))))
    return constraints if len(constraints) > 1 else next(iter(constraints), None)


def _emissions_limit(rules: Rules, units: Ownership, rows: Mapping[str, int]) -> Any:
    from scipy import sparse
    from scipy.optimize import LinearConstraint

    assert units.emissions is not None
    rates = [units.emissions[units.owner == name] for name in rows]
    days = [np.pad(own, (0, size - len(own))).repeat(HOURS) for own, size in zip(rates, rows.values(), strict=True)]
    if rules.network:
        days.append(np.zeros(np.count_nonzero(rules.network.load) * HOURS))
    matrix = sparse.hstack([sparse.kron(sparse.eye_array(rules.days), day[None]) for day in days], format="csr")
    return LinearConstraint(matrix if rules.each_day else matrix.toarray(), -np.inf, rules.emissions_cap)
