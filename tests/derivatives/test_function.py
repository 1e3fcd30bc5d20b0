import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import LinearConstraint, NonlinearConstraint

import mpfl
from benchmarks.generated import flat, generate
from benchmarks.perturbed import differences, family_of
from tests.derivatives.games import alone, cournot, cournot_jacobian, firm_loss

COSTS = np.array([10.0, 14.0, 22.0])
pytestmark = pytest.mark.usefixtures("float64")


def joined(build):
    equilibrium = mpfl.equilibrium_of(build)
    return lambda theta: jnp.concatenate([jnp.ravel(leaf) for leaf in jax.tree.leaves(equilibrium(theta))])


@pytest.mark.parametrize("transform", [jax.jacfwd, jax.jacrev, lambda function: jax.jit(jax.jacrev(function))])
def test_cournot_outputs_move_as_the_formula_says(transform):
    np.testing.assert_allclose(transform(joined(cournot))(COSTS), cournot_jacobian(3), atol=1e-10)


def test_it_is_the_solve_outside_jax_and_follows_jaxs_precision_inside():
    with jax.enable_x64(False):
        x = mpfl.equilibrium_of(cournot)(COSTS)
        gradient = jax.grad(lambda costs: joined(cournot)(costs)[0])(COSTS)
    assert (x[0].dtype, gradient.dtype) == (np.float64, np.float32)
    np.testing.assert_allclose(flat(x), cournot_jacobian(3) @ (COSTS - 100), rtol=1e-9)
    np.testing.assert_allclose(gradient, cournot_jacobian(3)[0], rtol=1e-6)


def test_it_maps_over_parameters():
    costs = np.array([COSTS, COSTS + 1])
    np.testing.assert_allclose(jax.vmap(joined(cournot))(costs), (costs - 100) @ cournot_jacobian(3), rtol=1e-9)


def test_a_pytree_enters_data_bounds_and_a_shared_row_at_once():
    def loss(own, others, demand, cost):
        return firm_loss(own, others, None, cost, demand)

    def build(theta):
        assert theta["label"] == "fixed"
        players = [
            mpfl.Player(loss, np.zeros(1), theta["demand"] + shift, {"cost": cost}, mpfl.Box(0, capacity))
            for cost, shift, capacity in zip(theta["costs"], [0, 0, 0], [theta["capacity"], 50, 50], strict=True)
        ]
        return mpfl.Game(players, mpfl.Sum(), LinearConstraint(np.ones(3), ub=theta["cap"]))

    theta = {"costs": COSTS, "demand": np.array([90.0, 110.0]), "capacity": 5.0, "cap": 40.0}
    found = jax.jacrev(lambda theta: joined(build)(theta | {"label": "fixed"}))(theta)
    # The first firm is at its capacity, and the others share the rest of the cap.
    np.testing.assert_allclose(found["capacity"], [1, -0.5, -0.5], atol=1e-9)
    np.testing.assert_allclose(found["cap"], [0, 0.5, 0.5], atol=1e-9)
    np.testing.assert_allclose(found["costs"], [[0, 0, 0], [0, -0.5, 0.5], [0, 0.5, -0.5]], atol=1e-9)
    np.testing.assert_allclose(found["demand"], 0, atol=1e-9)


def test_a_population_is_differentiated_in_one_pass():
    def build(theta):
        built.append(theta)
        firms = mpfl.Population(firm_loss, np.zeros((3, 1)), None, {"cost": theta[0]}, mpfl.Box(0, theta[1]))
        return mpfl.Game([firms], mpfl.Sum())

    built = []
    found = jax.jacrev(joined(build))(np.array([COSTS, [5.0, 50.0, 50.0]]))
    np.testing.assert_allclose(found[1:, 0, 1:], cournot_jacobian(2), atol=1e-9)
    np.testing.assert_allclose(found[:, 1], [[1, 0, 0], [-1 / 3, 0, 0], [-1 / 3, 0, 0]], atol=1e-9)
    assert len(built) == 2


WISH = np.array([3.0, 4.0])


def near_wish(own):
    return (own - WISH) ** 2


