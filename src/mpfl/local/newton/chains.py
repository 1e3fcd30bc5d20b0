"""Large systems that fall into short chains once a few rows are set aside.

A generator's hours are such a chain, tied by its ramps, and the rows that add up an owner's generators are set aside.
All chains are factorised as one banded matrix, and those *border* rows by their Schur complement.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.linalg import lapack
from scipy.sparse.csgraph import connected_components, reverse_cuthill_mckee

from mpfl.local.newton.blocks import Blocks, inverse

_MOST_LINKS = 4
"""A row with more variables than this belongs to the border."""
_WIDEST = 12
_MOST_VARIABLES = 256
"""In one chain, whose inverse is stored. A week of hours fits."""
_LARGEST_BORDER = 512
"""Of one independent block."""


class _Band(NamedTuple):
    """The chains that have the same number of variables, one after the other."""

    places: np.ndarray
    width: int
    rows: np.ndarray
    columns: np.ndarray
    values: np.ndarray
    variables: np.ndarray
    """Where they stand in the band, with a row for each chain."""


class Chains:
    """The structure of those of the `wanted` blocks that are of this kind. The first `size` nodes are variables."""

    def __init__(self, blocks: Blocks, size: int, wanted: np.ndarray) -> None:
        matrix, nodes = blocks.matrix, np.flatnonzero(wanted[blocks.labels])
        sides, twins = _opposite_rows(matrix, nodes[nodes >= size])
        nodes = np.setdiff1d(nodes, twins, assume_unique=True)
        is_border = (nodes >= size) & (np.diff(matrix.indptr)[nodes] > _MOST_LINKS)
        border, inner = nodes[is_border], nodes[~is_border]
        links = matrix[inner][:, inner]
        count, chain = connected_components(links, directed=False)
        order = reverse_cuthill_mckee(abs(links) + abs(links.T), symmetric_mode=True) if len(inner) else inner
        variables = np.bincount(chain, inner < size, count).astype(int)[chain]
        order = order[np.lexsort((chain[order], variables[order]))]
        inner, variables, links = inner[order], variables[order], links[order][:, order].tocoo()

        borders, all_variables = (
            np.bincount(each, minlength=blocks.count) for each in (blocks.labels[border], blocks.labels[:size])
        )
        self.taken = wanted & (borders <= np.minimum(all_variables / 4, _LARGEST_BORDER))
        """For each block."""
        self.taken[blocks.labels[inner[links.row[np.abs(links.row - links.col) > _WIDEST]]]] = False
        self.taken[blocks.labels[inner[(variables > _MOST_VARIABLES) | (variables == 0)]]] = False

        self.bands, is_kept = [], self.taken[blocks.labels[inner]]
        for number in np.unique(variables[is_kept]):
            chosen = is_kept & (variables == number)
            place, mine, places = np.cumsum(chosen) - 1, chosen[links.row], inner[chosen]
            rows, columns = place[links.row[mine]], place[links.col[mine]]
            width, own = int(np.abs(rows - columns).max(initial=0)), np.flatnonzero(places < size).reshape(-1, number)
            self.bands.append(_Band(places, width, rows, columns, links.data[mine], own))

        self.sides, self.twins = (each[self.taken[blocks.labels[sides]]] for each in (sides, twins))
        """The two sides of a range are solved as one row."""
        self.border = border[self.taken[blocks.labels[border]]]
        by_chain = [band.places[band.variables] for band in self.bands]
        self.variables = np.concatenate([inner[:0], *(each.ravel() for each in by_chain)])
        self.rows = matrix[self.border][:, self.variables]
        # The pattern of the chains' inverses, which is a dense block for each chain.
        lengths = np.concatenate([inner[:0], *(np.full(each.size, each.shape[1]) for each in by_chain)])
        self.pointers = np.append(0, np.cumsum(lengths)).astype(np.int32)
        firsts = np.cumsum([0, *(each.size for each in by_chain)])
        blocks_of = (
            first + np.arange(each.size).reshape(each.shape) for first, each in zip(firsts, by_chain, strict=False)
        )
        self.indices = np.concatenate(
            [inner[:0], *(each.repeat(each.shape[1], 0).ravel() for each in blocks_of)]
        ).astype(np.int32)


def _opposite_rows(matrix: sparse.csr_array, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pairs of these rows of which one is the other's negative."""
    marks = matrix[rows] @ np.random.default_rng(0).uniform(1, 2, matrix.shape[1])
    positive, negative = rows[marks > 0], rows[marks < 0]
    _, first, second = np.intersect1d(marks[marks > 0], -marks[marks < 0], return_indices=True)
    is_opposite = abs(matrix[positive[first]] + matrix[negative[second]]).sum(axis=1) == 0
    return positive[first[is_opposite]], negative[second[is_opposite]]


