import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import mpfl
from benchmarks.known import quadratic_system, solve_system
from mpfl import randomness
from mpfl.cli.names import parse_method

EXACT = mpfl.Uncompressed("float64")


@pytest.fixture(scope="module")
def game():
    return mpfl.games.quadratic(players=3, dimension=4, samples=20, coupling=0.3)


@pytest.fixture(scope="module")
def answer(game):
    return solve_system(game, quadratic_system)


def run(game, method, rounds, **settings):
    return mpfl.solve(game, method, tol=None, max_rounds=rounds, **settings)


def algorithm_1(game, step_size, steps, rounds, *, batch_size=None, svrg=False, proximal=0.0, send=np.float32):
    """The paper's Algorithm 1 in plain NumPy. Only the drawn rows are taken from the library."""
    x = [player.x0.copy() for player in game.players]
    for round in range(rounds):
        increments = []
        for i, player in enumerate(game.players):
            others, y = np.concatenate(x[:i] + x[i + 1 :]), x[i].copy()

            def gradient(point, rows, data=player.data, others=others):
                return (data["A"][rows] @ point + data["B"][rows] @ others + data["a"][rows]).mean(0)

            stream = randomness.derive(0, randomness.Purpose.BATCHES, np.array([i]), round)
            batches = randomness.integers(stream, (steps, batch_size), 20)[0] if batch_size else [slice(None)] * steps
            for step, rows in enumerate(batches):
                estimate = gradient(y, rows) + svrg * (gradient(x[i], slice(None)) - gradient(x[i], rows))
                y = y - step_size(round * steps + step) * (estimate + proximal * (y - x[i]))
            increments.append(send(y - x[i]))
        x = [own + increment for own, increment in zip(x, increments, strict=True)]
    return x


@pytest.mark.parametrize("batch_size", [None, 1, 6, 30])
@pytest.mark.parametrize("recipe", [mpfl.pearl_sgd, mpfl.pearl_svrg])
def test_iterates_equal_plain_numpy(game, recipe, batch_size):
    expected = algorithm_1(game, lambda k: 0.05, 5, 30, batch_size=batch_size, svrg=recipe is mpfl.pearl_svrg)
    np.testing.assert_allclose(run(game, recipe(0.05, 5, batch_size), 30).x, expected, rtol=1e-12)


@pytest.mark.parametrize("svrg", [False, True])
def test_losses_without_shortcuts_take_the_same_steps(game, svrg):
    def disguised(own, others, sample):
        # Neither affine in the sample nor quadratic to the eye, but the same function.
        return jnp.log(jnp.exp(game.players[0].loss(own, others, sample)))

    twin = mpfl.Game([mpfl.Player(disguised, player.x0, player.data) for player in game.players])
    method = (mpfl.pearl_svrg if svrg else mpfl.pearl_sgd)(0.05, 5, 6)
    np.testing.assert_allclose(run(twin, method, 30).x, run(game, method, 30).x, rtol=1e-9)


def test_schedule_follows_the_global_step(game):
    expected = algorithm_1(game, lambda k: 0.1 + (0.01 - 0.1) * min(k, 40) / 40, 3, 20)
    result = run(game, mpfl.pearl_sgd(optax.linear_schedule(0.1, 0.01, 40), 3), 20)
    np.testing.assert_allclose(result.x, expected, rtol=1e-6)


def test_pearl_prox(game):
    expected = algorithm_1(game, lambda k: 0.05, 5, 20, proximal=2.0)
    np.testing.assert_allclose(run(game, mpfl.pearl_prox(0.05, 5, proximal=2.0), 20).x, expected, rtol=1e-12)


def test_proposition_2_1_sharing_increments_or_strategies_is_the_same(game):
    for compressor, accuracy in [(EXACT, 1e-13), (mpfl.Uncompressed(), 1e-5)]:
        increments = run(game, mpfl.c_pearl_sgd(0.05, 5, 6, compressor), 50)
        strategies = run(game, mpfl.strategy_pearl_sgd(0.05, 5, 6, compressor), 50)
        np.testing.assert_allclose(strategies.x, increments.x, atol=accuracy * 10, rtol=accuracy)


def test_svrg_is_exact_where_sgd_stalls():
    game = mpfl.games.quadratic()
    answer, compressor = solve_system(game, quadratic_system), mpfl.RandK(5)

    def errors(method):
        return run(game, method, 80_000, reference=answer).history["error"]

    assert errors(mpfl.pearl_svrg(1e-3, 20, 10))[-1] < 1e-20
    assert errors(mpfl.c_pearl_svrg(5e-4, 20, 10, compressor))[-1] < 1e-20
    for method in (mpfl.pearl_sgd(1e-3, 20, 10), mpfl.c_pearl_sgd(5e-4, 20, 10, compressor)):
        error = errors(method)
        assert 1e-6 < error[-20_000:].mean() < 1e-1
        assert error[-20_000:].mean() > error[-40_000:-20_000].mean() / 3


