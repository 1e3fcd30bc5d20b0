"""A stretch of Anderson acceleration on one fixed-point map, which ends when it stops making progress."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.linalg import norm

from mpfl.server.anderson import History

MOST_STEP_BITS = 32
_LEAST_DISTRUST = 1e-5
"""The rounding of the players' messages."""
_SURPRISE = 3.0
_TRUSTED_GROWTH = 30.0
_ANCHOR_TOLERANCE = 0.5
_LOOSEN, _TIGHTEN = 3.0, 8.0
_MOST_ESCAPES = 3


class Reading(NamedTuple):
    """A point and its residual, prices included, in calibrated units."""

    point: np.ndarray
    residual: np.ndarray
    length: float


class Move(NamedTuple):
    """A step in calibrated units, and the bits a coordinate that it needs."""

    step: np.ndarray
    bits: int = MOST_STEP_BITS


@dataclass
class Epoch:
    """With a `pull`, it solves residual = pull·(point − anchor) instead, then moves the anchor and loosens the pull.

    That is an inexact proximal-point iteration. It crosses the plateaus of games with linear losses and bounds, on
    which the residual is constant and plain acceleration has nothing to go by.
    """

    history: History
    anchor: np.ndarray
    last: np.ndarray
    best: np.ndarray
    patience: int
    pull: float = 0.0
    rounds: int = 0
    first_length: float = math.inf
    best_length: float = math.inf
    record: float = math.inf
    """The shortest pulled residual since the anchor moved."""
    milestone: float = math.inf
    idle: int = 0
    """Rounds since the pulled residual last fell by a tenth."""
    setbacks: float = 0.0
    predicted: float = math.inf
    distrust: float = _LEAST_DISTRUST
    mixing: float = 1.0
    longest: float = 0.0
    """The longest step so far. The next may be only so many times longer."""
    gain: float = 0.0
    """The map's largest Lipschitz ratio so far."""
    recent_gain: float = 0.0
    escapes: int = 0

    @staticmethod
    def begin(history: History, point: np.ndarray, patience: int, pull: float) -> "Epoch":
        history.clear()
        return Epoch(history, point, point, point, patience, pull)

    @property
    def is_fruitful(self) -> bool:
        return self.best_length < self.first_length / 2

    @property
    def outcome(self) -> np.ndarray:
        """The point to go on from."""
        return self.anchor if self.pull else self.best

    @property
    def damping_change(self) -> int:
        """How often to double the damping. The map is mildest, yet still moves, when its gain is about 1."""
        if self.gain > 1.5:
            return max(2, int(math.log2(min(self.gain, 64))))
        return -3 if self.gain < 0.5 or self.recent_gain < 0.05 else 0

    def observe(self, reading: Reading) -> None:
        point, residual, length = reading
        if self.rounds == 0:
            self.anchor, self.first_length, self.longest = point, length, length
        pulled = residual - self.pull * (point - self.anchor) if self.pull else residual
        self.history.add(point - self.last, pulled)
        if self.escapes < _MOST_ESCAPES and self.history.is_repelled():
            # Extrapolation would go back to the point that repels, such as the pole of a contest at zero effort.
            # It may after a few tries, since an equilibrium can repel too.
            self.history.forget_all_but_newest()
            self.best, self.best_length, self.predicted, self.escapes = point, length, math.inf, self.escapes + 1
        self.last, self.rounds = point, self.rounds + 1
        if length < 1.001 * self.best_length:  # on a plateau, the latest point is as good as any
            self.best, self.best_length = point, min(length, self.best_length)
        self._learn(float(norm(pulled)))
        if self.pull and norm(pulled) <= _ANCHOR_TOLERANCE * self.pull * norm(point - self.anchor):
            self.history.shift(self.pull * (point - self.anchor), self.pull * (1 - 1 / _LOOSEN))
            self.anchor, self.pull, self.setbacks = point, self.pull / _LOOSEN, max(0.0, self.setbacks - 0.3)
            self.record, self.milestone, self.idle = length, length, 0

    def _learn(self, length: float) -> None:
        """Adjust the step length to the map's slope, and the trust in old points to how well they predicted."""
        if not math.isnan(gain := self.history.gain()):
            self.gain, self.recent_gain = max(self.gain, gain), max(gain, 0.8 * self.recent_gain)
            self.mixing = min(4 * self.mixing, 1 / max(gain, 1e-9))
        if length > _SURPRISE * self.predicted:
            self.distrust = min(4 * self.distrust, 1.0)
            if length >= self.record:
                self.history.forget_older_half()
        else:
            self.distrust = max(self.distrust / 2, _LEAST_DISTRUST)
        self.record = min(self.record, length)
        if length < 0.9 * self.milestone:
            self.milestone, self.idle = length, 0
        elif not self.history.is_filling:  # an affine game can show no progress until its last direction is learnt
            self.idle += 1

    def next_move(self) -> Move | None:
        """Where to go from the last point, or `None` if the epoch is over."""
        if self.idle > self.patience:
            return self._tighten() if 0 < self.pull < 0.2 * self.gain and self.setbacks < 4 else None
        move, residual, doubt = self.history.extrapolate(self.distrust)
        step = move + self.mixing * residual
        self.predicted = float(norm(residual)) * max(1.0, self.mixing * self.gain) + doubt
        if (excess := float(norm(step)) / (_TRUSTED_GROWTH * self.longest)) > 1:
            step, self.predicted = step / excess, math.inf
        self.longest = max(self.longest, float(norm(step)))
        # Enough bits that rounding the step does not spoil the residual it is meant to reach.
        reach = float(norm(step)) * max(self.recent_gain, 1e-3) / max(min(self.predicted, self.record), 1e-300)
        return Move(step, 2 * math.ceil(min(MOST_STEP_BITS, 9 + math.log2(max(1.0, reach))) / 2))

    def retreat(self, point: np.ndarray) -> Move:
        """Back away from a point at which some loss is undefined."""
        self.mixing, self.distrust = self.mixing / 4, min(10 * self.distrust, 1.0)
        self.idle += 1
        return Move(0.75 * (self.best - point))

    def _tighten(self) -> Move:
        self.history.clear()
        self.pull, self.setbacks, self.idle = self.pull * _TIGHTEN, self.setbacks + 1, 0
        self.record = self.milestone = self.predicted = math.inf
        self.mixing, self.distrust = 1 / max(self.gain, 1e-3), _LEAST_DISTRUST
        return Move(self.anchor - self.last)
