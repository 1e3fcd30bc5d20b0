import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from scipy.optimize import LinearConstraint

import mpfl
from mpfl.oracles.jax.derivatives import is_poolable, is_quadratic
from mpfl.oracles.jax.stacking import build_groups

WEIGHTS = np.array([[9.0, 0.5, 0.0], [0.2, 0.0, -0.3], [0.0, 0.4, 0.0]])
BOTH_METHODS = pytest.mark.parametrize("method", [None, mpfl.pearl_sgd(0.1, 3)], ids=["auto", "pearl"])


def follower(own, others, sample, target):
    return 0.5 * ((own + 0.3 * others - target) ** 2).sum()


def groups_of(*players):
    game = mpfl.Game(players)
    return build_groups(game.roster, range(len(players)), game.players)[0]


@BOTH_METHODS
@pytest.mark.parametrize(
    ("observe", "weights"),
    [
        (mpfl.Sum(), np.ones((3, 3))),
        (mpfl.Mean(), np.ones((3, 3)) / 2),
        (mpfl.Neighbors(WEIGHTS), WEIGHTS),
        (mpfl.Neighbors(scipy.sparse.csr_matrix(WEIGHTS)), WEIGHTS),
    ],
)
def test_aggregates_leave_out_the_own_strategy(observe, weights, method):
    targets = np.arange(6.0).reshape(3, 2)
    game = mpfl.Game([mpfl.Player(follower, np.zeros(2), params={"target": row}) for row in targets], observe)
    expected = np.linalg.solve(np.eye(3) + 0.3 * weights * (1 - np.eye(3)), targets)
    np.testing.assert_allclose(mpfl.solve(game, method).x, expected, atol=1e-6)


def test_an_aggregate_is_all_that_is_sent_down():
    game = mpfl.Game([mpfl.Player(follower, np.zeros(2), params={"target": 1.0})] * 7, mpfl.Mean())
    assert mpfl.solve(game, mpfl.pearl_sgd(0.1, 1), tol=None, max_rounds=10).bits_down == 10 * 7 * 2 * 32


@BOTH_METHODS
def test_owners_with_different_numbers_of_units(method):
    def loss(own, others, sample):
        return 0.5 * (own**2).sum() - (np.array([6.0, 12.0]) - own.sum(0) - others) @ own.sum(0)

    game = mpfl.Game([mpfl.Player(loss, np.zeros((units, 2))) for units in (1, 2, 1)], mpfl.Sum(axis=0))
    owners = np.array([0, 1, 1, 2])
    expected = np.linalg.solve(np.eye(4) + 1 + (owners[:, None] == owners), np.tile([6.0, 12.0], (4, 1)))
    np.testing.assert_allclose(np.concatenate(mpfl.solve(game, method).x), expected, atol=1e-6)


@BOTH_METHODS
def test_ragged_players_see_the_others_in_player_order(method):
    rng, sizes = np.random.default_rng(0), [2, 1, 3, 2]
    owners = np.repeat(np.arange(4), sizes)
    coupling = 0.2 * rng.standard_normal((8, 8)) * (owners[:, None] != owners)
    tables = [rng.standard_normal((samples, size)) for samples, size in zip([5, 9, 1, 5], sizes, strict=True)]

    def loss(own, others, sample, rows):
        return 0.5 * ((own - sample) ** 2).sum() + own @ rows @ others

    players = [
        mpfl.Player(loss, np.zeros(sizes[i]), tables[i], {"rows": coupling[owners == i][:, owners != i]})
        for i in range(4)
    ]
    expected = np.linalg.solve(np.eye(8) + coupling, np.concatenate([table.mean(0) for table in tables]))
    np.testing.assert_allclose(np.concatenate(mpfl.solve(mpfl.Game(players), method).x), expected, atol=1e-6)


def test_a_network_as_a_strategy():
    inputs = np.linspace(-1, 1, 32)[:, None]

    def loss(network, mean_network, sample):
        x, y = sample
        return ((network(x) - y) ** 2).sum() + 0.1 * ((network(x) - mean_network(x)) ** 2).sum()

    start = eqx.nn.MLP(1, 1, 8, 1, activation=jnp.tanh, key=jax.random.key(0))
    game = mpfl.Game([mpfl.Player(loss, start, (inputs, slope * inputs)) for slope in (0.5, 1.0)], mpfl.Mean())
    result = mpfl.solve(game, mpfl.c_pearl_svrg(0.05, 10, 8, mpfl.Quantize(8)), tol=None, max_rounds=300)
    slopes = np.linalg.solve([[1.1, -0.1], [-0.1, 1.1]], [0.5, 1.0])
    for network, slope in zip(result.x, slopes, strict=True):
        assert network.layers[0].weight.dtype == np.float64
        np.testing.assert_allclose(jax.vmap(network)(inputs), slope * inputs, atol=0.05)


