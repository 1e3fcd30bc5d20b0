"""Scaling a matrix's rows and columns to about size 1."""

import numpy as np


def ruiz(
    values: np.ndarray, rows: np.ndarray, columns: np.ndarray, size: int, passes: int, order: int
) -> tuple[np.ndarray, np.ndarray]:
    """Ruiz's factors for the rows and for the columns of a square matrix with these entries, in the norm `order`."""
    row_units, column_units = np.ones((2, size))
    for _ in range(passes):
        powers = (np.abs(values) * row_units[rows] * column_units[columns]) ** order
        for units, index in ((row_units, rows), (column_units, columns)):
            norms = np.bincount(index, powers, size) ** (1 / order)
            units /= np.sqrt(np.where(norms > 0, norms, 1.0))
    return row_units, column_units
