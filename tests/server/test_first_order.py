import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import LinearConstraint, NonlinearConstraint
from scipy.special import expit

import mpfl
from benchmarks import hard_games
from benchmarks.generated import generate
from benchmarks.known import quadratic_system, solve_system, spectrum_system
from mpfl.messages.message import Summed
from mpfl.server.first_order import anderson

METHOD = mpfl.Method(mpfl.ProximalResponse(), server=mpfl.Anderson())


def solve(game, **settings):
    return mpfl.solve(game, METHOD, throw=False, **settings)


def error(x, answer):
    return np.linalg.norm(np.hstack(x) - np.hstack(answer)) / np.linalg.norm(np.hstack(answer))


def solved(game, answer, **settings):
    result = solve(game, **settings)
    assert result.status == "converged"
    assert error(result.x, answer) < 1e-7
    return result


def scalar_game(*losses, x0=0.0, constraint=None, contribution=None, **settings):
    """A game of one number each, with losses written as f(own, other)."""

    def player(loss):
        def full(own, others, _):
            return loss(own[0], others.sum())

        return mpfl.Player(full, np.full(1, x0), constraint=constraint, contribution=contribution)

    return mpfl.Game(map(player, losses), **settings)


def firms(**settings):
    return scalar_game(*[lambda x, y, c=c: (c - 100 + x + y) * x for c in (10.0, 14.0, 22.0)], **settings)


@pytest.mark.parametrize(("name", "system"), [("quadratic", quadratic_system), ("spectrum", spectrum_system)])
def test_the_papers_games(name, system):
    game = getattr(mpfl.games, name)()
    assert solved(game, solve_system(game, system)).rounds < 70


@pytest.mark.parametrize("kind", ["potential", "rotating", "mixed", "aggregative"])
def test_generated_games(kind):
    generated = generate(2100, kind)
    result = solve(generated.game)
    assert result.converged
    assert generated.error(result) < 1e-6


@pytest.mark.parametrize(("weights", "units"), [((1e6, 1, 1e-6), 1), ((1, 1, 1), np.geomspace(1e-3, 1e3, 4))])
def test_units_matter_little(weights, units):
    def loss(own, others, sample, weight):
        own, others = own / units, (others.reshape(2, 4) / units).ravel()
        return weight * own @ (0.5 * sample["A"] @ own + sample["B"] @ others + sample["a"])

    game = mpfl.games.quadratic(players=3, dimension=4)
    pairs = zip(game.players, weights, strict=True)
    scaled = mpfl.Game(
        [dataclasses.replace(p, loss=loss, x0=p.x0 * units, params={"weight": 1.0 * w}) for p, w in pairs]
    )
    assert solved(scaled, np.array(solve_system(game, quadratic_system)) * units).rounds < 3 * solve(game).rounds


@pytest.mark.parametrize("offset", [1e14, 0.0])
def test_the_start_does_not_change_the_verdict(offset):
    game = mpfl.games.quadratic(players=3, dimension=4)
    answer = np.array(solve_system(game, quadratic_system))
    solved(game, answer, start=list(answer + offset))


@pytest.mark.parametrize("size", [1e-20, 1e12])
def test_accuracy_is_relative_to_the_answer(size):
    solved(scalar_game(*[lambda x, y: (x + y / 2 - size) ** 2] * 2), [size / 1.5] * 2)


def test_an_equilibrium_at_zero():
    result = solve(scalar_game(lambda x, y: x * y, lambda y, x: -x * y, x0=1.0))
    assert result.converged
    np.testing.assert_allclose(result.x, 0, atol=1e-11)


def test_a_start_beside_a_pole():
    solved(scalar_game(*[lambda x, y: x * (1 + y / 4) - 8 * jnp.log(x)] * 2, constraint=mpfl.Box(1e-9, 100)), [4, 4])


def test_running_on_stays_at_the_answer():
    game = mpfl.games.quadratic(players=3, dimension=4)
    result = solve(game, tol=None, max_rounds=200, reference=solve_system(game, quadratic_system))
    assert result.history["error"][40:].max() < 1e-20


