"""The interior-point iteration of generators, stores and buses with load, each of which keeps to its own limits.

A *period* is a day, or a single hour if no ramp or store ties the hours. Arrays have an axis for the hours or the rows
of a period, then one for the periods, and one for the assets. Slacks and duals have a further first axis, for
the lower and the upper limit. A *charge* is a party's marginal loss from selling more in an hour.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import numpy as np

from mpfl.games.cournot.market import Rules

SIGNS = np.array([1.0, -1.0])[:, None, None, None]
"""How the slacks of the lower and the upper limit change with what they limit."""
PROXIMAL, _LEAST_CURVATURE = 1e-6, 1e-2
"""Curvatures, relative to the slope of demand: one that keeps ties solvable, and the least that a distance assumes."""
_SOFT = 1e-12
"""How far a limit yields to a change of its multiplier, relative to how far demand would."""


def loads_of(rules: Rules, places: np.ndarray, emissions: np.ndarray | None = None) -> np.ndarray:
    """What a unit sold at each of these buses adds to each channel."""
    emitted = [0 * places if emissions is None else emissions] * (rules.emissions_cap is not None)
    return np.vstack([np.ones(len(places)), *emitted, rules.measured[:, places]])


class Assets(ABC):
    """Those of one kind, of which the parties have these `counts`. `loads` is by channel and asset."""

    STATE = "x", "slack", "dual", "equal"

    x: np.ndarray
    limits: np.ndarray
    """Of the `values`. The first rows are those of `x` itself."""

    def __init__(self, rules: Rules, hours: int, counts: list[int], loads: np.ndarray) -> None:
        self._rules, self.owner, self.loads = rules, np.repeat(np.arange(len(counts)), counts), loads
        self._owners, (self._present, self._firsts) = len(counts), np.unique(self.owner, return_index=True)
        self._hours, self._slope = hours, rules.slope.reshape(-1, hours).mean(axis=1, keepdims=True)
        self.curvature, self.equal = _LEAST_CURVATURE * self._slope, np.zeros(0)
        self.sells: float = loads[0, 0]
        """1, or 0 for consumers."""

    @abstractmethod
    def values(self, x: np.ndarray) -> np.ndarray:
        """All that has limits."""

    @abstractmethod
    def on_x(self, forces: np.ndarray) -> np.ndarray:
        """The transpose of `values`."""

    @abstractmethod
    def sold(self, x: np.ndarray) -> np.ndarray:
        """By hour."""

    @abstractmethod
    def charged(self, charge: np.ndarray) -> np.ndarray:
        """The transpose of `sold`."""

    @abstractmethod
    def gradient(self, charge: np.ndarray) -> np.ndarray:
        """Of the loss, with the multipliers of any equalities."""

    @abstractmethod
    def duals(self, owner: int) -> np.ndarray:
        """The multipliers of the rows that the owner's player states for these."""

    @abstractmethod
    def factorise(self, stiffness: np.ndarray) -> None:
        """For this curvature of the barrier."""

    @abstractmethod
    def response_by_hour(self) -> Iterator[tuple[int, np.ndarray]]:
        """Each hour, and how a charge in it lowers what is sold then and in the later hours."""

    @abstractmethod
    def solve(self, force: np.ndarray, corrects: bool = True) -> tuple[np.ndarray, np.ndarray]:
        """The moves of `x` and `equal`. With `corrects`, they also make up what the equalities are missed by."""

    def equality_residual(self, x: np.ndarray) -> np.ndarray:
        """By how much each equality is missed."""
        return x[:0]

    def by_owner(self, values: np.ndarray) -> np.ndarray:
        """Summed along the last axis."""
        sums = np.zeros((*values.shape[:-1], self._owners))
        sums[..., self._present] = np.add.reduceat(values, self._firsts, axis=-1)
        return sums

    def _centre(self, x: np.ndarray, limits: np.ndarray, size: np.ndarray) -> None:
        self.x, self.slack = x, SIGNS * (self.values(x) - limits)
        self.size, self._weight = np.broadcast_to(size, self.sold(x).shape), self._rules.intercept * size / 100
        self.energy = float(self._rules.intercept * self.size.sum() / 100)
        self.dual = self._weight / self.slack

    def approach(self, x: np.ndarray, closeness: float) -> None:
        """Begin so much nearer to `x`, with a barrier as much lower."""
        dx = (1 - closeness) * (np.clip(x, *self.limits[:, : len(x)]) - self.x)
        self.x, self.slack = self.x + dx, self.slack + SIGNS * self.values(dx)
        self.dual = closeness * self._weight / self.slack

    @property
    def has_room(self) -> bool:
        """Whether the start is strictly within all limits, as the barrier needs."""
        return bool(((self.slack > 0) & (self.slack < np.inf)).all())

    def linearise(self, charge: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The move of what is sold at a zero barrier, and for each unit of it."""
        # Limits that bind may repeat each other, as when whole ramps add up to a capacity. So each yields a little.
        yielding = self.dual * (_SOFT / self._slope)
        self._inverse = inverse = 1 / (self.slack + yielding)
        self._stiffness = self.dual * inverse
        self._held = self._stiffness * yielding
        self.factorise(self._stiffness[0] + self._stiffness[1])
        self._force = self.gradient(charge) + self.on_x(self._held[1] - self._held[0])
        self._barrier_force = self.on_x(inverse[1] - inverse[0]) * self._weight
        return self.sold(self.solve(self._force)[0]), self.sold(self.solve(self._barrier_force, corrects=False)[0])

    def price_weights(self, conduct: float) -> np.ndarray:
        """How each channel's price enters each asset's charge. That of the sales is slope·z."""
        return np.vstack([np.full(len(self.owner), conduct if self.sells else -1.0), self.loads[1:]])

    def response(self, conduct: float) -> tuple[np.ndarray, np.ndarray]:
        """How the channels fall, in a matrix for each period with a row for each channel and hour.

        Returns:
            Those after the first, with each channel's price; and for each owner all, with a charge on its sales.
        """
        hours, channels, price_weights = self._hours, len(self.loads), self.price_weights(conduct).T
        direct = np.zeros((hours, hours, len(self._slope), channels - 1, channels))
        through = np.zeros((hours, hours, len(self._slope), channels, self._owners))
        for hour, row in self.response_by_hour():
            loaded = row[:, :, None] * self.loads if channels > 1 else row[:, :, None]
            if self.sells:
                through[hour, hour:] = through[hour:, hour] = self.by_owner(loaded)
            if channels > 1:
                direct[hour, hour:] = direct[hour:, hour] = loaded[:, :, 1:] @ price_weights
        periods, side = len(self._slope), channels * hours
        return (
            direct.transpose(2, 3, 0, 4, 1).reshape(periods, side - hours, side),
            through.transpose(2, 4, 3, 0, 1).reshape(periods, self._owners, side, hours),
        )

    def gap(self) -> np.ndarray:
        """Σ slack·dual/weight, and the number of its terms."""
        return np.array([(np.einsum("krda,krda->da", self.slack, self.dual) / self._weight).sum(), self.slack.size])

    def squares(self, change: np.ndarray) -> np.ndarray:
        """Of the size and of the error that the step to a zero barrier shows, with this `change` of the charges."""
        dx, _, dual = self._direction(change, 0.0)
        # A barrier that is about to vanish has held its value back, and so hides a part of the way left.
        x, hidden = self.x + dx, dual * (2 * dual < self.dual) / self.curvature
        return np.array([np.vdot(x, x), sum(np.vdot(each, each) for each in (dx, hidden, self.equality_residual(x)))])

    def step(self, change: np.ndarray, barrier: float, keep: float) -> np.ndarray:
        """Each takes the longest step in each period that leaves the share `keep` of its slacks. Returns those."""
        dx, equal, dual = self._direction(change, barrier)
        shrinking = (dual - barrier * self._weight / self.slack) / self.dual
        steps = (1 - keep) / np.maximum(shrinking.max((0, 1)), 1 - keep)
        self.x, self.slack = self.x + steps * dx, self.slack * (1 - steps * shrinking)
        self.dual, self.equal = np.maximum(dual, keep * self.dual), self.equal + equal
        return steps

    def finish(self, change: np.ndarray) -> None:
        """Take the step to a zero barrier, with exact zeros for the slacks and the duals that it shows to vanish."""
        dx, equal, dual = self._direction(change, 0.0)
        (lower, upper), binds = self.limits[:, : len(dx)], (dual > 0.9 * self.dual)[:, : len(dx)]
        self.x = np.where(binds[0], lower, np.where(binds[1], upper, np.clip(self.x + dx, lower, upper)))
        vanishes = dual < np.minimum(0.1 * self.dual, self.curvature * self.slack)
        self.dual, self.equal = np.where(vanishes, 0.0, dual), self.equal + equal

    def _direction(self, change: np.ndarray, barrier: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The moves of `x` and `equal`, and the duals after a whole step."""
        dx, equal = self.solve(self._force + self.charged(change) + barrier * self._barrier_force)
        dual = self._held - self._stiffness * (SIGNS * self.values(dx))
        return dx, equal, dual + barrier * self._weight * self._inverse if barrier else dual

    def residuals(self, charge: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """By owner: the squared residual of the optimality conditions as a length, and what moving by it gains."""
        count, values = len(self.x), self.values(self.x)
        multipliers = (self.dual[1] - self.dual[0])[count:]
        force = self.gradient(charge) + self.on_x(np.concatenate([0 * self.x, multipliers]))
        moves = np.clip(values + np.concatenate([-force, multipliers]) / self.curvature, *self.limits) - values
        gains = -(force + self.curvature * moves[:count] / 2) * moves[:count]
        squares = (moves**2).sum((0, 1)) + (self.equality_residual(self.x) ** 2).sum((0, 1))
        return self.by_owner(squares), self.by_owner(gains.sum((0, 1)))

    def violation(self) -> float:
        """The most by which a limit or an equality is missed."""
        return max(
            (SIGNS * (self.limits - self.values(self.x))).max(), np.abs(self.equality_residual(self.x)).max(initial=0)
        )
