"""When a relayed run has come to rest, and when a point counts as an equilibrium."""

from dataclasses import dataclass

import numpy as np

from mpfl.local.deviation import Deviations
from mpfl.rounds.result import EquilibriumCheck
from mpfl.server.accuracy import yardstick


@dataclass
class Windows:
    """Estimates the distance left to go from how far x moves in windows of an eighth of the run so far.

    One round's increment says little: it is tiny if the step size is, and random if the compressor is. The windows end
    at fixed rounds, so the verdict does not depend on how the run is cut into chunks.
    """

    shortest: int
    x: np.ndarray
    opened: int = 0
    speed: float = np.inf

    @property
    def closes(self) -> int:
        return self.opened + max(self.shortest, self.opened // 8)

    def close(self, round: int, x: np.ndarray, peak: float) -> float:
        """End the window at `round`. Returns the estimated relative error, which is infinite if x is not settling."""
        length = self.closes - self.opened
        speed = float(np.linalg.norm(x - self.x)) / (round - self.opened)
        ratio = speed / self.speed if 0 < self.speed < np.inf else 1.0
        self.x, self.opened, self.speed = x, round, speed
        size = yardstick(float(np.linalg.norm(x)), peak, at_rest=ratio >= 1)
        if speed <= 1e-14 * size:  # only rounding moves it
            return 0.0
        return speed * length * max(1.0, ratio / (1 - ratio)) / size if ratio < 1 else np.inf


def judge(names: list[str], deviations: Deviations, size: float, tol: float) -> EquilibriumCheck:
    """Hold the players' distances from a best response against the `size` of the joint strategy.

    A best response can magnify an error in the others' strategies, so it is allowed to lie 100·tol away. Fresh samples
    get no such allowance, since they are the only measure of the sampling error.
    """
    distances = deviations.distances / size
    allowed = np.where(deviations.sampled, tol, max(min(100 * tol, np.sqrt(tol)), 1e-11))
    return EquilibriumCheck(names, deviations.gains, distances, distances <= allowed)
