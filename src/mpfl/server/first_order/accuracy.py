"""How far the strategies are from an equilibrium, as far as residuals can tell."""

import math
from dataclasses import dataclass

from mpfl.server.accuracy import yardstick

_LEAST_CONDITION = 1e7
"""The error is taken to be at least this many residuals, since a slow direction shows only once it dominates them."""
_LOCAL = 1e-9
"""A condition is forgotten once the residual has fallen this far without showing it again: it was a plateau's."""


@dataclass
class Accuracy:
    """The error is estimated as `condition`·`residual`. All lengths are in the units of the strategies."""

    size: float
    peak: float
    """The largest size so far."""
    residual: float = math.inf
    rounding: float = 0.0
    """The residual that rounding alone may cause."""
    anchor_residual: float = math.inf
    condition: float = 1.0
    seen_at: float = 0.0
    """The residual at which the condition showed."""

    def observe(self, size: float, residual: float, rounding: float, from_anchor: float) -> None:
        """Two points are at most their errors apart, so their distance over their residuals bounds the condition."""
        self.size, self.peak, self.residual, self.rounding = size, max(self.peak, size), residual, rounding
        both = residual + self.anchor_residual + rounding
        if residual + rounding < _LOCAL * self.seen_at:
            self.condition, self.seen_at = 1.0, 0.0
        if from_anchor > self.condition * both > 0:
            self.condition, self.seen_at = from_anchor / both, both

    @property
    def is_rounding(self) -> bool:
        return self.residual <= self.rounding

    def meets(self, tol: float, is_noise: bool) -> bool:
        """Whether the error is within `tol`. Only a residual that can fall no further is spared the margin."""
        at_rest = is_noise or self.is_rounding
        allowed = tol * yardstick(self.size, self.peak, at_rest)
        error = self.condition * max(self.residual, self.rounding / 8)
        return error <= allowed and (at_rest or _LEAST_CONDITION * self.residual <= allowed)
