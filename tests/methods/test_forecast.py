"""The default solver on many players who observe their total."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import LinearConstraint, brentq

import mpfl
from tests.methods.test_auto import failure, relative_error


def crowd(loss, traits, x0=0.0, constraint=None, shared=None):
    """A game of one number each, with the loss written as f(own, others' total, trait)."""

    def flat(own, others, _, trait):
        return loss(own[0], others[0], trait)

    players = [mpfl.Player(flat, np.full(1, x0), None, {"trait": trait}, constraint) for trait in traits]
    return mpfl.Game(players, mpfl.Sum(), shared)


def market(costs, **settings):
    return crowd(lambda x, rest, cost: (cost - 100 + x + rest) * x, costs, constraint=mpfl.Box(0), **settings)


def outputs(costs):
    price = ((100 + np.cumsum(costs)) / np.arange(2, len(costs) + 2)).min()
    return np.maximum(price - costs, 0)


def test_a_market_that_most_of_ten_thousand_firms_leave():
    costs = np.linspace(1, 20, 10_000)
    assert relative_error(mpfl.solve(market(costs), max_rounds=300).x, outputs(costs)) < 1e-7


def test_a_cap_on_the_total_gets_its_price():
    costs = np.linspace(1, 20, 200)
    result = mpfl.solve(market(costs, shared=LinearConstraint(np.ones(200), ub=60)), max_rounds=300)
    price = brentq(lambda price: np.maximum(40 - price - costs, 0).sum() - 60, 0, 40, xtol=1e-14)
    assert relative_error(result.x, np.maximum(40 - price - costs, 0)) < 1e-7
    assert result.multipliers == pytest.approx([price], rel=1e-7)


def test_bidding_for_shares():
    values = np.linspace(1, 10, 100)
    game = crowd(lambda x, rest, value: x - value * x / (x + rest), values, 1.0, mpfl.Box(0))
    total = brentq(lambda total: np.maximum(1 - total / values, 0).sum() - 1, 1e-9, 10, xtol=1e-14)
    assert relative_error(mpfl.solve(game).x, np.maximum(total * (1 - total / values), 0)) < 1e-7


def test_the_check_is_of_the_true_total_or_is_not_made():
    game = market(np.linspace(1, 20, 50))
    rough = mpfl.solve(game, tol=1e-3)
    np.testing.assert_allclose(rough.check.distances, mpfl.check_equilibrium(game, rough).distances, atol=1e-5)
    assert failure(game, max_rounds=8).check is None


def test_running_on_stays_at_the_answer():
    costs = np.linspace(1, 20, 50)
    assert relative_error(mpfl.solve(market(costs), tol=None, max_rounds=300).x, outputs(costs)) < 1e-11


IMPOSSIBLE = {"constraint": mpfl.Box(1, 2), "shared": LinearConstraint(np.ones(20), ub=10)}


@pytest.mark.parametrize(
    ("loss", "settings", "status"),
    [
        (lambda x, rest, a: -a * x, {}, "diverged"),
        (lambda x, rest, a: a * jnp.cos(x), {}, "not_best_response"),
        (lambda x, rest, a: (x - a) ** 2 + x * rest, IMPOSSIBLE, "infeasible"),
    ],
)
def test_failures_keep_their_reasons(loss, settings, status):
    assert failure(crowd(loss, np.linspace(1, 2, 20), **settings)).status == status


def test_a_run_resumes_both_before_and_after_the_forecast_is_dropped(tmp_path):
    game = crowd(lambda x, rest, a: (x - a) ** 2 + x * rest, np.linspace(1, 2, 20), **IMPOSSIBLE)
    whole = failure(game)
    paused = [failure(game, max_rounds=rounds, checkpoint=tmp_path) for rounds in (10, whole.rounds - 10)]
    assert [result.check is None for result in paused] == [True, False]
    resumed = failure(game, checkpoint=tmp_path)
    assert resumed.status == "infeasible"
    np.testing.assert_array_equal(resumed.multipliers, whole.multipliers)
