"""A point of the players' primal-dual interior-point method, and where it starts.

Every inequality is a *pair* of a slack s > 0 and a dual y > 0, which the barrier τ keeps at s·y = τ·weight. The pairs
are the finite bounds, then the sides of the rows, then the pieces of the kinks.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from mpfl.local.losses import Losses
from mpfl.local.objective import OwnObjective
from mpfl.local.owners import Owners
from mpfl.local.sets import Sets
from mpfl.oracles.jax.kinks import Smoothing

_MOST_NARROWINGS = 12
_NEGLIGIBLE = 1e-8
"""A coordinate this small beside its player's largest says nothing of its scale."""


class Iterate(NamedTuple):
    x: np.ndarray
    slack: np.ndarray
    dual: np.ndarray
    weight: np.ndarray
    is_idle: np.ndarray
    """Whether a pair is left out: a bound of a player who `is_projected`, or a kink that is not convex."""
    equal: np.ndarray
    """The multipliers of the equalities."""
    length: np.ndarray
    """How far each coordinate was expected to move from the start."""
    energy: np.ndarray
    """For each player, the change of its loss that a coordinate's length was expected to make."""
    is_projected: np.ndarray
    """For each player, whether it keeps to its bounds by clipping, and not by the barrier."""


class Problem:
    """The structure of the players' own problems."""

    def __init__(self, sets: Sets, losses: Losses | None) -> None:
        self.sets, self.losses, self.owners = sets, losses, sets.owners
        self.is_fixed = sets.lower == sets.upper
        self.bound_places, self.bound_signs, self.bound_values = _finite_bounds(sets.lower, sets.upper)
        self._sides, self._side_bounds, self.inequalities = sides_of(sets.row_lower, sets.row_upper)
        self.row_owners = Owners(sets.row_owners.index[self._sides.indices], self.owners.players)
        """Of the rows' sides: the inequalities, then the equalities."""

        pieces = np.zeros(0, int) if losses is None else losses.piece_owners
        owners = [self.owners.index[self.bound_places], self.row_owners.index[: self.inequalities], pieces]
        self.pairs = Owners(np.concatenate(owners), self.owners.players)
        ends = np.cumsum([0, *map(len, owners)]).tolist()
        self.bounds, self.rows, self.pieces = map(slice, ends[:-1], ends[1:])
        self.has_kinks = len(pieces) > 0
        self.has_only_bounds, self.has_projection = self.row_owners.counts == 0, sets.has_projection
        self._jacobian: sparse.csr_array | None = None
        self.matrices: dict[bool, object] = {}
        """For `Matrices` to keep those that do not change."""

    def sides(self, x: np.ndarray) -> np.ndarray:
        """c(x), for the rows written as c(x) ≤ 0 and c(x) = 0."""
        return self._sides @ self.sets.values(x) - self._side_bounds

    def jacobian(self, x: np.ndarray) -> sparse.csr_array:
        if self._jacobian is None or self.sets.is_curved.any():
            self._jacobian = self._sides @ self.sets.jacobian(x)
        return self._jacobian

    def multipliers(self, dual: np.ndarray, equal: np.ndarray) -> np.ndarray:
        """Of the sides."""
        return np.concatenate([dual[self.rows], equal])

    def by_row(self, multipliers: np.ndarray) -> np.ndarray:
        """The sides' multipliers as one for each row: positive at an upper bound, negative at a lower one."""
        return multipliers @ self._sides

    def room(self, x: np.ndarray) -> np.ndarray:
        """The slack of each bound."""
        return self.bound_signs * (self.bound_values - x[self.bound_places])

    def on_coordinates(self, by_bound: np.ndarray) -> np.ndarray:
        return np.bincount(self.bound_places, by_bound, len(self.is_fixed)).astype(np.float64, copy=False)

    def smoothing(self, iterate: Iterate) -> Smoothing:
        share, slack = iterate.dual[self.pieces], iterate.slack[self.pieces]
        return Smoothing(share, slack, share / slack, 0 * share, iterate.is_idle[self.pieces])

    def gap(self, iterate: Iterate) -> tuple[np.ndarray, np.ndarray]:
        """For each player, the sum of s·y/weight over its pairs under the barrier, and their number."""
        counts = ~iterate.is_idle & (iterate.weight > 0)
        products = np.where(counts, iterate.slack * iterate.dual / iterate.weight, 0.0)
        return self.pairs.sum(products), self.pairs.sum(counts)

    def choose(self, players: np.ndarray, first: Iterate, second: Iterate) -> Iterate:
        """The `first` iterate for the marked `players`, and the `second` for the rest."""
        own, paired = self.owners.spread(players), self.pairs.spread(players)
        equal = self.row_owners.spread(players)[self.inequalities :]
        marks = Iterate(own, paired, paired, paired, paired, equal, own, players, players)
        return Iterate(*map(np.where, marks, first, second))

    def start(
        self,
        objective: OwnObjective,
        x: np.ndarray,
        *,
        length: np.ndarray | float = 0.0,
        closeness: float = 1.0,
        barrier: float | None = None,
        is_projected: np.ndarray | None = None,
    ) -> Iterate:
        """A centred iterate near the feasible `x`, in units read from the objective there.

        A coordinate's length is at least `length`. The iterate lies within `closeness` lengths of `x`, and its
        products are the share `barrier` of the energy: by default, the square of that.
        """
        owners, bounds = self.owners, self.bounds
        is_projected = np.zeros(owners.players, bool) if is_projected is None else is_projected
        count, barrier = len(self.pairs.index), barrier or closeness**2
        slack, is_idle = np.ones(count), np.zeros(count, bool)
        length, force = self._scales(objective, x, length)
        energy = owners.sum(force * length * ~self.is_fixed) / np.maximum(owners.sum(~self.is_fixed), 1)
        energy = np.where((energy > 1e-150) & (energy < 1e150), energy, 1.0)

        x = np.where(owners.spread(is_projected), x, self._centre(x, closeness * length))
        is_idle[bounds] = self.pairs.spread(is_projected)[bounds]
        slack[bounds] = np.where(is_idle[bounds], 1.0, np.maximum(self.room(x), 1e-300))
        room = -self.sides(x)[: self.inequalities]
        scale = closeness * np.sqrt(self.jacobian(x).power(2) @ (length * ~self.is_fixed) ** 2)[: self.inequalities]
        # A row that holds well goes on holding, since the loss may be undefined beyond it.
        slack[self.rows] = np.where(room > scale / 100, room, np.abs(room) + np.where(scale > 0, scale / 2, 1.0))
        weight = barrier * self.pairs.spread(energy) * ~is_idle
        dual = weight / slack
        equal = np.zeros(len(self.row_owners.index) - self.inequalities)
        iterate = Iterate(x, slack, dual, weight, is_idle, equal, length, energy, is_projected)
        return self._start_kinks(objective, iterate, closeness, barrier) if self.has_kinks else iterate

    @property
    def _exact(self) -> Smoothing:
        ones = np.ones(self.pieces.stop - self.pieces.start)
        return Smoothing(ones, ones, ones, 0 * ones, ones > 0)

    def _start_kinks(self, objective: OwnObjective, iterate: Iterate, closeness: float, barrier: float) -> Iterate:
        """A kink is rounded over the range that its pieces cover in a length, or less if the loss ends sooner."""
        assert self.losses is not None
        kinks, x, exact = self.losses.kinks, self.sets.inside(iterate.x), self._exact
        change = iterate.length * scatter(len(x)), np.zeros_like(objective.others), exact.lift, exact.lift
        found = self.losses.smoothed(x, objective.others, exact, change)
        pieces, moves = np.nan_to_num(found.pieces), np.abs(np.nan_to_num(found.pieces_change))
        behind = kinks.spread(np.maximum.reduceat(pieces, kinks.starts)) - pieces
        lead = np.minimum.reduceat(np.where(behind > 0, behind, np.inf), kinks.starts)
        width = kinks.max(moves) + np.where(lead < 1e20, lead, 0.0)
        width = closeness * kinks.spread(np.where(width > 0, width, 1.0))
        owner, rises = self.losses.piece_owners, found.weights * kinks.spread(kinks.counts) * width
        rounding = _NEGLIGIBLE * np.bincount(owner, np.abs(np.nan_to_num(rises)))[owner] / np.bincount(owner)[owner]
        has_concave = (np.bincount(owner, rises < -rounding) > 0)[owner]
        # A minimum lies on a kink only if the loss rises with its value. Behind a concave kink, that does not show.
        is_convex = (rises > rounding) & ~(has_concave & kinks.spread(kinks.max(moves) == 0))
        iterate.is_idle[self.pieces] = ~is_convex
        # Its barrier is to weigh as much as a bound's.
        widening = np.clip(2 * barrier * iterate.energy[owner] / rises, 0.01, np.bincount(owner)[owner])
        # Rounding a loss that also has a concave kink can lead its player out of its valley.
        width = width * np.where(is_convex, widening, 1.0) / np.where(has_concave, 100, 1)
        for _ in range(_MOST_NARROWINGS):
            slack = iterate.slack[self.pieces] = behind + width / 2
            product = iterate.weight[self.pieces] = 1 / kinks.spread(kinks.sum(1 / slack))
            iterate.dual[self.pieces] = product / slack
            found = self.losses.smoothed(x, objective.others, self.smoothing(iterate), change)
            if not (is_undefined := self.owners.any(~np.isfinite(found.gradient))).any():
                break
            width = np.where(is_undefined[owner], width / 10, width)
        iterate.weight[iterate.is_idle] = 0.0
        return iterate

    def _scales(
        self, objective: OwnObjective, x: np.ndarray, least: np.ndarray | float
    ) -> tuple[np.ndarray, np.ndarray]:
        """For each coordinate, a length and the force that acts over it."""
        owners, sets = self.owners, self.sets
        force = np.abs(np.nan_to_num(objective.evaluate(x)[1], posinf=0.0, neginf=0.0))
        curvature = np.zeros_like(x) if objective.weight is None else objective.weight
        coupling, seen = np.zeros_like(x), np.zeros(owners.players)
        if self.losses is not None:
            own, cross = self.losses.hessians(x, objective.others, self._exact)
            curvature, coupling = curvature + np.abs(own.diagonal()), abs(cross) @ np.abs(objective.others)
            seen = self.losses.others_owners.mean(np.abs(objective.others))
        width = sets.upper - sets.lower
        for places, ball in sets.balls:
            width[places] = np.minimum(width[places], 2 * ball.radius[:, None])
        for places, totals in sets.totals:
            width[places] = np.fmin(width[places], (totals - sets.lower[places].sum(1))[:, None])
        newton = np.where(curvature > 0, force / curvature, np.where(np.isfinite(width), width, 0.0))
        size = np.maximum(np.abs(x), least)
        largest = owners.max(size)
        # Only a parabola's curvature holds far from where it was taken.
        trusted = np.where(objective.is_quadratic | (largest == 0), 1e100, largest)
        size *= size > _NEGLIGIBLE * owners.spread(largest)
        length = np.minimum(np.maximum(size, np.minimum(newton, owners.spread(trusted))), width)
        usual = owners.sum(length) / np.maximum(owners.sum(length > 0), 1)
        usual = np.where(usual > 0, usual, np.where(seen > 0, seen, 1.0))
        length = np.where(length > 0, length, np.minimum(owners.spread(usual), np.where(width > 0, width, np.inf)))
        return length, force + curvature * length + coupling

    def _centre(self, x: np.ndarray, reach: np.ndarray) -> np.ndarray:
        """The middle of the part of the bounds that is within `reach`, moved along its diagonal to any fixed total."""
        sets = self.sets
        lower, upper = np.maximum(sets.lower, x - reach), np.minimum(sets.upper, x + reach)
        centre = (lower + upper) / 2
        for places, totals in sets.totals:
            width = (upper - lower)[places]
            share = (totals - lower[places].sum(1)) / width.sum(1)
            centre[places] = lower[places] + np.where((share > 0) & (share < 1), share, 0.5)[:, None] * width
        return centre


