"""The interior-point iteration of a block of players, in closed form.

With W = 1/(own + Σ dual/slack), a force f moves a player by −W·f, less the multiple of W that keeps its amount.
"""

from typing import NamedTuple

import jax
import numpy as np

from mpfl.arrays import Array
from mpfl.game.constraints import FixedTotal
from mpfl.local.separable.quadratics import Quadratics

_SIGNS = np.array([1.0, -1.0])[:, None, None]
"""How the slacks of the lower and the upper bound change with x."""


class Point(NamedTuple):
    """What the server announces."""

    total: np.ndarray
    prices: np.ndarray = np.zeros(1)
    """For each coordinate."""


class Block:
    """Arrays have a column for each player. Slacks and duals have a first axis for the lower and the upper bound."""

    STATE = "x", "slack", "dual", "weight"

    def __init__(self, losses: Quadratics, x: np.ndarray, width: int) -> None:
        lower, upper, amount = losses.lower, losses.upper, losses.amount
        if amount is not None:  # an amount that only the bounds themselves reach leaves no room inside them
            at_lower, at_upper = (np.abs(side.sum(0) - amount) <= 1e-12 * np.abs(amount) for side in (lower, upper))
            lower = np.where(at_upper, upper, lower) if at_upper.any() else lower
            upper = np.where(at_lower, lower, upper) if at_lower.any() else upper
        self.losses, self.x, self._width = losses._replace(lower=lower, upper=upper), np.clip(x, lower, upper), width
        self._is_free = np.broadcast_to(lower < upper, x.shape)
        self._is_paired = np.stack([np.isfinite(side) & self._is_free for side in (lower, upper)])
        self.slack = self.dual = self.weight = np.zeros(0)

    def centre(self, point: Point) -> tuple[np.ndarray, float]:
        """Begin in the middle of the bounds that are within reach. Returns the sums of the lengths and the energies."""
        losses, x = self.losses, self.x
        reach = (np.abs(x) + np.abs(self._force(point)) / losses.own).max(0)
        reach = reach + (0.0 if losses.amount is None else np.abs(losses.amount))
        reach = np.where(reach > 0, reach, 1.0)
        low, high = np.maximum(losses.lower, x - reach), np.minimum(losses.upper, x + reach)
        share = 0.5 if losses.amount is None else (losses.amount - low.sum(0)) / (high - low).sum(0)
        self.x = low + np.where((share > 0) & (share < 1), share, 0.5) * (high - low)
        self.slack = np.where(self._is_paired, np.stack([self.x - losses.lower, losses.upper - self.x]), 1.0)
        length = 2 * np.minimum(self.x - low, high - self.x)
        energy = ((np.abs(self._force(point)) + losses.own * length) * length).sum(0)
        self.weight = np.where(energy > 0, energy / self._is_free.sum(0), 1.0)
        self.dual = self.weight * self._is_paired / self.slack
        return length.sum(1), float(energy.sum())

    def linearise(self, point: Point) -> dict[str, np.ndarray]:
        """Sums over the players: their moves at a zero barrier and for each unit of it, and their responses."""
        inverse = self._is_paired / self.slack
        give, shares = self._give(self.dual * inverse)
        by_price, by_total = np.diag(give.sum(1)), np.diag((give * self.losses.cross).sum(1))
        if shares is not None:
            by_price, by_total = by_price - shares @ give.T, by_total - shares @ (give * self.losses.cross).T
        return {
            "seen": self.x.sum(1),
            "move": self._move(give, shares, self._force(point)).sum(1),
            "per_barrier": self._move(give, shares, self.weight * (inverse[1] - inverse[0]), corrects=False).sum(1),
            "responses": -np.stack([by_total, by_price]),
            "gap": np.array(
                [(np.einsum("kij,kij->j", self.slack, self.dual) / self.weight).sum(), self._is_paired.sum()]
            ),
        }

    def step(self, point: Point, affine: Point, barrier: float, keep: float) -> np.ndarray:
        """Each player takes the longest step that leaves the share `keep` of every slack.

        The duals only set the stiffness, so each takes its whole step, or stops at that share.

        Returns:
            The sum of those steps, and the squares of the size and of the error that the step to a zero barrier shows.
        """
        inverse = self._is_paired / self.slack
        stiffness = self.dual * inverse
        give, shares = self._give(stiffness)
        dx = self._move(give, shares, self._force(affine))
        # A barrier that is about to vanish has held its coordinate back, and so hides a part of the way left.
        hidden = (stiffness * (_SIGNS * dx * inverse > -0.5)).sum(0)
        squares = [np.vdot(each, each) for each in (self.x + dx, dx * (1 + hidden / self.losses.own))]

        pull = barrier * self.weight * inverse
        dx = self._move(give, shares, self._force(point) + pull[1] - pull[0])
        slack_change = _SIGNS * dx * self._is_paired
        shrinking = -(slack_change * inverse).min((0, 1))
        steps = (1 - keep) / np.maximum(shrinking, 1 - keep)
        self.x, self.slack = self.x + steps * dx, self.slack + steps * slack_change
        self.dual = np.maximum(pull - stiffness * slack_change, keep * self.dual)
        return np.array([steps.sum(), *squares])

    def finish(self, affine: Point) -> None:
        """Take the step to a zero barrier, and land exactly on the bounds that it shows to bind."""
        inverse, losses = self._is_paired / self.slack, self.losses
        dx = self._move(*self._give(self.dual * inverse), self._force(affine))
        binds = _SIGNS * dx * inverse < -0.9
        x, beyond = self.x + dx, np.abs(self.x).max(0)
        self.x = self.project(np.where(binds[0], losses.lower - beyond, np.where(binds[1], losses.upper + beyond, x)))
        self.slack = self.dual = np.zeros(0)

    def deviations(self, point: Point) -> tuple[np.ndarray, np.ndarray]:
        """Each player's best response, and what it would gain there."""
        force, curvature = self._force(point), self.losses.own + self.losses.cross
        best = self.project(self.x - force / curvature, curvature)
        if self.losses.amount is not None:  # a force on all coordinates alike does no work, but would add its rounding
            force = force - force.mean(0)
        move = best - self.x
        return best, np.maximum(-((force + curvature * move / 2) * move).sum(0), 0.0)

    def project(self, x: np.ndarray, metric: np.ndarray | float = 1.0) -> np.ndarray:
        losses, (size, count) = self.losses, x.shape
        if losses.amount is None:
            return np.clip(x, losses.lower, losses.upper)
        padded = np.minimum(np.arange(self._width), count - 1)  # one shape compiles once
        rows = (np.broadcast_to(each, (size, count)).T[padded] for each in (losses.lower, losses.upper, x, metric))
        return np.asarray(_project(losses.amount[padded], *rows))[:count].T

    def _force(self, point: Point) -> np.ndarray:
        losses = self.losses
        return losses.own * self.x + (losses.linear + losses.cross * point.total[:, None] + point.prices[:, None])

    def _give(self, stiffness: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """W, and each coordinate's share of its player's W if that has an amount to keep."""
        give = self._is_free / (self.losses.own + stiffness[0] + stiffness[1])
        return give, None if self.losses.amount is None else give / np.maximum(give.sum(0), 1e-300)

    def _move(
        self, give: np.ndarray, shares: np.ndarray | None, force: np.ndarray, corrects: bool = True
    ) -> np.ndarray:
        """With `corrects`, the move also makes up what the amount is missed by."""
        if shares is None:
            return -give * force
        move = give * (np.einsum("ij,ij->j", shares, force) - force)
        return move + shares * (self.losses.amount - (self.x + move).sum(0)) if corrects else move


@jax.jit
@jax.vmap
def _project(amount: Array, lower: Array, upper: Array, x: Array, metric: Array) -> Array:
    return FixedTotal(lower, upper, amount).project(x, metric)
