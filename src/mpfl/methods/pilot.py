"""The accelerating server's decisions: where to go next, what to ask of the players, and when to stop.

The players' increments are the residual of a fixed-point map. The pilot calibrates the units, then runs epochs of
Anderson acceleration on that map and adjusts the players' damping between them. After an epoch that brings nothing, it
falls back on the safe iteration for a stretch twice as long as the last.
"""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.linalg import norm

from mpfl.methods.accuracy import yardstick
from mpfl.methods.anderson import Anderson, History
from mpfl.methods.calibration import Calibration, aggregated_terms
from mpfl.methods.epoch import Epoch, Move, Reading
from mpfl.methods.fallback import Fallback
from mpfl.methods.local_work import Control, Mode
from mpfl.model.roster import Roster

_FIRST_DAMPING_EXPONENT = -3
_FIRST_PATIENCE = 15
_ROUNDING, _NOISE = 1e-15, 1e-12
"""Relative residuals: one that cannot fall further, and one that is put down to rounding if it will not."""
_MOST_MAGNIFICATION = 1e6
"""Beyond this, a direction in which the residual does not change is taken to lie within a set of equilibria."""
_SMALL_PLAYERS_SLACK = 30.0
_ENDLESS_DRIFT = 1e10
_MOST_DRIFTS = 3
_DIVERGENT_GROWTH = 1e15
_MOST_RETREATS = 30


class Trouble(IntEnum):
    NONE = 0
    DIVERGED = 1
    INFEASIBLE = 2
    STALLED = 3


class Phase(IntEnum):
    CALIBRATE = 0
    ACCELERATE = 1
    OFFER = 2
    """Acceleration's outcome is measured by the fallback's standard."""
    FALL_BACK = 3
    REST = 4


@dataclass
class _State:
    calibration: Calibration
    epoch: Epoch
    fallback: Fallback
    prices: np.ndarray
    price_steps: np.ndarray
    previous: np.ndarray
    """The last round's point."""
    landmark: np.ndarray
    """The point at which the residual last halved."""
    player_peaks: np.ndarray
    phase: Phase
    mode: Mode
    tol: float
    damping_exponent: int
    landmark_length: float = math.inf
    first_size: float = 0.0
    peak: float = 0.0
    step_bits: int = 0
    retreats: int = 0
    settled: bool = False
    stale: bool = False
    trouble: Trouble = Trouble.NONE
    suspicion: Trouble = Trouble.NONE
    """What a drift will be called, unless calibrating again shows that the units were to blame."""
    drifts: int = 0
    undefined_at: int = -1


