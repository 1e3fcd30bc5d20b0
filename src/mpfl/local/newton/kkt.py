"""The players' linear systems [[K, Jᵀ], [J, 0]] + a diagonal, factorised block by block.

A block that is diagonal but for at most one row is solved in closed form, and small ones in batches. Large ones are
solved together if they are chains with a border, and otherwise each by a sparse or a dense LU factorisation.
"""

import warnings
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import numpy as np
from scipy import linalg, sparse
from scipy.sparse.csgraph import connected_components
from scipy.sparse.linalg import splu

from mpfl.blas import blas_threads_for
from mpfl.local.newton.blocks import LARGEST_BATCHED, Blocks, dense_inverses
from mpfl.local.newton.chains import ChainFactors, Chains
from mpfl.oracles.sparsity import assemble

_DENSE_SHARE = 0.2
_NUDGE = 1e-15
"""Of a pivot's size, so that an exactly singular block has a huge inverse and not none."""

Solver = Callable[[np.ndarray], np.ndarray]


class Kkt:
    """All that does not depend on the diagonal."""

    def __init__(self, matrix: sparse.csr_array, jacobian: sparse.csr_array) -> None:
        count, size = jacobian.shape
        self._parts = matrix, jacobian
        self.size, self.squares = size, jacobian.power(2)
        self.diagonal = np.concatenate([matrix.diagonal(), np.zeros(count)])
        own, rows = matrix.tocoo(), jacobian.tocoo()
        off = own.row != own.col
        self.is_arrow = np.ones(size + count, bool)
        self.batches, self.large, self.chains = [], [], None
        if off.any() or np.bincount(rows.col, minlength=1).max() > 1:
            triplets = [
                (own.data[off], own.row[off], own.col[off]),
                (rows.data, rows.row + size, rows.col),
                (rows.data, rows.col, rows.row + size),
            ]
            blocks = Blocks(assemble(triplets, (size + count,) * 2))
            is_arrow = np.bincount(blocks.labels[size:], minlength=blocks.count) <= 1
            is_arrow[blocks.labels[own.row[off]]] = False
            self.is_arrow, is_small = is_arrow[blocks.labels], blocks.sizes <= LARGEST_BATCHED
            is_large = ~is_arrow & ~is_small
            if is_large.any() and (chains := Chains(blocks, size, is_large)).bands:
                self.chains, is_large = chains, is_large & ~chains.taken
            self.batches, self.large = blocks.batches(~is_arrow & is_small), blocks.each(is_large)
        kept = self.is_arrow[rows.col]
        self.arrows = (
            jacobian if kept.all() else assemble([(rows.data[kept], rows.row[kept], rows.col[kept])], rows.shape)
        )

    def labels(self) -> np.ndarray:
        """For each variable, a number that it shares with the others of its independent block."""
        matrix, jacobian = self._parts
        links = sparse.block_array([[matrix, jacobian.T], [jacobian, None]], format="csr")
        return connected_components(links, directed=False)[1][: self.size]


