import numpy as np
import pytest
from scipy.optimize import LinearConstraint

import mpfl


def duopoly(weight=1.0, **settings):
    def loss(own, others, _):
        return -weight * own[0] * (9 - own[0] - others[0])

    return mpfl.Game(
        [mpfl.Player(loss, np.zeros(1), constraint=mpfl.Box(0, 10), name=name) for name in "ab"], **settings
    )


def alone(loss, x, constraint=None):
    game = mpfl.Game([mpfl.Player(lambda own, *_: loss(own), np.array(x), constraint=constraint)])
    return mpfl.check_equilibrium(game, [np.array(x)])


@pytest.mark.parametrize("weight", [1e-6, 1.0, 1e6])
def test_gains_match_the_best_responses_worked_by_hand(weight):
    check = mpfl.check_equilibrium(duopoly(weight), [[1.0], [4.0]])
    np.testing.assert_allclose(check.gains / weight, [1.5**2, 0], atol=1e-6)
    assert check.discontent == ["a"]
    assert mpfl.check_equilibrium(duopoly(weight), [[3.0], [3.0]]).passed


def test_shared_constraints_are_checked_through_their_prices():
    game = duopoly(shared=LinearConstraint([1, 1], ub=4))
    assert mpfl.check_equilibrium(game, [[2.0], [2.0]], [3.0]).passed
    assert mpfl.check_equilibrium(game, mpfl.solve(game)).passed
    assert not mpfl.check_equilibrium(game, [[2.0], [2.0]], [1.0]).passed
    for x, prices, message in [(3.0, [0.0], "violated"), (1.0, [6.0], "does not bind"), (2.0, None, "one multiplier")]:
        with pytest.raises(mpfl.InputError, match=message):
            mpfl.check_equilibrium(game, [[x], [x]], prices)


@pytest.mark.parametrize(
    ("loss", "x", "constraint"),
    [
        (lambda x: x[0] ** 2 - 1e-3 * x[1] ** 2, [0.0, 0.0], mpfl.Box(-1, 1)),
        (lambda x: x[0] * x[1], [0.0, 0.0], None),
        (lambda x: x[0] ** 3, [0.0], None),
        (lambda x: -(x[0] ** 2), [0.0], mpfl.Box(0, 1)),
        (lambda x: -((x[0] - 0.4) ** 2), [0.0], mpfl.Box(0, 1)),
        (lambda x: x[0] ** 2 * (x[0] - 3) * (x[0] - 2), [0.0], mpfl.Box(-1, 4)),
        (lambda x: (x[0] - 5) ** 2, [5.0], mpfl.Box(0, 1)),
    ],
    ids=["saddle", "oblique saddle", "inflection", "maximum at a bound", "worse corner", "worse valley", "infeasible"],
)
def test_points_at_rest_that_are_no_best_response(loss, x, constraint):
    assert not alone(loss, x, constraint).passed


@pytest.mark.parametrize(
    ("loss", "x", "constraint"),
    [
        (lambda x: 1e9 + (x[0] - 1) ** 2, [1.0], None),
        (lambda x: (x[0] + x[1] - 1) ** 2, [0.3, 0.7], None),
        (lambda x: (x[0] ** 2 - 1) ** 2, [1.0], None),
        (lambda x: 0 * x[0], [2.0], None),
        (lambda x: x[0] ** 4, [0.0], None),
        (lambda x: x[0], [0.0], mpfl.Box(0, 1)),
    ],
    ids=["large constant", "flat valley", "equal valleys", "indifferent", "flat minimum", "linear at a bound"],
)
def test_awkward_best_responses_pass(loss, x, constraint):
    assert alone(loss, x, constraint).passed


@pytest.mark.parametrize(("effort", "gain"), [(-1e-13, 100), (1e-15, 50)])
def test_a_gain_beside_a_pole_is_seen(effort, gain):
    """A best response lies within 1e-6, or the slope points to zero. Yet the least real effort wins the prize."""
    player = mpfl.Player(lambda x, y, _: x[0] - 100 * x[0] / (x[0] + y[0]), np.ones(1), constraint=mpfl.Box(0))
    check = mpfl.check_equilibrium(mpfl.Game([player] * 2), [np.full(1, effort)] * 2)
    assert not check.content.any()
    assert (check.gains > 0.98 * gain).all()
    assert effort < 0 or (check.gains <= gain).all()  # against a negative effort, the formula has no bound


def test_a_distant_start_does_not_excuse_a_wrong_point():
    game = mpfl.Game([mpfl.Player(lambda own, *_: (own - 5) ** 2, 1e15)])
    assert [mpfl.check_equilibrium(game, [x]).passed for x in (0.0, 4.0, 5.0)] == [False, False, True]


def test_rounding_does_not_tempt_indifferent_players():
    """Each one's slope is what is left of two terms that cancel."""

    def loss(own, others, _, pull, push):
        return (pull * own[0]) * others[0] - push * own[0]

    rng = np.random.default_rng(0)
    x, pulls = rng.uniform(-1, 1, 2000), rng.uniform(1, 2, 2000)
    pushes = pulls * (x.sum() - x) * (1 + 1e-15 * rng.standard_normal(2000))
    players = [mpfl.Player(loss, np.zeros(1), None, {"pull": a, "push": b}) for a, b in zip(pulls, pushes, strict=True)]
    assert mpfl.check_equilibrium(mpfl.Game(players, mpfl.Sum()), list(x)).passed
