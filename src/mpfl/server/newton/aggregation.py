"""From the players' messages to the whole game's vectors and matrix, and from those to announcements.

The server's *point* is what is observed (a total, or else every player's contribution), followed by a price for each
entry of the usage. Its *outputs* are the same observed values, followed by the usage.
"""

import math
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import reverse_cuthill_mckee

from mpfl.game.observation import Neighbors, Sum
from mpfl.game.roster import Roster
from mpfl.local.newton.protocol import Layout
from mpfl.local.owners import Owners
from mpfl.messages.message import Message, PerPlayer, Sliced, Summed

_MOST_OPERATIONS = 1e11
_MOST_ENTRIES = 2**25


class Aggregation:
    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self.layout = layout = Layout(roster, np.arange(len(roster)))
        self.observed = int(layout.seen.sum())
        self.size = self.observed + layout.usage

    def is_affordable(self) -> bool:
        """Whether a round's matrices, and the factorisation of the server's system, fit the limits."""
        layout = self.layout
        if layout.is_tiled:  # `affords` decides once the tiles are known
            return self.size * layout.tile <= _MOST_ENTRIES
        if layout.entries.sum(dtype=float) > _MOST_ENTRIES:
            return False
        band = float(max(self.observed, layout.usage))
        if isinstance(self._roster.observe, Neighbors):
            order = np.argsort(reverse_cuthill_mckee(self._links, symmetric_mode=False))
            rows, columns = self._links.nonzero()
            heights = Owners(np.maximum(order[rows], order[columns]), len(order)).max(
                np.abs(order[rows] - order[columns])
            )
            band = math.sqrt(np.mean((heights + 1) ** 2)) * layout.seen[0] + layout.usage
        return max(self.observed, layout.usage) * band**2 <= _MOST_OPERATIONS

    def affords(self, tiles: np.ndarray) -> bool:
        """The same for a sum that has these tiles, and so falls into independent blocks."""
        layout, shared = self.layout, self._roster.shared
        links = sparse.csr_array(tiles.reshape(layout.tiles, -1) != 0)
        if links.nnz * layout.tile**2 > _MOST_ENTRIES:
            return False
        if shared is not None:
            rows, used = shared.linearise(np.ones(shared.size))[1].nonzero()
            touched = sparse.csr_array(
                (np.ones(len(rows), bool), (rows, (self.observed + used) // layout.tile)),
                (len(shared.lower), layout.tiles),
            )
            links = links + touched.T @ touched
        # A tile that straddles two blocks joins them here, so the width of the band is what counts.
        order = np.argsort(reverse_cuthill_mckee((links + links.T).tocsr(), symmetric_mode=True))
        rows, columns = (order[each] for each in links.nonzero())
        heights = np.ones(layout.tiles)
        np.maximum.at(heights, np.maximum(rows, columns), np.abs(rows - columns) + 1)
        return layout.tile**3 * (heights**2).sum() <= _MOST_OPERATIONS

    def message(self, lengths: np.ndarray, dtype: str = "float64", copies: int | None = None) -> Message:
        """A vector of these lengths from each player, or a matrix of `copies` such columns."""
        if self.layout.is_summed:
            return Summed((int(lengths[0]),) if copies is None else (int(lengths[0]), copies), dtype, finite=False)
        return PerPlayer(lengths * (copies or 1), dtype, finite=False)

    def outputs(self, rows: np.ndarray) -> np.ndarray:
        """From a message with an entry for each row of the layout."""
        return rows if self.layout.is_summed else np.bincount(self._output_places, rows, self.size)

    def matrix(self, entries: np.ndarray, pattern: np.ndarray | None) -> sparse.csr_array:
        """How the outputs move with the point."""
        layout, observe = self.layout, self._roster.observe
        places, values = (np.flatnonzero(entries), entries[entries != 0]) if pattern is None else (pattern, entries)
        if isinstance(observe, Sum):
            rows, columns = np.divmod(places, self.size)
            values = np.where(columns < self.observed, values / observe.divisor(len(self._roster)), values)
            return sparse.csr_array((values, (rows, columns)), (self.size, self.size))

        ends = np.cumsum(layout.entries)
        player = np.searchsorted(ends, places, side="right")
        row, column = np.divmod(places - (ends - layout.entries)[player], layout.columns[player])
        rows = self._output_places[(np.cumsum(layout.rows) - layout.rows)[player] + row]
        first, observed = (np.cumsum(layout.seen) - layout.seen)[player], layout.observed[player]
        if isinstance(observe, Neighbors):
            columns = np.where(column < observed, first + column, self.observed + column - observed)
            return sparse.csr_array((values, (rows, columns)), (self.size, self.size)) @ self._weighting
        columns = column + layout.seen[player] * (column >= first)
        return sparse.csr_array((values, (rows, columns)), (self.size, self.size))

    def announced(self, point: np.ndarray, dtype: Any = float) -> Any:
        """A point, or a move of one, as the players are sent it."""
        if not isinstance(self._roster.observe, Neighbors):
            return point.astype(dtype)
        seen, prices = np.split(self._weighting @ point, [self.observed])
        rows = np.c_[seen.reshape(len(self._roster), -1), np.tile(prices, (len(self._roster), 1))]
        return Sliced(rows.ravel().astype(dtype), rows.shape[1])

    @cached_property
    def _links(self) -> sparse.csr_array:
        assert isinstance(self._roster.observe, Neighbors)
        return self._roster.observe.links()

    @cached_property
    def _weighting(self) -> sparse.csr_array:
        sums = sparse.kron(self._links, sparse.eye_array(self.layout.seen[0]))
        return (
            sparse.block_diag([sums, sparse.eye_array(self.layout.usage)], "csr") if self.layout.usage else sums.tocsr()
        )

    @cached_property
    def _output_places(self) -> np.ndarray:
        layout, rows = self.layout, Owners.of(self.layout.rows)
        row, seen = rows.places(), rows.spread(layout.seen)
        return np.where(row < seen, rows.spread(np.cumsum(layout.seen)) - seen + row, self.observed + row - seen)
