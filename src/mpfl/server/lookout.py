"""Reading an accelerated run: whether it is accurate, at the floor of rounding, or going nowhere."""

import math
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.linalg import norm

from mpfl.game.roster import Roster
from mpfl.server.accuracy import yardstick
from mpfl.server.calibration import Calibration
from mpfl.server.epoch import Epoch, Reading
from mpfl.server.forecast import Forecast

ROUNDING, NOISE = 1e-15, 1e-12
"""Relative residuals: one that cannot fall further, and one that is put down to rounding if it will not."""
_MOST_MAGNIFICATION = 1e6
"""Beyond this, a direction in which the residual does not change is taken to lie within a set of equilibria."""
_SLACK_OF_PARTS = 30.0
"""In units of the tolerance: the accuracy asked of each player and each shared constraint, by its own size."""
_ENDLESS_DRIFT = 1e10
_DIVERGENT_GROWTH = 1e15


class Trouble(IntEnum):
    NONE = 0
    DIVERGED = 1
    INFEASIBLE = 2
    STALLED = 3


@dataclass
class Lookout:
    """Points are in calibrated units, with the prices last."""

    tol: float
    player_peaks: np.ndarray
    landmark: np.ndarray
    """The point at which the residual last halved."""
    landmark_length: float = math.inf
    peak: float = 0.0
    first_size: float = 0.0
    slowness: float = 0.0
    """The most distance that halving the residual has taken, per unit of that residual."""

    def note(self, roster: Roster, x: np.ndarray) -> None:
        """Take in a joint strategy, in the game's units."""
        self.peak = max(self.peak, float(norm(x)))
        self.player_peaks = np.maximum(self.player_peaks, roster.root_mean_squares(x))

    def sizes(self, point: np.ndarray, scale: np.ndarray, at_rest: bool = False) -> np.ndarray:
        """What errors are relative to, in calibrated units and in the game's. Prices can grow, so do not count."""
        scaled = point[: len(scale)]
        length = float(norm(scaled * scale))
        size = yardstick(length, self.peak, at_rest)
        return np.array([norm(scaled) if size == length else size / scale.max(), size])

    def is_accurate(
        self, roster: Roster, calibration: Calibration, forecast: Forecast, epoch: Epoch, reading: Reading
    ) -> bool:
        """Estimate the error as the residual times the most that recent moves have been seen to magnify one."""
        count = roster.dimension
        scale = calibration.units[:count]
        allowed = self.tol * self.sizes(reading.point, scale)
        if reading.length > min(allowed[0], epoch.first_length / 10) or epoch.rounds < 3 or epoch.history.count < 2:
            return False

        # A player whose strategy is small needs digits of its own, unless it has shrunk to nothing.
        x = reading.point[:count] * scale
        shares = roster.root_mean_squares(reading.point[:count]) * math.sqrt(count)
        vanished = (shares <= 10 * allowed[0]) & (roster.root_mean_squares(x) <= 1e-6 * self.player_peaks)
        allowed[0] = (_SLACK_OF_PARTS * self.tol * shares).min(where=~vanished, initial=allowed[0])

        weights = np.pad(scale, (0, len(reading.point) - count))
        lengths = np.array([reading.length, norm(reading.residual * weights)])
        if self._hidden_error(reading.length) > allowed[0]:
            return False
        errors = epoch.history.magnification(epoch.pull, weights) * reading.length
        if (np.clip(errors, lengths, _MOST_MAGNIFICATION * lengths) > allowed).any():
            return False
        if forecast.misleads(roster, x, 3 * allowed[1]):
            return False
        if roster.shared is None:
            return True
        # Each row must hold to the digits of its own terms, of which a large coefficient on a zero has none.
        gaps = (reading.residual[: len(calibration.units)] * calibration.units * calibration.stiffness)[count:]
        return bool((np.abs(gaps) <= _SLACK_OF_PARTS * self.tol * (abs(roster.shared.matrix) @ np.abs(x))).all())

    def is_too_slow_for_float64(self, length: float, size: float) -> bool:
        """Whether a residual that can fall no further may still hide a hundred times the tolerance."""
        return 0 < 100 * self.tol * size < self._hidden_error(max(length, 1e-16 * size))

    def _hidden_error(self, length: float) -> float:
        """A residual's error if it lies along the slowest direction met. A mildly slow one is usually a plateau."""
        return length * self.slowness * min(1.0, self.slowness / 1e4)

    def mark(self, reading: Reading) -> None:
        """Take in a reading, for the landmark."""
        if reading.length < self.landmark_length / 2:
            if self.landmark_length > NOISE * norm(self.landmark):
                self.slowness = max(self.slowness, float(norm(reading.point - self.landmark)) / self.landmark_length)
            self.landmark, self.landmark_length = reading.point, reading.length

    def sees_drift(self, epoch: Epoch, reading: Reading) -> bool:
        """Whether the run has travelled out of all proportion to a residual that does not fall."""
        is_trial = reading.length > 4 * epoch.best_length
        if is_trial or self.landmark_length <= NOISE * norm(self.landmark):  # or wandering among equilibria
            return False
        endless = max(_ENDLESS_DRIFT * max(reading.length, self.landmark_length), 1e4 * self.first_size)
        return bool(norm(reading.point - self.landmark) > endless)

    def is_beyond_all_bounds(self, point: np.ndarray) -> bool:
        return bool(norm(point) > _DIVERGENT_GROWTH * max(self.first_size, 1.0))

    def diagnose(self, roster: Roster, point: np.ndarray, drifting: bool) -> Trouble:
        """Name the trouble by what has grown: nothing, the prices, or the strategies."""
        if not drifting and norm(point) < 100 * self.first_size:
            return Trouble.STALLED
        x, prices = np.split(point, [roster.dimension])
        return Trouble.INFEASIBLE if norm(prices) > 10 * norm(x) else Trouble.DIVERGED
