"""The default solver on what it alone can state: rows, contributions, kinks. Answers come from SciPy or by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import sparse
from scipy.optimize import Bounds, LinearConstraint, NonlinearConstraint, brentq, linprog, minimize

import mpfl
from benchmarks import hard_games
from benchmarks.generated import KINDS, generate
from benchmarks.invariance import variants
from mpfl.server.newton import safeguard

WISHES = np.array([[3.0, -1.0, 2.0], [0.5, 2.0, -2.0]])
ROWS = np.array([[1.0, 1.0, 1.0], [1.0, -2.0, 0.0]])


def wishing(own, others, _, wish):
    """The game has the potential Σ ½‖x − wish‖² + ½ x₁·x₂."""
    return 0.5 * ((own - wish) ** 2).sum() + 0.5 * own @ others


def two_players(constraint=None, shared=None):
    players = [mpfl.Player(wishing, np.zeros(3), None, {"wish": wish}, constraint) for wish in WISHES]
    return mpfl.Game(players, mpfl.Sum(), shared)


def potential_minimum(own=(), joint=()):
    """`own` and `joint` are SLSQP's constraints, on each player's strategy and on both."""
    each = [{"type": kind, "fun": lambda x, f=f, i=i: f(x[3 * i : 3 * i + 3])} for kind, f in own for i in range(2)]
    found = minimize(
        lambda x: 0.5 * ((x - WISHES.ravel()) ** 2).sum() + 0.5 * x[:3] @ x[3:],
        np.zeros(6),
        method="SLSQP",
        constraints=each + [{"type": kind, "fun": f} for kind, f in joint],
        options={"ftol": 1e-15},
    )
    return found.x.reshape(2, 3)


@pytest.mark.parametrize("build", hard_games.CASES, ids=lambda build: build.__name__)
def test_hard_games(build):
    result, _, verdict = hard_games.judge(build(), 80)
    assert verdict in ("right", "refused"), result.message


@pytest.mark.parametrize("kind", KINDS[5:])
def test_a_generated_game_of_each_kind(kind):
    generated = generate(3, kind)
    assert generated.error(mpfl.solve(generated.game, max_rounds=60)) < 1e-6


@pytest.mark.parametrize("kind", ["polytope", "network market", "contest"])
def test_another_way_of_writing_a_game_changes_no_verdict(kind):
    generated = generate(1, kind)
    result = mpfl.solve(generated.game)
    for name, variant in variants(generated.game, result.x).items():
        other = variant.solve(throw=False, max_rounds=100)
        assert other.converged, f"{name}: {other.message}"
        assert generated.error(other) < 1e-6, name


@pytest.mark.parametrize("matrix", [ROWS, sparse.csr_array(ROWS)], ids=["dense", "sparse"])
def test_linear_rows_and_their_duals(matrix):
    result = mpfl.solve(two_players([mpfl.Box(-1, np.inf), LinearConstraint(matrix, [1, -np.inf], [1, 2])]))
    own = [("eq", lambda x: x.sum() - 1), ("ineq", lambda x: 2 - ROWS[1] @ x), ("ineq", lambda x: x + 1)]
    np.testing.assert_allclose(result.x, potential_minimum(own), atol=1e-6)
    for x, other, wish, duals in zip(result.x, result.x[::-1], WISHES, result.duals, strict=True):
        np.testing.assert_allclose((x - wish + other / 2 + duals @ ROWS)[x > -1], 0, atol=1e-7)
    assert result.duals[0][1] > 0
    assert result.duals[1][1] == 0


def test_duals_follow_the_order_of_the_list():
    disc = NonlinearConstraint(lambda own: own[:2] @ own[:2], -np.inf, 1)
    player = mpfl.Player(
        lambda own, *_: own @ np.array([-3.0, -4.0, 7.0]),
        np.zeros(3),
        None,
        None,
        [disc, LinearConstraint([0, 0, 1], 2)],
    )
    result = mpfl.solve(mpfl.Game([player]))
    np.testing.assert_allclose([*result.x[0], *result.duals[0]], [0.6, 0.8, 2, 2.5, -7], rtol=1e-7)


@pytest.mark.parametrize(
    "constraint",
    [
        [mpfl.Ball(1.0), mpfl.Box(0, np.inf)],
        [Bounds(0, np.inf), NonlinearConstraint(lambda own: own @ own, -np.inf, 1)],
        [lambda own: jnp.maximum(own, 0), mpfl.Ball(1.0)],
        [mpfl.Ball(1.0), LinearConstraint(np.r_[np.eye(3), 2 * np.eye(3)], 0)],
    ],
    ids=["sets", "scipy", "projection", "repeated rows"],
)
def test_an_intersection(constraint):
    answer = potential_minimum([("ineq", lambda x: x), ("ineq", lambda x: 1 - x @ x)])
    np.testing.assert_allclose(mpfl.solve(two_players(constraint)).x, answer, atol=1e-6)


def test_shared_rows_of_every_kind_in_a_list():
    shared = [
        mpfl.OnTotal(NonlinearConstraint(lambda total: total @ total, -np.inf, 1)),
        LinearConstraint(np.eye(6)[0], ub=2),
        mpfl.OnTotal(LinearConstraint(np.eye(3), ub=100)),
        NonlinearConstraint(lambda joint: joint[4] ** 2, -np.inf, 4),
    ]
    joint = [lambda x: 1 - ((x[:3] + x[3:]) ** 2).sum(), lambda x: 2 - x[0], lambda x: 4 - x[4] ** 2]
    game = two_players(shared=shared)
    result = mpfl.solve(game)
    np.testing.assert_allclose(result.x, potential_minimum(joint=[("ineq", f) for f in joint]), atol=1e-6)
    np.testing.assert_allclose(result.total, sum(result.x))
    assert (result.multipliers > 0).tolist() == [True, True, False, False, False, True]
    assert mpfl.check_equilibrium(game, result).passed


@pytest.mark.parametrize("observe", [mpfl.Sum(), mpfl.Neighbors(np.ones((2, 2)))], ids=["sum", "neighbors"])
def test_firms_of_different_sizes_add_up_a_nonlinear_contribution(observe):
    """Under logit demand all of a firm's products have the markup 1/(1 − its share)."""
    qualities = [np.array([1.0]), np.array([0.5, 1.5, 0.0])]

    def firm(quality):
        def loss(own, others, _):
            appeal = jnp.exp(quality - own)
            return -own @ appeal / (1 + appeal.sum() + others["appeal"])

        return mpfl.Player(loss, 0 * quality, contribution=lambda own: {"appeal": jnp.exp(quality - own).sum()})

    def markup(quality, total):
        return brentq(lambda m: m * (1 - np.exp(quality - m).sum() / (1 + total)) - 1, 1, 50, xtol=1e-14)

    total = brentq(lambda total: sum(np.exp(q - markup(q, total)).sum() for q in qualities) - total, 0.1, 10)
    result = mpfl.solve(mpfl.Game(map(firm, qualities), observe))
    np.testing.assert_allclose(np.hstack(result.x), np.repeat([markup(q, total) for q in qualities], [1, 3]), rtol=1e-7)
    assert result.total["appeal"] == pytest.approx(total)