class ChainFactors:
    """Of the matrix with this `diagonal`. `units` scale it to entries of about size 1."""

    def __init__(self, chains: Chains, diagonal: np.ndarray, units: np.ndarray) -> None:
        self._chains, self._factors, inverses = chains, [], []
        self._softness = -diagonal[chains.sides], -diagonal[chains.twins]
        diagonal, units = diagonal.copy(), units.copy()
        diagonal[chains.sides] *= self._softness[1] / np.add(*self._softness)
        units[chains.sides] = np.maximum(units[chains.sides], units[chains.twins])
        self._units = units
        for band in chains.bands:
            width, scale = band.width, units[band.places]
            stored = np.zeros((3 * width + 1, len(scale)), order="F")
            stored[2 * width + band.rows - band.columns, band.columns] = (
                band.values * scale[band.rows] * scale[band.columns]
            )
            stored[2 * width] = diagonal[band.places] * scale**2
            self._factors.append(_factorise(stored, width))
            # The chains are independent, so one right-hand side gives a column of every chain's inverse.
            sides = np.zeros((len(scale), band.variables.shape[1]), order="F")
            sides[band.variables, np.arange(sides.shape[1])] = scale[band.variables]
            solved = self._factors[-1](sides)[band.variables]
            inverses.append((solved * scale[band.variables, None]).ravel())
        shape = (len(chains.variables),) * 2
        self._give = sparse.csr_array((np.concatenate(inverses), chains.indices, chains.pointers), shape)
        self._moved = chains.rows @ self._give
        scale = sparse.diags_array(units[chains.border])
        schur = self._moved @ chains.rows.T - sparse.diags_array(diagonal[chains.border])
        self._row_give = scale @ inverse((scale @ schur @ scale).tocsr()) @ scale if len(chains.border) else schur

    def solve(self, side: np.ndarray, solution: np.ndarray) -> None:
        """Fill in these blocks' part of the `solution`."""
        chains, (soft, twin_soft), side = self._chains, self._softness, side.copy()
        first, second = side[chains.sides], side[chains.twins]
        side[chains.sides] = (twin_soft * first - soft * second) / (soft + twin_soft)
        self._solve_chains(side, solution)
        if len(chains.border):
            solution[chains.border] = self._row_give @ (chains.rows @ solution[chains.variables] - side[chains.border])
            side[chains.variables] -= solution[chains.border] @ chains.rows
            self._solve_chains(side, solution)
        # The sides' multipliers differ by the joint one, and their two equations add up to one without the variables.
        joint = solution[chains.sides]
        solution[chains.sides] = (twin_soft * joint - first - second) / (soft + twin_soft)
        solution[chains.twins] = (-soft * joint - first - second) / (soft + twin_soft)

    def response(self, outputs: sparse.csr_array, forces: sparse.csr_array) -> sparse.csr_array:
        """These blocks' part of `Factors.response`."""
        chains = self._chains
        outputs, forces = outputs[:, chains.variables], forces[chains.variables]
        moved = outputs @ self._give
        return moved @ forces - (moved @ chains.rows.T) @ (self._row_give @ (self._moved @ forces))

    def _solve_chains(self, side: np.ndarray, solution: np.ndarray) -> None:
        for band, solver in zip(self._chains.bands, self._factors, strict=True):
            scale = self._units[band.places]
            solution[band.places] = scale * solver(scale * side[band.places])


def _factorise(stored: np.ndarray, width: int) -> Callable[[np.ndarray], np.ndarray]:
    """Of a matrix in LAPACK's storage for bands. The routines for a tridiagonal one are several times as fast."""
    if width == 1 and stored.shape[1] > 2:
        *factors, _ = lapack.dgttrf(stored[3, :-1], stored[2], stored[1, 1:])
        return lambda sides: lapack.dgttrs(*factors, sides, overwrite_b=True)[0]
    upper, swaps, _ = lapack.dgbtrf(stored, width, width, overwrite_ab=True)
    return lambda sides: lapack.dgbtrs(upper, width, width, sides, swaps, overwrite_b=True)[0]
