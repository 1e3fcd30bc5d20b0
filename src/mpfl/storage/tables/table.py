"""A table with its header found, whose columns come out as checked names and numbers."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NoReturn

import numpy as np

from mpfl.errors import InputError
from mpfl.storage.tables.grids import UNCALCULATED, Cell
from mpfl.storage.tables.headings import Headings
from mpfl.storage.tables.odd_rows import TOTALS, gives_units, labels_a_total, sums_the_others
from mpfl.storage.tables.spec import TableSpec
from mpfl.storage.tables.spelling import decimal_marks, is_missing, read_number
from mpfl.storage.tables.times import read_time_of_day
from mpfl.storage.tables.writing import unescape
from mpfl.text import counted, loosely_folded, printable, some

YES_NO = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}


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
    used: set[int] = field(default_factory=set)
    """The positions of the columns that were asked for."""

    def __len__(self) -> int:
        return len(self.rows)

    def __contains__(self, column: str) -> bool:
        return not self.headings.absent(column)

    def heading(self, column: str) -> str:
        """The column's name as the file spells it."""
        return " + ".join(self.headings[position] for position in self.positions(column)) or column

    def unit(self, column: str) -> str:
        """The unit that the column's heading gives in brackets, if any."""
        found = re.search(r"[(\[]([^()[\]]{1,20})[)\]]$", self.heading(column))
        return found[1] if found else ""

    def cells(self, column: str) -> Sequence[Cell]:
        """The column as it was read. Several, such as a date and a time, are joined by a space."""
        if (constant := self.headings.constant(column)) is not None:
            return [constant] * len(self)
        first, *more = map(self._cells_at, self.positions(column))
        return [" ".join(map(as_text, row)).strip() for row in zip(first, *more, strict=True)] if more else first

    def note_unused(self) -> None:
        """Say which columns nothing has asked for."""
        if unused := [repr(name) for at, name in enumerate(self.headings) if name and at not in self.used]:
            self.notes.append(f"{self.place}: did not use {counted(len(unused), 'column')}: {some(unused, 60)}.")

    def refuse(self, index: int, column: str, problem: str) -> NoReturn:
        """Raise an error about the cell in the `index`-th row of data, or about its row if that holds no data."""
        self._refuse(index, self.heading(column), problem)

    def _refuse(self, index: int, heading: str, problem: str) -> NoReturn:
        row = [cells[index] for cells in self.columns]
        kind = "totals" if labels_a_total(row) or sums_the_others(self.columns, index) else ""
        if kind := kind or ("units" if index < 2 and gives_units(self.columns, index) else ""):
            problem += f" The row looks like a row of {kind}. {self.spec.advice_to_skip(self.rows[index])}"
        raise InputError(f"{self.place}, row {self.rows[index]}, column {heading!r}: {problem}")

    def require(self, column: str, holds: np.ndarray, rule: str | Callable[[int], str]) -> None:
        """Refuse the first row where `holds` is false. `rule` follows the cell's value, or words the whole problem."""
        if not holds.all():
            self._require(self.heading(column), self.cells(column), holds, rule)

    def _require(
        self, heading: str, cells: Sequence[Cell], holds: np.ndarray, rule: str | Callable[[int], str]
    ) -> NoReturn:
        index = int(np.argmin(holds))
        cell, others = cells[index], np.count_nonzero(~holds) - 1
        problem = rule(index) if callable(rule) else f"{_shown(cell)} {rule}" if cell != "" else "the cell is empty."
        self._refuse(index, heading, problem + (f" Other rows like it: {others:,}." if others else ""))

    def texts(self, column: str) -> list[str]:
        """The column as text, with no empty cell."""
        texts = list(map(lru_cache(maxsize=None, typed=True)(as_text), self.cells(column)))  # most are repeated
        if not all(texts):
            self.require(column, np.array(texts) != "", "is empty.")
        return texts

    def names(self, column: str, *, unique: bool) -> list[str]:
        """The column as names. Where they may repeat, two spellings of one name are refused."""
        names = self.texts(column)
        first: dict[str, int] = {}
        for index, name in enumerate(names):
            if not name.isprintable() and printable(name) != name:
                self.refuse(index, column, f"{_shown(name)} holds a control character.")
            earlier = first.setdefault(name if unique else loosely_folded(name), index)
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
        for label, count in Counter(label for label in labels if label in TOTALS).items():
            if (count == 1 or label.startswith("sub")) and len(self) > 1:
                index = labels.index(label)
                self._refuse_total(index, self.heading(column), cells[index])

    def refuse_grand_total(self) -> None:
        """Refuse a first or last row that speaks of a total in any column, and adds the other rows up."""
        for index in (0, len(self) - 1):
            for heading, cells in zip(self.headings, self.columns, strict=True):
                if labels_a_total([cells[index]], loosely=True) and sums_the_others(self.columns, index):
                    self._refuse_total(index, heading, cells[index])

    def _refuse_total(self, index: int, heading: str, label: Cell) -> NoReturn:
        row = self.rows[index]
        problem = f"{_shown(label)} looks like a row of totals. {self.spec.advice_to_skip(row)}"
        raise InputError(f"{self.place}, row {row}, column {heading!r}: {problem}")

    def numbers(
        self,
        *columns: str,
        clock: Sequence[str] = (),
        gaps: Sequence[str] = (),
        limits: Sequence[str] = (),
        yes_no: bool = False,
    ) -> list[np.ndarray]:
        """The columns as finite numbers, all under one decimal mark.

        A cell of a `clock` column may also be a time like `18:30`, one of `gaps` may be missing, which gives NaN, and
        one of `limits` may be `Inf`. With `yes_no` any cell may be yes or no.
        """
        taken: dict[int, str] = {}
        for column in columns:
            for position in self.positions(column):
                if position in taken:
                    both = f"both {taken[position]!r} and {column!r}"
                    raise InputError(f"{self.place}: the column {self.headings[position]!r} cannot stand for {both}.")
                taken[position] = column
        decimal = self.spec.decimal or self._decimal_mark(list(taken))
        totals = {column: np.full(len(self), self.headings.constant(column) or 0.0) for column in columns}
        for position, column in taken.items():
            totals[column] += self._numbers(
                position, decimal, column in clock, column in gaps, column in limits, yes_no
            )
        return [totals[column] for column in columns]

    def _numbers(self, position: int, decimal: str, clock: bool, gaps: bool, limit: bool, yes_no: bool) -> np.ndarray:
        def read(cell: Cell) -> float:
            if clock and isinstance(cell, str) and ":" in cell:
                return read_time_of_day(cell)
            if yes_no and isinstance(cell, str) and cell.lower() in YES_NO:
                return YES_NO[cell.lower()]
            return np.inf if str(cell).lower() == "inf" else read_number(cell, decimal)

        cells, values = self._cells_at(position), None
        if decimal == "." and "_" not in "".join([cell for cell in cells if type(cell) is str]):  # Python reads 1_0
            with suppress(ValueError):
                values = np.array(cells, dtype=float)
        if values is None:
            known = {cell: read(cell) for cell in set(cells)}
            values = np.array([known[cell] for cell in cells], dtype=float)

        sound = np.isfinite(values) | (limit & (values == np.inf))
        if gaps:
            sound[~sound] = [is_missing(cells[index]) for index in np.flatnonzero(~sound).tolist()]
        if not sound.all():
            expected = "an hour like 18, 18.5 or 18:30" if clock else "a number"
            if decimal_marks(cells[int(np.argmin(sound))]) in (".", ","):
                expected += f" with this table's decimal mark, {decimal!r}"
            self._require(self.headings[position], cells, sound, f"is not {expected}.")
        return values

    def _decimal_mark(self, positions: Sequence[int]) -> str:
        """The mark of the first cell that can be read in one way only."""
        doubtful = None
        for position in positions:
            for cell in dict.fromkeys(self.columns[position]):
                if isinstance(cell, str) and ("." in cell or "," in cell):
                    marks = decimal_marks(cell)
                    if len(marks) == 1:
                        return marks
                    # Programs that write points between thousands also write semicolons between cells.
                    if marks and not doubtful and ("," in cell or self.separator == ";"):
                        doubtful = self.columns[position].index(cell), self.headings[position], cell
        if doubtful:
            index, heading, cell = doubtful
            readings = " or ".join(f"{read_number(cell, mark):.12g}" for mark in ".,")
            fix = self.spec.advice('decimal = ","')
            self._refuse(index, heading, f'{cell!r} could be {readings}. To say which, {fix}, or with ".".')
        return "."

    def positions(self, column: str) -> list[int]:
        """Where the column stands: in one place, in several if it is a sum, and in none if it is a constant."""
        found = [(heading, self.headings.find(heading)) for heading in self.headings.sought(column)]
        for heading, places in found:
            if len(places) != 1:
                raise InputError(f"{self.place} has {len(places) or 'no'} columns called {heading!r}; it needs one.")
        return [places[0] for _, places in found]

    def _cells_at(self, position: int) -> Sequence[Cell]:
        cells = self.columns[position]
        if position not in self.used and UNCALCULATED in cells:
            place = f"{self.place}, row {self.rows[cells.index(UNCALCULATED)]}, column {self.headings[position]!r}"
            fix = "Open the workbook in a spreadsheet, recalculate it and save it."
            raise InputError(f"{place}: the formula was never calculated, so the file does not hold its value. {fix}")
        self.used.add(position)
        return cells


def as_text(cell: Cell) -> str:
    """A cell as a name or a heading: the same whether it was saved as text or as a number, and however it is spaced."""
    if isinstance(cell, str):
        return unescape(" ".join(unicodedata.normalize("NFC", cell).split()))
    return str(cell).removesuffix(".0")


def _shown(cell: Cell) -> str:
    return repr(cell[:57] + "..." if isinstance(cell, str) and len(cell) > 60 else cell)
