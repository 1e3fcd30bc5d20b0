"""Looking over a player's whole set for a better strategy than a local minimum.

The loss is followed along rays to the corners of the set. Where it separates into blocks, such as hours, integrating
each block's slope along a ray finds the best point of every block at once.
"""

from collections.abc import Callable, Iterator

import numpy as np

from mpfl.local.objective import OwnObjective
from mpfl.local.owners import Owners
from mpfl.local.sets import Sets

_FARTHEST = 1e4
"""In lengths, along a coordinate without a bound. A ray goes to any bound within the square of that."""
_RAYS = 6
_FEWEST_POINTS, _MOST_POINTS = 6, 60
"""On each ray."""
_CLOUD_STARTS = 2
_BISECTIONS = 20
_ROUNDING = 1e-11
_UNDERFLOW = 1e-200


class Best:
    """Each player's best point so far, of those offered in place of `x`, where the objective has this `value`.

    An error in the point excuses a gain of up to `excuse` for each unit that a coordinate moves.
    """

    def __init__(self, objective: OwnObjective, x: np.ndarray, value: np.ndarray, excuse: np.ndarray) -> None:
        self._objective, self._origin, self._first, self._excuse = objective, x, value, excuse
        self.x, self.value = x, value
        self.unexcused = np.zeros_like(value)
        """The most by which any gain exceeded its excuse."""

    @property
    def observed(self) -> np.ndarray:
        """The largest value that each player observes."""
        losses = self._objective.losses
        assert losses is not None
        return losses.others_owners.max(np.abs(self._objective.others))

    def offer(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the values and the gradients there."""
        owners, (value, gradient) = self._objective.owners, self._objective.evaluate(x)
        if (value < self._first).any():
            excused = owners.sum(self._excuse * np.abs(x - self._origin))
            self.unexcused = np.fmax(self.unexcused, self._first - value - excused)
        if (is_better := (value < self.value) | (np.isfinite(value) & np.isnan(self.value))).any():
            self.x, self.value = np.where(owners.spread(is_better), x, self.x), np.where(is_better, value, self.value)
        return value, gradient


class Search:
    """Evaluates at once.

    Args:
        best: Is offered every point.
        sets: The players' sets.
        project: The projection onto those.
        x: Their feasible strategies.
        length: A natural length for each coordinate.
        streams: From a count to a random number in [0, 1) for each coordinate.
        evaluations: About how many evaluations it may take.
        is_piecewise: For each player, whether its loss may be flat in a region.
        blocks: A number for each coordinate. Those with different numbers seem not to interact.
        downhill: A direction of negative curvature, or zero.
    """

    def __init__(
        self,
        best: Best,
        sets: Sets,
        project: Callable[[np.ndarray], np.ndarray],
        x: np.ndarray,
        length: np.ndarray,
        streams: Callable[[int], np.ndarray],
        evaluations: float,
        is_piecewise: np.ndarray,
        blocks: np.ndarray,
        downhill: np.ndarray,
    ) -> None:
        self._best, self._sets, self._x, self._length, owners = best, sets, x, length, sets.owners
        self._value, self._gradient = best.offer(x)
        self.is_nonconvex = np.zeros(owners.players, bool)
        self._project, self._is_piecewise = project, owners.spread(is_piecewise)
        # Beside a pole, the loss changes over distances as small as the strategies themselves.
        sizes = np.array([owners.max(np.abs(x)), best.observed, owners.max(length) / 100])
        self._finest = np.where(sizes > 0, sizes, np.inf).min(0)
        self.is_flat = np.zeros(len(x), bool)
        """For each coordinate, whether its gradient vanishes all along some ray without a bound."""
        self.starts: list[np.ndarray] = []
        """Points that may lie in other valleys."""
        self._partitions = [Owners(blocks, blocks.max() + 1)]
        if blocks.max() + 1 < len(x):  # a loss may be all but separable in its coordinates
            self._partitions.append(Owners(np.arange(len(x)), len(x)))
        self._points = int(np.clip(evaluations / (_RAYS + 1), _FEWEST_POINTS, _MOST_POINTS))

        ends, changes, has_plateau, has_slope = [], [], np.zeros(len(x), bool), np.abs(self._gradient) >= _UNDERFLOW
        for direction in self._directions(streams, downhill):
            bound = np.where(direction > 0, sets.upper, sets.lower)
            reach = _FARTHEST * np.maximum(length, 1 / _FARTHEST)
            reach = np.where(np.abs(bound - x) < _FARTHEST * reach, np.maximum(reach, 2 * np.abs(bound - x)), reach)
            end = np.clip(x + reach * direction, sets.lower, sets.upper)
            ends.append(project(end))
            change, is_flat = self._follow(ends[-1])
            changes.append(change)
            has_plateau |= is_flat & np.isinf(bound) & (np.abs(ends[-1] - x) > length)
            has_slope |= ~is_flat
        self.is_flat = has_plateau & has_slope
        self.spread = np.nan_to_num(np.median(np.nan_to_num(changes, nan=np.inf), axis=0), posinf=0.0)
        """For each player, how much its loss changes over a length."""
        self._scatter(np.array(ends), streams)

    def _directions(self, streams: Callable[[int], np.ndarray], downhill: np.ndarray) -> Iterator[np.ndarray]:
        random = [np.where(draws < 0.5, draws - 1, draws) for draws in map(streams, range(_RAYS // 2 - 1))]
        if downhill.any():
            largest = self._sets.owners.spread(self._sets.owners.max(np.abs(downhill) / self._length))
            scaled = np.nan_to_num(downhill / self._length / largest)
            random.append(scaled / _FARTHEST)
        for direction in (np.ones_like(self._x), *random):
            yield from (direction, -direction)

    def _follow(self, end: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the loss's change over a length, and the coordinates whose gradient was zero throughout."""
        x, owners, way = self._x, self._sets.owners, end - self._x
        lengths = np.maximum(owners.max(np.abs(way) / self._length), 1e-300)
        nearest = np.clip(self._finest / owners.max(np.abs(way)) / 100, 1e-100, 1e-2)
        # A third of the points lie evenly, and a third each ever closer to either end.
        third = (np.arange(self._points // 3)[:, None] + 1) / (self._points // 3)
        grid = np.sort(
            [
                *nearest ** (1 + 1 / len(third) - third) / 2,
                *(third + 0 * nearest),
                *(1 - 1e-7**third / 2 + 0 * nearest),
            ],
            axis=0,
        )

        height = [np.zeros(each.players) for each in self._partitions]
        lowest, chosen = [np.full(each.players, np.inf) for each in self._partitions], [x, x]
        last = x, self._value, self._gradient
        change, is_flat = np.zeros(owners.players), np.abs(self._gradient) < _UNDERFLOW
        edge = np.array([x, x])
        for share in grid:
            point = self._sets.inside(x + owners.spread(share) * way)
            value, gradient = self._visit(point, *last)
            is_defined = np.isfinite(value)
            gradient = np.where(owners.spread(is_defined), gradient, last[2])
            change = np.where(is_defined & (share * lengths <= 1 + 1e-9), np.abs(value - self._value), change)
            ends = is_flat & ~(np.abs(gradient) < _UNDERFLOW)
            edge[:, ends], is_flat = (last[0][ends], point[ends]), is_flat & ~ends
            for place, blocks in enumerate(self._partitions):
                before, after = (blocks.sum(each * (point - last[0])) for each in (last[2], gradient))
                height[place] = height[place] + (before + after) / 2
                falls = (after < -_ROUNDING * blocks.sum(np.abs(gradient * (point - last[0])))) & (
                    height[place] < lowest[place]
                )
                lowest[place] = np.where(falls, height[place], lowest[place])
                chosen[place] = np.where(blocks.spread(falls) & owners.spread(is_defined), point, chosen[place])
            last = point, value, gradient
        self.starts += [start for start in chosen if (start != x).any()]
        if (ends := (edge[0] != x) & self._is_piecewise).any():
            self._find_edge(*np.where(ends, edge, x))
        return change, is_flat

    def _find_edge(self, flat: np.ndarray, sloped: np.ndarray) -> None:
        """Bisect to where a plateau ends in each coordinate. A valley there can be narrower than any grid."""
        start, outward = self._x, np.sign(sloped - flat)
        for _ in range(_BISECTIONS):
            middle = (flat + sloped) / 2
            gradient = self._best.offer(self._project(middle))[1]
            flat, sloped = np.where(gradient == 0, (middle, sloped), (flat, middle))
            start = np.where((gradient * outward < 0) & (start == self._x), middle, start)
        if (start != self._x).any():
            self.is_nonconvex |= self._sets.owners.any(start != self._x)
            self.starts.append(start)

    def _scatter(self, ends: np.ndarray, streams: Callable[[int], np.ndarray]) -> None:
        """Random points between the rays. Within bounds alone, each coordinate chooses for itself."""
        x, sets, owners = self._x, self._sets, self._sets.owners
        is_free = owners.spread((sets.row_owners.counts == 0) & ~sets.has_projection)
        best = [(np.full(owners.players, np.inf), x) for _ in range(_CLOUD_STARTS)]
        for number in range(self._points):
            draws = [streams(_RAYS + 3 * number + each) for each in range(3)]
            first, second, share = (np.where(is_free, each, owners.spread(each[owners.starts])) for each in draws)
            first, second = (ends[(each * len(ends)).astype(int), np.arange(len(x))] for each in (first, second))
            way = first + share * (second - first) - x
            far = np.maximum(owners.max(np.abs(way) / self._length), 1.0)
            point = sets.inside(x + way * owners.spread(far ** -(number % 3 / 2)))
            value, _ = self._visit(point, x, self._value, self._gradient)
            lowest, start = best[number % _CLOUD_STARTS]
            best[number % _CLOUD_STARTS] = np.fmin(value, lowest), np.where(owners.spread(value < lowest), point, start)
        self.starts += [start for _, start in best]

    def _visit(
        self, point: np.ndarray, last: np.ndarray, last_value: np.ndarray, last_gradient: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Evaluate, and see whether each of the two lies above the other's tangent."""
        owners, move = self._sets.owners, point - last
        value, gradient = self._best.offer(point)
        rise, before, after = value - last_value, owners.sum(last_gradient * move), owners.sum(gradient * move)
        noise = _ROUNDING * (
            np.abs(value) + np.abs(last_value) + owners.sum(np.abs(gradient) * (np.abs(point) + np.abs(last)))
        )
        self.is_nonconvex |= np.isfinite(rise) & ((rise < before - noise) | (rise > after + noise)) | (value == -np.inf)
        return value, gradient