@pytest.mark.parametrize(
    ("case", "solvable"),
    [
        (hard_games.both_dummies, True),
        (hard_games.contest, True),
        (lambda: hard_games.consensus(1e6), True),
        (hard_games.consensus, False),
        (lambda: hard_games.consensus(1e14), False),
        (hard_games.public_good, False),
        (hard_games.stepped_cost, False),
    ],
)
def test_an_ill_conditioned_game_is_right_or_not_converged(case, solvable):
    case = case()
    result = solve(case.game, max_rounds=100)
    assert case.error(np.hstack(result.x)) < 1e-6 if result.converged else not solvable
    assert result.status not in ("diverged", "infeasible")


def test_a_total_needs_only_sums(monkeypatch):
    asked, messages = [], mpfl.Anderson.messages
    monkeypatch.setattr(mpfl.Anderson, "messages", lambda *arguments: asked.append(messages(*arguments)) or asked[-1])
    game = firms(constraint=mpfl.Box(0, 50), observe=mpfl.Sum(), shared=LinearConstraint([1, 1, 1], ub=30))
    assert solved(game, np.array([46, 34, 10]) / 3).multipliers == pytest.approx([134 / 3])
    assert {type(message) for round in asked for message in round.values()} == {Summed}


def test_neighbors():
    case = hard_games.sensor_chain(20)
    assert case.error(np.hstack(solve(case.game).x)) < 1e-8


def test_nonlinear_contributions_under_a_cap_on_their_total():
    """With a price λ on Σx², x(1 + Σ others²/10 + 2λ) = 6, and the cap makes each x² equal to 4."""
    cap = mpfl.OnTotal(LinearConstraint([1], ub=12))
    losses = [lambda x, y: x**2 * (1 + y / 10) / 2 - 6 * x] * 3
    game = scalar_game(*losses, x0=1.0, contribution=jnp.square, observe=mpfl.Sum(), shared=cap)
    assert solved(game, [2, 2, 2]).multipliers == pytest.approx([0.6])


def test_a_nonlinear_shared_constraint():
    disc = NonlinearConstraint(lambda x: x @ x, -np.inf, 1)
    result = solved(scalar_game(lambda x, _: (x - 3) ** 2, lambda x, _: (x - 4) ** 2, shared=disc), [0.6, 0.8])
    assert result.multipliers == pytest.approx([4])


def test_linear_costs_under_a_shared_equality_give_the_merit_order():
    losses = [lambda x, _, cost=cost: cost * x for cost in (30.0, 10.0, 20.0)]
    game = scalar_game(*losses, constraint=mpfl.Box(0, 100), shared=LinearConstraint([1, 1, 1], 150, 150))
    assert solved(game, [0, 100, 50]).multipliers == pytest.approx([-20])


def test_the_safeguard_converges_without_acceleration(monkeypatch):
    monkeypatch.setattr(anderson.LeastSquares, "solve", lambda self, products, *_: np.full(products.shape[1], 50.0))
    rng = np.random.default_rng(1)
    rotation, answer = np.linalg.qr(rng.standard_normal((3, 3))).Q, rng.uniform(0.2, 0.8, (2, 3))

    def player(matrix, other):
        return mpfl.Player(lambda own, seen, _: own @ matrix @ (seen - other), np.zeros(3), constraint=mpfl.Box(0, 1))

    solved(mpfl.Game([player(rotation, answer[1]), player(-rotation.T, answer[0])]), answer)


def test_noisy_gradients_converge_to_what_they_allow():
    @jax.custom_jvp
    def rough(x):
        return 0.0 * x

    rough.defjvp(lambda x, change: (rough(*x), 1e-9 * jnp.sin(1e15 * x[0]) * change[0]))
    game = scalar_game(*[lambda x, y, c=c: (c - 100 + x + y) * x + rough(x) for c in (10.0, 14.0, 22.0)])
    assert solved(game, [26.5, 22.5, 14.5]).rounds < 200


def test_a_large_table_takes_one_pass_a_round():
    rng, samples = np.random.default_rng(0), 400_000
    features = rng.standard_normal((2, samples, 3))
    labels = (rng.random((2, samples)) < expit(features @ [1.0, -2.0, 0.5] + [[0.0], [1.0]] * features[..., 0])) * 1.0

    def loss(own, others, sample):
        score = sample[0] @ own
        return jnp.logaddexp(0, score) - sample[1] * score + 0.05 * ((own - others) ** 2).sum()

    result = solve(mpfl.Game([mpfl.Player(loss, np.zeros(3), table) for table in zip(features, labels, strict=True)]))
    for own, other, rows, label in zip(result.x, result.x[::-1], features, labels, strict=True):
        assert np.abs(rows.T @ (expit(rows @ own) - label) / samples + 0.1 * (own - other)).max() < 1e-9
    assert result.oracle_calls < 1.5 * 2 * samples * result.rounds


