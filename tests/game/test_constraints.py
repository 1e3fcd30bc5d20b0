from functools import cache

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import brentq

import mpfl
from mpfl.game.shape import Shape

SIZE = 6


@cache
def compiled(kind):
    return jax.jit(kind.project)


def project(constraint, point, metric):
    with jax.enable_x64(True):
        fitted = constraint.fit(Shape.of(point))
        return np.asarray(compiled(type(fitted))(fitted, point, metric))


@given(st.integers(0, 2**32), st.sampled_from([1.0, 1e3, 1e7]), st.sampled_from([0.0, 0.3, 1.0]))
def test_fixed_total_matches_a_root_finder(seed, distance, fullness):
    rng = np.random.default_rng(seed)
    lower, metric = rng.standard_normal(SIZE), 10 ** rng.uniform(-3, 3, SIZE)
    upper = lower + rng.choice([0.0, 0.5, 2.0], SIZE)
    total, point = lower.sum() + fullness * (upper - lower).sum(), distance * rng.standard_normal(SIZE)
    if fullness == 0.3:
        upper[0], lower[1] = np.inf, -np.inf

    def at(shift):
        return np.clip(point - shift / metric, lower, upper)

    if fullness == 0.3:
        expected = at(brentq(lambda shift: at(shift).sum() - total, -1e13, 1e13, xtol=1e-15, maxiter=500))
    else:
        expected = upper if fullness else lower
    nearest = project(mpfl.FixedTotal(lower, upper, total), point, metric)
    np.testing.assert_allclose(nearest, expected, atol=1e-12 * distance)
    assert ((lower <= nearest) & (nearest <= upper)).all()
    assert nearest.sum() == pytest.approx(total, abs=1e-14 * (1 + np.abs(nearest).sum()))


@given(st.integers(0, 2**32), st.sampled_from([1e14, 1e20, 1e40]))
def test_a_point_beyond_all_digits_projects_to_the_right_corner(seed, distance):
    rng = np.random.default_rng(seed)
    point, metric = distance * rng.standard_normal(SIZE), 10 ** rng.uniform(-2, 2, SIZE)
    corner = np.eye(SIZE)[(point * metric).argmax()]
    np.testing.assert_allclose(project(mpfl.Simplex(), point, metric), corner, atol=1e-11)


@given(st.integers(0, 2**32))
def test_simplex_matches_the_sorting_rule(seed):
    point = 2 * np.random.default_rng(seed).standard_normal(SIZE)
    threshold = ((np.cumsum(np.sort(point)[::-1]) - 3) / np.arange(1, SIZE + 1)).max()
    np.testing.assert_allclose(project(mpfl.Simplex(3.0), point, 1.0), np.maximum(point - threshold, 0), atol=1e-13)


@given(st.integers(0, 2**32))
def test_ball_meets_its_optimality_condition(seed):
    rng = np.random.default_rng(seed)
    center, metric = rng.standard_normal(SIZE), 10 ** rng.uniform(-4, 4, SIZE)
    offset = 30 * rng.standard_normal(SIZE)
    multiplier = brentq(lambda value: np.linalg.norm(offset * metric / (metric + value)) - 2, 0, 1e9, xtol=1e-18)
    expected = center + offset * metric / (metric + multiplier)
    np.testing.assert_allclose(project(mpfl.Ball(2.0, center), center + offset, metric), expected, atol=1e-9)
    assert (project(mpfl.Ball(2.0, center), center + 0.1, metric) == center + 0.1).all()


@pytest.mark.parametrize("method", [None, mpfl.pearl_sgd(0.2, 5)], ids=["auto", "pearl"])
def test_every_set_in_one_game(method):
    target = np.array([3.0, -4.0])
    nearest = [
        (mpfl.Box([0, -np.inf], [1, 0]), [1, -4]),
        (mpfl.Simplex(), [1, 0]),
        (mpfl.Ball(1.0), [0.6, -0.8]),
        (mpfl.FixedTotal(-3, 5, 1.0), [4, -3]),
        (lambda x: x - x.mean(), [3.5, -3.5]),
    ]
    players = [mpfl.Player(lambda own, *_: ((own - target) ** 2).sum(), np.zeros(2), constraint=c) for c, _ in nearest]
    np.testing.assert_allclose(mpfl.solve(mpfl.Game(players), method).x, [x for _, x in nearest], atol=1e-7)


def test_bounds_may_be_a_pytree():
    def loss(own, *_):
        return ((own["a"] - 5) ** 2).sum() + (own["b"] - 5) ** 2

    box = mpfl.Box(0.0, {"a": np.array([1.0, 2.0]), "b": 3.0})
    (x,) = mpfl.solve(mpfl.Game([mpfl.Player(loss, {"a": np.zeros(2), "b": 0.0}, constraint=box)])).x
    np.testing.assert_allclose([*x["a"], x["b"]], [1, 2, 3], atol=1e-7)
