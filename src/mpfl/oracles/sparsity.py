"""The Jacobians of many functions of one form, from few products with them.

Columns that share no row are found by one product (Curtis, Powell and Reid). Which entries can be other than zero is
learnt from a few of the functions, first by runs of columns and then more finely. It is tested on all of them each time
with one random product.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import sparse

Products = Callable[[np.ndarray, np.ndarray | None], np.ndarray]
"""From directions (k, inputs) and the members wanted, or `None` for all, to their products (members, k, outputs)."""

_DENSE_ENTRIES = 2**21
"""Up to this many over all calls, looking for a pattern would cost more than it saves."""
_CALLS = 8
"""The fewest that a run makes, unless the Jacobians are constant."""
_VALUES_AT_ONCE = 2**23
_PROBED_MEMBERS = 4
_SPLIT = 8
"""Into how many parts a run of columns is cut at each level of the search for the pattern."""
_DIRECTIONS_AT_ONCE = 32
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

    def __init__(self, members: int, inputs: int, outputs: int, work: int = 0, *, is_constant: bool = False) -> None:
        self._is_few = members * inputs * outputs * (1 if is_constant else _CALLS) <= _DENSE_ENTRIES
        self._members, self._inputs, self._outputs = members, inputs, outputs
        self._work = max(work, inputs + outputs)
        self._pattern = sparse.csc_array((outputs, inputs), dtype=bool)
        self._colours: np.ndarray | None = None

    def __call__(self, products: Products) -> Entries:
        if self._is_few:
            return self._by_columns(products)
        few = self._members <= _PROBED_MEMBERS
        unexplained = np.linspace(0, self._members - 1, _PROBED_MEMBERS).astype(int)
        if self._colours is not None:
            entries, unexplained = self._by_colours(products)
        while len(unexplained):
            found = self._find_pattern(products, None if few else np.resize(unexplained, _PROBED_MEMBERS))
            known = self._pattern.nnz
            self._pattern += found
            is_new = self._pattern.nnz > known or self._colours is None
            self._colours = _colour(self._pattern)
            entries, unexplained = self._by_colours(products)
            if few or not is_new:  # so the difference was rounding
                break
        return entries

    def _by_columns(self, products: Products) -> Entries:
        parts = []
        for columns in self._batches(self._inputs, self._inputs):
            found = Entries.of(products((columns[:, None] == np.arange(self._inputs)).astype(np.float64), None).mT)
            parts.append(found._replace(columns=columns[found.columns]))
        return Entries(*(np.concatenate(each, axis=-1) for each in zip(*parts, strict=True)))

    def _find_pattern(self, products: Products, members: np.ndarray | None) -> sparse.csc_array:
        """Runs of columns that share no row are cut finer together, so few products find a sparse pattern."""
        weights, columns = np.random.default_rng(1).uniform(1, 2, self._inputs), np.arange(self._inputs)
        length, pattern = 1, sparse.csc_array(np.ones((self._outputs, 1), bool))
        while length < self._inputs:
            length *= _SPLIT
        while length > 1:
            colours, length = _colour(pattern), length // _SPLIT
            probes = colours[columns // length // _SPLIT] * _SPLIT + columns // length % _SPLIT
            rows, runs = pattern.nonzero()
            order = np.argsort(colours[runs], kind="stable")
            rows, runs = rows[order], runs[order]
            firsts, parts, count = colours[runs] * _SPLIT, [], 0
            for batch in self._batches(probes.max() + 1, _DIRECTIONS_AT_ONCE, padded=True):
                is_moved = (products(weights * (batch[:, None] == probes), members) != 0).any(0)
                for part in range(_SPLIT):
                    tried = slice(*np.searchsorted(firsts, [batch[0] - part, batch[-1] + 1 - part]))
                    kept = is_moved[firsts[tried] + part - batch[0], rows[tried]]
                    parts.append((rows[tried][kept], runs[tried][kept] * _SPLIT + part))
                    count += self._members * len(parts[-1][0])
                if self._colours is None and count > MOST_ENTRIES:
                    raise TooDense
            rows, runs = map(np.concatenate, zip(*parts, strict=True))
            is_inside, shape = runs * length < self._inputs, (self._outputs, -(-self._inputs // length))
            pattern = sparse.csc_array((np.ones(is_inside.sum(), bool), (rows[is_inside], runs[is_inside])), shape)
        return pattern

    def _by_colours(self, products: Products) -> tuple[Entries, np.ndarray]:
        """The entries, and the members that have others besides."""
        assert self._colours is not None
        count, test = self._colours.max() + 1, np.random.default_rng(0).uniform(1, 2, self._inputs)
        found = np.concatenate(
            [
                products(np.where(colours[:, None] == count, test, colours[:, None] == self._colours), None)
                for colours in self._batches(count + 1, _DIRECTIONS_AT_ONCE, padded=self._members <= _PROBED_MEMBERS)
            ],
            axis=1,
        )
        rows, columns = self._pattern.nonzero()
        values = found[:, self._colours[columns], rows]
        adding = sparse.csr_array((test[columns], (np.arange(len(rows)), rows)), (len(rows), self._outputs))
        wrong = np.abs(values @ adding - found[:, count]) > 1e-10 * (np.abs(values) @ adding)
        return Entries(rows, columns, values), np.flatnonzero(wrong.any(1))

    def _batches(self, directions: int, most: int, padded: bool = False) -> np.ndarray:
        """Of equal length, so that one compilation serves them all. The last may run past the end.

        If they are `padded`, their length does not depend on the number of directions either.
        """
        members = min(self._members, _PROBED_MEMBERS) if padded else self._members
        length = max(1, min(most, _VALUES_AT_ONCE // (members * self._work)))
        batches = -(-directions // length)
        return np.arange(batches * (length if padded else -(-directions // batches))).reshape(batches, -1)


def _colour(pattern: sparse.csc_array) -> np.ndarray:
    """Greedily, a number for each column such that no two of the same number share a row."""
    if pattern.nnz > pattern.shape[0] * pattern.shape[1] / 4:  # few columns could share a number
        return np.arange(pattern.shape[1])
    # Each row holds the numbers of its columns so far, as the bits of an integer.
    taken, colours, rows, ends = [0] * pattern.shape[0], [], pattern.indices.tolist(), pattern.indptr.tolist()
    for start, stop in pairwise(ends):
        own, used = rows[start:stop], 0
        for row in own:
            used |= taken[row]
        free = ~used & (used + 1)
        for row in own:
            taken[row] |= free
        colours.append(free.bit_length() - 1)
    return np.array(colours)
