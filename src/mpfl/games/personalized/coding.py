"""From the sites' tables to numbers, in one way at all sites: features, categories, the target and missing values."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import filterfalse
from typing import Literal

import numpy as np

from mpfl.errors import InputError
from mpfl.games.personalized.sites import Samples, Task
from mpfl.storage.tables.grids import Cell
from mpfl.storage.tables.spelling import decimal_marks, is_missing, read_number
from mpfl.storage.tables.table import YES_NO, Table, as_text
from mpfl.summary import Sheet
from mpfl.text import counted, fold, some, suggest

Label = bool | int | float | str
Missing = Literal["drop", "mean"]
MAX_LEVELS = 100
_NO_HEADING = re.compile(r"|__index_level_\d+__|Unnamed: \d+")  # the last two are how pandas saves its row labels


@dataclass(frozen=True)
class Coding:
    """A category becomes a column of 0 and 1 for each of its levels but the first."""

    features: list[str]
    levels: dict[str, list[str]]
    target: str
    task: Task
    positive: list[Label] | None
    """The target's values that count as 1."""

    @property
    def terms(self) -> list[str]:
        """A name for each column of a site's samples."""
        return [term for feature in self.features for term in self._terms_of(feature)]

    def _terms_of(self, feature: str) -> list[str]:
        return [f"{feature}={level}" for level in self.levels[feature][1:]] if feature in self.levels else [feature]

    def read(self, tables: Sequence[Table], missing: Missing | None) -> list[Samples]:
        """Each table's rows. Under `missing = "mean"`, a feature that is missing stays NaN."""
        columns = [self._columns(table) for table in tables]
        gaps = [{name: np.isnan(values) for name, values in own.items()} for own in columns]
        reports = [_report(table, own) for table, own in zip(tables, gaps, strict=True)]
        if any(reports) and not missing:
            raise InputError(
                f'Values are missing. {" ".join(filter(None, reports))} In the game file, set missing = "drop" to '
                'leave those rows out, or missing = "mean" to fill in the mean of the site\'s other rows.'
            )
        samples = []
        for table, own, gap, report in zip(tables, columns, gaps, reports, strict=True):
            kept = ~(gap[self.target] if missing == "mean" else np.any(list(gap.values()), axis=0))
            if not kept.any():
                raise InputError(f"{report} No row is left. List the columns that a site lacks under 'ignore'.")
            if report:
                filled = " Filled in the site's means." if missing == "mean" else ""
                dropped = "" if kept.all() else f" Left out {counted((~kept).sum(), 'row')}."
                table.notes.append(report + dropped + filled)
            features = np.column_stack([self._expanded(name, own[name]) for name in self.features])
            samples.append(Samples(features[kept], own[self.target][kept]))
        return samples

    def _expanded(self, feature: str, values: np.ndarray) -> np.ndarray:
        if feature not in self.levels:
            return values
        return np.where(np.isnan(values)[:, None], np.nan, values[:, None] == np.arange(1, len(self.levels[feature])))

    def _columns(self, table: Table) -> dict[str, np.ndarray]:
        """Each feature and the target, with a category as the position of its level, and NaN where one is missing."""
        if not self.terms:
            raise InputError(f"{table.place} has no feature beside the target {self.target!r}.")
        first = next(filterfalse(_NO_HEADING.fullmatch, table.headings), self.target)
        if len(table.headings.find(first)) == 1 and not table.spec.columns.get(first):
            table.refuse_totals(first)

        numeric = [name for name in self.features if name not in self.levels] + [self.target] * (not self.positive)
        for name in numeric:
            if _is_text(cells := table.cells(name)):
                row = next(row for row, cell in enumerate(cells) if _is_word(cell))
                fix = f"If it is a category, list its values in the game file: levels = {{ {name} = [...] }}."
                if name == self.target:
                    fix = "For a logistic task, list the values that count as 1 in the game file: positive = [...]."
                table.refuse(row, name, f"{cells[row]!r:.60} is not a number, nor is any cell below. {fix}")
        columns = dict(zip(numeric, table.numbers(*numeric, gaps=numeric, yes_no=True), strict=True))
        for name, levels in self.levels.items():
            columns[name] = _coded(table.cells(name), {_key(level): at for at, level in enumerate(levels)}, -1)
            table.require(name, columns[name] != -1, f"is not one of the levels {some(levels)}.")
        if self.positive:
            columns[self.target] = _coded(table.cells(self.target), dict.fromkeys(map(_key, self.positive), 1), 0)
        elif self.task == "logistic":
            outcome = columns[self.target]
            rule = "must be 0 or 1 in a logistic task. Or list the values that count as 1: positive = [...]."
            table.require(self.target, np.isin(outcome, (0, 1)) | np.isnan(outcome), rule)
        return columns

    def review(self, place: str, tables: Sequence[Table], stated: Mapping[str, object]) -> list[str]:
        """Notes on how words were coded, from every site's table. A `positive` that no site has is refused."""
        notes = [
            f"Took {name!r} as a category with the levels {some(levels)}. Weights compare with the first."
            for name, levels in self.levels.items()
            if fold(name) not in map(fold, stated)
        ]
        if self.positive:
            seen = _distinct([cell for table in tables for cell in table.cells(self.target)])
            absent = [str(value) for value in self.positive if _key(value) not in seen]
            if len(absent) == len(self.positive):
                has = some(list(seen.values()))
                raise InputError(f"{place}: no site's {self.target!r} is {some(absent)}. Its values are {has}.")
            zeros = [text for key, text in seen.items() if key not in map(_key, self.positive)]
            notes.append(f"Took these values of {self.target!r} as 0: {some(zeros) or 'none'}.")
        return notes

    def sheet(self, samples: Samples) -> Sheet:
        """A site's samples as a table that reads back."""
        ends = np.cumsum([len(self._terms_of(feature)) for feature in self.features])
        columns = []
        for feature, block in zip(self.features, np.split(samples.features, ends[:-1], axis=1), strict=True):
            values = block[:, 0] if feature not in self.levels else self._levels_in(feature, block)
            columns.append(np.where(np.isnan(block).any(axis=1), np.array(None), values))
        # Which of the values that count alike a row had makes no difference to the game.
        outcome = np.where(samples.target, str(self.positive[0]), "(other)") if self.positive else samples.target
        return Sheet("samples", "Samples", [*self.features, self.target], [*columns, outcome])

    def _levels_in(self, feature: str, block: np.ndarray) -> np.ndarray:
        levels = np.array(self.levels[feature], dtype=object)
        return levels[(np.nan_to_num(block) @ np.arange(1, len(levels))).astype(int)]


