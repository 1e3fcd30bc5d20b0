"""The Jacobians of many functions of one form, from few products with them.

Columns that share no row are found by one product (Curtis, Powell and Reid). Which entries can be other than zero is
learnt from a few of the functions, and tested on all of them each time with one random product.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import sparse

Products = Callable[[np.ndarray, np.ndarray | None], np.ndarray]
"""From directions (k, inputs) and the members wanted, or `None` for all, to their products (members, k, outputs)."""

_DENSE_ENTRIES = 2**21
"""Up to this many, looking for a pattern would cost more than it saves."""
_VALUES_AT_ONCE = 2**23
_PROBED_MEMBERS = 4
MOST_ENTRIES = 2**25


class TooDense(Exception):
    """The Jacobians have more than `MOST_ENTRIES` entries that are not zero."""


class Entries(NamedTuple):
    """Matrices with a common pattern."""

    rows: np.ndarray
    columns: np.ndarray
    values: np.ndarray
    """A row for each matrix."""

    @staticmethod
    def of(dense: np.ndarray) -> "Entries":
        rows, columns = np.nonzero((dense != 0).any(0))
        return Entries(rows, columns, dense[:, rows, columns])

    def columns_between(self, start: int, stop: int) -> "Entries":
        kept = (start <= self.columns) & (self.columns < stop)
        return Entries(self.rows[kept], self.columns[kept] - start, self.values[:, kept])

    def placed(self, row_starts: np.ndarray, column_starts: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """As the values, rows and columns of blocks that begin at these places in one large matrix."""
        return (
            self.values.ravel(),
            (row_starts[:, None] + self.rows).ravel(),
            (column_starts[:, None] + self.columns).ravel(),
        )


def assemble(blocks: list[tuple[np.ndarray, np.ndarray, np.ndarray]], shape: tuple[int, int]) -> sparse.csr_array:
    """One matrix from values, rows and columns."""
    if not blocks:
        return sparse.csr_array(shape)
    values, rows, columns = map(np.concatenate, zip(*blocks, strict=True))
    kept = values != 0
    return sparse.csr_array((values[kept], (rows[kept], columns[kept])), shape=shape)


class Jacobians:
    """Remembers the pattern between calls. `work` is about how many values one product of a member holds."""

    def __init__(self, members: int, inputs: int, outputs: int, work: int = 0) -> None:
        self._members, self._inputs, self._outputs = members, inputs, outputs
        self._work = max(work, inputs + outputs)
        self._pattern = sparse.csc_array((outputs, inputs), dtype=bool)
        self._colours: np.ndarray | None = None

    def __call__(self, products: Products) -> Entries:
        if self._members * self._inputs * self._outputs <= _DENSE_ENTRIES:
            return self._by_columns(products, None)
        few = self._members <= _PROBED_MEMBERS
        unexplained = np.linspace(0, self._members - 1, _PROBED_MEMBERS).astype(int)
        if self._colours is not None:
            entries, unexplained = self._by_colours(products)
        while len(unexplained):
            entries = self._by_columns(products, None if few else np.resize(unexplained, _PROBED_MEMBERS))
            known = self._pattern.nnz
            self._pattern += sparse.csc_array((np.ones(len(entries.rows), bool), entries[:2]), self._pattern.shape)
            is_new = self._pattern.nnz > known or self._colours is None
            self._colours = _colour(self._pattern)
            if few:
                break
            entries, unexplained = self._by_colours(products)
            if not is_new:  # so the difference was rounding
                break
        return entries

    def _by_columns(self, products: Products, members: np.ndarray | None) -> Entries:
        count = self._members if members is None else len(members)
        parts = []
        for columns in self._batches(self._inputs, count):
            directions = (columns[:, None] == np.arange(self._inputs)).astype(np.float64)
            found = Entries.of(products(directions, members).mT)
            parts.append(found._replace(columns=columns[found.columns]))
            if self._colours is None and self._members * sum(len(part.rows) for part in parts) > MOST_ENTRIES:
                raise TooDense
        return Entries(*(np.concatenate(each, axis=-1) for each in zip(*parts, strict=True)))

    def _by_colours(self, products: Products) -> tuple[Entries, np.ndarray]:
        """The entries, and the members that have others besides."""
        assert self._colours is not None
        count, test = self._colours.max() + 1, np.random.default_rng(0).uniform(1, 2, self._inputs)
        found = np.concatenate(
            [
                products(np.where(colours[:, None] == count, test, colours[:, None] == self._colours), None)
                for colours in self._batches(count + 1, self._members)
            ],
            axis=1,
        )
        rows, columns = self._pattern.nonzero()
        values = found[:, self._colours[columns], rows]
        adding = sparse.csr_array((test[columns], (np.arange(len(rows)), rows)), (len(rows), self._outputs))
        wrong = np.abs(values @ adding - found[:, count]) > 1e-10 * (np.abs(values) @ adding)
        return Entries(rows, columns, values), np.flatnonzero(wrong.any(1))

    def _batches(self, directions: int, members: int) -> np.ndarray:
        """Of equal length, so that one compilation serves them all. The last may run past the end."""
        batches = -(-directions // max(1, _VALUES_AT_ONCE // (members * self._work)))
        return np.arange(batches * -(-directions // batches)).reshape(batches, -1)


def _colour(pattern: sparse.csc_array) -> np.ndarray:
    """Greedily, a number for each column such that no two of the same number share a row."""
    conflicts = (pattern.T @ pattern).tocsr()
    colours = np.full(pattern.shape[1], -1)
    for column in range(len(colours)):
        taken = colours[conflicts.indices[conflicts.indptr[column] : conflicts.indptr[column + 1]]]
        colours[column] = np.bincount(taken + 1, minlength=len(taken) + 2)[1:].argmin()
    return colours
