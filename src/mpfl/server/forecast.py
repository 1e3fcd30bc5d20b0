"""A forecast of the total, which the server announces in place of the total itself.

When many players answer to their sum, they all overshoot together, and steps safe against that are as many times too
short for sorting out who does what. Told a forecast, each player can instead go straight to its answer, and only the
few numbers of the forecast need care. ADMM splits its sharing problem in the same way.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.linalg import norm

from mpfl.game.roster import Roster
from mpfl.server.calibration import Calibration

_FEWEST_PLAYERS = 16
_FREE_SHARE = 1 / 3
"""A guess at how many variables no bound holds. Acceleration makes up for an error of several times."""


@dataclass
class Forecast:
    """Its vectors have an entry for each of the total's, or none if the server announces the true total."""

    total: np.ndarray
    units: np.ndarray
    gain: np.ndarray
    """How far the players' total moves against a change in the forecast."""

    @staticmethod
    def of(total: np.ndarray) -> "Forecast":
        return Forecast(total.ravel(), np.ones(total.size), np.zeros(total.size))

    @staticmethod
    def suits(roster: Roster) -> bool:
        return not (roster.view.complete or roster.view.personal) and len(roster) >= _FEWEST_PLAYERS

    @staticmethod
    def damping_exponent(roster: Roster) -> int:
        """A player need only allow for its own share of the coupling."""
        return round(math.log2(0.25 / len(roster)))

    def __bool__(self) -> bool:
        return len(self.total) > 0

    def fit(self, roster: Roster, calibration: Calibration, damping: float) -> None:
        """Choose the units and the step from a new calibration."""
        table, scale = roster.view.table, calibration.units[: roster.dimension]
        stiffness, curvature = calibration.stiffness[: roster.dimension], calibration.curvature
        coupling = np.sqrt(np.maximum(stiffness**2 - curvature**2, 0.0))
        self.gain = _FREE_SHARE * (table(coupling * scale / (curvature + damping * stiffness)) / table(scale)).ravel()
        self.units = np.sqrt(table(scale**2)).ravel() / (1 + self.gain)

    def steps(self, roster: Roster, responses: np.ndarray) -> np.ndarray:
        """The increments of the forecast: one more player at the server, who wants to be right."""
        return (roster.view.table(responses).ravel() - self.total) / (1 + self.gain) if self else self.total

    def misleads(self, roster: Roster, x: np.ndarray, distance: float) -> bool:
        """Whether a player's response to the true total would lie over `distance` from that to the forecast."""
        return bool(self and norm((roster.view.table(x).ravel() - self.total) * self.gain) > distance * len(roster))
