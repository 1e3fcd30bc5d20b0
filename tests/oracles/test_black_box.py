import math
import zlib

import numpy as np
import pytest
from scipy.optimize import fsolve

import mpfl
from mpfl.oracles.differences import mixed_derivatives, slope, straddle
from tests.runners.grpc.federation import Federation, pooled

COSTS = np.array([[1.0, 2.0], [2.0, 1.5], [3.0, 2.5]])


def exact(own, others, cost):
    """Firms under the price 100/total^0.8, which is defined only for what is not negative."""
    assert type(own) is np.ndarray
    assert (own >= 0.01).all()
    return float(np.sum(cost * own**1.5 - own * 100 * np.abs(own + others) ** -0.8))


def gradient(own, others, cost):
    total = np.abs(own + others)
    return 1.5 * cost * own**0.5 - 100 * total**-0.8 + 80 * own * total**-1.8


def jitter(own, others):
    return zlib.crc32(own.tobytes() + others.tobytes()) / 2**31 - 1


def market(box, start=1.0):
    players = [mpfl.Player(box, np.full(2, start), None, {"cost": cost}, mpfl.Box(0.01, 50)) for cost in COSTS]
    return mpfl.Game(players, mpfl.Sum())


def equilibrium():
    def conditions(flat):
        x = flat.reshape(3, 2)
        return gradient(x, x.sum(0) - x, COSTS).ravel()

    return fsolve(conditions, np.full(6, 4.0), xtol=1e-13).reshape(3, 2)


BOXES = {
    "exact": (mpfl.BlackBox(exact), 1e-7),
    "with a gradient": (mpfl.BlackBox(exact, gradient), 1e-7),
    "float32": (mpfl.BlackBox(lambda *both, cost: np.float32(exact(*both, cost))), 1e-3),
    "float32 gradient": (mpfl.BlackBox(exact, lambda *both, cost: gradient(*both, cost).astype(np.float32)), 1e-5),
    "noisy": (mpfl.BlackBox(lambda *both, cost: exact(*both, cost) + 1e-7 * jitter(*both)), 1e-4),
}


@pytest.mark.parametrize("kind", BOXES)
def test_a_game_is_solved_to_what_its_functions_allow(kind):
    box, allowed = BOXES[kind]
    result, expected = mpfl.solve(market(box)), equilibrium()
    error = np.linalg.norm(result.x - expected) / np.linalg.norm(expected)
    assert result.check.passed
    assert error <= result.settings.get("attainable_tol", 1e-8) <= allowed


def test_beside_a_jax_player_under_the_papers_method_and_in_a_federation(tmp_path):
    def follower(own, others, *_):
        return ((own - 1 - 0.5 * others) ** 2).sum()

    box = mpfl.Player(mpfl.BlackBox(follower), np.zeros(2), constraint=mpfl.Box(0, [1.0, 9.0]))
    game = mpfl.Game([box, mpfl.Player(follower, np.zeros(2))], mpfl.Sum())
    for result in mpfl.solve(game, mpfl.pearl_sgd(0.2, 3)), pooled(*Federation(tmp_path, game).run()):
        np.testing.assert_allclose(result.x, [[1, 2], [1.5, 2]], atol=1e-6)


def test_a_population_of_black_boxes():
    boxes = mpfl.Population(BOXES["with a gradient"][0], np.ones((3, 2)), None, {"cost": COSTS}, mpfl.Box(0.01, 50))
    np.testing.assert_allclose(mpfl.solve(mpfl.Game([boxes], mpfl.Sum())).x, equilibrium(), rtol=1e-7)


def test_a_maximum_is_not_taken_for_an_equilibrium():
    player = mpfl.Player(mpfl.BlackBox(lambda own, _: math.cos(own)), 0.0, constraint=mpfl.Box(-1, 4))
    assert mpfl.solve(mpfl.Game([player])).x[0] == pytest.approx(math.pi, abs=1e-6)


def test_a_crash_names_the_player_and_keeps_the_result():
    def fragile(own, others, cost):
        if others[0] > 3 and cost[0] == 2:
            raise RuntimeError("no licence")
        return exact(own, others, cost)

    result = mpfl.solve(market(mpfl.BlackBox(fragile)), throw=False)
    assert result.status == "failed"
    assert "player 'player-1': BlackBox.function raised RuntimeError: no licence" in result.message
    assert np.isfinite(result.x).all()


@pytest.mark.parametrize("unit", [1e-5, 1.0, 1e6])
@pytest.mark.parametrize("room", [(np.inf, np.inf), (0.0, np.inf), (np.inf, 0.0)])
def test_slopes_in_any_unit_and_at_a_bound(unit, room):
    def rise(step):
        assert -room[0] <= step <= room[1]
        return math.sin(1 + step / unit) - math.sin(1)

    assert slope(rise, max(unit, 1.0), room).value == pytest.approx(math.cos(1) / unit, rel=1e-6)


def test_a_mixed_derivative_takes_two_calls_within_the_bounds():
    weights, calls = np.array([0.5, -1.0, 2.0, 0.3]), []
    point, upper = np.array([0.3, 0.2, 0.1, 0.7]), np.array([1, 1, 0.1, 1])

    def function(x):
        calls.append(x)
        return np.exp(weights @ x)

    found = mixed_derivatives(function, straddle(point, np.full(4, 1e-4), 0 * point, upper), 3)
    expected = np.triu(np.outer(weights, weights) * np.exp(weights @ point), 1)[:3]
    np.testing.assert_allclose(found, expected, rtol=1e-3)
    assert len(calls) == 1 + 2 * 4 + 2 * 6
    assert (np.array(calls) <= upper).all()


def test_a_population_of_black_boxes_with_common_params():
    def simulate(own, others, wish):
        return float(((own - wish) ** 2 / 2 + 0.25 * own * others).sum())

    alike = mpfl.Population(mpfl.BlackBox(simulate), np.zeros((3, 1)), params={"wish": 3.0})
    np.testing.assert_allclose(mpfl.solve(mpfl.Game([alike], mpfl.Sum())).x, 2.0, rtol=1e-6)
