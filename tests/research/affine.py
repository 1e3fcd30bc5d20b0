"""Small affine games, with their Jacobians and equilibria worked out in NumPy."""

from typing import NamedTuple

import numpy as np

import mpfl


class Affine(NamedTuple):
    game: mpfl.Game
    jacobians: np.ndarray
    """Sample m's gradients, stacked over the players, are jacobians[m] @ x + offsets[m]."""
    offsets: np.ndarray
    x0: np.ndarray

    @property
    def solution(self):
        return np.linalg.solve(self.jacobians.mean(0), -self.offsets.mean(0))

    @property
    def reference(self):
        return np.split(self.solution, len(self.game.players))


def loss(own, others, sample):
    return own @ (0.5 * sample["A"] @ own + sample["B"] @ others + sample["a"])


def affine(seed=0, players=3, size=2, samples=8):
    rng = np.random.default_rng(seed)
    dimension = players * size
    jacobians = 0.3 * rng.standard_normal((samples, dimension, dimension)) / np.sqrt(dimension)
    rotation = rng.standard_normal((dimension, dimension)) / np.sqrt(dimension)
    jacobians += rotation - rotation.T
    offsets, x0 = rng.standard_normal((samples, dimension)), 5 * rng.standard_normal(dimension)
    members = []
    for own in np.arange(dimension).reshape(players, size):
        roots = rng.standard_normal((samples, size, size)) / np.sqrt(size)
        jacobians[:, own[:, None], own] = 0.5 * roots @ roots.mT + 0.5 * np.eye(size)
        rows = jacobians[:, own]
        data = {"A": rows[:, :, own], "B": np.delete(rows, own, axis=2), "a": offsets[:, own]}
        members.append(mpfl.Player(loss, x0[own], data))
    return Affine(mpfl.Game(members), jacobians, offsets, x0)


def scalar_game(*losses, x0=1.0, **settings):
    """Players with one number each and no data, from losses of (own, others)."""

    def player(function):
        return mpfl.Player(lambda own, others, _: function(own[0], others), np.array([x0]), **settings)

    return mpfl.Game(map(player, losses))
