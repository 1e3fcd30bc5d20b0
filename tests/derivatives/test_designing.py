import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import Bounds

import mpfl
from benchmarks.what_if import logit_fit
from mpfl.derivatives.bounds import read_bounds
from mpfl.derivatives.parameters import Family
from tests.derivatives.games import alone, cournot

COSTS = np.array([10.0, 14.0, 22.0])


def taxed(tax):
    return cournot(COSTS + tax, mpfl.Box(0, 100))


def lost_revenue(x, tax):
    return -tax * sum(x).sum()


def test_the_tax_with_the_most_revenue_and_no_compiling_on_the_way(caplog):
    def build(tax):
        compiled.append(sum("Compiling" in record.message for record in caplog.records))
        return taxed(tax)

    compiled = []
    with jax.log_compiles():
        found = mpfl.design(build, lost_revenue, 1)
    best = (100 - COSTS.mean()) / 2
    assert found.converged
    assert found.parameters == pytest.approx(best, rel=1e-6)
    assert found.value == pytest.approx(-0.75 * best**2)
    assert np.sum(found.result.x) == pytest.approx(0.75 * best)
    assert compiled[-1] == compiled[3] > 0


def test_a_bound_holds():
    found = mpfl.design(taxed, lost_revenue, 1.0, (0, 20))
    assert found.parameters == pytest.approx(20)


def test_24_costs_are_fitted_to_prices_in_few_solves():
    build, misfit, start, costs = logit_fit()
    found = mpfl.design(build, misfit, start, (0, None))
    np.testing.assert_allclose(found.parameters, costs, rtol=1e-5)
    assert found.solves <= 6
    assert found.result.check.searched.all()


def test_many_parameters_with_bounds():
    wishes = np.linspace(-1, 1, 300)
    found = mpfl.design(
        lambda theta: alone(lambda own: (own - 2 * theta["a"]) ** 2, size=300),
        lambda x, _: ((x[0] - wishes) ** 2).sum(),
        {"a": np.ones(300)},
        {"a": (0, None)},
    )
    np.testing.assert_allclose(found.parameters["a"], np.maximum(wishes / 2, 0), atol=1e-6)


def test_it_steps_back_from_a_game_that_has_no_equilibrium():
    def build(theta):
        tried.append(False if isinstance(theta, jax.core.Tracer) else bool(theta >= 1))
        return alone(lambda own: jnp.sqrt(1 - theta) * own**2 / 2 - own)  # x = 1 / √(1 − θ), and none from θ = 1

    tried = []
    found = mpfl.design(build, lambda x, _: (x[0][0] - 4) ** 2, 0.5)
    assert found.parameters == pytest.approx(15 / 16, rel=1e-6)
    assert any(tried)


def test_in_a_continuum_only_what_is_unique_can_be_designed():
    def build(target):
        player = mpfl.Player(lambda own, others, _: ((own + others - target) ** 2).sum(), np.zeros(1))
        return mpfl.Game([player, player], mpfl.Sum())

    assert mpfl.design(build, lambda x, _: jnp.sum(sum(x) - 3) ** 2, 1.0).parameters == pytest.approx(3)
    with pytest.raises(mpfl.NotDifferentiable, match="continuum"):
        mpfl.design(build, lambda x, _: jnp.sum(x[0] - 3) ** 2, 1.0)


def test_it_does_not_end_where_a_player_can_do_better_far_away():
    def build(tilt):
        return alone(lambda own: (own**2 - 1) ** 2 + tilt * own, mpfl.Box(-2, 2))

    # The minimum near 1 would reach 0.95 at a tilt of 0.37, but above 0 the one near −1 is lower.
    found = mpfl.design(build, lambda x, _: (x[0][0] - 0.95) ** 2, -0.5, max_solves=12)
    assert found.parameters <= 1e-6
    assert mpfl.check_equilibrium(build(found.parameters), found.result).passed


def test_a_spent_budget_is_said():
    found = mpfl.design(taxed, lost_revenue, 1.0, max_solves=2)
    assert (found.converged, found.solves) == (False, 2)


def read(bounds, theta):
    return read_bounds(bounds, Family(taxed, theta), theta).tolist()


@pytest.mark.parametrize(
    "bounds",
    [
        [(0, 2), (1, 3)],
        ([0, 1], [2, 3]),
        (np.array([0, 1]), np.array([2, 3])),
        Bounds([0, 1], [2, 3]),
        mpfl.Box([0, 1], [2, 3]),
    ],
)
def test_bounds_in_each_form(bounds):
    assert read(bounds, np.zeros(2)) == [[0, 1], [2, 3]]


@pytest.mark.parametrize("bounds", [[[0, 2], [1, 3]], (3, 1), [(0, 1)] * 3, "wide"])
def test_bounds_that_are_ambiguous_or_wrong_are_refused(bounds):
    with pytest.raises(mpfl.InputError, match="bounds"):
        read(bounds, np.zeros(2))
