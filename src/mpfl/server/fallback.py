"""The safe iteration: optimistic steps, taken as the players propose them.

Each player solves its proximal problem with the last change in its gradient that the others caused added once more.
This is the proximal-point method with an error of at most L·‖last step‖, where L bounds the coupling. It converges on
any monotone game with Lipschitz gradients once the damping exceeds 2L (Malitsky and Tam's forward-reflected-backward
argument), and the damping is doubled whenever a step shows that it does not.
"""

import math
from dataclasses import dataclass

import numpy as np

from mpfl.local.work import Mode
from mpfl.server.epoch import Move, Reading

_STEP_BITS = 14
_MOST_DAMPING_EXPONENT = 100


@dataclass
class Fallback:
    """Its stretches go on from one another, unless acceleration has meanwhile halved the least residual."""

    haven: np.ndarray
    """The last point that it accepted, in calibrated units."""
    damping_exponent: int = 1
    stretch: int = 20
    left: int = 0
    merit: float = math.inf
    """The least residual so far, times the damping."""
    merit_before: float = math.inf
    fruitless: int = 0
    """Stretches in a row that did not lower the merit."""

    @property
    def is_hopeless(self) -> bool:
        return (self.fruitless >= 3 and self.stretch > 1000) or self.damping_exponent >= _MOST_DAMPING_EXPONENT

    def adopts(self, offered: Reading) -> bool:
        """Begin a stretch. Returns whether it goes on from the point that acceleration offers, or from its own."""
        merit = offered.length * 2.0**self.damping_exponent
        adopted = merit < self.merit / 2 or math.isinf(self.merit)
        if adopted:
            self.haven, self.merit, self.fruitless = offered.point, merit, 0
        self.left, self.merit_before = self.stretch, self.merit
        return adopted

    def advance(self, reading: Reading, coupling: float) -> tuple[Move, Mode] | None:
        """The next step and mode, or `None` at the end of the stretch. `coupling` is L as the last step showed it."""
        damping = 2.0**self.damping_exponent
        self.left -= 1
        if not math.isfinite(reading.length) or coupling > damping / 2:
            self.damping_exponent = min(self.damping_exponent + 1, _MOST_DAMPING_EXPONENT)
            return Move(self.haven - reading.point), Mode.OPTIMISTIC_START
        self.haven, self.merit = reading.point, min(self.merit, reading.length * damping)
        if self.left > 0:
            return Move(reading.residual, _STEP_BITS), Mode.OPTIMISTIC
        self.stretch *= 2
        self.fruitless = self.fruitless + 1 if self.merit > 0.98 * self.merit_before else 0
        return None
