"""A file's cells, before any of them is taken for a header or a number."""

import csv
import datetime
import io
import numbers
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from decimal import Decimal
from functools import cache, partial
from typing import Any

from mpfl.errors import InputError
from mpfl.storage.inputs import damage_refused, read_text, require_archive, require_file
from mpfl.storage.tables.spec import TableSpec
from mpfl.text import some, suggest

MAX_BYTES = 256 << 20
MAX_CELLS = 20_000_000
_WHOLE_DAY = datetime.datetime(1900, 1, 1)  # a spreadsheet's 24:00, where the cell is formatted as a time of day
UNCALCULATED = "#UNCALCULATED"
"""In place of a formula whose value the workbook does not hold."""

Cell = str | float
"""Text without the spaces around it, or a value that the file itself stores as a number. An empty cell is `""`."""
Rows = Iterator[tuple[int, Sequence[Cell]]]


@dataclass(frozen=True)
class Grid:
    """One way to see a file as rows: a sheet of a workbook, or text cut at one separator."""

    place: str
    rows: Callable[[], Rows]
    """Each row with the number that the user's editor shows for it."""
    separator: str | None = None


@contextmanager
def open_grids(spec: TableSpec) -> Iterator[list[Grid]]:
    """Every way to see the file as rows. The header decides between them."""
    place, suffix = str(spec.path), spec.path.suffix.lower()
    if spec.data is not None:
        columns = [_column_in_memory(spec.data[name]) for name in spec.data]
        if len(set(map(len, columns))) > 1:
            raise InputError(f"The columns of {place} differ in length.")
        yield [Grid(place, partial(_typed_rows, list(spec.data), list(zip(*columns, strict=True))))]
    elif suffix in (".xlsx", ".xlsm"):
        with closing(_open_workbook(spec)) as workbook:
            placeholders = _placeholders(spec)
            yield [_sheet_grid(spec, sheet, placeholders) for sheet in _sheets(workbook, spec)]
    elif suffix in (".parquet", ".pq"):
        yield [Grid(place, partial(_typed_rows, *_read_parquet(spec)))]
    elif suffix in (".xls", ".xlsb", ".ods", ".numbers"):
        raise InputError(f"{place}: save this workbook as .xlsx or .csv.")
    else:
        text = read_text(spec.path, max_bytes=MAX_BYTES, encoding=spec.encoding)
        _limit_cells(place, max(map(text.count, ",;\t|")) + text.count("\n"))
        yield [Grid(place, partial(_text_rows, place, text, separator), separator) for separator in ",;\t|"]


def _limit_cells(place: str, cells: int) -> None:
    if cells > MAX_CELLS:
        raise InputError(f"{place} has more than the limit of {MAX_CELLS:,} cells.")


def _text_rows(place: str, text: str, separator: str) -> Rows:
    # Without `strict`, a quote that is never closed swallows the rows after it.
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    line = 1
    try:
        for row in reader:
            yield line, list(map(str.strip, row))
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{place}, row {line}: check the quotation marks from here on ({error}).") from None


def _column_in_memory(values: Any) -> list[Any]:
    """The values, with `None` for each of the ways in which pandas marks a missing one."""
    from pandas import isna

    return [None if isna(value) is True else value for value in values]


def _typed_rows(header: Sequence[Any], records: Sequence[Sequence[Any]]) -> Rows:
    yield 0, [str(name).strip() for name in header]
    for number, record in enumerate(records, start=1):
        yield number, [_cell(value) for value in record]


def _cell(value: Any) -> Cell:
    if type(value) is float or type(value) is int:
        return value
    if isinstance(value, numbers.Integral):  # a long serial number would lose digits as a float
        return int(value)
    if isinstance(value, numbers.Real | Decimal):
        return float(value)
    if isinstance(value, datetime.timedelta):  # how a spreadsheet holds 24:00
        return "{}:{:02}".format(*divmod(round(value.total_seconds() / 60), 60))
    if type(value) is datetime.datetime:
        if value == _WHOLE_DAY:
            return "24:00"
        # A spreadsheet's fractions of a day fall just short of the hour.
        return (value + datetime.timedelta(milliseconds=500)).isoformat(" ", "seconds")
    return "" if value is None else str(value).strip()


