import numpy as np
import pytest
from scipy.optimize import lsq_linear

from mpfl.local.spg import RUNAWAY, minimise


def least_squares(seed, players=5, size=8):
    rng = np.random.default_rng(seed)
    units = np.geomspace(1e-3, 1e3, size)
    matrices, targets = rng.standard_normal((players, 12, size)) / units, 3 * rng.standard_normal((players, 12))

    def evaluate(y):
        misses = np.einsum("prc,pc->pr", matrices, y) - targets
        return (misses**2).sum(1) / 2, np.einsum("prc,pr->pc", matrices, misses)

    answer = [lsq_linear(a * units, b, (-1, 1), "bvls").x for a, b in zip(matrices, targets, strict=True)]
    return evaluate, units, (matrices**2).sum(1), np.array(answer)


@pytest.mark.parametrize("seed", range(3))
def test_bounded_least_squares_in_any_units(seed):
    evaluate, units, metric, answer = least_squares(seed)
    found = minimise(evaluate, lambda y, _: np.clip(y, -units, units), np.zeros_like(metric), metric, tol=1e-12)
    np.testing.assert_allclose(found.y / units, answer, atol=1e-9)
    np.testing.assert_allclose(found.value, evaluate(found.y)[0])


def test_players_of_different_sizes_with_linear_and_proximal_terms():
    sizes, linear = np.array([1, 3, 2]), np.arange(6.0)

    def evaluate(y):
        return np.add.reduceat(y**2, [0, 1, 4]), 2 * y

    found = minimise(evaluate, lambda y, _: y, np.ones(6), np.ones(6), linear=linear, weight=3, center=2, sizes=sizes)
    np.testing.assert_allclose(found.y, (6 - linear) / 5)
    np.testing.assert_allclose(found.start_value, [1, 9, 11])


def test_each_player_ends_on_its_own():
    """One steps back from a pole, one starts beyond it, and one is unbounded below."""
    logarithmic = np.array([[True], [True], [False]])

    def evaluate(y):
        return np.where(logarithmic, y - np.log(y), -(y**2))[:, 0], np.where(logarithmic, 1 - 1 / y, -2 * y)

    found = minimise(evaluate, lambda y, _: y, np.array([[50.0], [-1.0], [1.0]]), np.full((3, 1), 1e-3))
    assert found.y[0, 0] == pytest.approx(1)
    assert (found.y[1, 0], np.isnan(found.value[1]), found.evaluations[1]) == (-1, True, 1)
    assert RUNAWAY <= found.y[2, 0] < np.inf
