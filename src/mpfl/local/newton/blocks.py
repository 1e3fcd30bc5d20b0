"""A sparse matrix as its independent blocks: the players, and within a player its hours, say."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from mpfl.oracles.sparsity import assemble

LARGEST_BATCHED = 64
"""Blocks of up to this size are dense, and all those of a size go to LAPACK in one call."""


class Batch(NamedTuple):
    places: np.ndarray
    """A row for each block."""
    matrices: np.ndarray


class Blocks:
    def __init__(self, matrix: sparse.csr_array) -> None:
        self.matrix, self.entries = matrix, matrix.tocoo()
        self.count, self.labels = connected_components(matrix, directed=False)
        self.sizes = np.bincount(self.labels)

    def batches(self, chosen: np.ndarray) -> list[Batch]:
        """The `chosen` blocks as dense matrices, those of one size together."""
        batches, (rows, columns) = [], self.entries.coords
        for size in np.unique(self.sizes[chosen]):
            is_taken = chosen & (self.sizes == size)
            places = self._order[self._starts[is_taken, None] + np.arange(size)]
            matrices, kept = np.zeros((len(places), size, size)), is_taken[self.labels[rows]]
            block = (np.cumsum(is_taken) - 1)[self.labels[rows[kept]]]
            matrices[block, self._within[rows[kept]], self._within[columns[kept]]] = self.entries.data[kept]
            batches.append(Batch(places, matrices))
        return batches

    def each(self, chosen: np.ndarray) -> list[tuple[np.ndarray, sparse.csc_array]]:
        """The places and the matrix of each `chosen` block."""
        runs = zip(self._starts[chosen], self.sizes[chosen], strict=True)
        places = [self._order[start : start + size] for start, size in runs]
        return [(each, self.matrix[each][:, each].tocsc()) for each in places]

    @cached_property
    def _order(self) -> np.ndarray:
        return np.argsort(self.labels, kind="stable")

    @cached_property
    def _starts(self) -> np.ndarray:
        return np.cumsum(self.sizes) - self.sizes

    @cached_property
    def _within(self) -> np.ndarray:
        within = np.empty_like(self._order)
        within[self._order] = np.arange(len(within)) - self._starts[self.labels[self._order]]
        return within


def inverse(matrix: sparse.csr_array) -> sparse.csr_array:
    """Of a matrix whose independent blocks are small."""
    blocks, triplets = Blocks(matrix), []
    for places, matrices in blocks.batches(np.ones(blocks.count, bool)):
        rows, columns = np.broadcast_arrays(places[:, :, None], places[:, None])
        triplets.append((dense_inverses(matrices).ravel(), rows.ravel(), columns.ravel()))
    return assemble(triplets, matrix.shape)


def dense_inverses(matrices: np.ndarray) -> np.ndarray:
    try:
        return np.linalg.inv(matrices)
    except np.linalg.LinAlgError:  # one singular matrix fails the batch
        is_singular = ~np.isfinite(np.linalg.slogdet(matrices).logabsdet)
        identity = np.eye(matrices.shape[1])
        inverses = np.linalg.inv(np.where(is_singular[:, None, None], identity, matrices))
        inverses[is_singular] = np.linalg.pinv(np.nan_to_num(matrices[is_singular]))
        return inverses
