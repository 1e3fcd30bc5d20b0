"""The closed-form steps of a market, against Clarabel and against the general Newton solver."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import mpfl
from mpfl.games.catalog import open_source
from mpfl.games.cournot.competitive import competitive_dispatch
from mpfl.games.cournot.dispatch import Schedule
from mpfl.games.cournot.game import market_game
from tests.games.central_market import solve_day
from tests.games.random_markets import random_market
from tests.runners.grpc.federation import Federation


def prices(market, result):
    return market.rules.intercept - market.rules.slope * result.total.reshape(-1, 24)


@pytest.mark.parametrize("seed", range(12))
def test_random_markets_have_the_central_solvers_prices(seed):
    market, days = random_market(seed)
    result, tolerance = mpfl.solve(market_game(market)), {"atol": 3e-6 * market.rules.intercept}

    assert result.rounds <= 50
    assert result.check.passed
    np.testing.assert_allclose(prices(market, result), [solve_day(**day)["price"] for day in days], **tolerance)
    expected = [solve_day(**day, competitive=True)["price"] for day in days]
    np.testing.assert_allclose(competitive_dispatch(market).clearing.price, expected, **tolerance)


@pytest.fixture(scope="module")
def market():
    """One with stores, whose owners' outputs and multipliers are unique."""
    market = next(each for each, _ in map(random_market, range(50)) if len(each.stores) > 1 and len(each.units) < 12)
    count = len(market.units)
    units = replace(market.units, cost_slope=market.rules.slope.mean() * np.linspace(1, 2, count), min_output=None)
    units = replace(units, ramp=np.where(np.arange(count) % 3, units.capacity / 13.7, np.inf))
    return replace(market, units=units, capacity=np.broadcast_to(units.capacity[:, None], market.capacity.shape))


def test_the_result_is_that_of_the_general_solver(market):
    game = market_game(market)
    result, general = mpfl.solve(game), mpfl.solve(mpfl.Game(game.players, game.observe))

    assert (result.settings["strategy"], general.settings["strategy"]) == ("market", "newton")
    assert mpfl.check_equilibrium(game, result).passed
    np.testing.assert_allclose(result.total, general.total, rtol=1e-7)
    for name, found, expected in zip(result.names, result.duals, general.duals, strict=True):
        assert found.shape == expected.shape
        ramps = 23 * market.of(name).is_ramp_limited.sum()
        unique = np.r_[:ramps, -24:0]  # an idle store's balance has a range of prices
        found, expected = (each.reshape(2, -1)[:, unique] for each in (found, expected))
        np.testing.assert_allclose(found, expected, atol=1e-6 * market.rules.intercept)


@pytest.mark.parametrize("seed", range(20, 24))
def test_random_markets_under_a_cap_have_the_central_solvers_prices(seed):
    market, days = random_market(seed)
    rates = np.resize([0.9, 0.0, 0.4], len(market.units))
    free = Schedule.of(market, mpfl.solve(market_game(market)).x).output
    cap = ((free + market.least).sum(axis=2) @ rates).max() / 2
    market = replace(
        market, rules=replace(market.rules, emissions_cap=cap), units=replace(market.units, emissions=rates)
    )
    result = mpfl.solve(market_game(market))
    exact = [solve_day(**day | {"units": day["units"] | {"emissions": rates}}, cap=cap) for day in days]

    assert result.settings["strategy"] == "market"
    tolerance = {"atol": 3e-6 * market.rules.intercept}
    np.testing.assert_allclose(prices(market, result), [day["price"] for day in exact], **tolerance)
    np.testing.assert_allclose(result.multipliers, [day["carbon_price"] for day in exact], **tolerance)


@pytest.mark.parametrize("settings", [{"tol": 1e-2}, {"max_rounds": 6}, {"callback": lambda at: at.round == 3}])
def test_a_rough_answer_keeps_to_the_limits(market, settings):
    game = market_game(market)
    for player, x in zip(game.players, mpfl.solve(game, throw=False, **settings).x, strict=True):
        box, rows = player.constraint
        assert ((x >= box.lower) & (x <= box.upper)).all()
        assert min(map(np.min, rows.residual(x.ravel()))) > -1e-7 * np.abs(x).max()


