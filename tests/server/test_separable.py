import numpy as np
import pytest
from scipy.optimize import LinearConstraint

import mpfl
from mpfl.local.separable import quadratics
from mpfl.server import separable

COUNT, SIZE = 50, 4
RANDOM = np.random.default_rng(0)
WISHES, UPPER = RANDOM.uniform(0, 2, (COUNT, SIZE)), RANDOM.uniform(0.5, 1, (COUNT, SIZE))
UPPER[::3, 0] = 0.0
AMOUNTS = UPPER.sum(1) * np.append([0.0, 1.0], RANDOM.uniform(0.1, 0.9, COUNT - 2))
LIMIT = mpfl.OnTotal(LinearConstraint(np.eye(SIZE), ub=(UPPER * (AMOUNTS / UPPER.sum(1))[:, None]).sum(0) + 0.1))


@pytest.fixture(autouse=True)
def small_populations(monkeypatch):
    monkeypatch.setattr(separable, "_FEWEST_PLAYERS", COUNT)
    monkeypatch.setattr(quadratics, "_BLOCK_VALUES", 16 * SIZE)


def loss(own, others, _, wish, weight):
    return weight * ((own - wish) ** 2 / 2 + own * others / COUNT).sum()


def game(constraint=None, shared=None, loss=loss, weight=1.0, x0=0.0):
    params = {"wish": WISHES, "weight": weight}
    return mpfl.Game([mpfl.Population(loss, x0 + 0 * WISHES, None, params, constraint)], mpfl.Sum(), shared)


def fleet(**changes):
    return game(mpfl.FixedTotal(0.0, UPPER, AMOUNTS), LIMIT, **changes)


@pytest.mark.parametrize(
    "build",
    [
        game,
        fleet,
        lambda: game(mpfl.Box(0.5), weight=np.geomspace(1e-4, 1e4, COUNT), x0=1e6),
        lambda: game(mpfl.Simplex(), LinearConstraint(np.tile([1.0, -1.0, 0.0, 0.0], COUNT), 3, 3)),
    ],
    ids=["free", "fleet", "units and a far start", "an equality on the joint strategy"],
)
def test_it_finds_what_the_general_method_finds(build, monkeypatch):
    result = mpfl.solve(build())
    monkeypatch.undo()
    general = mpfl.solve(build())
    assert (result.settings["strategy"], general.settings["strategy"]) == ("separable", "newton")
    np.testing.assert_allclose(result.x, general.x, atol=1e-7)
    np.testing.assert_allclose(result.multipliers, general.multipliers, atol=1e-7)
    np.testing.assert_allclose(result.total, np.sum(result.x, 0))
    assert mpfl.check_equilibrium(build(), result).passed


def test_costs_that_nearly_tie_are_told_apart():
    def cost(own, others, _, wish, weight):
        return ((1 + 1e-8 * wish) * own + 1e-12 * own**2).sum()

    result = mpfl.solve(game(mpfl.Simplex(), loss=cost))
    np.testing.assert_allclose(result.x, np.eye(SIZE)[WISHES.argmin(1)], atol=1e-7)


@pytest.mark.parametrize("term", [lambda own: own.sum() ** 2, lambda own: (own**4).sum()], ids=["coupled", "quartic"])
def test_other_losses_go_to_the_general_method(term):
    other = game(loss=lambda own, *rest, **params: loss(own, *rest, **params) + term(own))
    assert mpfl.solve(other).settings["strategy"] == "newton"


def test_an_infeasible_limit_is_left_to_the_general_method():
    tight = mpfl.OnTotal(LinearConstraint(np.ones(SIZE), ub=1.0))
    result = mpfl.solve(game(mpfl.Simplex(), tight), throw=False)
    assert (result.converged, result.settings["strategy"]) == (False, "newton")


def test_a_spent_budget_is_checked_and_resumed(tmp_path):
    paused = mpfl.solve(fleet(), max_rounds=3, checkpoint=tmp_path, throw=False)
    assert (paused.status, paused.check.passed) == ("budget_spent", False)
    np.testing.assert_allclose(np.sum(paused.x, 1), AMOUNTS)
    np.testing.assert_array_equal(mpfl.solve(fleet(), checkpoint=tmp_path).x, mpfl.solve(fleet()).x)


def test_its_gains_are_those_of_the_general_check():
    free = game(mpfl.FixedTotal(0.0, UPPER, AMOUNTS))
    paused = mpfl.solve(free, max_rounds=2, throw=False)
    np.testing.assert_allclose(paused.check.gains, mpfl.check_equilibrium(free, paused).gains, rtol=1e-3, atol=1e-9)
