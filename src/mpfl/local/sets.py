"""The hosted players' own sets, on flat vectors: bounds, rows, and sets that are known only by their projection."""

from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import sparse

from mpfl.arrays import Array
from mpfl.errors import InputError
from mpfl.game.blame import blaming, naming
from mpfl.game.constraints import Ball, Box, Constraint, FixedTotal, split
from mpfl.game.population import with_further_constraints
from mpfl.game.rows import bounds_of, is_linear, matrix_of
from mpfl.local.hosted import Hosted
from mpfl.local.owners import Owners
from mpfl.oracles.jax.functions import Function, Functions
from mpfl.oracles.jax.group import Group
from mpfl.oracles.jax.kernels import kernel
from mpfl.oracles.jax.program import unwrap
from mpfl.oracles.sparsity import assemble

_WHAT = "its own constraints"
_ROUNDING = 1e-13


class _Rows(NamedTuple):
    """`lower ≤ value ≤ upper`, each of a player."""

    owner: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    rank: np.ndarray
    """The place among the player's SciPy constraints of the one that the row is from, or -1."""


class Stacked(NamedTuple):
    """A group whose members have a set of one kind."""

    group: Group
    coordinates: np.ndarray
    """A row for each member."""


class Sets:
    """Rows are numbered through all the players: first the linear ones, then those of balls, then the rest."""

    def __init__(self, hosted: Hosted) -> None:
        roster = hosted.roster
        self.names = roster.names[hosted.indices[0] : hosted.indices[-1] + 1]
        self.owners = Owners.of(roster.sizes[hosted.indices])
        size, self._starts = len(self.owners.index), self.owners.starts
        self.lower, self.upper = np.full(size, -np.inf), np.full(size, np.inf)
        self.totals: list[tuple[np.ndarray, np.ndarray]] = []
        """The coordinates, a row for each player, that have a `FixedTotal`, and those totals."""
        self.balls: list[tuple[np.ndarray, Ball]] = []
        self.projections: list[Stacked] = []
        """The groups whose set is known only by its projection."""
        self._simple: list[Stacked] = []
        self._linear: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []
        self._linear_rows: list[_Rows] = []
        self._linear_count = 0
        self.is_general = np.zeros(len(self.names), bool)
        """Whether a player's set is more than one that can be projected onto directly."""
        self.has_projection = np.zeros(len(self.names), bool)

        for group, places in zip(hosted.groups, hosted.grouping.places, strict=True):
            stacked = Stacked(group, self._starts[places, None] + np.arange(group.shape.size))
            if isinstance(group.constraint, Box | FixedTotal | Ball):
                self._add_simple(group.constraint, stacked.coordinates)
            elif group.constraint is not None:
                self.projections.append(stacked)
                self.has_projection[places] = True
            if not isinstance(group.constraint, Box | None):
                self._simple.append(stacked)
        curved = self._add_intersections(hosted)

        self._matrix = assemble(self._linear, (self._linear_count, size))
        self._functions = Functions(roster, [each for each, *_ in curved], size, "the function of its constraint")
        rows = self._linear_rows + [self._rows_of(places[:, 0], -np.inf, 0.0) for places, _ in self.balls]
        for (function, constraint, rank), count in zip(curved, self._functions.sizes, strict=True):
            with naming(roster.names[function.player]):
                rows.append(self._rows_of(np.full(count, function.start), *bounds_of(constraint, count, _WHAT), rank))
        rows.append(self._rows_of(np.zeros(0, int), 0.0, 0.0))
        owner, self.row_lower, self.row_upper, self._rank = map(np.concatenate, zip(*rows, strict=True))
        self.row_owners = Owners(owner, len(self.names))
        self.is_curved = self.row_owners.any(np.arange(len(owner)) >= self._linear_count)
        """Whether a player has a row that may not be linear."""
        self._fix_forced()
        for stacked in self.projections:
            self._require_projection(stacked, hosted.start)

    def values(self, x: np.ndarray) -> np.ndarray:
        """Of the rows."""
        balls = [
            (((x[places] - ball.center) ** 2).sum(1) / ball.radius - ball.radius) / 2 for places, ball in self.balls
        ]
        return np.concatenate([self._matrix @ x, *balls, self._functions.values(x)])

    def jacobian(self, x: np.ndarray) -> sparse.csr_array:
        if not self.is_curved.any():
            return self._matrix
        blocks = [self._matrix]
        for places, ball in self.balls:
            slopes = ((x[places] - ball.center) / ball.radius[:, None]).ravel()
            rows = np.repeat(np.arange(len(places)), places.shape[1])
            blocks.append(assemble([(slopes, rows, places.ravel())], (len(places), len(x))))
        return sparse.vstack([*blocks, self._functions.jacobian(x)], format="csr")

    def hessian(self, x: np.ndarray, multipliers: np.ndarray) -> sparse.csr_array | None:
        """That of `multipliers` · values, or `None` if all rows are linear."""
        if not self.is_curved.any():
            return None
        diagonal, first = np.zeros(len(x)), self._linear_count
        for places, ball in self.balls:
            diagonal[places] += (multipliers[first : first + len(places)] / ball.radius)[:, None]
            first += len(places)
        hessian, rest = sparse.diags_array(diagonal, format="csr"), self._functions.hessian(x, multipliers[first:])
        return hessian if rest is None else hessian + rest

    def violation(self, x: np.ndarray, length: np.ndarray | float = 0.0) -> np.ndarray:
        """For each player, the most that a row is missed by, relative to its terms at `x` or at that `length`."""
        values = self.values(x)
        missed = np.abs(values - np.clip(values, self.row_lower, self.row_upper))
        terms = abs(self.jacobian(x)) @ (np.abs(x) + length) + np.abs(values)
        return self.row_owners.max(np.nan_to_num(missed / np.where(terms > 0, terms, 1e-300), nan=1.0))

    def inside(self, x: np.ndarray) -> np.ndarray:
        """A point within the bounds and the balls, at which a loss may be evaluated."""
        x = np.clip(x, self.lower, self.upper)
        for places, ball in self.balls:
            offset = x[places] - ball.center
            excess = np.linalg.norm(offset, axis=1, keepdims=True) / ball.radius[:, None]
            x[places] = np.where(excess > 1, ball.center + offset / excess, x[places])
        return x

    def project_simple(self, x: np.ndarray, metric: np.ndarray | None = None) -> np.ndarray:
        """The nearest point of each set that is not `is_general`, and of the first part of each other one.

        A set that is known only by its projection ignores the metric.
        """
        nearest = np.clip(x, self.lower, self.upper)
        if not self._simple:
            return nearest
        is_outside = self.owners.any(nearest != x) | (self.violation(nearest) > _ROUNDING)
        for group, places in self._simple:
            # The test spares most runs the compilation.
            if not isinstance(group.constraint, FixedTotal | Ball) or is_outside[self.owners.index[places[:, 0]]].any():
                nearest[places] = _project(group, x[places], None if metric is None else metric[places])
        return nearest

    def projection_derivatives(self, stacked: Stacked, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For one of the `projections`: its members' nearest points to their rows of `x`, and the Jacobians there."""
        nearest, jacobians = _projection_derivatives(stacked.group, x)
        return np.asarray(nearest), np.asarray(jacobians)

    def duals(self, multipliers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Of `multipliers` for all rows, those of the players' SciPy constraints as listed, and how many each has."""
        given = np.flatnonzero(self._rank >= 0)
        owner = self.row_owners.index[given]
        return multipliers[given[np.lexsort((self._rank[given], owner))]], np.bincount(owner, minlength=len(self.names))

    def _add_intersections(self, hosted: Hosted) -> list[tuple[Function, Any, int]]:
        """Add all that the groups do not hold, but for nonlinear rows, which are returned."""
        curved = []
        for place, player in with_further_constraints(hosted.players):
            index = int(hosted.indices[place])
            for rank, part in enumerate(split(player.constraint)[1]):
                shape, start = hosted.roster.shapes[index], self._starts[place]
                self.is_general[place] = True
                with naming(self.names[place]):
                    if isinstance(part, Constraint):
                        self._add_further(part, shape, start)
                    elif is_linear(part):
                        matrix = matrix_of(part, shape.size, _WHAT).tocoo()
                        bounds = bounds_of(part, matrix.shape[0], _WHAT)
                        rows = self._rows_of(np.full(matrix.shape[0], start), *bounds, rank)
                        self._add_linear(matrix.data, matrix.row, matrix.col + start, rows)
                    else:
                        curved.append((Function(index, start, part.fun), part, rank))
        if (empty := self.lower > self.upper).any():
            raise self.empty(self.owners.any(empty))
        return curved

    def empty(self, players: np.ndarray) -> InputError:
        """The error for the first of the marked `players`."""
        return InputError(f"player {self.names[players.argmax()]!r}: its own set is empty: no strategy meets {_WHAT}")

    def _add_further(self, part: Constraint, shape: Any, start: int) -> None:
        with blaming(f"its constraint does not fit a strategy of shape {shape}"):
            fitted = jax.tree.map(lambda leaf: np.asarray(leaf)[None], part.fit(shape))
        if fitted is not None:
            if faults := [fault for fault, faulty in fitted.faults().items() if faulty.any()]:
                raise InputError(faults[0])
            self._add_simple(fitted, start + np.arange(shape.size)[None])

    def _add_simple(self, constraint: Any, places: np.ndarray) -> None:
        def field(name: str) -> np.ndarray:
            return np.asarray(unwrap(getattr(constraint, name)))

        if isinstance(constraint, Ball):
            self.balls.append((places, Ball(field("radius"), field("center"))))
            return
        self.lower[places] = np.maximum(self.lower[places], field("lower"))
        self.upper[places] = np.minimum(self.upper[places], field("upper"))
        if isinstance(constraint, FixedTotal):
            totals, rows = field("total"), np.repeat(np.arange(len(places)), places.shape[1])
            self.totals.append((places, totals))
            self._add_linear(np.ones(places.size), rows, places.ravel(), self._rows_of(places[:, 0], totals, totals))

    def _add_linear(self, values: np.ndarray, rows: np.ndarray, columns: np.ndarray, described: _Rows) -> None:
        self._linear.append((values, rows + self._linear_count, columns))
        self._linear_rows.append(described)
        self._linear_count += len(described.owner)

    def _rows_of(self, coordinates: np.ndarray, lower: Any, upper: Any, rank: int = -1) -> _Rows:
        """Rows of the players to whom these coordinates belong."""
        return _Rows(
            self.owners.index[coordinates], *(np.full(len(coordinates), each) for each in (lower, upper, rank))
        )

    def _fix_forced(self) -> None:
        """A total that only the bounds themselves reach leaves no room inside them."""
        for places, totals in self.totals:
            for forced, other in ((self.lower, self.upper), (self.upper, self.lower)):
                at_bounds = places[np.abs(forced[places].sum(1) - totals) <= 1e-12 * np.abs(totals)]
                other[at_bounds] = forced[at_bounds]

    def _require_projection(self, stacked: Stacked, start: np.ndarray) -> None:
        """p is the projection of z onto a convex set only if (z − p)·(q − p) ≤ 0 for every q in the set."""
        group, places = stacked
        random, x = np.random.default_rng(0), start[places]
        reach = np.abs(x).max(1, keepdims=True) + 1
        points = [x + reach * scale * random.standard_normal(x.shape) for scale in np.repeat([0.01, 0.3, 3, 100], 4)]
        nearest = [np.asarray(_project(group, point, None)) for point in points]
        points, nearest = points + nearest, nearest + [np.asarray(_project(group, each, None)) for each in nearest]
        z, p = np.array(points), np.array(nearest)
        for point, image in zip(z, p, strict=True):
            angle, apart = ((point - image) * (p - image)).sum(2), np.linalg.norm(p - image, axis=2)
            sizes = np.linalg.norm(point, axis=1) + np.linalg.norm(p, axis=2) + reach[:, 0]
            if (wrong := ~(angle <= 1e-7 * sizes * (apart + np.linalg.norm(point - image, axis=1))).all(0)).any():
                raise InputError(
                    f"player {self.names[self.owners.index[places[wrong.argmax(), 0]]]!r}: its constraint is a "
                    "function but not a projection: it must return the nearest point of a convex set that is not "
                    "empty. Write a condition on the strategy as a scipy.optimize.NonlinearConstraint"
                )


@kernel
def _project(group: Group, x: Array, metric: Array | None) -> Array:
    return group.map(lambda member, x, metric: member.project(x, 1.0 if metric is None else metric), x, metric)


@kernel
def _projection_derivatives(group: Group, x: Array) -> tuple[Array, Array]:
    return group.map(lambda member, x: (member.project(x), jax.jacfwd(member.project)(x)), x)