@pytest.mark.usefixtures("float64")
class TestGrouping:
    def test_closures_that_differ_in_constants_are_one_group(self):
        def make(cost, weights):
            return lambda own, others, _: (own @ weights - cost) ** 2 + own @ own

        players = [mpfl.Player(make(float(i), np.full(2, 1.0 + i)), np.zeros(2)) for i in range(5)]
        assert len(groups_of(*players)) == 1
        expected = [np.full(2, i * (1 + i) / (2 * (1 + i) ** 2 + 1)) for i in range(5)]
        np.testing.assert_allclose(mpfl.solve(mpfl.Game(players)).x, expected, atol=1e-7)

    def test_constants_hidden_in_nested_code_are_not_confused(self):
        def make(target):
            distance = jax.jit(lambda own: ((own - target) ** 2).sum())
            return lambda own, *_: jax.lax.cond(own[0] < 100, distance, lambda own: 2 * distance(own), own)

        players = [mpfl.Player(make(np.full(2, value)), np.zeros(2)) for value in (1.0, 2.0)]
        np.testing.assert_allclose(mpfl.solve(mpfl.Game(players)).x, [[1, 1], [2, 2]], atol=1e-7)

    def test_constants_of_a_helper_inside_a_loop_are_not_confused(self):
        def loss(own, others, sample, distance):
            return jax.lax.fori_loop(0, 2, lambda _, total: total + distance(own), 0.0)

        def helper(target):
            return jax.jit(lambda own: ((own - target) ** 2).sum())

        players = [mpfl.Player(loss, np.zeros(2), None, {"distance": helper(np.full(2, k))}) for k in (1.0, 2.0)]
        np.testing.assert_allclose(mpfl.solve(mpfl.Game(players)).x, [[1, 1], [2, 2]], atol=1e-7)

    def test_users_own_derivatives_are_not_confused_but_jaxs_are_shared(self):
        def make(slope):
            tilt = jax.custom_jvp(lambda x: 0 * x)
            tilt.defjvp(lambda primals, tangents: (0 * primals[0], slope * tangents[0]))
            return mpfl.Player(lambda own, *_: own**2 + tilt(own), 0.0)

        assert len(groups_of(make(1.0), make(2.0))) == 2
        assert (
            len(groups_of(*[mpfl.Player(lambda own, *_, c=c: jax.nn.softplus(own - c), 0.0) for c in (1.0, 2.0)])) == 1
        )

    @pytest.mark.parametrize(
        ("target", "k", "expected"),
        [
            (lambda k: 10**-k, 1, 0.1),
            (lambda k: 1e20 / k**4, 100_000, 1.0),
            (lambda k: jnp.arange(5.0)[k] * 10**-k, 2, 0.02),
            (lambda k: jax.lax.fori_loop(0, k, lambda _, total: total + 1.0, 0.0), 3, 3.0),
        ],
    )
    def test_whole_numbers_keep_pythons_arithmetic(self, target, k, expected):
        player = mpfl.Player(lambda own, _, __, k: (own - target(k)) ** 2, 0.0, params={"k": k})
        assert mpfl.solve(mpfl.Game([player])).x[0] == pytest.approx(expected)

    def test_a_data_frame_with_terms_that_ignore_the_strategy(self):
        def loss(own, others, day):
            return (own - day["price"]) ** 2 + jnp.log(day["swing"] ** 2) + jnp.where(day["weekend"], 5, 0)

        days = pd.DataFrame({"price": [1.0, 4.0], "swing": [-1.0, 1.0], "weekend": [True, False]})
        assert mpfl.solve(mpfl.Game([mpfl.Player(loss, 0.0, days)])).x[0] == pytest.approx(2.5)

    def test_a_changed_closure_is_seen_by_the_next_solve(self):
        target = np.array([1.0])
        game = mpfl.Game([mpfl.Player(lambda own, *_: ((own - target) ** 2).sum(), np.zeros(1))])
        assert mpfl.solve(game).x[0] == pytest.approx(1)
        target = np.array([2.0])
        assert mpfl.solve(game).x[0] == pytest.approx(2)

    def test_whole_numbers_may_be_values_or_sizes(self):
        players = [mpfl.Player(lambda own, _, __, k: (own[0] - k) ** 2, np.zeros(1), params={"k": k}) for k in (1, 2)]
        assert len(groups_of(*players)) == 1
        sliced = [
            mpfl.Player(lambda own, _, __, k: own @ own - 2 * own[:k].sum(), np.zeros(2), params={"k": k})
            for k in (1, 2)
        ]
        np.testing.assert_allclose(mpfl.solve(mpfl.Game(sliced)).x, [[1, 0], [1, 1]], atol=1e-7)

    @pytest.mark.parametrize(
        ("loss", "poolable", "quadratic"),
        [
            (lambda x, _, s: ((x - s) ** 2).sum(), True, True),
            (lambda x, _, s: (jnp.exp(x) * s).sum(), True, False),
            (lambda x, _, s: (x @ s - 1) ** 2, False, True),
            (lambda x, _, s: (x**2 / s).sum(), False, True),
            (lambda x, _, s: jnp.where(s > 1, x**2, x).sum(), False, True),
            (lambda x, _, s: jnp.abs(x - s).sum(), False, False),
            (lambda x, _, s: x[s[0].astype(int)] ** 2, False, True),
            (lambda x, _, s: (jnp.maximum(x, 0) ** 2 * s).sum(), True, False),
        ],
    )
    def test_shortcuts_are_taken_only_where_they_are_exact(self, loss, poolable, quadratic):
        (group,) = groups_of(mpfl.Player(loss, np.zeros(2), np.ones((3, 2))))
        assert is_poolable(group.loss) == poolable
        assert is_quadratic(group.loss) <= quadratic