@pytest.mark.parametrize(
    ("kink", "answer"),
    [
        (jnp.abs, [2, 0, 0, -1]),
        (jax.nn.relu, [2, 0, -0.5, -2]),
        (lambda x: jnp.maximum(x, -x / 4), [2, 0, -0.25, -1.75]),
        (lambda x: -jnp.minimum(x, 0), [3, 0.5, 0, -1]),
        (lambda x: jnp.clip(x, 0, np.inf), [2, 0, -0.5, -2]),
        (lambda x: jax.nn.relu(jnp.abs(x) - 1), [2, 0.5, -0.5, -1]),
        (lambda x: 3 * jnp.abs(x - jnp.clip(x, -1, 0.25)), [0.25, 0.25, -0.5, -1]),
        (lambda x: jnp.abs(jnp.minimum(x, 0) - x), [2, 0, -0.5, -2]),
        (lambda x: (x - jnp.clip(x, -1, 1)) ** 2 / 2, [2, 0.5, -0.5, -1.5]),
        (lambda x: 2 * jnp.abs(x).max(), [1.5, 0.5, -0.5, -1.5]),
    ],
)
def test_kinks_work_as_written(kink, answer):
    player = mpfl.Player(
        lambda own, *_: ((own - np.array([3, 0.5, -0.5, -2])) ** 2).sum() / 2 + kink(own).sum(), np.ones(4)
    )
    np.testing.assert_allclose(mpfl.solve(mpfl.Game([player]), max_rounds=40).x[0], answer, atol=1e-7)