def feature_columns(tables: Sequence[Table], target: str, ignore: Sequence[str]) -> list[str]:
    """Every column but the target and those to ignore, in the first table's order. All tables must have the same."""
    found = []
    for table in tables:
        left_out = {at for column in [target, *ignore] if column in table for at in table.positions(column)}
        renamed = {at: column for column in table.spec.columns for at in table.positions(column)}
        unnamed = {at for at, name in enumerate(table.headings) if _NO_HEADING.fullmatch(name)}
        names = [renamed.get(at, name) for at, name in enumerate(table.headings) if at not in left_out | unnamed]
        constants = [column for column in table.spec.columns if not table.positions(column)]
        found.append(list(dict.fromkeys(names + [name for name in constants if name not in (target, *ignore)])))
        if any(set(table.columns[at]) != {""} for at in unnamed):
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


def find_levels(
    place: str, tables: Sequence[Table], features: Sequence[str], stated: Mapping[str, Sequence[Label]]
) -> dict[str, list[str]]:
    """The levels of each category: as stated, or else, for a column that has text alone, in alphabetical order."""
    listed = {fold(name): levels for name, levels in stated.items()}
    for name, values in stated.items():
        if fold(name) not in map(fold, features):
            raise InputError(f"{place}: 'levels' lists {name!r}, which is no feature.{suggest(name, features)}")
        if len(set(map(_key, values))) < len(values):
            raise InputError(f"{place}: 'levels' lists a value of {name!r} twice.")
    found = {}
    for name in features:
        if fold(name) in listed:
            found[name] = [as_text(level) for level in listed[fold(name)]]
        elif _is_text(cells := [cell for table in tables for cell in table.cells(name)]):
            found[name] = sorted(_distinct(cells).values(), key=str.casefold)
            if len(found[name]) > min(MAX_LEVELS, max(2, len(cells) // 2)):
                raise InputError(
                    f"{place}: the column {name!r} has {len(found[name]):,} different texts in {len(cells):,} rows, "
                    f"such as {some(found[name], 3)}. If it names rows, list it under 'ignore'. If it holds numbers, "
                    "write them plainly. If it is a category, list its values under 'levels'."
                )
    return found


def _report(table: Table, gaps: dict[str, np.ndarray]) -> str:
    counts = [f"{np.count_nonzero(gap):,} of {table.heading(name)!r}" for name, gap in gaps.items() if gap.any()]
    rows = np.flatnonzero(np.any(list(gaps.values()), axis=0))
    if not len(rows):
        return ""
    where = f"in {len(rows):,} of {counted(len(table), 'row')}, first in row {table.rows[rows[0]]}"
    return f"{table.place} lacks {some(counts, 20)}, {where}."


def _key(value: Cell) -> Cell:
    """The form in which labels are compared: 2, `2.0` and `2,0` are one, and so are `Yes` and true."""
    if not isinstance(value, str):
        return float(value)
    text = unicodedata.normalize("NFKC", as_text(value)).casefold().rstrip(".,;\0")
    return read_number(text, marks[0]) if (marks := decimal_marks(text)) else YES_NO.get(text, text)


def _coded(cells: Sequence[Cell], codes: Mapping[Cell, int], other: int) -> np.ndarray:
    known = {cell: codes.get(_key(cell), np.nan if is_missing(cell) else other) for cell in set(cells)}
    return np.array([known[cell] for cell in cells], dtype=float)


def _distinct(cells: Sequence[Cell]) -> dict[Cell, str]:
    """The labels that occur, each in its first spelling."""
    return {_key(cell): as_text(cell) for cell in reversed(dict.fromkeys(cells)) if not is_missing(cell)}


def _is_word(cell: Cell) -> bool:
    return isinstance(_key(cell), str) and not is_missing(cell)


def _is_text(cells: Sequence[Cell]) -> bool:
    """Whether there are words and no number. A column with both is a column of numbers with a fault in it."""
    return not any(decimal_marks(cell) and not is_missing(cell) for cell in cells) and any(map(_is_word, cells))
