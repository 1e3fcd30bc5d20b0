"""Whether a player's problem is convex, flat or neither."""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from mpfl.blas import blas_threads_for
from mpfl.local.newton.blocks import Blocks

_LARGEST_DENSE = 400
_EPSILON = np.finfo(np.float64).eps


class Curvature(NamedTuple):
    """For each coordinate, of the independent block that it is in."""

    least: np.ndarray
    """The least eigenvalue in the given scale, or a bound on it of the same sign. Within rounding of 0, it is 0."""
    direction: np.ndarray
    """Where that is negative, an eigenvector if one was found."""
    block: np.ndarray


def curvature_of(matrix: sparse.csr_array, scale: np.ndarray) -> Curvature:
    """Of the symmetric part of `matrix`, in the units in which the diagonal matrix `scale` is the identity."""
    units, entries = 1 / np.sqrt(np.where(scale > 0, scale, 1.0)), matrix.tocoo()
    rows, columns = entries.coords
    scaled = np.nan_to_num(entries.data * units[rows] * units[columns], posinf=0.0, neginf=0.0)
    if (rows == columns).all():
        least = np.bincount(rows, scaled, len(scale))
        return Curvature(np.where(np.abs(least) > 8 * _EPSILON, least, 0.0), units * (least < 0), np.arange(len(scale)))

    both = np.concatenate([rows, columns]), np.concatenate([columns, rows])
    blocks = Blocks(sparse.csr_array((np.tile(scaled / 2, 2), both), matrix.shape))
    diagonal, reach = blocks.matrix.diagonal(), abs(blocks.matrix).sum(axis=1)
    least, largest = np.full(blocks.count, np.inf), np.ones(blocks.count)
    np.minimum.at(least, blocks.labels, diagonal + np.abs(diagonal) - reach)  # Gershgorin's bound
    np.maximum.at(largest, blocks.labels, reach)
    rounding, direction = 8 * _EPSILON * largest * np.sqrt(blocks.sizes), np.zeros(len(scale))

    in_doubt, is_dense = least <= rounding, blocks.sizes <= _LARGEST_DENSE
    for places, matrices in blocks.batches(in_doubt & is_dense):
        labels = blocks.labels[places[:, 0]]
        with blas_threads_for(places.shape[1]):
            least[labels] = np.linalg.eigvalsh(matrices)[:, 0]
            if (falls := least[labels] < -rounding[labels]).any():
                direction[places[falls]] = np.linalg.eigh(matrices[falls]).eigenvectors[:, :, 0]
    for places, block in blocks.each(in_doubt & ~is_dense):
        label = blocks.labels[places[0]]
        if _is_definite(block, 2 * rounding[label]):
            least[label] = 2 * rounding[label] * _is_definite(block, -2 * rounding[label])
    return Curvature(np.where(np.abs(least) > rounding, least, 0.0)[blocks.labels], direction * units, blocks.labels)


def _is_definite(matrix: sparse.csc_array, shift: float) -> bool:
    """Whether `matrix` + `shift`·I is positive definite: by Sylvester's law, whether its LDLᵀ has a positive D."""
    shifted = matrix + shift * sparse.eye_array(matrix.shape[0], format="csc")
    try:
        factors = splu(shifted, "MMD_AT_PLUS_A", diag_pivot_thresh=0.0, options={"SymmetricMode": True})
    except RuntimeError:  # exactly singular
        return False
    return bool((factors.U.diagonal() > 0).all() and (factors.perm_r == factors.perm_c).all())