@pytest.mark.parametrize(
    ("build", "slope"),
    [
        (lambda t: alone(near_wish, mpfl.Ball(t), 2), WISH / 5),
        (lambda t: alone(near_wish, NonlinearConstraint(lambda own: own @ own, -np.inf, t**2), 2), WISH / 5),
        (lambda t: alone(near_wish, lambda own: own * t / jnp.sqrt(jnp.maximum(own @ own, t**2)), 2), WISH / 5),
        (lambda t: alone(near_wish, mpfl.Simplex(t), 2), [0.5, 0.5]),
        (lambda t: alone(near_wish, LinearConstraint([t, 0], ub=2), 2), [-0.5, 0]),
        (
            lambda t: alone(near_wish, [LinearConstraint([1, 1], ub=t), LinearConstraint([2, 2], ub=2 * t)], 2),
            [0.5, 0.5],
        ),
        (lambda t: alone(lambda own: near_wish(own) + jnp.array([5.0, 1.0]) * jnp.abs(own - t), size=2), [1, 0]),
        (lambda t: alone(lambda own: (own - np.log(float(t))) ** 2), [0.5]),
    ],
    ids=["ball", "nonlinear", "projection", "simplex", "matrix", "repeated rows", "kink", "numpy"],
)
def test_a_parameter_anywhere_gives_the_closed_form(build, slope):
    np.testing.assert_allclose(jax.jacrev(joined(build))(2.0), slope, atol=1e-8)


def test_a_parameter_in_contributions_that_a_shared_row_prices():
    def build(rates):
        players = [
            mpfl.Player(lambda own, *_: ((own - 4) ** 2).sum() / 2, np.zeros(1), contribution=lambda own, r=r: r * own)
            for r in rates
        ]
        return mpfl.Game(players, mpfl.Sum(), mpfl.OnTotal(LinearConstraint([1.0], ub=2.0)))

    def formula(rates):
        return 4 - rates * (4 * rates.sum() - 2) / (rates @ rates)

    rates = np.array([1.0, 2.0])
    np.testing.assert_allclose(jax.jacrev(joined(build))(rates), jax.jacrev(formula)(rates), atol=1e-8)


@pytest.mark.parametrize("kind", ["polytope", "network market"])
def test_generated_games_agree_with_differences(kind):
    build, direction = family_of(generate(0, kind)), np.array([1.0, 0.5, 0.3])
    expected = differences(build, direction).slope
    found = jax.jvp(joined(build), (np.zeros(3),), (direction,))[1]
    assert np.linalg.norm(found - expected) < 1e-6 * np.linalg.norm(expected)


def barely_apart(theta):
    """θ moves the second coordinate 10,000 times as far as it moves one of the first's two equal bounds."""
    constraint = [mpfl.Box(0, np.array([2, np.inf])), LinearConstraint([1, 0], ub=2 + 1e-4 * theta)]
    return alone(lambda own: (own - jnp.stack([3.0, 1 + theta])) ** 2, constraint, 2)


def bound_on_a_kink(theta):
    """The first coordinate follows its bound on both sides, and the second is 2 − |θ|/2."""

    def loss(own):
        return (own - jnp.array([-5.0, 2.0])) ** 2 + own[1] * jnp.abs(own[0]) / 2

    return alone(loss, mpfl.Box(jnp.stack([theta, 1.0]), 9), 2)


def under_a_price_cap(cost):
    """Any outputs near 35 each that add up to 70 are an equilibrium."""

    def loss(own, others, _):
        return ((cost - jnp.minimum(30, 100 - own - others)) * own).sum()

    return mpfl.Game([mpfl.Player(loss, np.zeros(1), constraint=mpfl.Box(0, 60))] * 2, mpfl.Sum())


def sharing_a_target(target):
    player = mpfl.Player(lambda own, others, _: ((own + others - target) ** 2).sum(), np.zeros(1))
    return mpfl.Game([player, player], mpfl.Sum())


