"""The interior-point iteration of generators and of stores, each of which keeps to its own limits.

A *period* is a day, or a single hour if no ramp or store ties the hours. Arrays have an axis for the hours or the rows
of a period, then one for the periods, and one for the units or stores. Slacks and duals have a further first axis, for
the lower and the upper limit. A *charge* is the owner's marginal loss from selling more in an hour.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from mpfl.games.cournot.market import Market
from mpfl.local.newton.blocks import dense_inverses
from mpfl.storage.tables.hourly import HOURS

_SIGNS = np.array([1.0, -1.0])[:, None, None, None]
"""How the slacks of the lower and the upper limit change with what they limit."""
_PROXIMAL, _FIRM, _RIGID = 1e-6, 1e-2, 1e40
"""Curvatures, relative to the slope of demand: that keeps ties solvable, that stands for none in a distance, and that
holds a fixed output."""
_SOFT, _SOFT_BALANCE = 1e-12, 1e-4
"""How far a limit, and a store's balance, yield to a change of their multiplier, relative to how far demand would."""
_NOW = np.arange(HOURS)
_NEXT = np.roll(_NOW, -1)


class Assets(ABC):
    """All the units, or all the stores, of these owners' markets. A period has so many `hours`."""

    STATE = "x", "slack", "dual", "equal"

    x: np.ndarray
    limits: np.ndarray
    """Of the `values`. The first rows are those of `x` itself."""
    cost_slope: np.ndarray | float = 0.0

    def __init__(self, markets: Sequence[Market], hours: int, counts: list[int]) -> None:
        self._rules, self.owner = markets[0].rules, np.repeat(np.arange(len(counts)), counts)
        self._owners, (self._present, self._firsts) = len(counts), np.unique(self.owner, return_index=True)
        self._hours, self._slope = hours, self._rules.slope.reshape(-1, hours).mean(axis=1, keepdims=True)
        self.equal = np.zeros(0)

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
    def factorise(self, stiffness: np.ndarray) -> np.ndarray:
        """For this curvature of the barrier. Returns how sales fall with charges, by period, owner, hour and hour."""

    @abstractmethod
    def solve(self, force: np.ndarray, mends: bool = True) -> tuple[np.ndarray, np.ndarray]:
        """The moves of `x` and `equal`. With `mends`, they also make up what the equalities are missed by."""

    def missed(self, x: np.ndarray) -> np.ndarray:
        """By how much each equality is."""
        return x[:0]

    def by_owner(self, values: np.ndarray) -> np.ndarray:
        """Summed along the last axis."""
        sums = np.zeros((*values.shape[:-1], self._owners))
        sums[..., self._present] = np.add.reduceat(values, self._firsts, axis=-1)
        return sums

    def _centre(self, x: np.ndarray, limits: np.ndarray, size: np.ndarray) -> None:
        self.x, self.slack = x, _SIGNS * (self.values(x) - limits)
        self._weight = self._rules.intercept * size / 100
        self.dual = self._weight / self.slack

    @property
    def has_room(self) -> bool:
        """Whether the start is strictly within all limits, as the barrier needs."""
        return bool(((self.slack > 0) & (self.slack < np.inf)).all())

    def linearise(self, charge: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """By owner: the move of the sales at a zero barrier and for each unit of it, and what `factorise` returns."""
        # Limits that bind may repeat each other, as when whole ramps add up to a capacity. So each yields a little.
        yielding = self.dual * (_SOFT / self._slope)
        self._inverse = inverse = 1 / (self.slack + yielding)
        self._stiffness = self.dual * inverse
        self._held = self._stiffness * yielding
        give = self.factorise(self._stiffness[0] + self._stiffness[1])
        self._force = self.gradient(charge) + self.on_x(self._held[1] - self._held[0])
        self._pull = self.on_x(inverse[1] - inverse[0]) * self._weight
        moves = self.solve(self._force), self.solve(self._pull, mends=False)
        free, per_barrier = (self.by_owner(self.sold(dx)) for dx, _ in moves)
        return free, per_barrier, give

    def gap(self) -> np.ndarray:
        """Σ slack·dual/weight, and the number of its terms."""
        return np.array([(np.einsum("krda,krda->da", self.slack, self.dual) / self._weight).sum(), self.slack.size])

    def squares(self, change: np.ndarray) -> np.ndarray:
        """Of the size and of the error that the step to a zero barrier shows, with this `change` of the charges."""
        dx, _, dual = self._direction(change, 0.0)
        # A barrier that is about to vanish has held its value back, and so hides a part of the way left.
        x, hidden = self.x + dx, dual * (2 * dual < self.dual) / self._curvature
        return np.array([np.vdot(x, x), sum(np.vdot(each, each) for each in (dx, hidden, self.missed(x)))])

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
        self.dual, self.equal = np.where(dual > 0.1 * self.dual, dual, 0.0), self.equal + equal

    def _direction(self, change: np.ndarray, barrier: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The moves of `x` and `equal`, and the duals after a whole step."""
        dx, equal = self.solve(self._force + self.charged(change) + barrier * self._pull)
        dual = self._held - self._stiffness * (_SIGNS * self.values(dx))
        return dx, equal, dual + barrier * self._weight * self._inverse if barrier else dual

    @property
    def multipliers(self) -> np.ndarray:
        """Of the limits beyond the bounds of `x`: positive at an upper one, and negative at a lower one."""
        return (self.dual[1] - self.dual[0])[len(self.x) :]

    def residuals(self, charge: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """By owner: the squared residual of the optimality conditions as a length, and what moving by it gains."""
        count, values, multipliers = len(self.x), self.values(self.x), self.multipliers
        force = self.gradient(charge) + self.on_x(np.concatenate([0 * self.x, multipliers]))
        moves = np.clip(values + np.concatenate([-force, multipliers]) / self._curvature, *self.limits) - values
        gains = -(force + self._curvature * moves[:count] / 2) * moves[:count]
        squares = (moves**2).sum((0, 1)) + (self.missed(self.x) ** 2).sum((0, 1))
        return self.by_owner(squares), self.by_owner(gains.sum((0, 1)))

    @property
    def _curvature(self) -> np.ndarray:
        return np.maximum(self.cost_slope, _FIRM * self._slope)


class Generators(Assets):
    """`x` is the output, and its changes from hour to hour have limits too. So a unit's system is tridiagonal."""

    def __init__(self, markets: Sequence[Market], hours: int) -> None:
        super().__init__(markets, hours, [len(each.units) for each in markets])
        self._cost = np.concatenate([each.units.cost + each.tax for each in markets])
        self.cost_slope = np.concatenate([each.units.cost_slope for each in markets])
        ramp = np.concatenate([each.ramps for each in markets])
        joined = np.concatenate([[each.least, each.capacity, *each.reach()] for each in markets], axis=2)
        lower, upper, least, most = joined.swapaxes(2, 3).reshape(4, -1, hours, len(ramp)).swapaxes(1, 2).copy()
        is_fixed = most <= least
        bounds = np.where(is_fixed, most, [lower, upper])
        self.limits = np.concatenate([bounds, np.broadcast_to(-_SIGNS * ramp, bounds[:, 1:].shape)], axis=1)

        # The barrier needs limits that are finite and apart. The check holds the answer to the true ones.
        flattest = self._rules.slope.reshape(-1, hours).min(axis=1, keepdims=True)
        demand = (self._rules.intercept - np.minimum(self._cost, 0)) / flattest
        unsold = least.max(axis=0) + 2 * demand
        most, upper = np.minimum(most, unsold), np.minimum(upper, unsold)
        size = np.where(is_fixed.all(axis=0), demand, (most - least).max(axis=0))
        x = np.where(is_fixed, bounds[0], (least + most) / 2)
        room = np.where(is_fixed.all(axis=0), np.inf, ramp).clip(max=2 * (size + upper.max(axis=0)))
        bounds = np.where(is_fixed, x - _SIGNS * size, [lower, upper])
        self._diagonal = self.cost_slope + np.where(is_fixed, _RIGID, _PROXIMAL) * self._slope
        self._centre(x, np.concatenate([bounds, np.broadcast_to(-_SIGNS * room, bounds[:, 1:].shape)], axis=1), size)

    def values(self, x: np.ndarray) -> np.ndarray:
        return np.concatenate([x, x[1:] - x[:-1]])

    def on_x(self, forces: np.ndarray) -> np.ndarray:
        force, on_changes = forces[: self._hours].copy(), forces[self._hours :]
        force[1:] += on_changes
        force[:-1] -= on_changes
        return force

    def sold(self, x: np.ndarray) -> np.ndarray:
        return x

    def charged(self, charge: np.ndarray) -> np.ndarray:
        return charge

    def gradient(self, charge: np.ndarray) -> np.ndarray:
        return self._cost + self.cost_slope * self.x + charge

    def factorise(self, stiffness: np.ndarray) -> np.ndarray:
        # Written as springs in series, the elimination only adds positive numbers, so a binding ramp loses no digits.
        hours = self._hours
        pivots, links = stiffness[:hours] + self._diagonal, stiffness[hours:]
        self._shares = []
        for pivot, following, link in zip(pivots, pivots[1:], links, strict=False):
            self._shares.append(link / (pivot + link))
            following += pivot * self._shares[-1]
        pivots[:-1] += links
        self._give = 1 / pivots

        row, inverse = self._give.copy(), np.zeros((hours, hours, len(self._slope), self._owners))
        for hour in reversed(range(hours)):
            if hour + 1 < hours:
                row[hour + 1 :] *= self._shares[hour]
                row[hour] += self._shares[hour] * row[hour + 1]
            inverse[hour, hour:] = inverse[hour:, hour] = self.by_owner(row[hour:])
        return inverse.transpose(2, 3, 0, 1)

    def solve(self, force: np.ndarray, mends: bool = True) -> tuple[np.ndarray, np.ndarray]:
        dx = -force
        chain = list(zip(self._shares, dx, dx[1:], strict=False))
        for share, earlier, later in chain:
            later += share * earlier
        dx *= self._give
        for share, earlier, later in reversed(chain):
            earlier += share * later
        return dx, self.equal


class Storage(Assets):
    """`x` is what a store draws, what it delivers and what it holds. `equal` prices each hour's balance of those."""

    def __init__(self, markets: Sequence[Market], hours: int) -> None:
        super().__init__(markets, hours, [len(each.stores) for each in markets])
        columns = [(each.stores.power, each.stores.energy, each.stores.efficiency) for each in markets]
        power, energy, self._efficiency = np.concatenate(columns, axis=1)
        spread = np.ones((len(self._slope), 1))
        upper, start = (
            np.repeat(rows, HOURS, axis=0)[:, None] * spread
            for rows in ([power, power, energy], [power / 2, self._efficiency * power / 2, energy / 2])
        )
        self.limits, self.equal = np.stack([0 * upper, upper]), 0 * upper[:HOURS]
        self._centre(start, self.limits, power)

    def values(self, x: np.ndarray) -> np.ndarray:
        return x

    def on_x(self, forces: np.ndarray) -> np.ndarray:
        return forces

    def sold(self, x: np.ndarray) -> np.ndarray:
        return x[HOURS:-HOURS] - x[:HOURS]

    def charged(self, charge: np.ndarray) -> np.ndarray:
        return np.concatenate([-charge, charge, 0 * charge])

    def gradient(self, charge: np.ndarray) -> np.ndarray:
        return self.charged(charge) + self._valued(self.equal)

    def missed(self, x: np.ndarray) -> np.ndarray:
        draws, delivers, holds = x.reshape(3, HOURS, *x.shape[1:])
        return holds[_NEXT] - holds - self._efficiency * draws + delivers

    def factorise(self, stiffness: np.ndarray) -> np.ndarray:
        self._give = 1 / (stiffness + _PROXIMAL * self._slope)
        draws, delivers, holds = self._give.reshape(3, HOURS, *stiffness.shape[1:])
        balance = np.zeros((HOURS, *holds.shape))
        yielding = self._efficiency**2 * draws + delivers + _SOFT_BALANCE / self._slope
        balance[_NOW, _NOW] = yielding + (holds + holds[_NEXT]) * (1 + 1e-15)
        balance[_NOW, _NEXT] = balance[_NEXT, _NOW] = -holds[_NEXT]
        inverses = dense_inverses(balance.reshape(HOURS, HOURS, -1).T)
        self._row_give = inverses.reshape(*holds.shape[1:], HOURS, HOURS)
        moved = self._efficiency * draws + delivers
        give = -moved[:, None] * self._row_give.transpose(2, 3, 0, 1) * moved
        give[_NOW, _NOW] += draws + delivers
        return self.by_owner(give).transpose(2, 3, 0, 1)

    def solve(self, force: np.ndarray, mends: bool = True) -> tuple[np.ndarray, np.ndarray]:
        free = -self._give * force
        equal = np.einsum("dsij,jds->ids", self._row_give, self.missed(self.x + free if mends else free))
        return free - self._give * self._valued(equal), equal

    def _valued(self, equal: np.ndarray) -> np.ndarray:
        """The transpose of `missed`."""
        return np.concatenate([-self._efficiency * equal, equal, equal[_NOW - 1] - equal])
