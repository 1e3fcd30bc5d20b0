"""Pushing players off a point of rest, to see whether they come back.

A player with soft terms may have no residual along a direction that only those terms decide. If it comes back from both
sides, the run has decided every direction.
"""

from typing import NamedTuple

import numpy as np

from mpfl import randomness
from mpfl.local.hosted import Hosted
from mpfl.local.owners import Owners

SIDES = 2
_PUSH = 0.02
"""At most, relative to the strategy."""


class Rest(NamedTuple):
    """A point that the check has passed."""

    x: np.ndarray
    soft: np.ndarray
    """Each player's soft terms there."""
    returns: np.ndarray
    """How many times in a row each has come back."""
    pushes: np.ndarray

    @staticmethod
    def none(owners: Owners) -> "Rest":
        return Rest(np.zeros(len(owners.index)), np.zeros(owners.players), np.zeros(owners.players, int), np.array(0))

    def followed_by(self, owners: Owners, x: np.ndarray, soft: np.ndarray, size: float, tol: float) -> "Rest":
        """A point elsewhere with the same soft terms is as good: they do not decide that direction either."""
        tol = min(tol, _PUSH / 10)
        is_back = (owners.norm(x - self.x) <= tol * size) | (np.abs(soft - self.soft) <= tol * np.abs(soft))
        return Rest(x, soft, np.where(is_back & (self.soft != 0), self.returns + 1, 0), self.pushes + 1)

    @property
    def in_doubt(self) -> np.ndarray:
        return (self.soft != 0) & (self.returns < SIDES)

    def pushed(self, hosted: Hosted, owners: Owners, size: float) -> np.ndarray:
        """Up and down in turn, since a bound may block one side."""
        streams = randomness.derive(
            hosted.private_seed, randomness.Purpose.PROBES, owners.spread(hosted.indices), owners.places()
        )
        length = np.abs(self.x) + size / np.sqrt(hosted.roster.dimension)
        return self.x + (-1) ** self.pushes * _PUSH * length * randomness.uniform(streams, ())
