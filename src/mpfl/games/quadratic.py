"""The paper's quadratic game."""

import numpy as np

from mpfl.arrays import Array
from mpfl.game.game import Game
from mpfl.game.player import Player
from mpfl.validation import MOST_SEED, require_count, require_number, require_room


def quadratic(
    seed: int = 0, *, players: int = 5, dimension: int = 10, samples: int = 100, coupling: float = 1.0
) -> Game:
    """Sample m of player i costs ½ xᵢᵀA xᵢ + Σⱼ xᵢᵀBᵢⱼ xⱼ + aᵀxᵢ.

    A and Bᵢⱼ (i < j) are symmetric, with random eigenvectors and eigenvalues uniform on [0.01, 0.1] and on
    [0, `coupling`]; Bⱼᵢ = −Bᵢⱼᵀ. The paper does not state a or the start: both are standard normal.
    """
    require_count("seed", seed, MOST_SEED, least=0)
    require_count("players", players, 1000)
    require_count("dimension", dimension)
    require_count("samples", samples)
    require_number("coupling", coupling)
    require_room("this game's data", int(samples) * (int(players) * int(dimension)) ** 2)
    rng = np.random.default_rng(seed)

    def symmetric(low: float, high: float) -> np.ndarray:
        vectors = np.linalg.qr(rng.standard_normal((samples, dimension, dimension))).Q
        return vectors * rng.uniform(low, high, (samples, 1, dimension)) @ vectors.mT

    blocks = {(i, j): symmetric(0.0, coupling) for i in range(players) for j in range(i + 1, players)}
    blocks |= {(j, i): -block.mT for (i, j), block in blocks.items()}

    def player(i: int) -> Player:
        data = {
            "A": symmetric(0.01, 0.1),
            "B": np.concatenate(
                [np.empty((samples, dimension, 0)), *(blocks[i, j] for j in range(players) if j != i)], 2
            ),
            "a": rng.standard_normal((samples, dimension)),
        }
        return Player(_loss, rng.standard_normal(dimension), data)

    return Game(map(player, range(players)))


def _loss(own: Array, others: Array, sample: dict[str, Array]) -> Array:
    return own @ (0.5 * sample["A"] @ own + sample["B"] @ others + sample["a"])
