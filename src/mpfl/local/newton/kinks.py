"""The kinks' pairs in a Newton step. They are eliminated, and leave a curvature and a force.

For one kink, with m the products wanted and e what uⱼ + sⱼ exceeds the level t by:

    dt = duⱼ + dsⱼ + eⱼ − δ·dθⱼ,    sⱼ·dθⱼ + θⱼ·dsⱼ = mⱼ − sⱼ·θⱼ,    Σ (θⱼ + dθⱼ) = 1

δ is a proximal weight. Without it, rounding in the pieces would move the shares by ever more as the barrier falls.
"""

import numpy as np

from mpfl.local.newton.iterate import Iterate, Problem, scatter
from mpfl.oracles.jax.second_order import Smoothed

_TIE = 1e-5
_SOFTNESS = 1e-7
"""δ, relative to the terms that make up the pieces."""


class SmoothedKinks:
    """At an iterate, whose strategies are evaluated at `x`."""

    def __init__(self, problem: Problem, iterate: Iterate, x: np.ndarray, others: np.ndarray) -> None:
        assert problem.losses is not None
        self._losses, self._kinks, self._point = problem.losses, problem.losses.kinks, (x, others)
        self.smoothing, kinks = problem.smoothing(iterate), self._kinks
        share, slack, nothing = self.smoothing.share, self.smoothing.slack, self.smoothing.lift
        found = self._changed(x * scatter(len(x)), others * scatter(len(others) + 1)[1:], nothing, nothing)
        self.gradient = found.gradient

        terms = np.abs(self._mean(found.pieces)) + kinks.spread(kinks.max(np.abs(found.pieces_change)))
        self._found, self._terms = found, terms
        self.smoothing = self.smoothing._replace(give=1 / (slack / share + _SOFTNESS * np.nan_to_num(terms)))
        self.excess = excess = np.nan_to_num(found.pieces + slack - self._mean(found.pieces + slack))
        """e."""
        misjudged = (
            np.abs(found.weights) * ~self.smoothing.exact * kinks.spread(kinks.sum(share * (slack + np.abs(excess))))
        )
        self.gap = np.bincount(self._losses.piece_owners, misjudged, problem.owners.players)
        """For each player, by how much the smoothing may misjudge its loss."""

    def on_concave_kink(self) -> np.ndarray:
        """For each player, whether one of its concave kinks has two pieces that are all but equal."""
        kinks, pieces = self._kinks, self._found.pieces
        is_level = kinks.spread(np.maximum.reduceat(pieces, kinks.starts)) - pieces <= _TIE * self._terms
        is_tied = kinks.spread(kinks.sum(is_level) > 1) & (self._found.weights < 0)
        return np.bincount(self._losses.piece_owners, is_tied, self._losses.owners.players) > 0

    def is_unsound(self, length: np.ndarray) -> bool:
        """Whether a kink mixes slopes that the loss cannot mix: it is concave here, or a piece has a kink too."""
        (x, others), (share, _, _, nothing, exact) = self._point, self.smoothing
        change = _TIE / 10 * length * scatter(len(x)), np.zeros_like(others), nothing, nothing
        ahead, behind = (
            self._losses.smoothed(x + sign * change[0], others, self.smoothing, change).pieces_change
            for sign in (1, -1)
        )
        jumps = np.abs(ahead - behind) > self._kinks.spread(self._kinks.max(np.abs(ahead) + np.abs(behind))) / 10
        is_mixed = ~exact & (share * (1 - share) > _TIE)
        return bool((is_mixed & (jumps | (self._found.weights < 0))).any())

    def force(self, products: np.ndarray | None) -> np.ndarray:
        """How the gradient changes in a step to a zero barrier that moves nothing else, or what `products` add."""
        share, slack = self.smoothing[:2]
        steps = self._solve(-slack, self.excess) if products is None else self._solve(products / share, 0.0)
        return np.nan_to_num(self._changed(*map(np.zeros_like, self._point), *steps[1:]).gradient_change)

    def steps(self, dx: np.ndarray, others: np.ndarray | float, products: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Of the slacks and the shares, when the strategies and `others` move so."""
        pull = products / self.smoothing.share - self.smoothing.slack
        own = self._solve(pull, self.excess)[1:]
        moved = np.nan_to_num(self._changed(dx, others + np.zeros_like(self._point[1]), *own).pieces_change)
        return self._solve(pull, self.excess + moved)[:2]

    def _solve(self, pull: np.ndarray, rise: np.ndarray | float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """ds, dθ and the change of the value, where ds + (s/θ)·dθ = `pull` and the pieces `rise`."""
        kinks, (share, slack, give, _, exact) = self._kinks, self.smoothing
        level = self._mean(rise + pull)
        shares = give * (rise + pull - level)
        # The stiffest piece's share is what the others leave, which is more exact than its own equation.
        shares -= give * kinks.spread(kinks.sum(shares) / kinks.sum(give))
        return pull - slack / share * shares, shares, (level - kinks.spread(kinks.mean(pull * share))) * ~exact

    def _mean(self, values: np.ndarray) -> np.ndarray:
        """Of each kink's pieces, weighted by their give."""
        give = self.smoothing.give
        return self._kinks.spread(self._kinks.sum(give * values) / self._kinks.sum(give))

    def _changed(self, *change: np.ndarray) -> Smoothed:
        return self._losses.smoothed(*self._point, self.smoothing, change)