def test_nothing_is_sold_where_every_cost_is_above_what_consumers_would_pay():
    market, _ = next(each for each in map(random_market, range(50)) if not len(each[0].stores))
    dear = replace(market.units, cost=market.units.cost + 2 * market.rules.intercept, min_output=None)

    assert not mpfl.solve(market_game(replace(market, units=dear))).total.any()


def test_a_run_that_is_cut_short_resumes_bit_for_bit(market, tmp_path):
    game = market_game(market)
    short = mpfl.solve(game, max_rounds=6, throw=False, checkpoint=tmp_path)

    assert short.status == "budget_spent"
    assert not short.check.passed
    for found, expected in zip(mpfl.solve(game, checkpoint=tmp_path).x, mpfl.solve(game).x, strict=True):
        np.testing.assert_array_equal(found, expected)


def test_a_ramp_of_zero_is_left_to_the_general_solver(market):
    ramp = np.where(np.arange(len(market.units)) == 1, 0.0, market.units.ramp)
    flat = replace(market, units=replace(market.units, ramp=ramp))
    result = mpfl.solve(market_game(flat))

    assert result.settings["strategy"] == "newton"
    np.testing.assert_allclose(np.diff(Schedule.of(flat, result.x).output[:, 1]), 0, atol=1e-6)


def test_owners_in_processes_of_their_own_take_the_same_steps(market):
    game = market_game(market)
    apart, together = mpfl.solve(game, runner="grpc"), mpfl.solve(game)

    assert apart.settings["strategy"] == "market"
    np.testing.assert_allclose(apart.total, together.total, rtol=1e-7)


@pytest.mark.parametrize("ramp", ["", "40"])
def test_a_masked_coordinator_who_knows_no_ramps_takes_the_same_steps(ramp, tmp_path):
    (tmp_path / "units.csv").write_text(f"owner,unit,capacity,cost,ramp\nA,a,900,10,{ramp}\nB,b,900,20,\nC,c,50,5,\n")
    load = [f"{day},{hour},{500 * day + 300 * (hour > 7)}" for day in (1, 2) for hour in range(24)]
    (tmp_path / "load.csv").write_text("\n".join(["day,hour,load", *load]))
    keys = "generators = 'units.csv'\nload = 'load.csv'\nreference_price = 40\nelasticity = 0.5\nschedule = 'each-day'"
    (file := tmp_path / "game.toml").write_text(f"game = 'cournot'\n{keys}")
    source = open_source(file, {})
    parties = SimpleNamespace(roster=source.build_roster(), players=[source.build_player(name)[0] for name in "ABC"])
    result, outcomes = Federation(tmp_path / "federation", parties).run()
    general = mpfl.solve(mpfl.Game(parties.players, parties.roster.observe))

    assert (result.x, result.settings["strategy"], general.settings["strategy"]) == (None, "market", "newton")
    np.testing.assert_allclose(result.total, general.total, rtol=1e-7)
    np.testing.assert_allclose([each.x for each in outcomes], general.x, atol=1e-4)

    parties.players[1] = replace(parties.players[1], constraint=mpfl.Box(0.0, 10.0))
    result, outcomes = Federation(tmp_path / "changed", parties).run()
    assert result.settings["strategy"] == "newton"
    np.testing.assert_allclose(outcomes[1].x, 10.0)


@pytest.mark.parametrize("scale", [1.0, -3.0])
def test_a_start_at_the_answer_or_outside_the_limits_leads_to_the_answer(market, scale):
    game = market_game(market)
    cold = mpfl.solve(game)
    warm = mpfl.solve(game, start=[scale * x for x in cold.x])

    np.testing.assert_allclose(warm.total, cold.total, rtol=1e-7)
    assert scale < 0 or warm.rounds < cold.rounds
