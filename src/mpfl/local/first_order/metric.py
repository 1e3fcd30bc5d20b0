"""A diagonal metric for each player's strategy, from differences of its gradient."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

_PROBES = 8
_PROBE_LENGTH = 1e-4
"""Relative to the strategy."""
_FLAT = 1e-9
"""A gradient that a probe changes by less than this fraction is taken to be constant."""
_STALE = 4.0
"""A metric is replaced once an entry is off by this factor."""


class Metric(NamedTuple):
    """Each array has a row per player."""

    diagonal: np.ndarray
    slope: np.ndarray
    """The steepest slope that the player has met along a coordinate without curvature."""
    reach: np.ndarray
    """The largest coordinate that it has had, or −1 before the first measurement."""
    energy: np.ndarray
    """The largest Σ D·x² + gradient²/D so far: a size in the units of the loss, whatever those of the strategy."""

    @staticmethod
    def unit(players: int, size: int) -> "Metric":
        zeros = np.zeros((players, 1))
        return Metric(np.ones((players, size)), zeros, zeros - 1, zeros)


@np.errstate(all="ignore")
def remeasure(
    gradient: Callable[[np.ndarray], np.ndarray],
    project: Callable[[np.ndarray, np.ndarray], np.ndarray],
    x: np.ndarray,
    prices: np.ndarray,
    old: Metric,
    signs: np.ndarray,
    uniform: bool,
) -> tuple[Metric, np.ndarray]:
    """One step of Ruiz's equilibration: Dⱼ = ‖Hⱼ ∘ s‖/sⱼ with s = D^(-1/2), where Hⱼ is a row of the own Hessian.

    Along a coordinate without curvature, Dⱼ is slope/reach. The norms are exact for a separable loss, and for up to
    eight coordinates.

    Args:
        gradient: The players' gradients, as a function of their own strategies.
        project: The projection onto their sets in a metric.
        x: Their feasible strategies.
        prices: What they pay for each coordinate.
        old: The metric so far.
        signs: A fixed random ±1 for each coordinate.
        uniform: Whether the projection ignores the metric, which must then be one number for all coordinates.

    Returns:
        The metric, and the players for whom it changed.
    """
    scale = old.diagonal**-0.5
    extent = np.abs(x / scale).max(1, keepdims=True)
    length = _PROBE_LENGTH * scale * np.where(extent > 0, extent, 1 / scale.max(1, keepdims=True))
    length = np.where(extent > 0, np.minimum(length, 10 * _PROBE_LENGTH * np.abs(x).max(1, keepdims=True)), length)
    changes, moves = np.zeros_like(x), np.zeros_like(x)
    count = min(_PROBES, 1 << (x.shape[1] - 1).bit_length())
    for number in range(count):
        # Rows of a Hadamard matrix are orthogonal, which random signs alone are not.
        probe = length * np.where(np.bitwise_count(np.arange(x.shape[1]) & number) % 2, -signs, signs)
        ahead, behind = project(x + probe, old.diagonal), project(x - probe, old.diagonal)
        changes += (gradient(ahead) - gradient(behind)) ** 2
        moves += (ahead - behind) ** 2
    change, here = np.sqrt(changes / count), np.abs(gradient(x))
    curvature = change / np.maximum(np.sqrt(moves / count), length)

    flat = change <= _FLAT * here
    slope = np.fmax(old.slope, np.maximum(here, np.abs(prices)).max(1, keepdims=True, where=flat, initial=0.0))
    reach = np.maximum(old.reach, np.abs(x).max(1, keepdims=True))
    stiffest = curvature.max(1, keepdims=True, where=~flat, initial=0.0)
    diagonal = np.where(flat, np.where(slope > 0, slope / np.where(reach > 0, reach, 1.0), stiffest), curvature)
    diagonal = np.where(np.isfinite(diagonal) & (diagonal > 1e-200), diagonal, old.diagonal)
    diagonal = np.where(uniform, diagonal.max(1, keepdims=True), diagonal)
    changed = (np.abs(np.log(diagonal / old.diagonal)) > np.log(_STALE)).any(1)
    adopted = changed[:, None] | (old.reach < 0)
    diagonal = np.where(adopted, diagonal, old.diagonal)
    energy = np.nan_to_num((diagonal * x**2 + here**2 / diagonal).sum(1, keepdims=True), posinf=0.0)
    return Metric(diagonal, slope, reach, np.maximum(old.energy, energy)), changed