@pytest.mark.parametrize("seed", [200_216, 200_351], ids=["steps that explode", "prices that explode"])
def test_steps_that_go_astray_say_nothing_of_the_game(seed):
    generated = generate(seed)
    assert generated.error(mpfl.solve(generated.game)) < 1e-6


@pytest.mark.parametrize("start", [-1.0, 0.0, 1.0])
def test_nested_kinks_at_one_point_give_no_wrong_answer(start):
    wanted = np.array([-1e-4, -0.5, 0.5, 5.0])

    def loss(own, *_):
        return ((own - wanted) ** 2 / 2 + 3 * jnp.abs(jnp.maximum(own, 0))).sum()

    result = mpfl.solve(mpfl.Game([mpfl.Player(loss, np.full(4, start))]), max_rounds=40, throw=False)
    assert not result.converged or result.x[0] == pytest.approx([-1e-4, -0.5, 0, 2], abs=1e-7)


def test_a_kink_in_each_sample():
    rng = np.random.default_rng(0)
    rows, labels = rng.standard_normal((41, 3)), rng.standard_normal(41)
    player = mpfl.Player(lambda own, _, sample: jnp.abs(sample[0] @ own - sample[1]), np.zeros(3), (rows, labels))
    limits = np.block([[rows, -np.eye(41)], [-rows, -np.eye(41)]]), np.r_[labels, -labels]
    median = linprog(np.r_[np.zeros(3), np.ones(41)], *limits, bounds=(None, None)).x[:3]
    np.testing.assert_allclose(mpfl.solve(mpfl.Game([player]), max_rounds=30).x[0], median, atol=1e-7)


def test_a_bound_that_binds_is_met_exactly():
    assert mpfl.solve(two_players(mpfl.Box(0, 2.5))).x[0].tolist()[:2] == [2.5, 0.0]


@pytest.mark.parametrize("kind", ["bilinear", "shared", "polytope"])
def test_the_safeguard_converges_on_its_own(kind, monkeypatch):
    note_progress, taken = safeguard.note_progress, []

    def never_trust_own_steps(state, distance):
        taken.append(state.is_safeguarded)
        accept = note_progress(state, distance)
        state.is_safeguarded, state.barrier = distance > 1e-12, state.barrier or 1.0
        return accept

    monkeypatch.setattr(safeguard, "note_progress", never_trust_own_steps)
    generated = generate(0, kind)
    assert generated.error(mpfl.solve(generated.game, max_rounds=200)) < 1e-6
    assert sum(taken) > 5


def test_the_search_finds_a_better_valley_in_one_hour_of_many():
    """Only in hour 7 is the far valley the deeper one."""
    depth = np.where(np.arange(24) == 7, 1.2, 0.5)

    def loss(own, *_):
        return -(jnp.exp(-((own - 1) ** 2)) + depth * jnp.exp(-((own - 8) ** 2))).sum()

    game = mpfl.Game([mpfl.Player(loss, np.ones(24), constraint=mpfl.Box(0, 10))])
    check, answer = mpfl.check_equilibrium(game, [np.ones(24)]), np.where(depth > 1, 8.0, 1.0)
    assert (check.passed, check.searched[0], check.gains[0]) == (False, True, pytest.approx(0.2, rel=1e-3))
    np.testing.assert_allclose(check.deviations[0], answer, atol=1e-2)
    np.testing.assert_allclose(mpfl.solve(game).x[0], answer, rtol=1e-7)


