"""Flat vectors that hold something of many players, such as their coordinates or their rows."""

from functools import cached_property

import numpy as np


class Owners:
    """Whose each entry of a vector is, by place among `players`. Each reduction gives an entry for each player."""

    def __init__(self, index: np.ndarray, players: int) -> None:
        self.index, self.players = index, players
        self.counts = np.bincount(index, minlength=players)

    @staticmethod
    def of(sizes: np.ndarray) -> "Owners":
        """For the players' vectors of these sizes, joined."""
        return Owners(np.repeat(np.arange(len(sizes)), sizes), len(sizes))

    @cached_property
    def starts(self) -> np.ndarray:
        """Where each player's entries begin, if they are joined in player order."""
        return np.cumsum(self.counts) - self.counts

    def places(self) -> np.ndarray:
        """Of each entry among its player's, if they are joined in player order."""
        return np.arange(len(self.index)) - self.spread(self.starts)

    def sum(self, values: np.ndarray) -> np.ndarray:
        return self._reduce(np.add, values, np.float64)

    def mean(self, values: np.ndarray) -> np.ndarray:
        return self.sum(values) / np.maximum(self.counts, 1)

    def norm(self, values: np.ndarray) -> np.ndarray:
        return np.sqrt(self.sum(values**2))

    def max(self, values: np.ndarray) -> np.ndarray:
        """At least zero."""
        return self._reduce(np.maximum, values, np.float64)

    def any(self, marks: np.ndarray) -> np.ndarray:
        return np.bincount(self.index[marks], minlength=self.players) > 0

    def spread(self, values: np.ndarray) -> np.ndarray:
        """Each player's value at each of its entries."""
        return values[self.index] if self._runs is None else np.repeat(values[self._runs[1]], self._runs[2])

    @cached_property
    def _runs(self) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
        """The start, the owner and the length of each run of one player's entries, if runs are long enough to pay."""
        starts = np.flatnonzero(np.diff(self.index, prepend=-1))
        is_worth = 4 * len(starts) <= len(self.index) > 1000
        return (starts, self.index[starts], np.diff(starts, append=len(self.index))) if is_worth else None

    def _reduce(self, operation: np.ufunc, values: np.ndarray, dtype: type) -> np.ndarray:
        index, reduced = self.index, np.zeros(self.players)
        if self._runs is not None:
            index, values = self._runs[1], operation.reduceat(values, self._runs[0], dtype=dtype)
        operation.at(reduced, index, values.astype(dtype, copy=False))
        return reduced