def test_naive_compression_fails_where_increments_converge(game, answer):
    settings = (0.02, 5, None, mpfl.RandK(2))
    assert run(game, mpfl.c_pearl_sgd(*settings), 8000, reference=answer).history["error"][-1] < 1e-16
    assert run(game, mpfl.naive_pearl_sgd(*settings), 8000, reference=answer, throw=False).history["error"][-1] > 0.1


@pytest.mark.parametrize(
    "compressor",
    [mpfl.TopK(1), mpfl.Quantize(3), mpfl.Natural(), [mpfl.RandK(1), mpfl.TopK(2), mpfl.RandK(1)]],
    ids=repr,
)
def test_compressed_svrg_converges(game, answer, compressor):
    result = mpfl.solve(game, mpfl.c_pearl_svrg(0.02, 5, 6, compressor))
    np.testing.assert_allclose(result.x, answer, atol=1e-6)


@pytest.mark.parametrize("compressor", [mpfl.RandK(1), mpfl.RandK(2), mpfl.TopK(1)], ids=repr)
def test_sparsifiers_converge_with_active_bounds(compressor):
    target = np.array([-5.0, 0.3, 7.0, 9.0])
    players = [
        mpfl.Player(lambda own, others, _: ((own - target) ** 2).sum(), np.full(4, 0.5), constraint=mpfl.Box(0, 1))
    ]
    result = mpfl.solve(mpfl.Game(players), mpfl.c_pearl_sgd(0.2, 10, None, compressor))
    np.testing.assert_allclose(result.x[0], [0, 0.3, 1, 1], atol=1e-7)


def test_bits_and_oracle_calls_follow_the_definitions(game):
    by_name = {"player-0": mpfl.RandK(1), "player-1": mpfl.Quantize(4), "player-2": mpfl.Uncompressed()}
    result = run(game, mpfl.c_pearl_svrg(0.01, 5, 6, by_name), 10)
    per_round = 32 + (32 + 16) + 128
    assert (result.bits_up, result.bits_down) == (10 * per_round, 10 * 2 * per_round)
    assert result.oracle_calls == 10 * 3 * (20 + 2 * 5 * 6)
    assert result.history["bits"].tolist() == [3 * per_round * round for round in range(11)]
    assert run(game, mpfl.pearl_sgd(0.01, 5), 10).oracle_calls == 10 * 3 * 5 * 20


def test_a_users_compressor(game, answer):
    class HalfPrecision(mpfl.Compressor):
        def encode(self, vector, key):
            scale = jnp.abs(vector).max().astype(jnp.float32) + 1e-30
            return {"scale": scale, "values": (vector / scale).astype(jnp.float16)}

        def decode(self, message, key, dimension):
            return message["scale"] * message["values"]

        def omega(self, dimension):
            return None

    result = mpfl.solve(game, mpfl.c_pearl_svrg(0.02, 5, 6, HalfPrecision()))
    np.testing.assert_allclose(result.x, answer, atol=1e-6)
    assert result.bits_up == result.rounds * 3 * (32 + 4 * 16)


def test_a_users_estimator(game, answer):
    class Sarah(mpfl.Estimator):
        def start(self, objective, anchor):
            return anchor, objective.gradient(anchor)

        def estimate(self, objective, y, batch, memory):
            previous, estimate = memory
            estimate = estimate + objective.batch_difference(y, previous, batch)
            return estimate, (y, estimate)

    result = mpfl.solve(game, mpfl.Method(mpfl.GradientSteps(Sarah(), 0.02, 5, 6)))
    np.testing.assert_allclose(result.x, answer, atol=1e-6)


def test_sgd_on_a_sampler_approaches_the_mean():
    player = mpfl.Player(
        lambda own, _, sample: (own[0] - sample) ** 2, np.zeros(1), lambda key: 3 + jax.random.normal(key)
    )
    result = run(mpfl.Game([player]), mpfl.pearl_sgd(lambda k: 0.5 / (k + 1), 10, 16), 500)
    assert result.x[0][0] == pytest.approx(3, abs=0.02)
    with pytest.raises(mpfl.InputError, match=r"player-0.*sampler"):
        run(mpfl.Game([player]), mpfl.pearl_svrg(0.1, 10, 16), 1)


def test_methods_by_name():
    method = parse_method("C-PEARL-SVRG", step_size=0.1, local_steps=3, batch_size=None, compressor="randk:2")
    assert (method.name, method.compressor) == ("c-pearl-svrg", mpfl.RandK(2))
    for name, settings, message in [
        ("pearl", {}, "unknown method"),
        ("auto", {"step_size": 0.1}, "takes no --step-size"),
        ("pearl-sgd", {"step_size": 0.1}, "needs --local-steps"),
        ("c-pearl-sgd", {"step_size": 0.1, "local_steps": 1}, "needs a compressor"),
        ("c-pearl-sgd", {"compressor": "randk"}, "unknown compressor"),
        ("pearl-sgd", {"step_size": -1.0, "local_steps": 1}, "positive"),
    ]:
        with pytest.raises(mpfl.InputError, match=message):
            parse_method(name, **settings)
