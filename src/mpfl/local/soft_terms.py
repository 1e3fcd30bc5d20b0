"""Terms of a loss that a far stiffer pull towards the other players hides from its gradient.

A residual is then all pull, and says nothing of the directions that the pull leaves free. The loss's value still shows
the other terms, since the pull enters it only squared.
"""

import numpy as np

from mpfl.local.losses import Losses
from mpfl.local.newton.iterate import scatter

SOFT = 1e-6
"""Of the pull. Terms above this still show in a residual that is down to rounding."""
_LONG, _SHORT = 1e-5, 5e-10
"""Relative moves of the others. The short one's square lies between the rounding of soft terms and that of the pull."""
_BITS = 40
"""Of the grid on which numbers that differ only by rounding become equal."""


def soft_terms(losses: Losses, x: np.ndarray, others: np.ndarray, energy: np.ndarray) -> np.ndarray:
    """Each player's loss if it consists of such terms, and else zero. `energy` is the size of all terms, or zero."""
    value = losses.evaluate(x, others)[0]
    if not ((np.abs(value) < SOFT * energy) | ((energy == 0) & (value != 0))).any():
        return np.zeros(len(value))
    soft = _if_soft(losses, x, others)
    return np.where(soft != 0, soft, _if_soft(losses, _coarse(x), _coarse(others)))


def _if_soft(losses: Losses, x: np.ndarray, others: np.ndarray) -> np.ndarray:
    value = losses.evaluate(x, others)[0]
    length = np.abs(others) + losses.others_owners.spread(losses.owners.max(np.abs(x)))
    direction = np.copysign(np.where(length > 0, length, 1.0) * scatter(len(others)), others)

    def slope_and_curvature(step: float) -> tuple[np.ndarray, np.ndarray]:
        move = (others + step * direction) - others  # which is exact on both sides
        ahead, behind = (losses.evaluate(x, others + side * move)[0] - value for side in (1, -1))
        return (ahead - behind) / step, (ahead + behind) / step**2

    pull, (slope, nearby) = slope_and_curvature(_LONG)[1], slope_and_curvature(_SHORT)
    is_resolved = np.abs(nearby - pull) < pull / 2  # which the remainder of large terms that cancel is not
    is_error = SOFT * np.abs(value) * pull <= slope**2  # a slight move of the others would do away with it
    return np.where((np.abs(value) < SOFT * pull) & is_resolved & ~is_error, value, 0.0)


def _coarse(numbers: np.ndarray) -> np.ndarray:
    mantissa, exponent = np.frexp(numbers)
    return np.ldexp(np.round(np.ldexp(mantissa, _BITS)), exponent - _BITS)
