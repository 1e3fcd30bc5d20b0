"""What binds at an equilibrium: the bounds and rows that hold with equality, and the kinks that players rest on.

Each is an *item*, with a value that stays zero while it binds, and a multiplier. A kink max(u₁, …, uₖ) has an item for
each piece that attains the maximum, and that item's multiplier is the piece's share of the slope.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from mpfl.local.coupling import Coupling
from mpfl.local.hosted import Hosted
from mpfl.local.losses import Losses
from mpfl.local.owners import Owners
from mpfl.local.sets import Sets
from mpfl.oracles.jax.kinks import Smoothing
from mpfl.oracles.sparsity import assemble
from mpfl.randomness import Purpose

RESOLUTION = 1e-7
"""A slack or a multiplier below this, relative to the terms that it is made of, counts as zero."""


class Model(NamedTuple):
    """The hosted players' functions. A sampler stands as a table of `samples` draws, as it does for the solver."""

    sets: Sets
    coupling: Coupling
    losses: Losses

    @staticmethod
    def of(hosted: Hosted, samples: int) -> "Model":
        coupling = Coupling(hosted)
        return Model(Sets(hosted), coupling, Losses(hosted, coupling.others_owners, Purpose.TABLE, samples))


class Sides(NamedTuple):
    """Of `lower` ≤ value ≤ `upper`: the places that bind, and a sign for each: 1 at the upper bound, and 0 at both."""

    places: np.ndarray
    signs: np.ndarray

    @staticmethod
    def binding(values: np.ndarray, lower: np.ndarray, upper: np.ndarray, scale: np.ndarray) -> "Sides":
        near = RESOLUTION * np.minimum(scale, upper - lower)
        is_low, is_high = values <= lower + near, values >= upper - near
        places = np.flatnonzero(is_low | is_high)
        return Sides(places, np.where(lower == upper, 0, 2 * is_high - 1)[places])

    def is_upper(self, multipliers: np.ndarray) -> np.ndarray:
        """Where the bounds are equal, the one that is pressed on."""
        return np.where(self.signs == 0, multipliers > 0, self.signs > 0)

    def excess(self, values: np.ndarray, lower: np.ndarray, upper: np.ndarray, multipliers: np.ndarray) -> np.ndarray:
        return values[self.places] - np.where(self.is_upper(multipliers), upper[self.places], lower[self.places])


class Kinks:
    """The pieces that tie for the maximum of a kink."""

    def __init__(self, losses: Losses, x: np.ndarray, others: np.ndarray, length: np.ndarray) -> None:
        self._x, self._others, count = x, others, len(losses.piece_owners)
        self.places, self._is_exact = np.zeros(0, int), np.ones(count, bool)
        self._counts = losses.kinks.spread(losses.kinks.counts)
        if count:
            kinks, random = losses.kinks, np.random.default_rng(0)
            change = length * random.standard_normal(len(x)), others * random.standard_normal(len(others))
            found = losses.smoothed(x, others, self._smoothing(np.zeros(0)), (*change, *self._still))
            scale = np.abs(np.nan_to_num(found.pieces_change, posinf=0.0, neginf=0.0))
            near = RESOLUTION * kinks.spread(kinks.max(scale))
            is_top = found.pieces >= kinks.spread(np.maximum.reduceat(found.pieces, kinks.starts)) - near
            self._is_exact = kinks.spread(kinks.sum(is_top) < 2)
            self.places = np.flatnonzero(is_top & ~self._is_exact)
        resting, index = np.unique(losses.kinks.index[self.places], return_inverse=True)
        self.sums = assemble([(np.ones(len(index)), index, np.arange(len(index)))], (len(resting), len(index)))
        """Adds up the pieces of each kink."""
        self.even_shares = 1 / np.bincount(index)[index]

    def smoothing(self, shares: np.ndarray) -> Smoothing | None:
        return self._smoothing(shares) if len(self._is_exact) else None

    def evaluate(self, losses: Losses, others: np.ndarray, shares: np.ndarray) -> tuple[np.ndarray, ...]:
        """The gradient with these shares, the pieces, and the loss's derivative in the maximum of each."""
        gradient = losses.evaluate(self._x, others)[1]
        if not len(self.places):
            return gradient, np.zeros(0), np.zeros(0)
        still = 0 * self._x, 0 * others, *self._still
        found = losses.smoothed(self._x, others, self._smoothing(shares), still)
        gradient = np.where(losses.owners.spread(losses.is_kinked), found.gradient, gradient)
        return gradient, found.pieces[self.places], (found.weights * self._counts)[self.places]

    def jacobians(self, losses: Losses, shares: np.ndarray) -> tuple[sparse.csr_array, sparse.csr_array]:
        """Of the pieces, in the strategies and in `others`."""
        x, others, players = self._x, self._others, losses.piece_owners[self.places]

        def along(own: np.ndarray, seen: np.ndarray) -> np.ndarray:
            change = own, seen, *self._still
            return np.nan_to_num(losses.smoothed(x, others, self._smoothing(shares), change).pieces_change[self.places])

        def jacobian(owners: Owners, is_own: bool) -> sparse.csr_array:
            def moved(direction: np.ndarray) -> np.ndarray:
                return along(direction, 0 * others) if is_own else along(0 * x, direction)

            size, triplets = len(owners.index), []
            if len(players) and moved(np.random.default_rng(0).standard_normal(size)).any():
                for place in range(owners.counts[players].max()):  # that entry of every player's, at once
                    slopes = moved(1.0 * (owners.places() == place))
                    rows = np.flatnonzero(slopes)
                    triplets.append((slopes[rows], rows, owners.starts[players[rows]] + place))
            return assemble(triplets, (len(players), size))

        return jacobian(losses.owners, True), jacobian(losses.others_owners, False)

    @property
    def _still(self) -> tuple[np.ndarray, np.ndarray]:
        """No change of the shares and lifts."""
        return (np.zeros(len(self._is_exact)),) * 2

    def _smoothing(self, shares: np.ndarray) -> Smoothing:
        """With no slack and next to no give, a maximum has its true value, these slopes, and no curvature."""
        every = 1.0 * self._is_exact
        every[self.places] = shares
        return Smoothing(share=every, slack=0 * every, give=1e-100 * every, lift=0 * every, exact=self._is_exact)
