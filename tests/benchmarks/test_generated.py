"""The generator's answers meet the KKT conditions of its games as they are written. No solver of mpfl's is used."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from scipy.linalg import block_diag
from scipy.optimize import LinearConstraint, NonlinearConstraint, nnls
from scipy.sparse import issparse

import mpfl
from benchmarks.generated import KINDS, flat, generate


def dense(matrix):
    return matrix.toarray() if issparse(matrix) else np.atleast_2d(matrix)


def rows_of(constraint, x):
    """Values, gradients, lower bounds and upper bounds."""
    match getattr(constraint, "onto", constraint):
        case mpfl.Box(lower, upper):
            return [(x, np.eye(len(x)), flat(lower), flat(upper))]
        case mpfl.FixedTotal(lower, upper, total):
            return rows_of([mpfl.Box(lower, upper), LinearConstraint(np.ones(len(x)), total, total)], x)
        case mpfl.Ball(radius, center):
            return rows_of(NonlinearConstraint(lambda y: jnp.linalg.norm(y - center)[None], -np.inf, radius), x)
        case LinearConstraint():
            return [(dense(constraint.A) @ x, dense(constraint.A), constraint.lb, constraint.ub)]
        case NonlinearConstraint(fun=function, lb=lower, ub=upper):
            return [(np.array(function(x)), np.array(jax.jacfwd(function)(x)), lower, upper)]
    return [rows for each in constraint or [] for rows in rows_of(each, x)]


def normal_cone(constraint, x):
    """The outward normals of the rows that bind."""
    normals = [np.zeros((0, len(x)))]
    for values, gradients, lower, upper in rows_of(constraint, x):
        slack = 1e-8 * (np.abs(gradients) @ (np.abs(x) + np.abs(x).mean()))
        assert (values >= lower - slack).all()
        assert (values <= upper + slack).all()
        normals += [gradients[values >= upper - slack], -gradients[values <= lower + slack]]
    return np.vstack(normals)


def observed(generated, parts, x, index):
    others = [part for other, part in enumerate(parts) if other != index]
    match generated.observe:
        case None:
            return flat(others)
        case mpfl.Neighbors(weights=weights):
            return dense(weights)[index] @ np.array(parts)
    total = sum(other.sum(0) if generated.observe.axis == 0 else other for other in others)
    return total / (len(others) if isinstance(generated.observe, mpfl.Mean) else 1)


def subgradients(player, own, others):
    """The loss's gradients at the point and, if it has kinks, just across each pattern of them."""
    x, unravel = ravel_pytree(own)

    def loss(y):
        def one(sample):
            return player["loss"](unravel(y), others, sample, **player["params"])

        return one(None) if player.get("data") is None else jax.vmap(one)(player["data"]).mean()

    nudges = (
        np.random.default_rng(0).standard_normal((3000, len(x))) if "weight" in player["params"] else np.zeros((1, 1))
    )
    return np.array(jax.vmap(jax.grad(loss))(x * (1 + 1e-11 * nudges)))


def kkt_residual(generated):
    """How far zero is from the sum of the subdifferentials and the normal cones, relative to the gradients."""
    x, unravel = ravel_pytree([player["x0"] for player in generated.players])
    x, strategies = generated.answer, jax.tree.map(np.array, unravel(generated.answer))
    contributions = [player.get("contribution", lambda own: own) for player in generated.players]

    def parts_of(strategies):
        return [contribution(own) for contribution, own in zip(contributions, strategies, strict=True)]

    def total(y):
        return sum(parts_of(unravel(y))).ravel()

    pairs = list(zip(generated.players, strategies, strict=True))
    parts = parts_of(strategies)
    hulls = [subgradients(*pair, observed(generated, parts, x, index)) for index, pair in enumerate(pairs)]
    cones = [block_diag(*[normal_cone(player["constraint"], flat(own)) for player, own in pairs])]
    for constraint, on_total in generated.shared:
        adding = np.array(jax.jacfwd(total)(x)) if on_total else np.eye(len(x))
        cones.append(normal_cone(constraint, np.array(total(x)) if on_total else x) @ adding)
    units = np.abs(x) + np.abs(x).mean() * (generated.traits.get("units", "same") == "same")
    scale = max(np.abs(block_diag(*hulls) * units).max(), 1.0)
    columns = np.vstack([block_diag(*hulls), *cones]) * units / scale
    weights = np.vstack(
        [block_diag(*[np.ones((len(hull), 1)) for hull in hulls]), np.zeros((sum(map(len, cones)), len(hulls)))]
    )
    return nnls(np.hstack([columns, weights]).T, np.r_[np.zeros(len(x)), np.ones(len(hulls))], maxiter=100_000)[1]


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("kind", ["polytope", "shared", "kinks", "roads", "network market", "logit pricing"])
def test_an_answer_meets_the_kkt_conditions(kind):
    generated = generate(0, kind)
    assert kkt_residual(generated) < 1e-7


def test_a_seed_gives_one_game():
    for kind in KINDS:
        first, second = generate(1, kind), generate(1, kind)
        assert first.traits == second.traits
        np.testing.assert_array_equal(first.answer, second.answer)