def test_a_slope_that_has_only_underflowed_is_no_minimum():
    game = mpfl.Game([mpfl.Player(lambda own, *_: -jnp.tanh(own), 1.0)])
    assert not mpfl.check_equilibrium(game, [40.0]).passed
    assert not mpfl.solve(game, throw=False, max_rounds=60).converged
    assert not mpfl.check_equilibrium(mpfl.Game([mpfl.Player(lambda own, *_: jnp.exp(-own), 1.0)]), [703.0]).passed


@pytest.mark.parametrize(
    ("constraint", "complaint"),
    [
        (lambda own: own / jnp.abs(own).sum(), "not a projection"),
        (lambda own: jnp.round(own), "not a projection"),
        (lambda own: own / 2, "not a projection"),
        ([mpfl.Box(0, 1), LinearConstraint([1, 1, 1], 4)], "own set is empty"),
        ([mpfl.Box(0, 1), mpfl.Box(2, 3)], "own set is empty"),
        ([mpfl.Ball(1.0), mpfl.Ball(1.0, 5.0)], "own set is empty"),
        (LinearConstraint([1, 1], 0), "have 2 columns for 3 variables"),
        (NonlinearConstraint(lambda own: np.exp(own), 0, 1), "jax.numpy"),
    ],
)
def test_a_faulty_set_is_named(constraint, complaint):
    with pytest.raises(mpfl.InputError, match=f"player 'player-0'.*{complaint}"):
        mpfl.solve(two_players(constraint))


def test_a_paper_method_refuses_rows():
    with pytest.raises(mpfl.InputError, match="player 'player-0'"):
        mpfl.solve(two_players(LinearConstraint(ROWS, ub=1)), mpfl.pearl_sgd(0.1, 2))


def test_a_resumed_run_is_the_undisturbed_one(tmp_path):
    game = two_players(
        [mpfl.Box(0, 2), LinearConstraint(ROWS, ub=1)], mpfl.OnTotal(LinearConstraint([1, 0, 1], ub=0.5))
    )
    for rounds in (2, 5):
        assert mpfl.solve(game, checkpoint=tmp_path, max_rounds=rounds, throw=False).status == "budget_spent"
    resumed, whole = mpfl.solve(game, checkpoint=tmp_path), mpfl.solve(game)
    np.testing.assert_array_equal(resumed.x, whole.x)
    assert (resumed.rounds, resumed.bits_up, resumed.oracle_calls) == (whole.rounds, whole.bits_up, whole.oracle_calls)


@pytest.mark.parametrize("kind", ["polytope", "network market", "shared"])
def test_a_start_at_the_answer_saves_rounds(kind):
    generated = generate(2, kind)
    cold = mpfl.solve(generated.game)
    warm = mpfl.solve(generated.game, start=cold)
    assert generated.error(warm) < 1e-6
    assert warm.rounds < cold.rounds


def test_a_firm_that_is_priced_out_finds_the_narrow_range_in_which_it_profits():
    firm = mpfl.Player(lambda price, *_: (100 - price) * jax.nn.relu(102 - price), 150.0, constraint=mpfl.Box(0))
    assert mpfl.solve(mpfl.Game([firm])).x[0] == pytest.approx(101, rel=1e-7)


def test_zero_output_beside_a_pole_is_no_equilibrium():
    assert hard_games.judge(hard_games.inelastic_demand(1500.0, 0.2), 40)[2] == "refused"


def test_hotelling_prices_under_clipped_shares():
    def loss(price, rival, _, cost):
        return (cost - price) * jnp.clip(0.5 + (rival.sum() - price) / 2, 0, 1)

    result = mpfl.solve(mpfl.Game(mpfl.Player(loss, 0.0, params={"cost": cost}) for cost in (1.0, 2.0)))
    np.testing.assert_allclose(result.x, [7 / 3, 8 / 3], rtol=1e-7)


def test_a_row_on_a_norm_from_zero():
    disc = NonlinearConstraint(jnp.linalg.norm, -np.inf, 1)
    player = mpfl.Player(lambda own, *_: ((own - np.array([3, 4])) ** 2).sum(), np.zeros(2), constraint=disc)
    np.testing.assert_allclose(mpfl.solve(mpfl.Game([player])).x[0], [0.6, 0.8], rtol=1e-7)
