"""Numbers and times of day, as people write them."""

import math
import re

from mpfl.storage.tables.grids import Cell

_PLAIN_SIGNS = str.maketrans({"\N{NO-BREAK SPACE}": " ", "\u202f": " ", "\u2009": " ", "’": "'", "−": "-"})
_NUMBER = {
    mark: re.compile(rf"[+-]?(?=[{mark}]?\d)(\d*|[1-9]\d{{0,2}}([{other} ']\d{{3}})+)([{mark}]\d*)?([eE][+-]?\d+)?")
    for mark, other in (".,", ",.")
}
_AS_PYTHON = {".": str.maketrans("", "", ", '"), ",": str.maketrans(",", ".", ". '")}
TIME_OF_DAY = r"(?P<hour>\d{1,2}):(?P<minute>[0-5]\d)(:(?P<second>[0-5]\d(\.\d+)?))? ?(?P<half>[AaPp]\.?[Mm]\.?)?"
_TIME_OF_DAY = re.compile(TIME_OF_DAY)


def read_number(cell: Cell, decimal: str) -> float:
    """The cell's value under a decimal mark, with or without thousands separators, or NaN if it is no number."""
    if not isinstance(cell, str):
        return cell
    text = cell if cell.isascii() else cell.translate(_PLAIN_SIGNS)
    return float(text.translate(_AS_PYTHON[decimal])) if _NUMBER[decimal].fullmatch(text) else math.nan


def decimal_marks(cell: Cell) -> str:
    """The decimal marks under which the cell is a number: `12,5` allows one, `1,250` both."""
    return "".join(mark for mark in ".," if not math.isnan(read_number(cell, mark)))


def read_time_of_day(text: str) -> float:
    """The hours since midnight of `18:30` or `6:30 PM`, or NaN."""
    found = _TIME_OF_DAY.fullmatch(text.translate(_PLAIN_SIGNS))
    if not found:
        return math.nan
    hour = int(found["hour"])
    if found["half"]:
        if not 1 <= hour <= 12:
            return math.nan
        hour = hour % 12 + 12 * (found["half"][0] in "Pp")
    return hour + int(found["minute"]) / 60 + float(found["second"] or 0) / 3600
