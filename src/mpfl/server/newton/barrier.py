"""How far one round lowers the barrier."""

import math
from typing import NamedTuple

_ENDING = 1000
"""Within this many times the tolerance, steps aim straight at a zero barrier."""


class Aim(NamedTuple):
    barrier: float
    longest: float
    """The longest step."""
    keep: float
    """The share of a slack or a dual that a step leaves at least."""


def aim(gap: float, last_gap: float, steps: float, remaining: float = math.inf) -> Aim:
    """The faster the gap fell and the longer the steps were, the lower the barrier.

    Args:
        gap: The mean of s·y/weight.
        last_gap: The same a round ago, or 0 at the start.
        steps: The players' mean step since then.
        remaining: The error a round ago, in tolerances.
    """
    if last_gap and remaining * gap <= _ENDING * last_gap:
        # Centring would only wander along a continuum of equilibria, and so would steps that differ at all.
        return Aim(0.0, 0.99, 1e-4)
    centring = min(0.5, max(1e-3, (gap / last_gap) ** 1.5, (1 - steps) / 2)) if last_gap else 0.2
    return Aim(gap * centring, 1.0, centring / 20)