def scatter(size: int) -> np.ndarray:
    """Numbers of size 1 in no pattern, whose combinations show the size of a function's terms."""
    return np.sin(np.arange(1, size + 1) ** 2.0)


def sides_of(lower: np.ndarray, upper: np.ndarray) -> tuple[sparse.csr_array, np.ndarray, int]:
    """M and b that write `lower` ≤ v ≤ `upper` as M·v − b ≤ 0 in the first so many rows, and = 0 in the rest."""
    (places, signs, values), equalities = _finite_bounds(lower, upper), np.flatnonzero(lower == upper)
    places, signs = np.concatenate([places, equalities]), np.concatenate([signs, np.ones(len(equalities))])
    matrix = sparse.csr_array((signs, places, np.arange(len(places) + 1)), (len(places), len(lower)))
    return matrix, signs * np.concatenate([values, lower[equalities]]), len(values)


def _finite_bounds(lower: np.ndarray, upper: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The place, the sign (1 for an upper one) and the value of each finite bound that is not an equality."""
    below, above = (np.flatnonzero(np.isfinite(bound) & (lower < upper)) for bound in (lower, upper))
    signs = np.repeat([-1.0, 1.0], [len(below), len(above)])
    return np.concatenate([below, above]), signs, np.concatenate([lower[below], upper[above]])