def _open_workbook(spec: TableSpec, *, formulas: bool = False) -> Any:
    import openpyxl

    with damage_refused(spec.path, "a workbook"), warnings.catch_warnings(action="ignore", category=UserWarning):
        require_archive(spec.path, max_bytes=MAX_BYTES)
        return openpyxl.load_workbook(spec.path, read_only=True, data_only=not formulas)


def _sheets(workbook: Any, spec: TableSpec) -> list[Any]:
    sheets = [sheet for sheet in workbook.worksheets if spec.sheet in (None, sheet.title)]
    if not sheets:
        names = workbook.sheetnames
        raise InputError(
            f"{spec.path} has no sheet {spec.sheet!r}, only {some(names)}.{suggest(str(spec.sheet), names)}"
        )
    return sheets


def _placeholders(spec: TableSpec) -> tuple[int | None, ...]:
    """What stands for a formula's value if the program that wrote the workbook did not calculate it.

    Some leave the value out. Others store 0, and ask whoever opens the workbook to calculate.
    """
    with damage_refused(spec.path, "a workbook"), zipfile.ZipFile(spec.path) as archive:

        def holds(member: str, pattern: bytes) -> bool:
            return any(re.search(pattern, archive.read(name)) for name in archive.namelist() if member in name)

        if not holds("sheet", rb"[<:]f[ >]"):
            return ()
        return (None, 0) if holds("workbook", rb"fullCalcOnLoad=.(1|true)") else (None,)


def _sheet_grid(spec: TableSpec, sheet: Any, placeholders: tuple[int | None, ...]) -> Grid:
    place = f"{spec.path}, sheet {sheet.title!r}"

    def cells_of(sheet: Any) -> Iterator[tuple[int, Sequence[Any]]]:
        sheet.reset_dimensions()  # some programs state too few rows, and the rest would be dropped
        count = 0
        with damage_refused(place, "a workbook"):
            for number, row in enumerate(sheet.iter_rows(), start=1):
                _limit_cells(place, count := count + max(len(row), 1))
                yield number, row

    @cache
    def formulas() -> set[tuple[int, int]]:
        with closing(_open_workbook(spec, formulas=True)) as workbook:
            rows = cells_of(workbook[sheet.title])
            return {(number, at) for number, row in rows for at, cell in enumerate(row) if cell.data_type == "f"}

    def read(cell: Any, position: tuple[int, int]) -> Cell:
        doubtful = cell.value in placeholders and cell.data_type == "n"
        return UNCALCULATED if doubtful and position in formulas() else _cell(cell.value)

    def rows() -> Rows:
        for number, row in cells_of(sheet):
            yield number, [read(cell, (number, at)) for at, cell in enumerate(row)]

    return Grid(place, rows)


def _read_parquet(spec: TableSpec) -> tuple[list[str], list[tuple[Any, ...]]]:
    import pyarrow as pa
    from pyarrow.parquet import ParquetFile

    def values(column: Any) -> list[Any]:
        zoned = pa.types.is_timestamp(column.type) and column.type.tz
        return (column.cast(pa.timestamp(column.type.unit, "UTC")) if zoned else column).to_pylist()

    require_file(spec.path, max_bytes=MAX_BYTES)
    with damage_refused(spec.path, "a Parquet file"), spec.path.open("rb") as stream:
        file = ParquetFile(stream)
        _limit_cells(str(spec.path), file.metadata.num_rows * file.metadata.num_columns)
        table = file.read(use_threads=False)
        return table.column_names, list(zip(*map(values, table.columns), strict=True))