@pytest.mark.parametrize(
    ("build", "theta", "reason"),
    [
        (sharing_a_target, 1.0, "continuum"),
        (under_a_price_cap, 10.0, "continuum"),
        (lambda t: alone(lambda own: (own - t) ** 2, mpfl.Box(0, 1)), 0.0, "player 'player-0' is on the point"),
        (lambda t: cournot([10.0, 10.0, t], mpfl.Box(0, 50)), 40.0, "player 'player-2' is on the point"),
        (lambda t: cournot([10.0, 10.0], shared=LinearConstraint([1, 1], ub=t)), 60.0, "row 0 of the shared"),
        (lambda t: alone(lambda own: (own - t) ** 2 + 2 * jnp.abs(own - 3)), 4.0, "on the point"),
        (lambda t: alone(lambda own: (own - t) ** 2, lambda own: jnp.minimum(own, 2.0)), 2.0, "on the point"),
        (lambda t: alone(lambda own: -own, [mpfl.Box(0, 2), LinearConstraint([1], ub=t)]), 2.0, "repeat each other"),
        (barely_apart, 0.0, "repeat each other"),
        (bound_on_a_kink, 0.0, "repeat each other"),
    ],
)
def test_a_derivative_that_does_not_exist_is_refused(build, theta, reason):
    with pytest.raises(mpfl.NotDifferentiable, match=reason):
        jax.jacrev(joined(build))(theta)


def test_learners_have_no_derivative():
    def build(target):
        def loss(model, others, batch):
            return ((batch @ model - float(target)) ** 2).mean() + mpfl.distance(model, others)

        return mpfl.Game([mpfl.Learner(loss, np.zeros(2, np.float32), np.eye(2, dtype=np.float32))] * 2, mpfl.Mean())

    with pytest.raises(mpfl.NotDifferentiable, match="learners"):
        jax.grad(lambda target: mpfl.equilibrium_of(build, max_rounds=1)(target)[0].sum())(1.0)


def test_a_bound_on_the_point_of_binding_does_no_harm_if_no_parameter_reaches_it():
    def build(theta):
        return alone(lambda own: (own - jnp.stack([0.0, theta])) ** 2, mpfl.Box(0, 5), 2)

    np.testing.assert_allclose(jax.jacrev(joined(build))(1.0), [0, 1], atol=1e-8)


def test_many_players_keep_their_order_without_one_huge_operation():
    def build(costs):
        return mpfl.Game([mpfl.Population(firm_loss, np.zeros((len(costs), 1)), params={"cost": costs})], mpfl.Sum())

    costs, equilibrium = np.linspace(10, 11, 200), mpfl.equilibrium_of(build)
    slopes = jax.jvp(equilibrium, (costs,), (costs,))[1]
    np.testing.assert_allclose(np.ravel(slopes), cournot_jacobian(200) @ costs, atol=1e-8)
    assert max(len(each.outvars) for each in jax.make_jaxpr(equilibrium)(costs).eqns) < 100


def test_second_derivatives_are_refused_and_not_zero():
    with pytest.raises(mpfl.InputError, match="first derivatives only"):
        jax.hessian(joined(cournot))(COSTS)


def test_differentiating_solve_itself_points_here():
    with pytest.raises(mpfl.InputError, match="equilibrium_of"):
        jax.grad(lambda costs: mpfl.solve(cournot(costs)).x[0][0])(COSTS)


def test_a_kink_inside_a_kink():
    def build(edge):
        return alone(lambda own: (own - 2.4) ** 2 + jnp.abs(own - jnp.clip(own, 0.0, edge)))

    np.testing.assert_allclose(jax.jacrev(joined(build))(2.0), [1], atol=1e-8)


@pytest.mark.parametrize(("cap", "transform"), [(None, jax.grad), (1e3, lambda f: jax.jit(jax.grad(f)))])
def test_an_array_that_the_caller_uses_in_float32_serves_the_game_too(cap, transform):
    rates = np.array([1.0, 0.4, 0.1])

    def build(tax):
        return cournot(COSTS + tax * rates, shared=cap and LinearConstraint(rates, ub=cap + tax))

    with jax.enable_x64(False):
        slope = transform(lambda tax: joined(build)(tax) @ rates)(1.0)
    assert slope == pytest.approx(rates @ cournot_jacobian(3) @ rates, rel=1e-5)