class Pilot:
    """Sees only the roster and decoded messages. Without `steerable` players, it only accelerates."""

    def __init__(self, settings: Anderson, roster: Roster, steerable: bool, tol: float | None) -> None:
        self._roster, self._steerable, self._size = roster, steerable, roster.dimension
        prices = np.zeros(0 if roster.shared is None else len(roster.shared.lower))
        zero = np.zeros(roster.dimension + len(prices))
        self._state = _State(
            Calibration(np.ones_like(zero), np.ones_like(zero), zero),
            Epoch.begin(History.empty(settings.capacity(len(zero)), len(zero)), zero, _FIRST_PATIENCE, pull=0.0),
            Fallback(zero),
            prices=prices,
            price_steps=prices,
            previous=zero,
            landmark=zero,
            player_peaks=np.zeros(len(roster)),
            phase=Phase.CALIBRATE if steerable else Phase.ACCELERATE,
            mode=Mode.CALIBRATE if steerable else Mode.RESPOND,
            tol=tol or 0.0,
            # Stiffness allows for all of an aggregate's terms moving together, which is rare after the first rounds.
            damping_exponent=_FIRST_DAMPING_EXPONENT - round(math.log2(aggregated_terms(roster)) / 2),
        )

    @property
    def control(self) -> Control:
        """What the players are to do next."""
        state = self._state
        safe = state.phase in (Phase.OFFER, Phase.FALL_BACK)
        return Control(state.mode, (state.fallback if safe else state).damping_exponent, state.step_bits)

    @property
    def settled(self) -> bool:
        """Whether the current point seems to be within the tolerance of a fixed point."""
        return self._state.settled

    @property
    def trouble(self) -> Trouble:
        return self._state.trouble

    @property
    def undefined_at(self) -> int | None:
        """A coordinate of the player whose undefined loss ended the run, if one did."""
        return None if self._state.undefined_at < 0 else self._state.undefined_at

    @property
    def scale(self) -> np.ndarray:
        """The unit of each coordinate of the joint strategy."""
        return self._state.calibration.units[: self._size]

    def tolls(self) -> np.ndarray:
        """What the shared constraints charge for each coordinate."""
        assert self._roster.shared is not None
        return self._roster.shared.matrix.T @ self._state.prices

    def multipliers(self) -> np.ndarray:
        """The prices after their own step, which makes those of slack constraints exactly zero."""
        return self._state.prices + self._state.price_steps

    def tighten(self) -> None:
        """The players are not content: go on to a hundredth of the tolerance, in units measured afresh."""
        self._state.tol /= 100
        self._state.settled, self._state.stale = False, self._steerable

    def decide(self, x: np.ndarray, increments: Any, notes: Any) -> np.ndarray | None:
        """Take a round's messages, made at `x`. Returns the step to send, if any, and updates `control`."""
        state, point = self._state, np.concatenate([x, self._state.prices])
        units = state.calibration.units.copy()
        state.peak, state.settled = max(state.peak, float(norm(x))), state.phase is Phase.REST
        state.player_peaks = np.maximum(state.player_peaks, self._by_player(x))
        move = None
        if state.stale:
            state.phase, state.mode, state.stale, state.settled = Phase.CALIBRATE, Mode.CALIBRATE, False, False
        elif state.phase is Phase.CALIBRATE:
            self._calibrate(point, notes)
        elif state.phase is not Phase.REST:
            price_steps = self._price_steps(point, increments)
            residual = np.concatenate([increments, price_steps]) / units
            reading = Reading(point / units, residual, float(norm(residual)))
            move = self._accelerate(reading) if state.phase is Phase.ACCELERATE else self._fall_back(reading, notes)
            state.price_steps = np.nan_to_num(price_steps) if move is None else np.zeros_like(price_steps)
        state.previous, state.step_bits = point, 0 if move is None else move.bits
        if move is None:
            return None
        step = move.step * units
        state.prices = state.prices + step[self._size :]
        return step[: self._size]

    def _price_steps(self, point: np.ndarray, increments: np.ndarray) -> np.ndarray:
        """The shared constraints' increments: each is a player at the server, whose strategy is the price."""
        state, shared, x = self._state, self._roster.shared, point[: self._size]
        if shared is None:
            return state.prices
        rate = 1 / state.calibration.stiffness[self._size :]
        if state.phase is Phase.ACCELERATE:
            expected = x + increments
        else:
            expected = 2 * x - state.previous[: self._size] if state.mode is Mode.OPTIMISTIC else x
            rate /= self.control.damping
        return shared.price_steps(state.prices, rate, expected)

    def _calibrate(self, point: np.ndarray, notes: np.ndarray) -> None:
        state = self._state
        if not state.calibration.take(self._roster, point, notes):
            return
        if not state.calibration.was_stale:
            state.trouble = state.suspicion
        state.fallback.merit = state.landmark_length = math.inf  # measured in the old units
        state.suspicion = Trouble.NONE
        self._begin_epoch(point / state.calibration.units)

    def _begin_epoch(self, point: np.ndarray) -> None:
        state, last = self._state, self._state.epoch
        pull = 0.1 * (min(last.gain, 1.0) or 1.0) if last.rounds else 0.0
        patience = last.patience if last.is_fruitful or not last.rounds else last.patience * 3 // 2
        state.epoch = Epoch.begin(last.history, point, patience, pull)
        state.phase, state.mode = Phase.ACCELERATE, Mode.RESPOND

    def _accelerate(self, reading: Reading) -> Move | None:
        state, epoch = self._state, self._state.epoch
        if not math.isfinite(reading.length):
            state.retreats += 1
            if state.first_size and state.retreats <= _MOST_RETREATS:
                return epoch.retreat(reading.point)
            state.trouble, state.undefined_at = Trouble.DIVERGED, int(np.isfinite(reading.residual).argmin())
            return None
        state.retreats, state.first_size = 0, state.first_size or float(norm(reading.point)) + reading.length
        epoch.observe(reading)

        size, scaled_size = self._sizes(reading.point, at_rest=False)
        damping = max(1.0, self.control.damping)
        if reading.length <= _ROUNDING * scaled_size / damping:
            state.phase, state.settled = Phase.REST, True
            return None
        if self._is_accurate(reading, size, scaled_size):
            state.settled = True
            return None
        if state.drifts and norm(epoch.best) > _DIVERGENT_GROWTH * max(state.first_size, 1.0):
            state.trouble = self._growing(epoch.best)
            return None
        if self._drifts_for_ever(reading):
            state.drifts, state.suspicion = state.drifts + 1, self._growing(reading.point)
            if self._steerable and state.drifts <= _MOST_DRIFTS:
                state.phase, state.mode = Phase.CALIBRATE, Mode.CALIBRATE
            else:
                state.trouble = state.suspicion
            return None
        noise = min(_NOISE, state.tol or _NOISE) / damping
        if epoch.idle > 5 and epoch.best_length <= noise * self._sizes(epoch.best, epoch.idle >= epoch.patience)[1]:
            state.phase = Phase.REST
            return Move(epoch.best - reading.point)
        return epoch.next_move() or self._end_epoch(reading.point)

    def _sizes(self, point: np.ndarray, at_rest: bool) -> tuple[float, float]:
        """What errors are relative to, in the game's units and in calibrated ones. Prices can grow, so do not count."""
        scaled = point[: self._size]
        length = float(norm(scaled * self.scale))
        size = yardstick(length, self._state.peak, at_rest)
        return size, float(norm(scaled)) if size == length else size / self.scale.max()

    def _is_accurate(self, reading: Reading, size: float, scaled_size: float) -> bool:
        """Estimate the error as the residual times the most that recent moves have been seen to magnify one."""
        epoch, allowed = self._state.epoch, self._state.tol * np.array([scaled_size, size])
        if reading.length > min(allowed[0], epoch.first_length / 10) or epoch.rounds < 3 or epoch.history.count < 2:
            return False
        # A player whose strategy is small, though not zero, needs digits of its own.
        x = reading.point[: self._size] * self.scale
        shares = self._by_player(reading.point[: self._size]) * math.sqrt(self._size)
        vanished = self._by_player(x) <= 1e-6 * self._state.player_peaks
        smallest = shares.min(where=(shares > 10 * allowed[0]) | ~vanished, initial=scaled_size)
        allowed[0] = min(allowed[0], _SMALL_PLAYERS_SLACK * self._state.tol * smallest)
        weights = np.concatenate([self.scale, np.zeros_like(self._state.prices)])
        lengths = np.array([reading.length, norm(reading.residual * weights)])
        errors = epoch.history.magnification(epoch.pull, weights) * reading.length
        if (np.clip(errors, lengths, _MOST_MAGNIFICATION * lengths) > allowed).any():
            return False
        if (shared := self._roster.shared) is None:
            return True
        # Each row must hold to the digits of its own terms, of which a large coefficient on a zero has none.
        calibration = self._state.calibration
        gaps = (reading.residual * calibration.units * calibration.stiffness)[self._size :]
        terms = abs(shared.matrix) @ np.abs(x)
        return bool((np.abs(gaps) <= _SMALL_PLAYERS_SLACK * self._state.tol * terms).all())

    def _by_player(self, vector: np.ndarray) -> np.ndarray:
        """The root mean square of each player's coordinates."""
        return np.sqrt(np.add.reduceat(vector**2, self._roster.starts) / self._roster.sizes)

    def _drifts_for_ever(self, reading: Reading) -> bool:
        state = self._state
        if reading.length < state.landmark_length / 2:
            state.landmark, state.landmark_length = reading.point, reading.length
        is_trial = reading.length > 4 * state.epoch.best_length
        if is_trial or state.landmark_length <= _NOISE * norm(state.landmark):  # or wandering among equilibria
            return False
        return bool(norm(reading.point - state.landmark) > _ENDLESS_DRIFT * max(reading.length, state.landmark_length))

    def _end_epoch(self, point: np.ndarray) -> Move | None:
        state, epoch, calibration = self._state, self._state.epoch, self._state.calibration
        move = Move(epoch.outcome - point)
        if not self._steerable:
            if epoch.patience > 10 * _FIRST_PATIENCE:
                return self._give_up(point)
            self._begin_epoch(epoch.outcome)
            return move

        # The map is mildest, yet still moves, when its gain is about 1.
        if epoch.gain > 1.5:
            state.damping_exponent = min(state.damping_exponent + max(2, min(6, int(math.log2(epoch.gain)))), 20)
        elif epoch.gain < 0.5 or epoch.recent_gain < 0.05:
            state.damping_exponent = max(state.damping_exponent - 3, -40)
        if calibration.renew(self._roster, epoch.outcome * calibration.units, rebalance=epoch.pull > 0):
            state.phase, state.mode = Phase.CALIBRATE, Mode.CALIBRATE
        elif epoch.is_fruitful or not epoch.pull:
            self._begin_epoch(epoch.outcome)
        else:
            state.phase, state.mode = Phase.OFFER, Mode.OPTIMISTIC_START
        return move

    def _fall_back(self, reading: Reading, notes: np.ndarray | None) -> Move | None:
        state, fallback = self._state, self._state.fallback
        if state.phase is Phase.OFFER:
            state.phase = Phase.FALL_BACK
            if not fallback.adopts(reading):
                return Move(fallback.haven - reading.point)
        coupling = 0.0
        if notes is not None and reading.length > _NOISE * norm(reading.point):
            move = reading.point * state.calibration.units - state.previous
            coupling = state.calibration.coupling(self._roster, notes, move, strict=fallback.fruitless >= 2)
        advance = fallback.advance(reading, coupling)
        if fallback.is_hopeless:
            return self._give_up(reading.point)
        if advance is None:
            self._begin_epoch(reading.point)
            return None
        move_on, state.mode = advance
        return move_on

    def _give_up(self, point: np.ndarray) -> Move | None:
        """Name the trouble by what has grown: the prices, the strategies, or nothing."""
        state = self._state
        state.trouble = Trouble.STALLED if norm(point) < 100 * state.first_size else self._growing(point)
        return None

    def _growing(self, point: np.ndarray) -> Trouble:
        return Trouble.INFEASIBLE if norm(point[self._size :]) > 10 * norm(point[: self._size]) else Trouble.DIVERGED

    def snapshot(self) -> dict[str, np.ndarray]:
        """All changing state, by name."""
        return {name: np.array(getattr(owner, field)) for name, owner, field in _fields(self._state)}

    def restore(self, snapshot: dict[str, np.ndarray]) -> None:
        """The inverse of `snapshot`."""
        for name, owner, field in _fields(self._state):
            kind, saved = type(getattr(owner, field)), snapshot[name]
            setattr(owner, field, saved.copy() if saved.ndim else kind(saved.item()))


def _fields(owner: Any, prefix: str = "") -> Iterator[tuple[str, Any, str]]:
    for field in dataclasses.fields(owner):
        if dataclasses.is_dataclass(value := getattr(owner, field.name)):
            yield from _fields(value, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, owner, field.name
