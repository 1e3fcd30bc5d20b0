"""Units for all variables, found by balancing the game's Jacobian without anyone seeing it.

Players normalise their own rows and report the columns' norms; the server rescales the columns. This is Sinkhorn's
iteration, whose limit depends neither on the units of any strategy nor on those of any loss.
"""

from dataclasses import dataclass

import numpy as np
from numpy.linalg import norm

from mpfl.game.partition import Partition, classify
from mpfl.game.roster import Roster

_BALANCED_SPREAD = 4.0
_MOST_PROBES = 6
_MOST_CALIBRATIONS = 12


@dataclass
class Calibration:
    """Vectors hold the joint strategy's coordinates, then one price for each shared constraint."""

    units: np.ndarray
    stiffness: np.ndarray
    curvature: np.ndarray
    """The part of the strategies' stiffness that comes from each player's own variables."""
    point: np.ndarray
    """Where they were measured."""
    probes: int = 0
    count: int = 0
    was_stale: bool = False
    """Whether the last calibration found some stiffness changed tenfold."""

    def take(self, roster: Roster, point: np.ndarray, notes: np.ndarray, damping: float | None = None) -> bool:
        """Use the reports made at `point`. Returns whether the units are good enough, or else need another round.

        Give the `damping` if players answer to a forecast, so that the others' moves do not hold them back.
        """
        scale = self.units[: roster.dimension]
        stiffness, own_columns, columns = _read_notes(roster, scale, notes)
        felt = columns > 0
        factors = np.where(felt, np.maximum(columns, 1e-6), np.median(columns[felt]) if felt.any() else 1.0)
        self.probes += 1
        # In the very first round, players take an aggregate's unit to be 1 whatever the number of its terms.
        misread = self.count == 0 and self.probes == 1 and aggregated_terms(roster) > _BALANCED_SPREAD
        if (misread or factors.max() > _BALANCED_SPREAD * factors.min()) and self.probes < _MOST_PROBES:
            self._rescale(1 / factors)
            return False

        before = self.stiffness.copy()
        self.point, self.probes, self.count = point, 0, self.count + 1
        self.stiffness[: roster.dimension], self.curvature = stiffness, stiffness * np.minimum(own_columns, 1.0)
        if roster.shared is not None:
            # A price is one more player, whose stiffness is how far the others give way to it.
            # A coordinate whose toll would have moved it far beyond the size of x is held by a bound, and gives none.
            squares, x = roster.shared.matrix.power(2), point[: roster.dimension]
            stiffness = stiffness if damping is None else self.curvature + damping * stiffness
            push = np.abs(roster.shared.matrix.T @ point[roster.dimension :]) / (stiffness * scale)
            free = push <= 1e3 * norm(x / scale)
            any_free = squares @ free > 0
            give = np.where(any_free, squares @ (free / stiffness), squares @ (1 / stiffness))
            reach = np.sqrt(np.where(any_free, squares @ (free * scale**2), squares @ scale**2))
            self.stiffness[roster.dimension :] = np.where(give > 0, give, 1.0)
            self.units[roster.dimension :] = np.where(give > 0, reach / give, 1.0)
        self.was_stale = bool(np.abs(np.log10(self.stiffness / before)).max() > 1)
        return True

    def renew(self, roster: Roster, point: np.ndarray, rebalance: bool) -> bool:
        """Decide whether to calibrate again at `point`, and if so prepare for it.

        The Jacobian of a two-sided bilinear game says nothing about one side's units against the other's. With
        `rebalance`, how far each player has travelled decides that.
        """
        if self.count >= _MOST_CALIBRATIONS:
            return False
        scale = self.units[: roster.dimension]
        x, moved = point[: roster.dimension] / scale, (point - self.point)[: roster.dimension] / scale
        travel = roster.root_mean_squares(moved)
        moving = travel > 1e-4 * travel.max()
        if rebalance and moving.any():
            factors = np.where(moving, travel / np.exp(np.log(travel[moving]).mean()), 1.0)
            if np.log(factors).std() > 1:
                self._rescale(np.repeat(factors, roster.sizes))
                return True
        return bool(norm(moved) > norm(x) / 2)

    def coupling(self, roster: Roster, notes: np.ndarray, move: np.ndarray, strict: bool) -> float:
        """The Lipschitz ratio of the coupling over the last `move`, from the players' reports of its effect on them.

        The convergence proof needs the `strict` figure, in which players count as their losses do. Otherwise they count
        alike, so that one with a loss in large units does not slow the rest.
        """
        size = roster.dimension
        weights = np.add.reduceat(1 / (self.stiffness * self.units**2)[:size], roster.starts) / roster.sizes
        typical = np.median(weights)
        weights = np.full_like(weights, typical) if strict else weights
        energy = self.stiffness * move**2
        effect = weights @ notes**2
        cause = weights @ np.add.reduceat(energy[:size], roster.starts) + typical * energy[size:].sum()
        if roster.shared is not None:
            effect += typical * ((roster.shared.matrix @ move[:size]) ** 2 / self.stiffness[size:]).sum()
        return float(np.sqrt(effect / cause)) if cause > 0 else 0.0

    def _rescale(self, factors: np.ndarray) -> None:
        scale = np.clip(self.units[: len(factors)] * factors, 1e-12, 1e12)
        self.units[: len(factors)] = scale / np.exp(np.log(scale).mean())


def aggregated_terms(roster: Roster) -> float:
    """The most variables, counted with their weights, that add up to one entry of what players observe."""
    return max(1.0, float(roster.view.absolute().table(np.ones(roster.dimension)).max()))


def _read_notes(roster: Roster, scale: np.ndarray, notes: np.ndarray) -> tuple[np.ndarray, ...]:
    """Each coordinate's stiffness, and its column's norm in the row-normalised Jacobian: in own rows, and in all."""
    view, sizes = roster.view.absolute(), roster.sizes
    classes = classify(roster.shapes).values()
    shapes = [roster.shapes[places[0]] for places in classes]
    seen = np.zeros_like(sizes)
    for shape, places in zip(shapes, classes, strict=True):
        seen[places] = view.others_shape(shape).size
    strategies, table = Partition(sizes, classes), view.table(scale)

    stiffness, own_columns, attributed = [], [], np.zeros_like(scale)
    cohorts = zip(
        shapes,
        strategies.places,
        strategies.split(scale),
        Partition(2 * sizes + seen, classes).split(notes),
        strict=True,
    )
    for shape, players, own_scale, rows in cohorts:
        size = shape.size
        stiffness.append(rows[:, :size])
        own_columns.append(rows[:, size : 2 * size] ** 2)
        # An aggregate's column is shared among the variables in it, in proportion to their scales.
        others_scale = view.others(table[players] if view.personal else table, own_scale, shape, players)
        attributed += view.attribute(np.where(others_scale > 0, rows[:, 2 * size :] ** 2 / others_scale, 0.0), players)
    own = strategies.join(own_columns)
    return strategies.join(stiffness), np.sqrt(own), np.sqrt(own + scale * np.maximum(attributed, 0.0))