class Factors:
    """Of `kkt` + `diagonal`. `stiffness` is the size of the variables' pivots where their diagonal says little."""

    def __init__(self, kkt: Kkt, diagonal: np.ndarray, stiffness: np.ndarray) -> None:
        self.kkt, size = kkt, kkt.size
        diagonal = kkt.diagonal + diagonal
        diagonal[:size] = np.where(diagonal[:size] == 0, _NUDGE * stiffness, diagonal[:size])
        self._give = np.where(kkt.is_arrow[:size], 1 / diagonal[:size], 0.0)
        self._row_give = np.where(kkt.is_arrow[size:], 1 / (kkt.squares @ self._give - diagonal[size:]), 0.0)
        self._inverses: list[tuple[np.ndarray, np.ndarray]] = []
        self._solvers: list[tuple[np.ndarray, Solver]] = []
        self._chains: ChainFactors | None = None
        if kkt.is_arrow.all():
            return

        units = 1 / np.maximum(np.abs(diagonal[:size]), stiffness)
        units = np.sqrt(np.concatenate([units, 1 / (kkt.squares @ units - diagonal[size:])]))
        pivots = diagonal * units**2
        if kkt.chains:
            self._chains = ChainFactors(kkt.chains, diagonal, units)
        for places, matrices in kkt.batches:
            scales = units[places, None] * units[places][:, None]
            scaled = matrices * scales
            np.einsum("bii->bi", scaled)[:] = pivots[places]
            self._inverses.append((places, dense_inverses(scaled) * scales))
        for places, block in kkt.large:
            scaled = block.copy()
            scaled.data *= units[places][block.indices] * np.repeat(units[places], np.diff(block.indptr))
            solver = factorise(scaled + sparse.diags_array(pivots[places], format="csc"))
            self._solvers.append((places, partial(_solve_scaled, solver, units[places, None])))

    def solve(self, side: np.ndarray) -> np.ndarray:
        kkt, size = self.kkt, self.kkt.size
        free = self._give * side[:size]
        rows = self._row_give * (kkt.arrows @ free - side[size:])
        solution = np.concatenate([free - self._give * (rows @ kkt.arrows), rows])
        for places, inverses in self._inverses:
            solution[places] = (inverses @ side[places, None])[..., 0]
        for places, solver in self._solvers:
            solution[places] = solver(side[places, None])[:, 0]
        if self._chains:
            self._chains.solve(side, solution)
        return solution

    def response(self, outputs: sparse.csr_array, forces: sparse.csr_array) -> sparse.csr_array:
        """`outputs` @ (the inverse's part for the variables) @ `forces`."""
        kkt, size = self.kkt, self.kkt.size
        yielded = _scale_rows(forces, self._give)
        triplets = []
        for places, inverses in self._inverses:
            rows, columns = np.broadcast_arrays(places[:, :, None], places[:, None])
            kept = (rows < size) & (columns < size)
            triplets.append((inverses[kept], rows[kept], columns[kept]))
        response = outputs @ (yielded + assemble(triplets, (size, size)) @ forces if triplets else yielded)
        if kkt.arrows.nnz:
            shifted = outputs @ _scale_rows(kkt.arrows.T.tocsr(), self._give)
            response -= shifted @ _scale_rows(kkt.arrows @ yielded, self._row_give)
        if self._chains:
            response += self._chains.response(outputs, forces)
        triplets, by_column = [], outputs.T.tocsr() if self._solvers else None
        for places, solver in self._solvers:
            own = places[places < size]
            assert by_column is not None
            (columns, sides), (rows, reading) = _occupied(forces[own]), _occupied(by_column[own])
            solved = solver(np.pad(sides.toarray(), ((0, len(places) - len(own)), (0, 0))))[: len(own)]
            triplets.append(((reading.T @ solved).ravel(), np.repeat(rows, len(columns)), np.tile(columns, len(rows))))
        return response + assemble(triplets, response.shape) if triplets else response


def factorise(matrix: sparse.csc_array | np.ndarray) -> Solver:
    """A solver for a matrix whose entries are of about size 1. If it is singular, the solutions are huge or NaN."""
    size = matrix.shape[0]
    if not isinstance(matrix, np.ndarray) and matrix.nnz < _DENSE_SHARE * size**2:
        blocks = Blocks(matrix.tocsr())
        if matrix.nnz >= max(_DENSE_SHARE * (blocks.sizes**2).sum(), LARGEST_BATCHED * blocks.count):
            return _by_dense_blocks(blocks)
        try:
            return splu(matrix, "MMD_AT_PLUS_A", diag_pivot_thresh=0.01).solve
        except RuntimeError:
            return lambda sides: np.full(sides.shape, np.nan)
    with blas_threads_for(size), warnings.catch_warnings(action="ignore", category=linalg.LinAlgWarning):
        factors = linalg.lu_factor(matrix if isinstance(matrix, np.ndarray) else matrix.toarray(), check_finite=False)

    def solve(sides: np.ndarray) -> np.ndarray:
        with blas_threads_for(size) if sides.size > size else nullcontext():  # one side is never shared
            return linalg.lu_solve(factors, sides, check_finite=False)

    return solve


def _by_dense_blocks(blocks: Blocks) -> Solver:
    batches = blocks.batches(np.ones(blocks.count, bool))
    solvers = [(own, factorise(matrix)) for batch in batches for own, matrix in zip(*batch, strict=True)]

    def solve(sides: np.ndarray) -> np.ndarray:
        solution = np.empty(sides.shape)
        for places, solver in solvers:
            solution[places] = solver(sides[places])
        return solution

    return solve


def _solve_scaled(solver: Solver, units: np.ndarray, sides: np.ndarray) -> np.ndarray:
    return units * solver(units * sides)


def _scale_rows(matrix: sparse.csr_array, factors: np.ndarray) -> sparse.csr_array:
    data = matrix.data * np.repeat(factors, np.diff(matrix.indptr))
    return sparse.csr_array((data, matrix.indices, matrix.indptr), matrix.shape)


def _occupied(matrix: sparse.csr_array) -> tuple[np.ndarray, sparse.csr_array]:
    """The columns that hold anything, and the matrix of those alone."""
    columns, places = np.unique(matrix.indices, return_inverse=True)
    return columns, sparse.csr_array((matrix.data, places, matrix.indptr), (matrix.shape[0], len(columns)))