def square(own, others, sample, **params):
    return own @ own


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"loss": lambda own, *_: own}, r"must return a scalar, but returns shape \(2,\)"),
        ({"loss": lambda *_: None}, "must return a scalar, but returns NoneType"),
        ({"loss": lambda own, *_: np.log(own).sum()}, "TracerArrayConversionError.*Write it with jax.numpy"),
        ({"loss": lambda own, *_: jax.lax.while_loop(lambda x: x < 1, lambda x: x + 1, own[0])}, "differentiated"),
        ({"params": [1.0, 2.0]}, "params must be a dict"),
        ({"x0": [[1.0], [1.0, 2.0]]}, "rows differ in length"),
        ({"constraint": mpfl.Simplex}, "must be a set"),
        ({"loss": lambda own, _, sample: sample["price"], "data": {"load": np.ones(2)}}, "KeyError: 'price'"),
        ({"data": {"load": np.array([1.0, 2.0, np.nan])}}, r"data\['load'\] is NaN or infinite in sample 2"),
        ({"data": {"a": np.ones(3), "b": np.ones(4)}}, r"data\['b'\] has 4 samples, but data\['a'\] has 3"),
        ({"data": {"a": np.ones(0)}}, "has no samples"),
        ({"data": np.array(["x"])}, "must hold real numbers"),
        ({"data": mpfl.Loader(lambda: 1 / 0)}, "its loader failed"),
        ({"params": {"cost": np.nan}}, r"params\['cost'\] is NaN"),
        ({"x0": np.array([0.0, np.inf])}, "x0 is not finite"),
        ({"x0": np.zeros(0)}, "x0 holds no numbers"),
        ({"constraint": mpfl.Box(1.0, 0.0)}, "box is empty"),
        ({"constraint": mpfl.Box(0.0, np.ones(3))}, "does not fit a strategy"),
        ({"constraint": mpfl.Box(0.0, [1.0, np.nan])}, "NaN"),
        ({"constraint": mpfl.FixedTotal(0.0, 1.0, 3.0)}, "total cannot be reached"),
        ({"constraint": mpfl.Ball(-1.0)}, "radius"),
        ({"constraint": (0, 1)}, "must be a set"),
        ({"constraint": lambda x: x[:1]}, "projection returns shape"),
    ],
)
def test_bad_players_are_named(fields, message):
    good = {"loss": square, "x0": np.zeros(2), "constraint": mpfl.Box(0.0, 1.0)}
    with pytest.raises(mpfl.InputError, match=f"player 'north': .*{message}"):
        mpfl.solve(mpfl.Game([mpfl.Player(**good), mpfl.Player(**good | fields, name="north")]))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"observe": mpfl.Sum()}, "Sum cannot add the strategy of player 'player-1'"),
        ({"observe": "sum"}, "observe must be"),
        ({"shared": LinearConstraint(np.ones((1, 4)), ub=1)}, "4 columns for 3 variables"),
        ({"shared": LinearConstraint(np.ones((2, 3)), [0, 2], 1)}, "row 1 of the shared constraints"),
    ],
)
def test_bad_games(settings, message):
    with pytest.raises(mpfl.InputError, match=message):
        mpfl.Game([mpfl.Player(square, np.zeros(1)), mpfl.Player(square, np.zeros(2))], **settings)


def test_names_are_unique():
    with pytest.raises(mpfl.InputError, match="two players are named 'a'"):
        mpfl.Game([mpfl.Player(square, np.zeros(1), name="a")] * 2)
