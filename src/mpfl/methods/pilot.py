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

from mpfl.methods.anderson import Anderson, History
from mpfl.methods.calibration import Calibration, aggregated_terms
from mpfl.methods.epoch import Epoch, Move, Reading
from mpfl.methods.fallback import Fallback
from mpfl.methods.local_work import Control, Mode
from mpfl.methods.lookout import NOISE, ROUNDING, Lookout, Trouble
from mpfl.model.roster import Roster

_FIRST_DAMPING_EXPONENT = -3
_FIRST_PATIENCE = 15
_MOST_DRIFTS = 3
_MOST_RETREATS = 30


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
    lookout: Lookout
    prices: np.ndarray
    price_steps: np.ndarray
    previous: np.ndarray
    """The last round's point."""
    phase: Phase
    mode: Mode
    damping_exponent: int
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
            Lookout(tol or 0.0, np.zeros(len(roster)), zero),
            prices=prices,
            price_steps=prices,
            previous=zero,
            phase=Phase.CALIBRATE if steerable else Phase.ACCELERATE,
            mode=Mode.CALIBRATE if steerable else Mode.RESPOND,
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
        self._state.lookout.tol /= 100
        self._state.settled, self._state.stale = False, self._steerable

    def decide(self, x: np.ndarray, increments: Any, notes: Any) -> np.ndarray | None:
        """Take a round's messages, made at `x`. Returns the step to send, if any, and updates `control`."""
        state, point = self._state, np.concatenate([x, self._state.prices])
        units = state.calibration.units.copy()
        state.lookout.note(self._roster, x)
        state.settled = state.phase is Phase.REST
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
        state.fallback.merit = state.lookout.landmark_length = math.inf  # measured in the old units
        state.suspicion = Trouble.NONE
        self._begin_epoch(point / state.calibration.units)

    def _begin_epoch(self, point: np.ndarray) -> None:
        state, last = self._state, self._state.epoch
        pull = 0.1 * (min(last.gain, 1.0) or 1.0) if last.rounds else 0.0
        patience = last.patience if last.is_fruitful or not last.rounds else last.patience * 3 // 2
        state.epoch = Epoch.begin(last.history, point, patience, pull)
        state.phase, state.mode = Phase.ACCELERATE, Mode.RESPOND

    def _accelerate(self, reading: Reading) -> Move | None:
        state, epoch, lookout = self._state, self._state.epoch, self._state.lookout
        if not math.isfinite(reading.length):
            state.retreats += 1
            if lookout.first_size and state.retreats <= _MOST_RETREATS:
                return epoch.retreat(reading.point)
            state.trouble, state.undefined_at = Trouble.DIVERGED, int(np.isfinite(reading.residual).argmin())
            return None
        state.retreats, lookout.first_size = 0, lookout.first_size or float(norm(reading.point)) + reading.length
        epoch.observe(reading)

        damping = max(1.0, self.control.damping)  # more of it shortens the residual, but not the error
        if reading.length * damping <= ROUNDING * lookout.sizes(reading.point, self.scale)[0]:
            state.phase, state.settled = Phase.REST, True
        elif lookout.is_accurate(self._roster, state.calibration, epoch, reading):
            state.settled = True
        elif state.drifts and lookout.is_beyond_all_bounds(epoch.best):
            state.trouble = lookout.diagnose(self._roster, epoch.best, drifting=True)
        elif lookout.sees_drift(epoch, reading):
            state.drifts += 1
            state.suspicion = lookout.diagnose(self._roster, reading.point, drifting=True)
            if self._steerable and state.drifts <= _MOST_DRIFTS:
                state.phase, state.mode = Phase.CALIBRATE, Mode.CALIBRATE
            else:
                state.trouble = state.suspicion
        else:
            size = lookout.sizes(epoch.best, self.scale, at_rest=epoch.idle >= epoch.patience)[0]
            if epoch.idle > 5 and epoch.best_length * damping <= min(NOISE, lookout.tol or NOISE) * size:
                state.phase = Phase.REST
                return Move(epoch.best - reading.point)
            return epoch.next_move() or self._end_epoch(reading.point)
        return None

    def _end_epoch(self, point: np.ndarray) -> Move | None:
        state, epoch, calibration = self._state, self._state.epoch, self._state.calibration
        move = Move(epoch.outcome - point)
        if not self._steerable:
            if epoch.patience > 10 * _FIRST_PATIENCE:
                state.trouble = state.lookout.diagnose(self._roster, point, drifting=False)
                return move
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
        if notes is not None and reading.length > NOISE * norm(reading.point):
            move = reading.point * state.calibration.units - state.previous
            coupling = state.calibration.coupling(self._roster, notes, move, strict=fallback.fruitless >= 2)
        advance = fallback.advance(reading, coupling)
        if fallback.is_hopeless:
            state.trouble = state.lookout.diagnose(self._roster, reading.point, drifting=False)
            return Move(fallback.haven - reading.point)
        if advance is None:
            self._begin_epoch(reading.point)
            return None
        move_on, state.mode = advance
        return move_on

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
