"""The paper's spectrum-sensing game."""

import numpy as np

from mpfl.arrays import Array
from mpfl.game.game import Game
from mpfl.game.observation import Neighbors
from mpfl.game.player import Player
from mpfl.validation import MOST_SEED, require_count, require_number, require_room

TRUTH = np.array([0.3, 0.3, 0.3, 0.0, 0.0, 0.3, 0.3, 0.3])
"""The two transmitters' coefficients on the four basis functions."""
_TRANSMITTERS = np.array([[-0.5, 0.0], [0.5, 0.0]])


def spectrum(seed: int = 0, *, sensors: int = 10, antennas: int = 10, samples: int = 100, eta: float = 1.0) -> Game:
    """Sensors on a ring estimate two transmitters' spectra, each pulled towards its two neighbours' estimates.

    Sensor i minimises meanₛ Σₐ ½‖r − Φ̂ xᵢ‖² + (η·antennas/2) Σⱼ ½‖xᵢ − xⱼ‖², with r = Φ·TRUTH + noise.

    The paper gives no further parameters, so these are ours. The sensors stand evenly on the unit circle, and their
    antennas are scattered around them with deviation 0.1. The transmitters are at (±0.5, 0), and the gain over a
    distance δ is 1/(1 + δ²). The 20 frequencies span [0, 1]; the Gaussian basis functions have centres at 0.2, 0.4, 0.6
    and 0.8 and deviation 0.1. In Φ̂ each gain is off by 10% (one deviation), the noise has deviation 0.1, and the start
    is 0.
    """
    require_count("seed", seed, MOST_SEED, least=0)
    require_count("sensors", sensors, 10_000)
    require_count("antennas", antennas)
    require_count("samples", samples)
    require_number("eta", eta)
    require_room("this game's data", int(samples) * (160 * int(antennas) + 72 * int(sensors)))
    rng = np.random.default_rng(seed)
    basis = np.exp(-0.5 * ((np.linspace(0, 1, 20)[:, None] - np.array([0.2, 0.4, 0.6, 0.8])) / 0.1) ** 2)

    def channel(gains: np.ndarray) -> np.ndarray:
        """Φ, with a row per antenna and frequency, from gains of shape (..., antenna, transmitter)."""
        return np.einsum("...at,fb->...aftb", gains, basis).reshape(*gains.shape[:-2], -1, len(TRUTH))

    def sensor(index: int) -> Player:
        angle = 2 * np.pi * index / sensors
        positions = np.array([np.cos(angle), np.sin(angle)]) + 0.1 * rng.standard_normal((antennas, 2))
        gains = 1 / (1 + ((positions[:, None] - _TRANSMITTERS) ** 2).sum(-1))
        estimate = channel(gains * (1 + 0.1 * rng.standard_normal((samples, *gains.shape))))
        readings = channel(gains) @ TRUTH + 0.1 * rng.standard_normal(estimate.shape[:2])
        # A sample's loss needs only these sums over its antennas and frequencies.
        data = {"gram": estimate.mT @ estimate, "moment": np.einsum("srd,sr->sd", estimate, readings)}
        return Player(_loss, np.zeros(len(TRUTH)), data, {"pull": eta * antennas}, name=f"sensor-{index}")

    ring = np.roll(np.eye(sensors), 1, axis=1)
    return Game(map(sensor, range(sensors)), Neighbors((ring + ring.T) / 2))


def _loss(own: Array, neighbours: Array, sample: dict[str, Array], pull: Array) -> Array:
    """Up to terms without `own`."""
    return own @ (0.5 * sample["gram"] @ own - sample["moment"]) + 0.5 * pull * ((own - neighbours) ** 2).sum()
