"""The accelerating server's decisions: where to go next, what to ask of the players, and when to stop.

The players' increments are the residual of a fixed-point map. The pilot calibrates the units, then runs epochs of
Anderson acceleration on that map and adjusts the players' damping between them. After an epoch that brings nothing, it
falls back on the safe iteration for a stretch twice as long as the last. Many players who observe a total are first
given a forecast of it. Should that go wrong in any way, the pilot begins again with the true total.
"""

import math
from typing import Any

import numpy as np
from numpy.linalg import norm

from mpfl.game.roster import Roster
from mpfl.local.minimiser import RUNAWAY
from mpfl.local.work import Control, Mode
from mpfl.server.anderson import Anderson
from mpfl.server.epoch import MOST_STEP_BITS, Epoch, Move, Reading
from mpfl.server.forecast import Forecast
from mpfl.server.lookout import NOISE, ROUNDING, Trouble
from mpfl.server.pilot_state import FIRST_PATIENCE, Phase, PilotState

_FEWEST_STEP_BITS = 10
_MOST_DRIFTS = 3
_MOST_RETREATS = 30


class Pilot:
    """Sees only the roster and decoded messages. Without `steerable` players, it only accelerates."""

    def __init__(self, settings: Anderson, roster: Roster, steerable: bool, tol: float | None, x: np.ndarray) -> None:
        self._settings, self._roster, self._steerable, self._size = settings, roster, steerable, roster.dimension
        prices = np.zeros(0 if roster.shared is None else len(roster.shared.lower))
        total = roster.view.table(x) if steerable and Forecast.suits(roster) else np.zeros(0)
        self._state = PilotState.first(settings, roster, tol or 0.0, x, prices, Forecast.of(total))
        if not steerable:
            self._state.phase, self._state.mode = Phase.ACCELERATE, Mode.RESPOND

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

    @property
    def is_forecasting(self) -> bool:
        """Whether players see a forecast of the total, against which an equilibrium cannot be checked."""
        return self.has_forecast and not self._state.settled

    def table(self, x: np.ndarray) -> np.ndarray:
        """What the players are to observe at `x`."""
        return self._state.forecast.total[None] if self.is_forecasting else self._roster.view.table(x)

    def tolls(self) -> np.ndarray:
        """What the shared constraints charge for each coordinate."""
        assert self._roster.shared is not None
        return self._roster.shared.matrix.T @ self._state.prices

    def multipliers(self) -> np.ndarray:
        """The prices after their own step, which makes those of slack constraints exactly zero."""
        return self._state.prices + self._state.price_steps

    @property
    def has_forecast(self) -> bool:
        """Whether the way without a forecast is still untried."""
        return bool(self._state.forecast)

    def try_again(self) -> None:
        """The players are not content: drop the forecast, or else go on to a hundredth of the tolerance."""
        self._state.lookout.tol /= 1 if self.has_forecast else 100
        self._state.settled, self._state.stale = False, self._steerable

    def decide(self, x: np.ndarray, increments: Any, notes: Any) -> np.ndarray | None:
        """Take a round's messages, made at `x`. Returns the step to send, if any, and updates `control`."""
        state, forecast, was_forecasting = self._state, self._state.forecast, self.is_forecasting
        point, units, rejected = np.concatenate([x, state.prices, forecast.total]), state.units, state.stale
        if state.phase is Phase.RETURN:
            return self._return(x)
        state.lookout.note(self._roster, x)
        move = self._next_move(point, increments, notes)
        steps = np.zeros_like(point) if move is None else move.step * units
        step, price_steps, forecast_steps = np.split(steps, [self._size, len(state.calibration.units)])
        state.previous, state.prices = point, state.prices + price_steps
        forecast.total = forecast.total + forecast_steps
        state.step_bits = 0 if move is None else move.bits

        astray = rejected or state.trouble
        if forecast and (astray or state.phase is Phase.OFFER):
            prices = np.zeros_like(state.prices) if astray else state.prices
            self._state = PilotState.first(
                self._settings, self._roster, state.lookout.tol, state.start, prices, Forecast.of(np.zeros(0))
            )
            self._state.step_bits = MOST_STEP_BITS
            return self._return(x) if astray else step
        if state.settled and (was_forecasting or state.price_steps.any()):
            # The check needs the true total, and the tolls of the multipliers. They travel with a step.
            state.prices, state.price_steps = self.multipliers(), np.zeros_like(state.prices)
            state.step_bits = _FEWEST_STEP_BITS
        return step if state.step_bits else None

    def _return(self, x: np.ndarray) -> np.ndarray:
        state = self._state
        last = norm(state.start - x) <= 1 + norm(state.start)
        state.phase, state.mode = (Phase.CALIBRATE, Mode.CALIBRATE) if last else (Phase.RETURN, Mode.RESPOND)
        return state.start - x

    def _next_move(self, point: np.ndarray, increments: Any, notes: Any) -> Move | None:
        state, units, move = self._state, self._state.units, None
        state.settled = state.phase is Phase.REST
        if state.stale:
            state.phase, state.mode, state.stale, state.settled = Phase.CALIBRATE, Mode.CALIBRATE, False, False
        elif state.phase is Phase.CALIBRATE:
            self._calibrate(point, notes)
        elif state.phase is not Phase.REST:
            price_steps = self._price_steps(point, increments)
            forecast_steps = state.forecast.steps(self._roster, point[: self._size] + increments)
            residual = np.concatenate([increments, price_steps, forecast_steps]) / units
            reading = Reading(point / units, residual, float(norm(residual)))
            move = self._accelerate(reading) if state.phase is Phase.ACCELERATE else self._fall_back(reading, notes)
            state.price_steps = np.nan_to_num(price_steps) if move is None else np.zeros_like(price_steps)
        return move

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
        values = shared.matrix @ expected
        return np.clip(-state.prices, rate * (values - shared.upper), rate * (values - shared.lower))

    def _calibrate(self, point: np.ndarray, notes: np.ndarray) -> None:
        state, damping = self._state, self.control.damping if self._state.forecast else None
        if not state.calibration.take(self._roster, point[: len(state.calibration.units)], notes, damping):
            return
        if damping is not None:
            state.forecast.fit(self._roster, state.calibration, damping)
        if not state.calibration.was_stale:
            state.trouble = state.suspicion
        else:
            state.lookout.slowness = 0.0
        state.fallback.merit = state.lookout.landmark_length = math.inf  # measured in the old units
        state.suspicion = Trouble.NONE
        self._begin_epoch(point / state.units)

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
        lookout.mark(reading)

        damping = max(1.0, self.control.damping)  # more of it shortens the residual, but not the error
        if reading.length * damping <= ROUNDING * lookout.sizes(reading.point, self.scale)[0]:
            self._rest(reading.point, reading.length)
            state.settled = state.phase is Phase.REST
        elif lookout.is_accurate(self._roster, state.calibration, state.forecast, epoch, reading):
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
                self._rest(epoch.best, epoch.best_length)
                return Move(epoch.best - reading.point)
            return epoch.next_move() or self._end_epoch(reading.point)
        return None

    def _rest(self, point: np.ndarray, length: float) -> None:
        """The residual is down to rounding."""
        state, size = self._state, self._state.lookout.sizes(point, self.scale, at_rest=True)[0]
        state.phase = Phase.REST
        if np.abs(point[: self._size] * self.scale).max() > RUNAWAY:
            state.trouble = Trouble.DIVERGED
        elif self._steerable and state.lookout.is_too_slow_for_float64(length, size):
            state.suspicion = Trouble.STALLED
            state.phase, state.mode = Phase.CALIBRATE, Mode.CALIBRATE

    def _end_epoch(self, point: np.ndarray) -> Move | None:
        state, epoch, calibration = self._state, self._state.epoch, self._state.calibration
        move = Move(epoch.outcome - point)
        if not self._steerable:
            if epoch.patience > 10 * FIRST_PATIENCE:
                state.trouble = state.lookout.diagnose(self._roster, point, drifting=False)
                return move
            self._begin_epoch(epoch.outcome)
            return move

        if not state.forecast:  # whose own step is fitted to the damping
            state.damping_exponent = max(-40, min(state.damping_exponent + epoch.damping_change, 20))
        if calibration.renew(
            self._roster, (epoch.outcome * state.units)[: len(calibration.units)], rebalance=epoch.pull > 0
        ):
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
        return self._state.snapshot()

    def restore(self, snapshot: dict[str, np.ndarray]) -> None:
        """The inverse of `snapshot`."""
        self._state.restore(snapshot)
