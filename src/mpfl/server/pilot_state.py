"""All that the accelerating server remembers from round to round."""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np

from mpfl.game.roster import Roster
from mpfl.local.work import Mode
from mpfl.server.anderson import Anderson, History
from mpfl.server.calibration import Calibration, aggregated_terms
from mpfl.server.epoch import Epoch
from mpfl.server.fallback import Fallback
from mpfl.server.forecast import Forecast
from mpfl.server.lookout import Lookout, Trouble

FIRST_PATIENCE = 15
_FIRST_DAMPING_EXPONENT = -3


class Phase(IntEnum):
    CALIBRATE = 0
    ACCELERATE = 1
    OFFER = 2
    """Acceleration's outcome is measured by the fallback's standard."""
    FALL_BACK = 3
    REST = 4
    RETURN = 5
    """To the start, from a forecast that led astray. A step has only so many digits, so it may take several."""


@dataclass
class PilotState:
    """A point is the joint strategy, the prices and the forecast. Checkpoints store the fields by their names."""

    calibration: Calibration
    epoch: Epoch
    fallback: Fallback
    forecast: Forecast
    lookout: Lookout
    start: np.ndarray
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
    """What a drift or a standstill will be called, unless calibrating again shows that the units were to blame."""
    drifts: int = 0
    undefined_at: int = -1

    @staticmethod
    def first(
        settings: Anderson, roster: Roster, tol: float, start: np.ndarray, prices: np.ndarray, forecast: Forecast
    ) -> "PilotState":
        calibrated = np.zeros(roster.dimension + len(prices))
        zero = np.zeros(len(calibrated) + len(forecast.total))
        history = History.empty(settings.capacity(len(zero)), len(zero))
        # Stiffness allows for all of an aggregate's terms moving together, which is rare after the first rounds.
        damping_exponent = _FIRST_DAMPING_EXPONENT - round(math.log2(aggregated_terms(roster)) / 2)
        return PilotState(
            Calibration(np.ones_like(calibrated), np.ones_like(calibrated), np.ones(roster.dimension), calibrated),
            Epoch.begin(history, zero, FIRST_PATIENCE, pull=0.0),
            Fallback(calibrated),
            forecast,
            Lookout(tol, np.zeros(len(roster)), zero),
            start=start,
            prices=prices,
            price_steps=np.zeros_like(prices),
            previous=zero,
            phase=Phase.CALIBRATE,
            mode=Mode.CALIBRATE,
            damping_exponent=Forecast.damping_exponent(roster) if forecast else damping_exponent,
        )

    @property
    def units(self) -> np.ndarray:
        return np.concatenate([self.calibration.units, self.forecast.units])

    def snapshot(self) -> dict[str, np.ndarray]:
        """All changing state, by name."""
        return {name: np.array(getattr(owner, field)) for name, owner, field in _fields(self)}

    def restore(self, snapshot: dict[str, np.ndarray]) -> None:
        """The inverse of `snapshot`."""
        for name, owner, field in _fields(self):
            kind, saved = type(getattr(owner, field)), snapshot[name]
            setattr(owner, field, saved.copy() if saved.ndim else kind(saved.item()))


def _fields(owner: Any, prefix: str = "") -> Iterator[tuple[str, Any, str]]:
    for field in dataclasses.fields(owner):
        if dataclasses.is_dataclass(value := getattr(owner, field.name)):
            yield from _fields(value, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, owner, field.name
