"""When a run of small steps has come to rest, and when it has diverged. It needs only norms, which are sums."""

from typing import NamedTuple

import numpy as np

from mpfl.arrays import Array, namespace
from mpfl.server.accuracy import yardstick

_DIVERGENT_GROWTH = 1e15


class Gauge(NamedTuple):
    """What the server has measured so far."""

    size: Array
    """‖x‖."""
    peak: Array
    """The largest ‖x‖ of the run."""
    limit: Array
    """The size beyond which the run has diverged. It is 0 until something has moved."""
    residual: Array
    """The length of the last increments, relative to `peak`."""
    diverged: Array

    @staticmethod
    def first(size: float) -> "Gauge":
        return Gauge(np.float64(size), np.float64(size), np.float64(0.0), np.float64(1.0), np.False_)

    def after(self, length: Array, size: Array) -> "Gauge":
        """After increments of this `length` have led to a point of this `size`."""
        xp = namespace(length, size)
        peak = xp.maximum(self.peak, size)
        limit = xp.where((self.limit == 0) & (length > 0), _DIVERGENT_GROWTH * (peak + length), self.limit)
        residual = xp.where(length == 0, 0.0, length / xp.maximum(peak, length))
        diverged = ~xp.isfinite(length) | ((length > 0) & (size > limit))
        return Gauge(size, peak, limit, xp.where(xp.isfinite(length), residual, 1.0), diverged)


class Window(NamedTuple):
    """Estimates the distance left to go from how far x moves in windows of an eighth of the run so far.

    One round's increment says little: it is tiny if the step size is, and random if the compressor is. The windows end
    at fixed rounds, so the verdict does not depend on how the run is cut into chunks.
    """

    shortest: int
    opened: int = 0
    speed: float = np.inf
    """In the last window."""
    error: float = np.inf
    """The relative error estimated at the last window's end. It is infinite if x was not settling."""

    @property
    def closes(self) -> int:
        return self.opened + max(self.shortest, self.opened // 8)

    def next(self, round: int, distance: float, gauge: Gauge) -> "Window":
        """End this window at `round`, at this `distance` from where it began."""
        length, speed = self.closes - self.opened, distance / (round - self.opened)
        ratio = speed / self.speed if 0 < self.speed < np.inf else 1.0
        size = yardstick(float(gauge.size), float(gauge.peak), at_rest=ratio >= 1)
        if speed <= 1e-14 * size:  # only rounding moves it
            error = 0.0
        else:
            error = speed * length * max(1.0, ratio / (1 - ratio)) / size if ratio < 1 else np.inf
        return Window(self.shortest, round, speed, error)
