"""Finding a table in a file: the header is the first row that has the columns asked for."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

from mpfl.collector import collector_paused
from mpfl.errors import InputError
from mpfl.storage.tables.grids import Cell, Grid, open_grids
from mpfl.storage.tables.headings import Headings
from mpfl.storage.tables.odd_rows import labels_a_total
from mpfl.storage.tables.spec import TableSpec
from mpfl.storage.tables.table import Table, as_text
from mpfl.text import counted, some, suggest

HEADER_WITHIN = 50
MAX_COLUMNS = 2_000

Wanted = str | tuple[str, ...]
"""A column's name, or names of which any will do."""


@dataclass(frozen=True)
class _Header:
    grid: Grid
    row: int
    headings: Headings
    missing: list[tuple[str, ...]]


def read_table(spec: TableSpec, *wanted: Wanted) -> Table:
    """Read every row under the header that has the `wanted` columns. Only empty rows go without a word."""
    choices = [(names,) if isinstance(names, str) else names for names in (*wanted, *spec.columns)]
    with collector_paused(), open_grids(spec) as grids:
        table = _read_body(spec, _choose_header(spec, grids, choices))
    table.refuse_grand_total()
    return table


def _choose_header(spec: TableSpec, grids: list[Grid], wanted: list[tuple[str, ...]]) -> _Header:
    headers: list[_Header] = []
    errors = []
    for grid in grids:
        try:
            headers += _best_header(spec, grid, wanted)
        except InputError as error:  # at the wrong separator, quotation marks seem out of place
            errors.append(error)

    complete = [header for header in headers if not header.missing]
    if len({header.grid.place for header in complete}) > 1:
        fix = spec.advice('sheet = "..."')
        raise InputError(f"Several sheets of {spec.path} have the columns. To choose one, {fix}.")
    if complete:
        return max(complete, key=lambda header: len(header.headings))
    if not headers:
        raise errors[0] if errors else InputError(f"{spec.path} holds no table: no row has two cells or more.")

    nearest = min(headers, key=_distance)
    absent = [nearest.headings.absent(name)[0] for name in nearest.missing[0]]
    names = " or ".join(map(repr, absent[:6]))
    name, headings = nearest.missing[0][0], [heading for heading in nearest.headings if heading]
    fix = spec.advice(f'columns = {{ {name} = "its heading" }}')
    raise InputError(
        f"{nearest.grid.place} has no column {names}. Row {nearest.row} has {some(list(map(repr, headings)))}."
        f"{suggest(absent[0], headings)} To use another column, {fix}."
    )


def _distance(header: _Header) -> tuple[int, int]:
    return len(header.missing), -sum(map(bool, header.headings))


def _best_header(spec: TableSpec, grid: Grid, wanted: list[tuple[str, ...]]) -> list[_Header]:
    """The grid's header, or failing that the row most like one, or nothing."""
    headers = []
    for number, row in islice(grid.rows(), HEADER_WITHIN):
        if sum(cell != "" for cell in row) < 2:
            continue
        if len(row := _trimmed(row)) > MAX_COLUMNS:
            raise InputError(f"{grid.place}, row {number} has more than the limit of {MAX_COLUMNS:,} columns.")
        headings = Headings(list(map(as_text, row)), spec.columns)
        missing = [names for names in wanted if all(map(headings.absent, names))]
        headers.append(_Header(grid, number, headings, missing))
        if not missing:
            break
    return [min(headers, key=_distance)] if headers else []


def _trimmed(row: Sequence[Cell]) -> Sequence[Cell]:
    end = len(row)
    while end and row[end - 1] == "":
        end -= 1
    return row[:end]


def _read_body(spec: TableSpec, header: _Header) -> Table:
    grid, width = header.grid, len(header.headings)
    above, skipped, numbers, rows = 0, [], [], []
    for number, row in grid.rows():
        if number == header.row or row.count("") == len(row):
            continue
        if number < header.row:
            above += 1
            continue
        if number in spec.skip_rows:
            skipped.append(number)
            continue
        if len(row) != width:
            row = _fit(spec, row, number, header)
        numbers.append(number)
        rows.append(row)
    if not rows:
        raise InputError(f"{grid.place} has no rows under its header.")

    table = Table(spec, grid.place, grid.separator, header.headings, list(zip(*rows, strict=True)), numbers)
    if above:
        table.notes.append(
            f"{grid.place}: took {counted(above, 'row')} above the header in row {header.row} as a title."
        )
    if skipped:
        table.notes.append(f"{grid.place}: left out row {some(skipped)}, as skip_rows says.")
    return table


def _fit(spec: TableSpec, row: Sequence[Cell], number: int, header: _Header) -> Sequence[Cell]:
    """The row at the header's width. In text, a row of another width may have its cells under the wrong headings."""
    grid, width = header.grid, len(header.headings)
    cells = len(row) if len(row) < width else len(_trimmed(row))
    if cells > width or (len(row) < width and grid.separator):
        split_in_two = cells > width and grid.separator == ","
        hint = " A comma within a name or a number needs quotation marks." if split_in_two else ""
        if labels_a_total(row):
            hint = f" It looks like a row of totals. {spec.advice_to_skip(number)}"
        shown = f"{counted(cells, 'cell')}, starting {str(row[0])[:40]!r}"
        raise InputError(f"{grid.place}, row {number} has {shown}, but the header has {width}.{hint}")
    return [*row[:width], *[""] * (width - len(row))]
