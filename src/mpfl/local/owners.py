"""Flat vectors that hold something of many players, such as their coordinates or their rows."""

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

    @property
    def starts(self) -> np.ndarray:
        """Where each player's entries begin, if they are joined in player order."""
        return np.cumsum(self.counts) - self.counts

    def sum(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.index, values, self.players).astype(np.float64, copy=False)

    def mean(self, values: np.ndarray) -> np.ndarray:
        return self.sum(values) / np.maximum(self.counts, 1)

    def norm(self, values: np.ndarray) -> np.ndarray:
        return np.sqrt(self.sum(values**2))

    def max(self, values: np.ndarray) -> np.ndarray:
        """At least zero."""
        largest = np.zeros(self.players)
        np.maximum.at(largest, self.index, values)
        return largest

    def any(self, marks: np.ndarray) -> np.ndarray:
        return np.bincount(self.index[marks], minlength=self.players) > 0

    def spread(self, values: np.ndarray) -> np.ndarray:
        """Each player's value at each of its entries."""
        return values[self.index]
