"""A table with its header found, whose columns come out as checked names and numbers."""

import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NoReturn

import numpy as np

from mpfl.errors import InputError
from mpfl.storage.tables.grids import Cell
from mpfl.storage.tables.headings import Headings
from mpfl.storage.tables.spec import TableSpec
from mpfl.storage.tables.spelling import decimal_marks, read_number, read_time_of_day
from mpfl.storage.tables.writing import unescape
from mpfl.text import fold, printable

YES_NO = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_TOTALS = {"total", "totals", "subtotal", "sub-total", "grand total", "sum", "average", "mean"}


@dataclass(frozen=True)
class Table:
    """Columns of cells under their headings. Whatever is refused is refused with its file, row and column."""

    spec: TableSpec
    place: str
    separator: str | None
    headings: Headings
    columns: list[Sequence[Cell]]
    rows: Sequence[int]
    """Each row's number in the file."""
    notes: list[str] = field(default_factory=list)
    """What was left out in reading, for the user to see."""

    def __len__(self) -> int:
        return len(self.rows)

    def __contains__(self, column: str) -> bool:
        return bool(self.headings.find(column))

    def heading(self, column: str) -> str:
        """The column's name as the file spells it."""
        return self.headings[self._position(column)]

    def cells(self, column: str) -> Sequence[Cell]:
        """The column as it was read."""
        return self.columns[self._position(column)]

    def refuse(self, index: int, column: str, problem: str) -> NoReturn:
        """Raise an error about the cell in the `index`-th row of data."""
        raise InputError(f"{self.place}, row {self.rows[index]}, column {self.heading(column)!r}: {problem}")

    def require(self, column: str, holds: np.ndarray, rule: str | Callable[[int], str]) -> None:
        """Refuse the first row where `holds` is false. `rule` follows the cell's value, or words the whole problem."""
        if not holds.all():
            index = int(np.argmin(holds))
            cell = self.cells(column)[index]
            problem = (
                rule(index) if callable(rule) else f"{_shown(cell)} {rule}" if cell != "" else "the cell is empty."
            )
            others = np.count_nonzero(~holds) - 1
            self.refuse(index, column, problem + (f" Other rows like it: {others:,}." if others else ""))

    def texts(self, column: str) -> list[str]:
        """The column as text, with no empty cell."""
        texts = [as_text(cell) for cell in self.cells(column)]
        self.require(column, np.array([bool(text) for text in texts]), "is empty.")
        return texts

    def names(self, column: str, *, unique: bool) -> list[str]:
        """The column as names. Where they may repeat, two spellings of one name are refused."""
        names = self.texts(column)
        first: dict[str, int] = {}
        for index, name in enumerate(names):
            if not name.isprintable() and printable(name) != name:
                self.refuse(index, column, f"{_shown(name)} holds a control character.")
            earlier = first.setdefault(name if unique else fold(name).rstrip(".,;"), index)
            if unique and earlier != index:
                self.refuse(index, column, f"{_shown(name)} is also in row {self.rows[earlier]}. Name each one once.")
            if names[earlier] != name:
                spelling = f"{names[earlier]!r} in row {self.rows[earlier]}"
                self.refuse(index, column, f"is {name!r} the same as {spelling}? Spell them alike, or further apart.")
        if unique:
            self.refuse_totals(column)
        return names

    def refuse_totals(self, column: str) -> None:
        """Refuse a row that this column labels as a sum or a mean of the others.

        A label that recurs is a name or a category, unless it is a subtotal.
        """
        cells = self.cells(column)
        labels = [str(cell).lower().rstrip(": ") for cell in cells]
        for label, count in Counter(label for label in labels if label in _TOTALS).items():
            if (count == 1 or label.startswith("sub")) and len(self) > 1:
                index = labels.index(label)
                self.refuse(index, column, f"{cells[index]!r} looks like a row of totals. Delete or rename it.")

    def numbers(self, *columns: str, clock: Sequence[str] = (), yes_no: bool = False) -> list[np.ndarray]:
        """The columns as finite numbers, all under one decimal mark.

        A cell of a `clock` column may also be a time like `18:30`, and with `yes_no` any cell may be yes or no.
        """
        taken: dict[int, str] = {}
        for column in columns:
            if (other := taken.setdefault(self._position(column), column)) != column:
                both = f"both {other!r} and {column!r}"
                raise InputError(f"{self.place}: the column {self.heading(column)!r} cannot stand for {both}.")
        decimal = self.spec.decimal or self._decimal_mark(columns)
        return [self._numbers(column, decimal, column in clock, yes_no) for column in columns]

    def _numbers(self, column: str, decimal: str, clock: bool, yes_no: bool) -> np.ndarray:
        def read(cell: Cell) -> float:
            if clock and isinstance(cell, str) and ":" in cell:
                return read_time_of_day(cell)
            if yes_no and isinstance(cell, str) and cell.lower() in YES_NO:
                return YES_NO[cell.lower()]
            return read_number(cell, decimal)

        cells, values = self.cells(column), None
        if decimal == "." and not any("_" in cell for cell in cells if isinstance(cell, str)):  # Python reads 1_0
            with suppress(ValueError):
                values = np.array(cells, dtype=float)
        if values is None:
            known = {cell: read(cell) for cell in set(cells)}
            values = np.array([known[cell] for cell in cells], dtype=float)

        expected = "an hour like 18, 18.5 or 18:30" if clock else "a number"
        if not (finite := np.isfinite(values)).all() and decimal_marks(cells[int(np.argmin(finite))]) in (".", ","):
            expected += f" with this table's decimal mark, {decimal!r}"
        self.require(column, finite, f"is not {expected}.")
        return values

    def _decimal_mark(self, columns: Sequence[str]) -> str:
        """The mark of the first cell that can be read in one way only."""
        doubtful = None
        for column in columns:
            for index, cell in enumerate(self.cells(column)):
                if isinstance(cell, str) and ("." in cell or "," in cell):
                    marks = decimal_marks(cell)
                    if len(marks) == 1:
                        return marks
                    # Programs that write points between thousands also write semicolons between cells.
                    if marks and not doubtful and ("," in cell or self.separator == ";"):
                        doubtful = index, column, cell
        if doubtful:
            index, column, cell = doubtful
            readings = " or ".join(f"{read_number(cell, mark):.12g}" for mark in ".,")
            fix = self.spec.advice('decimal = ","')
            self.refuse(index, column, f'{cell!r} could be {readings}. To say which, {fix}, or with ".".')
        return "."

    def _position(self, column: str) -> int:
        positions = self.headings.find(column)
        if len(positions) != 1:
            raise InputError(f"{self.place} has {len(positions) or 'no'} columns called {column!r}; it needs one.")
        return positions[0]


def as_text(cell: Cell) -> str:
    """A cell as a name or a heading: the same whether it was saved as text or as a number, and however it is spaced."""
    if isinstance(cell, str):
        return unescape(" ".join(unicodedata.normalize("NFC", cell).split()))
    return str(cell).removesuffix(".0")


def _shown(cell: Cell) -> str:
    return repr(cell[:57] + "..." if isinstance(cell, str) and len(cell) > 60 else cell)
