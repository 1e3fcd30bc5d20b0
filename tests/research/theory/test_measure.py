import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import minimize

import mpfl
from mpfl.research import operator
from mpfl.research.theory import constants, equilibrium
from tests.research.affine import affine, scalar_game


def expected(made):
    """μ, ℓ and the two L, from the samples' matrices."""
    jacobian, size = made.jacobians.mean(0), len(made.x0) // len(made.game.players)
    inverse = np.linalg.inv(jacobian)
    blocks = np.array([made.jacobians[:, i : i + size, i : i + size] for i in range(0, len(made.x0), size)])
    return (
        np.linalg.eigvalsh(jacobian + jacobian.T)[0] / 2,
        2 / np.linalg.eigvalsh(inverse + inverse.T)[0],
        np.linalg.eigvalsh(blocks.mean(1)).max(),
        np.linalg.eigvalsh(blocks).max(),
    )


def largest_variance(made):
    """By a search over the sphere, on which a convex function's maximum lies."""
    centre = made.solution

    def negative(direction):
        x = centre + np.linalg.norm(made.x0 - centre) * direction / np.linalg.norm(direction)
        return -(made.jacobians @ x + made.offsets).var(0).sum()

    return -min(minimize(negative, start).fun for start in np.random.default_rng(0).standard_normal((6, len(centre))))


def four(found):
    return found.mu, found.ell, found.smoothness, found.sample_smoothness


def test_an_affine_game_has_exact_constants():
    made = affine()
    found = constants(made.game)
    assert four(found) == pytest.approx(expected(made), rel=1e-10)
    assert found.variance == pytest.approx(largest_variance(made), rel=1e-7)
    assert found.distance == pytest.approx(np.linalg.norm(made.x0 - made.solution))
    assert (found.estimated, found.constrained, found.strongly_monotone) == (frozenset(), False, True)
    np.testing.assert_allclose(equilibrium(made.game), made.reference, rtol=1e-12)


def test_a_game_too_large_for_matrices_gets_labelled_estimates(monkeypatch):
    monkeypatch.setattr(operator, "_MAX_DENSE_WORK", 0)
    made = affine(players=9, size=8)
    found = constants(made.game, made.reference)
    assert four(found) == pytest.approx(expected(made), rel=1e-3)
    assert found.variance == pytest.approx(largest_variance(made), rel=0.05)
    assert found.estimated == {"mu", "ell", "smoothness", "sample_smoothness", "variance"}


def test_players_of_different_shapes_who_see_a_sum():
    # Cournot with a price of 9 − total and a cost of q²/2 a unit: J = I + ones + the owners' blocks of ones.
    def loss(own, others, _):
        return (own**2).sum() / 2 - (9 - own.sum() - others) * own.sum()

    game = mpfl.Game([mpfl.Player(loss, np.zeros(units)) for units in (1, 2, 1)], mpfl.Sum(axis=0))
    jacobian = np.eye(4) + 1 + np.equal.outer([0, 1, 1, 2], [0, 1, 1, 2])
    found = constants(game)
    assert (found.mu, found.ell) == pytest.approx(np.linalg.eigvalsh(jacobian)[[0, -1]])
    assert (found.smoothness, found.variance) == pytest.approx((5, 0))


def test_a_nonlinear_game_gets_its_worst_curvature_between_start_and_equilibrium():
    # The curvature is cosh x: 1 at the equilibrium, 0, and cosh 2 at the start.
    found = constants(scalar_game(lambda x, _: jnp.cosh(x), x0=2.0), [np.zeros(1)])
    assert four(found) == pytest.approx((1, math.cosh(2), math.cosh(2), math.cosh(2)))
    assert {"mu", "ell", "smoothness"} <= found.estimated


def test_a_sampler_is_measured_on_its_draws():
    def draw(key):
        return 3 * jax.random.normal(key)

    player = mpfl.Player(lambda own, _, sample: ((own - sample) ** 2).sum() / 2, np.ones(1), draw)
    found = constants(mpfl.Game([player]), [np.zeros(1)])
    assert (found.mu, found.variance) == pytest.approx((1, 9), rel=0.05)
    assert "variance" in found.estimated


@pytest.mark.parametrize(("sign", "mu"), [(-1, 0.0), (1, -3.0)])
def test_a_game_that_is_not_strongly_monotone_is_recognised(sign, mu):
    found = constants(scalar_game(lambda x, y: 3 * x * y[0], lambda x, y: sign * 3 * x * y[0]))
    assert (found.mu, found.strongly_monotone, found.kappa) == (pytest.approx(mu), False, math.inf)


def test_a_start_without_derivatives_is_refused():
    with pytest.raises(mpfl.InputError, match="not finite at the start"):
        constants(scalar_game(lambda x, _: -jnp.log(x), x0=0.0))


def test_a_constrained_equilibrium_comes_from_the_default_solver():
    game = scalar_game(lambda x, _: (x - 5) ** 2, constraint=mpfl.Box(0.0, 2.0))
    found = constants(game)
    assert (found.distance, found.mu, found.constrained) == (pytest.approx(1), pytest.approx(2), True)


@pytest.mark.parametrize("centre", [0.0, 3.0])
def test_a_loss_that_is_flat_at_its_equilibrium_is_not_strongly_monotone(centre):
    found = constants(scalar_game(lambda x, _: (x - centre) ** 4))
    assert (found.mu, found.strongly_monotone) == (0, False)


def test_a_pole_on_a_bound_is_left_out_of_the_estimates():
    # The curvature is 2/x²: 0.08 at the start, 5, and 0.5 at the equilibrium, 2.
    game = scalar_game(lambda x, _: x - 2 * jnp.log(x), x0=5.0, constraint=mpfl.Box(0.0, 9.0))
    assert four(constants(game)) == pytest.approx((0.08, 0.5, 0.5, 0.5))
    assert mpfl.solve(game, mpfl.pearl_sgd("theory", 2)).x[0] == pytest.approx(2, rel=1e-4)


def test_a_result_serves_as_the_reference():
    game = scalar_game(lambda x, _: (x - 5) ** 2)
    assert constants(game, mpfl.solve(game)).distance == pytest.approx(4, rel=1e-5)


def test_a_results_players_are_matched_by_name():
    players = [mpfl.Player(lambda x, *_, at=at: (x[0] - at) ** 2, np.array([at]), name=str(at)) for at in (1.0, 5.0)]
    result = mpfl.solve(mpfl.Game(players[::-1]))
    assert constants(mpfl.Game(players), result).distance == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("measure", [constants, equilibrium])
def test_what_is_not_a_game_is_refused(measure):
    with pytest.raises(mpfl.InputError, match="needs a Game, not a function"):
        measure(mpfl.games.quadratic)
