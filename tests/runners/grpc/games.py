"""Small games that between them use every kind of message."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from scipy.optimize import LinearConstraint

import mpfl

NAMES = ["alder", "birch", "cedar"]


def _loss(own, others, sample, pull):
    return 0.5 * ((own - sample) ** 2).sum() + 0.05 * (own**4).sum() + pull * own.sum() * jnp.mean(others)


def trio(observe=None, *, sizes=(4, 4, 4), shared=False, shift=0.0):
    """Three players with a table each. `shift` changes one number in the second one's."""
    random = np.random.default_rng(0)
    tables = [1 + random.standard_normal((20, size)) for size in sizes]
    tables[1][7, 0] += shift
    players = [
        mpfl.Player(_loss, random.standard_normal(size), table, {"pull": pull}, mpfl.Box(-2.0, 0.9), name)
        for name, size, table, pull in zip(NAMES, sizes, tables, (0.5, -0.4, 0.3), strict=True)
    ]
    limit = LinearConstraint(np.ones((1, sum(sizes))), -np.inf, 3.0) if shared else None
    return mpfl.Game(players, observe, limit)


def networks():
    """A game and a method with Equinox classes that no other process can import, as those of a script or a notebook."""

    class Network(eqx.Module):
        weights: np.ndarray
        activation: Callable
        gain: float = eqx.field(static=True, default=2.0)

        def __call__(self, row):
            return self.gain * self.activation(self.weights) @ row

    class Scaled(mpfl.Compressor):
        factor: float

        def encode(self, vector, key):
            return (self.factor * vector).astype(np.float32)

        def decode(self, message, key, dimension):
            return message.astype(np.float64) / self.factor

        def omega(self, dimension):
            return 0.0

    def loss(own, others, row):
        return (own(row) - 1 - 0.1 * others.sum()) ** 2

    tables = np.random.default_rng(0).standard_normal((2, 10, 3))
    game = mpfl.Game([mpfl.Player(loss, Network(np.zeros(3), jnp.tanh), table) for table in tables])
    return game, mpfl.c_pearl_sgd(0.02, 2, compressor=Scaled(4.0))


def beyond_float32():
    """Its data is a JAX array, and its equilibrium of 0.03 lies in digits that float32 does not hold."""

    def loss(own, others, row):
        return ((own - (row - 1e6) - others / 2) ** 2).sum()

    with jax.enable_x64(True):
        return mpfl.Game([mpfl.Player(loss, np.zeros(1), jnp.array([[1e6 + 0.01], [1e6 + 0.02]]))] * 2)


def chain():
    """The first and the last player do not observe each other."""
    return mpfl.Neighbors(np.array([[0, 1, 0], [0.5, 0, 0.5], [0, 1, 0]]))


def assert_same_run(result, expected, tolerance=0.0):
    assert (result.status, result.rounds) == (expected.status, expected.rounds)
    assert (result.bits_up, result.bits_down) == (expected.bits_up, expected.bits_down)
    np.testing.assert_allclose(np.concatenate(result.x), np.concatenate(expected.x), rtol=0, atol=tolerance)
    np.testing.assert_allclose(result.multipliers, expected.multipliers, rtol=0, atol=tolerance)
    if not tolerance:
        for name, column in expected.history.items():
            np.testing.assert_array_equal(result.history[name], column)
