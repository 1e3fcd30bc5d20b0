"""CSV files that a spreadsheet opens without running anything in them."""

import csv
import io
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mpfl.files import atomic_write

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")
_LONG = 50_000


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]], *, private: bool = False) -> None:
    """Write UTF-8 rows atomically. Numbers keep every digit, and `None` is an empty cell."""
    with atomic_write(path, private=private) as file:
        text = io.TextIOWrapper(file, encoding="utf-8", errors="backslashreplace", newline="")
        writer = csv.writer(text)
        writer.writerow(map(escape, header))
        writer.writerows([escape(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
        text.detach()


class Labels(NamedTuple):
    """A column of text that repeats: the cell in row i is `texts[codes[i]]`."""

    texts: Sequence[str]
    codes: np.ndarray


def write_columns(path: Path, header: Sequence[str], columns: Sequence[Any], *, private: bool = False) -> None:
    """As `write_csv`, for a table held by column. A long one of numbers and text is written by PyArrow."""
    count = len(columns[0].codes if isinstance(columns[0], Labels) else columns[0])
    if count < _LONG or not all(map(_is_plain, columns)):
        write_csv(path, header, zip(*map(_cells, columns), strict=True), private=private)
        return
    import pyarrow.csv  # slow to import, which short tables are spared

    def texts(values: Iterable[Any]) -> Any:
        return pyarrow.array([escape(str(value)).encode(errors="backslashreplace") for value in values], "string")

    def converted(column: Any) -> Any:
        if isinstance(column, Labels):
            return pyarrow.DictionaryArray.from_arrays(column.codes, texts(column.texts))
        return column if isinstance(column, np.ndarray) and column.dtype.kind in "fiu" else texts(column)

    with atomic_write(path, private=private) as file:
        pyarrow.csv.write_csv(pyarrow.table(list(map(converted, columns)), texts(header).to_pylist()), file)


def _is_plain(column: Any) -> bool:
    if isinstance(column, np.ndarray) and column.dtype.kind in "fiub":
        return column.ndim == 1
    return isinstance(column, Labels) or set(map(type, column)) == {str}


def _cells(column: Any) -> Iterable[Any]:
    if isinstance(column, Labels):
        return map(column.texts.__getitem__, column.codes.tolist())
    return column.tolist() if isinstance(column, np.ndarray) else column


def escape(text: str) -> str:
    """Put an apostrophe before what a spreadsheet would take for a formula."""
    return f"'{text}" if text.lstrip("' ").startswith(_FORMULA_STARTS) else text


def unescape(text: str) -> str:
    """Undo `escape`."""
    return text[1:] if text.startswith("'") and escape(text) != text else text
