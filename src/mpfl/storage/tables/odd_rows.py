"""Rows that stand among the data but hold none: totals, and the units under a header."""

import re
from collections.abc import Sequence

import numpy as np

from mpfl.storage.tables.grids import Cell
from mpfl.storage.tables.spelling import decimal_marks, is_missing, read_number

TOTALS = {"total", "totals", "subtotal", "sub-total", "grand total", "sum", "average", "mean"}
_SPEAKS_OF_A_TOTAL = re.compile(r"\b((sub)?total[es]?|totaal|sum|summe|suma|gesamt|insgesamt|all|overall)\b", re.I)


def labels_a_total(row: Sequence[Cell], *, loosely: bool = False) -> bool:
    """Whether a cell is a word for a total or, loosely, has one in it, as `Fleet total` does."""
    texts = [cell for cell in row if isinstance(cell, str)]
    return any(_SPEAKS_OF_A_TOTAL.search(text) if loosely else text.lower().rstrip(": ") in TOTALS for text in texts)


def sums_the_others(columns: Sequence[Sequence[Cell]], index: int) -> bool:
    """Whether the row's largest number is the sum of two or more other rows in its column, and there are no more."""
    for mark in ".,":
        row = np.nan_to_num([abs(read_number(cells[index], mark)) for cells in columns])
        values = np.array([read_number(cell, mark) for cell in columns[int(row.argmax())]])
        others = np.nan_to_num(np.delete(values, index))
        if np.count_nonzero(others) > 1 and np.isclose(others.sum(), values[index], rtol=1e-4, atol=0):
            return True
    return False


def gives_units(columns: Sequence[Sequence[Cell]], index: int) -> bool:
    """Whether the row has no number or date, and has words above a column of numbers."""
    if any(decimal_marks(cells[index]) or re.match(r"\d\d", str(cells[index])) for cells in columns):
        return False
    return any(not is_missing(cells[index]) and any(map(decimal_marks, cells[:5])) for cells in columns)
