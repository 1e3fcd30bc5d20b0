"""Numbers, and the lack of one, as people write them."""

import math
import re

from mpfl.storage.tables.grids import Cell

PLAIN_SIGNS = str.maketrans({"\N{NO-BREAK SPACE}": " ", "\u202f": " ", "\u2009": " ", "’": "'", "−": "-"})
_NUMBER = {
    mark: re.compile(rf"[+-]?(?=[{mark}]?\d)(\d*|[1-9]\d{{0,2}}([{other} ']\d{{3}})+)([{mark}]\d*)?([eE][+-]?\d+)?")
    for mark, other in (".,", ",.")
}
_AS_PYTHON = {".": str.maketrans("", "", ", '"), ",": str.maketrans(",", ".", ". '")}
_MISSING = {"", "?", "-", "--", "–", ".", "na", "n/a", "n.a.", "#n/a", "n/e", "nan", "null"}


def read_number(cell: Cell, decimal: str) -> float:
    """The cell's value under a decimal mark, with or without thousands separators, or NaN if it is no number."""
    if not isinstance(cell, str):
        return cell
    text = cell if cell.isascii() else cell.translate(PLAIN_SIGNS)
    return float(text.translate(_AS_PYTHON[decimal])) if _NUMBER[decimal].fullmatch(text) else math.nan


def decimal_marks(cell: Cell) -> str:
    """The decimal marks under which the cell is a number: `12,5` allows one, `1,250` both."""
    return "".join(mark for mark in ".," if not math.isnan(read_number(cell, mark)))


def is_missing(cell: Cell) -> bool:
    """Whether the cell is empty, or holds one of the usual marks for a value that is not known."""
    return cell.lower() in _MISSING if isinstance(cell, str) else cell != cell
