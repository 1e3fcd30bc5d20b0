import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.linalg import block_diag
from scipy.optimize import LinearConstraint, fsolve, linprog
from scipy.special import expit, softmax

import mpfl
from benchmarks.generated import KINDS, generate
from benchmarks.known import published_games, quadratic_system, solve_system, spectrum_system


def relative_error(x, answer):
    return np.linalg.norm(np.concatenate(x) - np.hstack(answer)) / np.linalg.norm(np.hstack(answer))


def scalar_game(*losses, x0=0.0, constraint=None, **settings):
    """A game of one number each, with losses written as f(own, other)."""

    def player(loss):
        return mpfl.Player(lambda own, others, _: loss(own[0], others.sum()), np.full(1, x0), constraint=constraint)

    return mpfl.Game(map(player, losses), **settings)


def failure(game, **settings):
    with pytest.raises(mpfl.NotConverged) as caught:
        mpfl.solve(game, **settings)
    assert np.isfinite(np.hstack(caught.value.result.x)).all()
    return caught.value.result


@pytest.mark.parametrize(
    ("make", "system", "most_rounds"),
    [
        (lambda: mpfl.games.quadratic(), quadratic_system, 5),
        (lambda: mpfl.games.spectrum(), spectrum_system, 5),
        (lambda: mpfl.games.quadratic(players=12, dimension=20, samples=10, coupling=2.0), quadratic_system, 5),
    ],
)
def test_the_papers_games(make, system, most_rounds):
    game = make()
    result = mpfl.solve(game)
    assert relative_error(result.x, solve_system(game, system)) < 1e-7
    assert result.rounds <= most_rounds
    assert result.history["bits"][-1] == result.bits_up + result.bits_down
    assert (np.diff(result.history["bits"]) > 0).all()


