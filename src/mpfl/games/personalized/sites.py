"""A site's samples, read from its table and put on its own scale."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import filterfalse
from typing import Literal

import numpy as np

from mpfl.errors import InputError
from mpfl.storage.tables.grids import Cell
from mpfl.storage.tables.spelling import decimal_marks
from mpfl.storage.tables.table import YES_NO, Table
from mpfl.summary import Sheet
from mpfl.text import fold, suggest

Task = Literal["linear", "logistic"]
_NO_HEADING = re.compile(r"|__index_level_\d+__|Unnamed: \d+")  # the last two are how pandas saves its row labels


@dataclass(frozen=True)
class Samples:
    """Rows of features in the site's own units, and the target of each."""

    features: np.ndarray
    target: np.ndarray

    @cached_property
    def constant(self) -> np.ndarray:
        """Which features never vary. Their standard deviation may round to something other than zero."""
        return np.ptp(self.features, axis=0) == 0

    @cached_property
    def standard(self) -> tuple[np.ndarray, np.ndarray]:
        """Each feature's centre and scale. A constant one is only centred."""
        centre = np.where(self.constant, self.features[0], self.features.mean(axis=0))
        return centre, np.where(self.constant, 1.0, self.features.std(axis=0))

    def design(self) -> np.ndarray:
        """The standardised features, then a column of ones for the intercept."""
        centre, scale = self.standard
        return np.column_stack([(self.features - centre) / scale, np.ones(len(self.target))])

    def in_own_units(self, weights: np.ndarray) -> np.ndarray:
        """The model that predicts the same from the features as they are in the table, with its intercept last.

        A constant feature gets 0. Its weight is borrowed from other sites, on a scale that this site does not have.
        """
        centre, scale = self.standard
        coefficients = np.where(self.constant, 0.0, weights[:-1] / scale)
        return np.append(coefficients, weights[-1] - coefficients @ centre)

    def hold_out(self, fraction: float, seed: int) -> tuple["Samples", "Samples"]:
        """The rows to train on, and a random `fraction` of them set aside: at least one of each."""
        rows = len(self.target)
        held = np.random.default_rng(seed).permutation(rows) < np.clip(round(fraction * rows), 1, rows - 1)
        return Samples(self.features[~held], self.target[~held]), Samples(self.features[held], self.target[held])

    def sheet(self, features: Sequence[str], target: str) -> Sheet:
        """The samples as a table that reads back."""
        return Sheet("samples", "Samples", [*features, target], [*self.features.T, self.target])


def feature_columns(tables: Sequence[Table], target: str, ignore: Sequence[str]) -> list[str]:
    """Every column but the target and those to ignore, in the first table's order. All tables must have the same."""
    found = []
    for table in tables:
        left_out = {table.heading(column) for column in [target, *ignore] if column in table}
        renamed = {fold(heading): column for column, heading in table.spec.columns.items()}
        unnamed = set(filter(_NO_HEADING.fullmatch, table.headings))
        found.append(
            [renamed.get(fold(name), name) for name in table.headings if not (name in left_out or name in unnamed)]
        )
        if any(
            name in unnamed and set(cells) != {""} for name, cells in zip(table.headings, table.columns, strict=True)
        ):
            table.notes.append(f"{table.place}: left out a column that has no heading.")

    for column in ignore:
        if not any(column in table for table in tables):
            hint = suggest(column, tables[0].headings)
            raise InputError(f"No site has the column {column!r} that 'ignore' lists.{hint}")
    for table, columns in zip(tables[1:], found[1:], strict=True):
        for lacking, having, names in ((table, tables[0], found[0]), (tables[0], table, columns)):
            if absent := [name for name in names if name not in lacking]:
                raise InputError(
                    f"{lacking.place} has no column {absent[0]!r}, which {having.place} has."
                    f"{suggest(absent[0], lacking.headings)} To do without it, list it under 'ignore'."
                    " If it is there under another heading, give that in the table's option 'columns'."
                )
    return found[0]


def read_samples(table: Table, features: Sequence[str], target: str, task: Task) -> Samples:
    """The table's rows. Yes and no, or true and false, count as 1 and 0."""
    if not features:
        raise InputError(f"{table.place} has no feature beside the target {target!r}.")
    first = next(filterfalse(_NO_HEADING.fullmatch, table.headings), target)
    if len(table.headings.find(first)) == 1:
        table.refuse_totals(first)
    for feature in features:
        if all(map(_is_word, table.cells(feature))):
            fix = "Write it as plain numbers, a category as columns of 0 and 1, or list it under 'ignore'."
            table.refuse(0, feature, f"{table.cells(feature)[0]!r:.60} is not a number, nor is any cell below. {fix}")
    *columns, outcome = table.numbers(*features, target, yes_no=True)
    if task == "logistic":
        table.require(target, (outcome == 0) | (outcome == 1), "must be 0 or 1 in a logistic task.")
    return Samples(np.column_stack(columns), outcome)


def _is_word(cell: Cell) -> bool:
    return isinstance(cell, str) and cell.lower() not in ("", *YES_NO) and not decimal_marks(cell)
