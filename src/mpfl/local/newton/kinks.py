"""The kinks' pairs in a Newton step. They are eliminated, and leave a curvature and a force.

For one kink, with m the products wanted and e what uⱼ + sⱼ exceeds the level t by:

    dt = duⱼ + dsⱼ + eⱼ,    sⱼ·dθⱼ + θⱼ·dsⱼ = mⱼ − sⱼ·θⱼ,    Σ (θⱼ + dθⱼ) = 1
"""

import numpy as np

from mpfl.local.newton.iterate import Iterate, Problem, scatter
from mpfl.oracles.jax.second_order import Smoothed

_ROUNDING = 16 * np.finfo(np.float64).eps


class SmoothedKinks:
    """At an iterate, whose strategies are evaluated at `x`."""

    def __init__(self, problem: Problem, iterate: Iterate, x: np.ndarray, others: np.ndarray) -> None:
        assert problem.losses is not None
        self._losses, self._kinks, self._point = problem.losses, problem.losses.kinks, (x, others)
        self._smoothing, self._weight = problem.smoothing(iterate), iterate.weight[problem.pieces]
        share, slack, nothing = self._smoothing[:3]
        self._give = share / slack
        found = self._changed(x * scatter(len(x)), others * scatter(len(others) + 1)[1:], nothing, nothing)
        self.gradient = found.gradient

        level, kinks = self._mean(found.pieces + slack), self._kinks
        terms = np.abs(found.pieces) + np.abs(level) + kinks.spread(kinks.max(np.abs(found.pieces_change)))
        excess = np.nan_to_num(found.pieces + slack - level)
        self.excess = np.where(np.abs(excess) > _ROUNDING * terms, excess, 0.0)
        """e. Rounding in it would pass for a force that grows as the barrier falls."""
        misjudged = np.abs(found.weights) * kinks.spread(kinks.sum(share * (slack + np.abs(excess))))
        self.gap = np.bincount(self._losses.piece_owners, misjudged, problem.owners.players)
        """For each player, by how much the smoothing may misjudge its loss."""

    def force_to_zero(self) -> np.ndarray:
        """How the gradient changes in a step to a zero barrier that moves nothing else."""
        return self._force(self._solve(0.0, self.excess, -self._smoothing.share))

    def force_of(self, products: np.ndarray) -> np.ndarray:
        """What aiming at these products adds to that."""
        return self._force(self._solve(products, 0.0, 0.0))

    def _force(self, steps: tuple[np.ndarray, ...]) -> np.ndarray:
        return np.nan_to_num(self._changed(*map(np.zeros_like, self._point), *steps[1:]).gradient_change)

    def steps(self, dx: np.ndarray, others: np.ndarray | float, products: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Of the slacks and the shares, when the strategies and `others` move so."""
        share = self._smoothing.share
        own = self._solve(products, self.excess, -share)[1:]
        moved = np.nan_to_num(self._changed(dx, others + np.zeros_like(self._point[1]), *own).pieces_change)
        return self._solve(products, self.excess + moved, -share)[:2]

    def _solve(
        self, products: np.ndarray | float, rise: np.ndarray | float, fall: np.ndarray | float
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """ds, dθ and the change of the value, for θ·ds/s + dθ = products/s + `fall` and pieces that `rise`."""
        kinks, give = self._kinks, self._give
        pull = products / self._smoothing.slack + fall
        level = self._mean(rise + pull / give)
        shares = pull - give * (level - rise)
        lift = level - kinks.spread(kinks.mean(pull * self._smoothing.slack))
        # The stiffest piece's share is what the others leave, which is more exact than its own equation.
        return level - rise, shares - give * kinks.spread(kinks.sum(shares) / kinks.sum(give)), lift

    def _mean(self, values: np.ndarray) -> np.ndarray:
        """Of each kink's pieces, weighted by θ/s."""
        return self._kinks.spread(self._kinks.sum(self._give * values) / self._kinks.sum(self._give))

    def _changed(self, *change: np.ndarray) -> Smoothed:
        return self._losses.smoothed(*self._point, self._smoothing, change)
