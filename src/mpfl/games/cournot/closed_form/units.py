"""Generators, and the consumers at each bus: a quadratic cost in each hour, and perhaps a ramp between the hours."""

from collections.abc import Iterator, Sequence

import numpy as np

from mpfl.games.cournot.closed_form.assets import PROXIMAL, SIGNS, Assets, loads_of
from mpfl.games.cournot.market import Market

_RIGID = 1e40
"""The curvature that holds a fixed output, relative to the slope of demand."""


class Units(Assets):
    """`x` is the output, and its changes from hour to hour have limits too. So a unit's system is tridiagonal."""

    def begin(
        self, cost: np.ndarray, cost_slope: np.ndarray, ramp: np.ndarray, bounds: np.ndarray, reach: np.ndarray
    ) -> "Units":
        """`reach` is the part of the `bounds` that the ramp allows, and is finite."""
        self._cost, self._cost_slope, self._is_limited = cost, cost_slope, np.isfinite(ramp)
        self.curvature = np.maximum(self.curvature, np.broadcast_to(cost_slope, bounds[0].shape).min(axis=0))
        (least, most), is_fixed = reach, reach[1] <= reach[0]
        self.limits = _with_ramp(np.where(is_fixed, most, bounds), ramp)

        # The barrier needs limits that are finite and apart. The check holds the answer to the true ones.
        size = (most - least).max(axis=0)
        size = np.where(size > 0, size, 1e-3 * self._rules.intercept / self._slope)
        x, upper = np.where(is_fixed, most, (least + most) / 2), np.minimum(bounds[1], 2 * most.max(axis=0))
        room = np.where(is_fixed.all(axis=0), np.inf, ramp).clip(max=2 * (size + upper.max(axis=0)))
        self._diagonal = cost_slope + np.where(is_fixed, _RIGID, PROXIMAL) * self._slope
        self._centre(x, _with_ramp(np.where(is_fixed, x - SIGNS * size, [bounds[0], upper]), room), size)
        return self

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
        return self._cost + self._cost_slope * self.x + charge

    def duals(self, owner: int) -> np.ndarray:
        own = (self.owner == owner) & self._is_limited
        return self.dual[1, self._hours :][..., own] - self.dual[0, self._hours :][..., own]

    def factorise(self, stiffness: np.ndarray) -> None:
        # Written as springs in series, the elimination only adds positive numbers, so a binding ramp loses no digits.
        pivots, links = stiffness[: self._hours] + self._diagonal, stiffness[self._hours :]
        self._shares = []
        for pivot, following, link in zip(pivots, pivots[1:], links, strict=False):
            self._shares.append(link / (pivot + link))
            following += pivot * self._shares[-1]
        pivots[:-1] += links
        self._give = 1 / pivots

    def solve(self, force: np.ndarray, corrects: bool = True) -> tuple[np.ndarray, np.ndarray]:
        dx = -force
        chain = list(zip(self._shares, dx, dx[1:], strict=False))
        for share, earlier, later in chain:
            later += share * earlier
        dx *= self._give
        for share, earlier, later in reversed(chain):
            earlier += share * later
        return dx, self.equal

    def response_by_hour(self) -> Iterator[tuple[int, np.ndarray]]:
        row = self._give.copy()
        yield self._hours - 1, row[-1:]
        for hour, share in reversed(list(enumerate(self._shares))):
            row[hour + 1 :] *= share
            row[hour] += share * row[hour + 1]
            yield hour, row[hour:]

    def by_period(self, by_day: np.ndarray) -> np.ndarray:
        """From axes that end in day, unit and hour."""
        in_time = by_day.swapaxes(-1, -2).reshape(*by_day.shape[:-3], -1, self._hours, len(self.owner))
        return in_time.swapaxes(-2, -3).copy()


def generation(markets: Sequence[Market], hours: int) -> Units | None:
    """The generators of these owners, if they have any."""
    if not any(counts := [len(each.units) for each in markets]):
        return None
    rules, owning = markets[0].rules, [each for each in markets if len(each.units)]
    loads = np.hstack([loads_of(rules, each.places(each.units), each.units.emissions) for each in owning])
    units = Units(rules, hours, counts, loads)
    columns = [(each.units.cost + each.tax, each.units.cost_slope, each.ramps) for each in owning]
    cost, cost_slope, ramp = np.concatenate(columns, axis=1)
    limits = units.by_period(np.concatenate([[each.least, each.capacity, *each.reach()] for each in owning], axis=2))
    unsold = 2 * (rules.intercept - np.minimum(cost, 0)) / rules.slope.reshape(-1, hours).min(axis=1, keepdims=True)
    return units.begin(cost, cost_slope, ramp, limits[:2], np.minimum(limits[2:], limits[2].max(axis=0) + unsold))


def consumption(markets: Sequence[Market], hours: int) -> Units | None:
    """The buses with load, if the consumers are among these parties."""
    rules = markets[0].rules
    if rules.network is None or all(each.owners for each in markets):
        return None
    places = np.flatnonzero(rules.network.load)
    loads = -loads_of(rules, places)
    loads[0] = 0
    buses = Units(rules, hours, [0 if each.owners else len(places) for each in markets], loads)
    slope, nothing = buses.by_period(rules.slope[:, None] / rules.network.share[places, None]), np.zeros(len(places))
    bounds, reach = (np.stack([0 * slope, most / slope]) for most in (np.inf, rules.intercept))
    return buses.begin(nothing, slope, nothing + np.inf, bounds, reach)


def _with_ramp(bounds: np.ndarray, ramp: np.ndarray) -> np.ndarray:
    return np.concatenate([bounds, np.broadcast_to(-SIGNS * ramp, bounds[:, 1:].shape)], axis=1)