def test_published_games_with_their_multipliers():
    for game, answer, multipliers in published_games().values():
        result = mpfl.solve(game)
        np.testing.assert_allclose(np.concatenate(result.x), answer, rtol=1e-6)
        np.testing.assert_allclose(result.multipliers, multipliers, rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize("seed", range(2000, 2015))
def test_generated_games(seed):
    generated = generate(seed, KINDS[seed % 5])
    result = mpfl.solve(generated.game)
    assert generated.error(result) < 1e-6
    np.testing.assert_allclose(result.multipliers, generated.multipliers, atol=1e-5)


def weighted(own, others, sample, weight):
    return weight * own @ (0.5 * sample["A"] @ own + sample["B"] @ others + sample["a"])


@pytest.mark.parametrize("method", [None, mpfl.accelerated(mpfl.pearl_sgd(0.1, 5))], ids=["auto", "accelerated"])
@pytest.mark.parametrize("start", ["far", "at the answer", "near the answer"])
def test_the_start_does_not_change_the_verdict(start, method):
    game = mpfl.games.quadratic(players=3, dimension=4)
    answer = np.array(solve_system(game, quadratic_system))
    x0 = {"far": answer + 1e14, "at the answer": answer, "near the answer": answer * (1 + 1e-5)}[start]
    assert relative_error(mpfl.solve(game, method, start=list(x0)).x, answer) < 1e-7


@pytest.mark.parametrize("weights", [(1e6, 1, 1), (1, 1e-6, 1), (1e-6, 1e6, 1), (1e-6, 1e-6, 1e-6)])
def test_the_units_of_a_loss_do_not_matter(weights):
    game = mpfl.games.quadratic(players=3, dimension=4)
    pairs = zip(game.players, weights, strict=True)
    scaled = mpfl.Game([dataclasses.replace(p, loss=weighted, params={"weight": float(w)}) for p, w in pairs])
    result = mpfl.solve(scaled)
    assert relative_error(result.x, solve_system(game, quadratic_system)) < 1e-7
    assert abs(result.rounds - mpfl.solve(game).rounds) <= 3


def test_running_on_stays_at_the_answer():
    game = mpfl.games.quadratic()
    result = mpfl.solve(game, tol=None, max_rounds=60, reference=solve_system(game, quadratic_system))
    assert result.rounds == 60
    assert result.history["error"][5:].max() < 1e-16


@pytest.mark.parametrize("x0", [0.0, 1.0])
def test_an_equilibrium_at_zero(x0):
    result = mpfl.solve(scalar_game(lambda x, y: x * y, lambda y, x: -x * y, x0=x0))
    np.testing.assert_allclose(result.x, 0, atol=1e-11)


@pytest.mark.parametrize("size", [1e-20, 1e12])
def test_accuracy_is_relative_to_the_answer(size):
    result = mpfl.solve(scalar_game(*[lambda x, y: (x + y / 2 - size) ** 2] * 2))
    np.testing.assert_allclose(result.x, size / 1.5, rtol=1e-7)


@pytest.mark.parametrize("tol", [1e-8, None])
def test_one_of_many_equilibria_and_multipliers(tol):
    twice = LinearConstraint([[1, 1, 1], [2, 2, 2]], ub=[1, 2])
    game = scalar_game(*[lambda x, y: (x + y - 3) ** 2] * 3, constraint=mpfl.Box(-5, 5), shared=twice)
    result = mpfl.solve(game, tol=tol, max_rounds=300, start=[[0.3], [-1.0], [2.0]])
    assert np.sum(result.x) == pytest.approx(1)
    assert result.multipliers @ [1, 2] == pytest.approx(4)


def test_a_small_player_beside_a_large_one_gets_its_own_digits():
    losses = lambda x, y: (x - 1e8) ** 2, lambda x, y: jnp.exp(x) - 1e-8 * y * x - x
    assert mpfl.solve(scalar_game(*losses)).x[1][0] == pytest.approx(np.log(2), rel=1e-6)


@pytest.mark.parametrize("coefficient", [1e3, 1e6, 1e7])
def test_a_shared_row_with_a_huge_coefficient_on_a_zero(coefficient):
    losses = [lambda x, y, cost=cost: (cost - 100 + x + y) * x for cost in (10.0, 14.0, 22.0)]
    game = scalar_game(*losses, constraint=mpfl.Box(0, 50), shared=LinearConstraint([coefficient, 1, 1], ub=30))
    result = mpfl.solve(game)
    np.testing.assert_allclose([*np.concatenate(result.x), *result.multipliers], [0, 19, 11, 37], atol=2e-5)


def test_a_start_beside_a_pole_is_not_divergence():
    game = scalar_game(*[lambda x, y: x * (1 + y / 4) - 8 * jnp.log(x)] * 2, constraint=mpfl.Box(1e-9, 100))
    np.testing.assert_allclose(mpfl.solve(game).x, 4, rtol=1e-6)


def test_a_matrix_game_matches_linear_programming():
    payoff = np.random.default_rng(3).standard_normal((6, 8))
    players = [
        mpfl.Player(lambda own, other, _, a: own @ a @ other, np.zeros(len(a)), None, {"a": a}, mpfl.Simplex())
        for a in (payoff, -payoff.T)
    ]
    minimax = linprog(
        np.eye(7)[6], np.c_[payoff.T, -np.ones(8)], np.zeros(8), [[1] * 6 + [0]], [1], [(0, 1)] * 6 + [(None, None)]
    )
    np.testing.assert_allclose(mpfl.solve(mpfl.Game(players)).x[0], minimax.x[:6], atol=1e-6)


def test_linear_costs_under_a_shared_equality_give_the_merit_order():
    losses = [lambda x, _, cost=cost: cost * x for cost in (30.0, 10.0, 20.0)]
    result = mpfl.solve(scalar_game(*losses, constraint=mpfl.Box(0, 100), shared=LinearConstraint([1, 1, 1], 150, 150)))
    np.testing.assert_allclose(np.concatenate(result.x), [0, 100, 50], atol=1e-5)
    assert result.multipliers == pytest.approx([-20])


@pytest.mark.parametrize("markup", [0.0, 0.5, 3.0])
def test_logit_price_competition(markup):
    rng = np.random.default_rng(1)
    quality, cost, sensitivity = rng.normal(2, 1, 5), rng.uniform(1, 2, 5), rng.uniform(1, 3, 40)

    def loss(own, others, alpha, own_quality, other_qualities, cost):
        utilities = jnp.concatenate([own_quality - alpha * own, other_qualities - alpha * others, jnp.zeros(1)])
        return -(own[0] - cost) * jax.nn.softmax(utilities)[0]

    def conditions(prices):
        shares = softmax(np.c_[quality - sensitivity[:, None] * prices, np.zeros(40)], axis=1)[:, :5]
        return prices - cost - shares.mean(0) / (sensitivity[:, None] * shares * (1 - shares)).mean(0)

    params = [{"own_quality": quality[i], "other_qualities": np.delete(quality, i), "cost": cost[i]} for i in range(5)]
    game = mpfl.Game([mpfl.Player(loss, cost[i : i + 1] + markup, sensitivity, params[i]) for i in range(5)])
    assert relative_error(mpfl.solve(game).x, fsolve(conditions, cost + 1, xtol=1e-13)) < 1e-7


@pytest.mark.parametrize("start", [lambda p: 0 * p, lambda p: 2 * p, lambda p: 0 * p + 10], ids=["0", "double", "10"])
def test_firms_with_cheap_and_dear_products_from_prices_far_off(start):
    """Costs are backed out of chosen prices and shares. At these starts, demand is off by up to e^30."""
    rng, sensitivity = np.random.default_rng(0), 0.5
    prices, shares = np.geomspace(4, 60, 24).reshape(8, 3).T, rng.uniform(0.001, 0.02, (3, 8))
    utility = np.log(shares / (1 - shares.sum())) + sensitivity * prices
    cost = prices - 1 / (sensitivity * (1 - shares.sum(1, keepdims=True)))

    def loss(own, others, _, cost, utility, rivals):
        appeal = jnp.exp(utility - sensitivity * own)
        return -(own - cost) @ appeal / (1 + appeal.sum() + jnp.exp(rivals - sensitivity * others).sum())

    params = [{"cost": cost[i], "utility": utility[i], "rivals": np.delete(utility, i, 0).ravel()} for i in range(3)]
    result = mpfl.solve(mpfl.Game(mpfl.Player(loss, start(prices[i]), None, params[i], mpfl.Box(0)) for i in range(3)))
    assert relative_error(result.x, prices) < 1e-7
    assert result.rounds < 30


@pytest.mark.parametrize(("players", "x0"), [(2, 1e-3), (10, 1e-2), (10, 1e3)])
def test_a_contest_is_not_drawn_into_its_pole_at_zero(players, x0):
    game = scalar_game(*[lambda x, y: x - 100 * x / (x + y)] * players, x0=x0, constraint=mpfl.Box(0))
    assert relative_error(mpfl.solve(game).x, np.full(players, 100 * (players - 1) / players**2)) < 1e-7


def test_routing_with_a_road_that_nobody_takes():
    """The empty road's curvature is rounding noise, some 1e-30 of the others'."""
    times = np.array([1.0, 1.2, 1.4, 9.0])

    def loss(own, others, _):
        return own @ (times * (1 + 0.15 * (own + others) ** 4))

    def conditions(flows):
        marginal = times[:3] * (1 + 0.15 * (4 * flows) ** 4 + 0.6 * flows * (4 * flows) ** 3)
        return [*np.diff(marginal), flows.sum() - 1]

    game = mpfl.Game([mpfl.Player(loss, np.full(4, 0.25), constraint=mpfl.Simplex())] * 4, mpfl.Sum())
    flows = np.append(fsolve(conditions, np.full(3, 1 / 3), xtol=1e-13), 0)
    assert relative_error(mpfl.solve(game).x, [flows] * 4) < 1e-7
    assert mpfl.check_equilibrium(game, [flows + np.array([0, 0, 0, 1e-12])] * 4).passed
    assert not mpfl.check_equilibrium(game, [flows + np.array([1e-4, -1e-4, 0, 1e-12])] * 4).passed


@pytest.mark.parametrize(("players", "x0"), [(20, 1e-3), (50, 1e-6)])
def test_a_slack_cap_charges_nothing_in_a_fishery(players, x0):
    loss, cap = (lambda x, y: -jnp.log(x) - 0.9 * jnp.log(10 - x - y)), LinearConstraint(np.ones(players), ub=10)
    game = scalar_game(*[loss] * players, x0=x0, constraint=mpfl.Box(1e-9, 10), observe=mpfl.Sum(), shared=cap)
    result = mpfl.solve(game)
    assert relative_error(result.x, np.full(players, 10 / (players + 0.9))) < 1e-7
    assert result.multipliers == [0]


@pytest.mark.parametrize("x0", [0.0, 1.0, 100.0])
def test_proportional_fairness_on_one_link(x0):
    losses = [lambda x, y: -jnp.log(x), lambda x, y: -4 * jnp.log(x)]
    result = mpfl.solve(scalar_game(*losses, x0=x0, constraint=mpfl.Box(1e-9), shared=LinearConstraint([1, 1], ub=10)))
    np.testing.assert_allclose([*np.hstack(result.x), *result.multipliers], [2, 8, 0.5], rtol=1e-6)


@pytest.mark.parametrize(("pull", "solvable"), [(1.0, True), (1e2, True), (1e4, False), (1e6, False)])
def test_a_regression_on_the_calendar_year_is_right_or_not_converged(pull, solvable):
    """A strong pull leaves a direction of common movement that is up to 1e11 times flatter than the rest."""
    rng = np.random.default_rng(0)
    features = np.dstack([np.ones((3, 60)), rng.uniform(2000, 2020, (3, 60)), rng.standard_normal((3, 60, 2))])
    labels = features @ [1, 1e-3, 1, 1] + rng.standard_normal((3, 60))

    def loss(own, others, sample):
        return (sample[0] @ own - sample[1]) ** 2 + pull * ((own - others) ** 2).sum()

    players = [mpfl.Player(loss, np.zeros(4), table) for table in zip(features, labels, strict=True)]
    result = mpfl.solve(mpfl.Game(players, mpfl.Mean()), throw=False, max_rounds=600)
    rows = np.r_[block_diag(*features), np.sqrt(90 * pull) * np.kron(np.eye(3) - 1 / 3, np.eye(4))]
    answer = np.linalg.lstsq(rows, np.r_[labels.ravel(), np.zeros(12)], rcond=0)[0]
    assert relative_error(result.x, answer) < 1e-6 if result.converged else not solvable
    assert result.status != "diverged"


@pytest.mark.parametrize("kind", [np.int16, np.uint8])
def test_narrow_whole_numbers_in_data_do_not_wrap(kind):
    player = mpfl.Player(lambda own, _, row: (own - row[0] ** 2 - (row[1] - row[0])) ** 2, 0.0, kind([[200, 100]]))
    assert mpfl.solve(mpfl.Game([player])).x[0] == pytest.approx(39_900, rel=1e-8)


def test_large_tables():
    rng, samples = np.random.default_rng(0), 50_000
    features = rng.standard_normal((2, samples, 3))
    labels = (rng.random((2, samples)) < expit(features @ [1.0, -2.0, 0.5] + [[0.0], [1.0]] * features[..., 0])) * 1.0

    def loss(own, others, sample):
        score = sample[0] @ own
        return jnp.logaddexp(0, score) - sample[1] * score + 0.05 * ((own - others) ** 2).sum()

    result = mpfl.solve(
        mpfl.Game([mpfl.Player(loss, np.zeros(3), table) for table in zip(features, labels, strict=True)])
    )
    for own, other, rows, label in zip(result.x, result.x[::-1], features, labels, strict=True):
        assert np.abs(rows.T @ (expit(rows @ own) - label) / samples + 0.1 * (own - other)).max() < 1e-8
    assert result.rounds < 10


def test_a_sampler_is_not_solved_beyond_its_noise():
    def loss(own, others, sample):
        return (own[0] + 0.5 * others[0] - sample) ** 2

    game = mpfl.Game([mpfl.Player(loss, np.zeros(1), lambda key: 3 + jax.random.normal(key))] * 2)
    result = failure(game)
    assert (result.status, "larger tol" in result.message) == ("sampling_noise", True)
    np.testing.assert_allclose(result.x, 2, rtol=1e-2)
    np.testing.assert_allclose(mpfl.solve(game, tol=2e-2).x, 2, rtol=2e-2)


def test_the_parts_combine_with_the_papers_methods():
    game = mpfl.games.spectrum()
    answer, plain = solve_system(game, spectrum_system), mpfl.pearl_sgd(1e-3, 20)
    accelerated = mpfl.solve(game, mpfl.accelerated(plain))
    relayed = mpfl.solve(
        game, mpfl.Method(mpfl.ProximalResponse(), mpfl.Quantize(8)), tol=None, max_rounds=300, reference=answer
    )
    assert relative_error(accelerated.x, answer) < 1e-7
    assert accelerated.rounds < mpfl.solve(game, plain).rounds / 20
    assert relayed.history["error"][-1] < 1e-2


class TestFailures:
    def test_an_unbounded_loss(self):
        result = failure(scalar_game(lambda x, y: (x - 1) ** 2, lambda y, x: -y))
        assert (result.status, "'player-1' grows without bound" in result.message) == ("diverged", True)

    @pytest.mark.parametrize("loss", [lambda x, y: jnp.exp(-x), lambda x, y: -jnp.log(x), lambda x, y: -1 / x])
    def test_a_loss_whose_infimum_is_not_attained(self, loss):
        result = failure(scalar_game(loss, lambda y, x: (y - 1) ** 2, x0=1.0, constraint=mpfl.Box(0.0)))
        assert "'player-0'" in result.message

    def test_a_concave_loss(self):
        result = failure(scalar_game(lambda x, y: -(x**2) + x * y, lambda y, x: y**2, x0=1.0))
        assert (result.status, result.check.discontent) == ("not_best_response", ["player-0"])
        assert "unbounded below" in result.message

    @pytest.mark.parametrize("x0", [0.0, 1e6])
    def test_an_endless_chase(self, x0):
        result = failure(scalar_game(lambda x, y: (x - y) ** 2, lambda y, x: (y - x - 1) ** 2, x0=x0))
        assert (result.status, "no equilibrium" in result.message) == ("diverged", True)

    def test_hide_and_seek_has_no_pure_equilibrium(self):
        game = scalar_game(lambda x, y: (x - y) ** 2, lambda y, x: -((y - x) ** 2), x0=0.3, constraint=mpfl.Box(0, 1))
        assert failure(game).status in ("stalled", "not_best_response")

    @pytest.mark.parametrize(
        ("constraint", "shared"),
        [
            (mpfl.Box(1, 2), LinearConstraint([1, 1], ub=1)),
            (mpfl.Box(1, 2), LinearConstraint([1, 1], 4.001, 4.001)),
            (None, LinearConstraint([[1, 1], [1, 1]], [2, -np.inf], [np.inf, 1])),
        ],
    )
    def test_infeasible_shared_constraints(self, constraint, shared):
        result = failure(scalar_game(*[lambda x, y: (x - 1) ** 2] * 2, constraint=constraint, shared=shared))
        assert (result.status, "shared constraints are infeasible" in result.message) == ("infeasible", True)

    @pytest.mark.parametrize(
        ("loss", "best"),
        [(lambda y, x: jnp.cos(y), np.pi), (lambda y, x: -(y**4), 4), (lambda y, x: 1e-6 * (y**2 - 1) ** 2, 1)],
    )
    def test_a_start_at_a_maximum(self, loss, best):
        """The paper's methods stay there and say so. The default goes on from the better strategy."""
        game = scalar_game(lambda x, y: (x - 1) ** 2, loss, constraint=mpfl.Box(-4, 4))
        result = failure(game, method=mpfl.pearl_sgd(0.1, 2))
        assert (result.status, result.check.discontent) == ("not_best_response", ["player-1"])
        assert "not a best response for player 'player-1'" in result.message
        assert abs(result.check.deviations[1]) == pytest.approx(best, rel=1e-2)
        result = mpfl.solve(game)
        np.testing.assert_allclose(np.abs(result.x).ravel(), [1, best], rtol=1e-7)
        assert result.check.searched.tolist() == [False, True]

    def test_a_large_player_does_not_hide_a_small_ones_maximum(self):
        large = mpfl.Player(lambda own, *_: (own - 1e6) ** 2, 0.0)
        small = mpfl.Player(lambda own, *_: -((own - 0.5) ** 2), 0.5, constraint=mpfl.Box(0, 1), name="small")
        game = mpfl.Game([large, small])
        assert mpfl.check_equilibrium(game, [1e6, 0.5]).discontent == ["small"]
        assert mpfl.solve(game).x[1] in (0, 1)

    def test_a_loss_that_is_undefined_at_the_start(self):
        result = failure(scalar_game(lambda x, y: x**2, lambda y, x: y - jnp.log(y), x0=-1.0))
        assert "player 'player-1' or its gradient is not finite" in result.message