def test_a_sampler_is_not_solved_beyond_its_noise():
    def loss(own, others, sample):
        return (own[0] + 0.5 * others[0] - sample) ** 2

    game = mpfl.Game([mpfl.Player(loss, np.zeros(1), lambda key: 3 + jax.random.normal(key))] * 2)
    assert solve(game).status == "sampling_noise"
    result = solve(game, tol=2e-2)
    assert result.converged
    np.testing.assert_allclose(result.x, 2, rtol=2e-2)


@pytest.mark.parametrize("compressor", [mpfl.Uncompressed(), mpfl.Quantize(16)])
def test_the_papers_steps_are_accelerated(compressor):
    game = mpfl.games.spectrum()
    plain = mpfl.c_pearl_sgd(1e-3, 20, compressor=compressor)
    result = mpfl.solve(game, mpfl.accelerated(plain))
    assert error(result.x, solve_system(game, spectrum_system)) < 1e-7
    assert result.rounds < mpfl.solve(game, plain).rounds / 10


def test_responses_can_be_relayed():
    game = mpfl.games.spectrum()
    method, answer = mpfl.Method(mpfl.ProximalResponse(), mpfl.Quantize(8)), solve_system(game, spectrum_system)
    assert mpfl.solve(game, method, tol=None, max_rounds=300, reference=answer).history["error"][-1] < 1e-2


def test_a_resumed_run_is_the_same_run(tmp_path):
    game = firms(constraint=mpfl.Box(0, 50), observe=mpfl.Sum(), shared=LinearConstraint([1, 1, 1], ub=30))
    whole = solve(game)
    assert solve(game, max_rounds=6, checkpoint=tmp_path).status == "budget_spent"
    resumed = solve(game, checkpoint=tmp_path)
    np.testing.assert_array_equal(resumed.x, whole.x)
    np.testing.assert_array_equal(resumed.history["residual"], whole.history["residual"])


class TestFailures:
    def test_an_unbounded_loss(self):
        result = solve(scalar_game(lambda x, y: x + y, lambda y, x: y**2, x0=1.0))
        assert (result.status, "'player-0'" in result.message) == ("diverged", True)

    def test_an_endless_chase(self):
        result = solve(scalar_game(lambda x, y: (x - y) ** 2, lambda y, x: (y - x - 1) ** 2), max_rounds=400)
        assert result.status == "budget_spent"

    @pytest.mark.parametrize(
        ("constraint", "shared"),
        [
            (mpfl.Box(1, 2), LinearConstraint([1, 1], 4.001, 4.001)),
            (None, LinearConstraint([[1, 1], [1, 1]], [2, -np.inf], [np.inf, 1])),
        ],
    )
    def test_infeasible_shared_constraints(self, constraint, shared):
        result = solve(scalar_game(*[lambda x, y: (x - 1) ** 2] * 2, constraint=constraint, shared=shared))
        assert (result.status, "shared constraints are infeasible" in result.message) == ("infeasible", True)

    def test_a_loss_that_is_undefined_at_the_start(self):
        result = solve(scalar_game(lambda x, y: x**2, lambda y, x: y - jnp.log(y), x0=-1.0))
        assert "player 'player-1' or its gradient is not finite" in result.message


def test_auto_turns_to_it_without_second_derivatives_and_says_so():
    @jax.custom_vjp
    def square(x):
        return x**2

    def backward(x, weight):
        return (weight * jax.pure_callback(lambda x: 2 * x, x, x, vmap_method="sequential"),)

    square.defvjp(lambda x: (x**2, x), backward)
    losses = [lambda x, y, c=c: (c - 100 + y) * x + square(x) for c in (10.0, 14.0, 22.0)]
    ramp = LinearConstraint([[2.0]], ub=48)
    result = mpfl.solve(scalar_game(*losses, constraint=[mpfl.Box(0), ramp]))
    assert error(result.x, [24, 70 / 3, 46 / 3]) < 1e-7
    assert (result.settings["strategy"], "first-order" in result.message) == ("first-order", True)
    assert mpfl.solve(firms()).settings["strategy"] == "newton"
