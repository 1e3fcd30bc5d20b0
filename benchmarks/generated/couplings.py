"""Monotone affine operators, under each kind of observation."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag
from scipy.sparse import csr_array

import mpfl

COUPLINGS = ["potential", "rotating", "mixed", "bilinear", "aggregative"]
FEATURES = 6
_TOTAL = 3
"""The size of a contribution."""


class Coupling(NamedTuple):
    """Player i sees `others = seen[i] @ x`, and its gradient is `own_blocks[i] @ own + cross[i] @ others`.

    Its loss may also have a convex function of `own_features[i] @ own + other_features[i] @ others`.
    """

    observe: object
    seen: list
    own_blocks: list
    cross: list
    own_features: list
    other_features: list
    contributions: list | None = None
    """The matrices that map each strategy to its part of the total, where there is a total."""

    def jacobian(self):
        return block_diag(*self.own_blocks) + np.vstack([c @ s for c, s in zip(self.cross, self.seen, strict=True)])


def draw_coupling(rng, observation, kind, sizes):
    if observation == "everything":
        return _everything(rng, kind, sizes)
    return (_neighbors if observation == "neighbors" else _total)(rng, observation, kind, sizes)


def _positive_definite(rng, size):
    rotation = np.linalg.qr(rng.standard_normal((size, size))).Q
    return rotation * 10 ** rng.uniform(rng.uniform(-3, -0.3), 0, size) @ rotation.T


def _skew(rng, size, mask=1.0):
    matrix = rng.standard_normal((size, size)) * mask / np.sqrt(2 * size)
    return matrix - matrix.T


def _features(rng, size):
    return rng.standard_normal((FEATURES, size)) / np.sqrt(size)


def _everything(rng, kind, sizes):
    owners = np.repeat(np.arange(len(sizes)), sizes)
    dimension, same = len(owners), owners[:, None] == owners
    symmetric, skew = _positive_definite(rng, dimension), _skew(rng, dimension, ~same)
    jacobian = {
        "potential": symmetric,
        "mixed": symmetric + 10 ** rng.uniform(-1, 0.5) * skew,
        "rotating": symmetric * same * 10 ** rng.uniform(-1.5, 0) + skew,
        "bilinear": skew,
        "aggregative": 1.0 + same + np.diag(10 ** rng.uniform(-1.5, 0.5, dimension)),
    }[kind]
    features, identity = _features(rng, dimension), np.eye(dimension)
    parts = [
        (identity[~own], jacobian[own][:, own], jacobian[own][:, ~own], features[:, own], features[:, ~own])
        for own in owners == np.arange(len(sizes))[:, None]
    ]
    return Coupling(None, *map(list, zip(*parts, strict=True)))


def _total(rng, observation, kind, sizes):
    players, width = len(sizes), _TOTAL if observation == "contribution" else sizes[0]
    maps = [rng.standard_normal((width, size)) if observation == "contribution" else np.eye(size) for size in sizes]
    divisor = players - 1 if observation == "mean" else 1
    seen = [np.hstack([each * (j != i) for j, each in enumerate(maps)]) / divisor for i in range(players)]
    symmetric, skew = _positive_definite(rng, width), _skew(rng, width) * (kind in ("mixed", "rotating"))
    # Under a mean, players are drawn to each other. Under a sum, they crowd each other out.
    pull = (-symmetric if observation == "mean" else symmetric) + skew
    own_blocks = [each.T @ symmetric @ each + _positive_definite(rng, each.shape[1]) for each in maps]
    features = _features(rng, width) / np.sqrt(players)
    observe = mpfl.Mean() if observation == "mean" else mpfl.Sum()
    cross, own_features = [each.T @ pull for each in maps], [features @ each for each in maps]
    return Coupling(observe, seen, own_blocks, cross, own_features, [features * divisor] * players, maps)


def _neighbors(rng, _, kind, sizes):
    players, size = len(sizes), sizes[0]
    weights, ring = np.zeros((players, players)), np.arange(players)
    for targets in (np.roll(ring, 1), rng.permutation(players)):
        weights[ring, targets] = rng.uniform(0.2, 1, players)
    np.fill_diagonal(weights, 0)
    if kind in ("potential", "aggregative"):
        weights += weights.T
    symmetric, degrees = _positive_definite(rng, size), (weights.sum(0) + weights.sum(1)) / 2
    return Coupling(
        mpfl.Neighbors(csr_array(weights)),
        np.split(np.kron(weights, np.eye(size)), players),
        [degree * symmetric + _positive_definite(rng, size) for degree in degrees],
        [rng.choice([-1, 1]) * symmetric] * players,
        [_features(rng, size) for _ in sizes],
        [np.zeros((FEATURES, size))] * players,
    )
