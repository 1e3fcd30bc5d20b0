"""A player's side of the equilibrium check: could it do better alone?"""

from typing import NamedTuple

import numpy as np

from mpfl import randomness
from mpfl.local.minimiser import Problem, Solution, evaluate
from mpfl.local.responder import Responder
from mpfl.oracles.jax.group import Group

_FRESH_SAMPLES = 65_536
# Proximal weights, relative to the stiffness. Without one, the best response to a linear loss would be infinitely
# far away however small its slope.
_FIRM, _SLIGHT = 1e-2, 1e-6
# Restarts, relative to the size of the strategy: near ones fall off a maximum or a saddle, far ones find other valleys.
_RESTARTS = (1e-2, -1e-2, 1.0, -1.0, 4.0, -4.0)


class Deviations(NamedTuple):
    """What the players report, with an entry each."""

    gains: np.ndarray
    distances: np.ndarray
    """From the strategy to a best response, in the units of the strategy. Infinite if a better one lies in another
    valley, since no tolerance excuses that."""
    sampled: np.ndarray
    """Whether the answer rests on freshly drawn samples."""


def find_deviations(group: Group, x: np.ndarray, others: np.ndarray, tolls: np.ndarray, seed: np.uint64) -> Deviations:
    """Search for better strategies than the feasible `x`, paying `tolls` for the use of shared constraints."""
    responder = Responder.of(group, seed, randomness.Purpose.CHECK, _FRESH_SAMPLES)
    found, _ = responder.measure(x, others, None)
    linear = tolls + responder.correction(x, others)[0]
    metric = found.curvature + _FIRM * found.stiffness

    def respond(start: np.ndarray, center: np.ndarray) -> Solution:
        solution, _ = responder.minimise(Problem(others, linear, center, _SLIGHT * found.stiffness, start, metric))
        return solution if responder.is_exact else solution._replace(value=whole_value(solution.y))

    def whole_value(y: np.ndarray) -> np.ndarray:
        return np.asarray(evaluate(responder.whole, y, others)[0]) + (tolls * y).sum(1)

    def energy(move: np.ndarray) -> np.ndarray:
        return (found.stiffness * move**2).sum(1) / 2

    def plunges(y: np.ndarray, value: np.ndarray) -> np.ndarray:
        """A convex loss falls by at most slope times distance. One that falls far more has a pole, as log x has."""
        slope_allows = np.maximum((found.gradient + linear) * (x - y), 0.0).sum(1)
        return current - value > np.maximum(10 * slope_allows, 1e-3 * np.abs(current) + 1e-9 * (1 + energy(x)))

    firm, _ = responder.minimise(Problem(others, linear, x, _FIRM * found.stiffness, x, metric))
    current = firm.start_value if responder.is_exact else whole_value(x)
    nearest, lowest, *_ = respond(firm.y, x)
    distances = np.where(plunges(nearest, lowest), np.inf, np.linalg.norm(firm.y - x, axis=1))
    to_beat = lowest + _SLIGHT * energy(nearest - x) - 1e-12 * (np.abs(current) + energy(x))

    streams = randomness.derive(seed, randomness.Purpose.CHECK, responder.index, 1)
    draws = randomness.uniform(streams, x.shape[1:])
    reach = _reach(x, others)
    direction = np.where(draws < 0.5, draws - 1, draws) * reach
    spread = np.full(len(x), np.nan)
    for restart in _RESTARTS:
        start = x + restart * direction
        # Beside a pole the stiffness is vast, and would pull a search that was centred on x back there.
        y, value, start_value, _ = respond(start, start)
        spread = np.fmax(spread, np.abs(start_value - firm.start_value))
        # In a convex problem no restart passes this test, however flat the valley and however inexact the search.
        better = value + _SLIGHT * (energy(y - x) + energy(y - nearest)) < to_beat
        elsewhere = (np.abs(y - nearest) > 1e-3 * np.minimum(reach, np.abs(x).max(1, keepdims=True) + 1)).any(1)
        plunged = plunges(y, value)
        distances = np.where(plunged | (better & elsewhere), np.inf, distances)
        lowest = np.where(plunged | better, np.minimum(lowest, value), lowest)

    # A short move that gains a good part of what any move changes is on a cliff, where nearness means nothing.
    on_a_cliff = firm.start_value - firm.value > np.maximum(spread / 10, 1e-9 * (np.abs(current) + energy(x)))
    distances = np.where(on_a_cliff, np.maximum(distances, reach[:, 0]), distances)
    gains = np.maximum(current - lowest, 0.0)
    undefined = np.isnan(distances) | np.isnan(gains)
    sampled = np.full(len(x), group.sampler is not None)
    return Deviations(np.where(undefined, np.inf, gains), np.where(undefined, np.inf, distances), sampled)


def _reach(x: np.ndarray, others: np.ndarray) -> np.ndarray:
    """A length that is natural for each player's strategy, even where that is zero."""
    own, seen = (np.abs(rows).max(1, keepdims=True, initial=0.0) for rows in (x, others))
    return np.where(own > 1e-6 * seen, np.maximum(own, 1e-3), np.where(seen > 0, np.maximum(seen, 1e-3), 1.0))
