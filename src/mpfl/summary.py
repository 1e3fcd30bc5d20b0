"""What a game says about its own result. The command, the saved tables and the report all draw on it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import numpy as np

from mpfl.errors import InputError
from mpfl.storage.tables.writing import write_columns


@dataclass(frozen=True)
class Sheet:
    """A table of names and numbers, held by column."""

    name: str
    """The CSV file's name, without its suffix."""
    title: str
    header: Sequence[str]
    columns: Sequence[Sequence[Any] | np.ndarray]
    brief: bool = False
    """Whether it is worth printing on a terminal."""
    mixed_units: bool = False
    """Whether a column's numbers differ in unit, so that they cannot share their decimal places."""

    def __post_init__(self) -> None:
        if len(self.header) != len(self.columns) or len(set(map(len, self.columns))) != 1:
            raise InputError(f"the table {self.name!r} needs one column for each heading, all of one length")

    def __len__(self) -> int:
        return len(self.columns[0])

    @property
    def file_name(self) -> str:
        """The CSV file's name."""
        return f"{self.name}.csv"

    def rows(self, most: int | None = None) -> Iterator[tuple[Any, ...]]:
        """The rows, or the first few, as Python values."""
        columns = [
            column[:most].tolist() if isinstance(column, np.ndarray) else islice(column, most)
            for column in self.columns
        ]
        return zip(*columns, strict=True)

    def write(self, folder: Path, *, private: bool = False) -> None:
        """Save it as a CSV file in the folder."""
        write_columns(folder / self.file_name, self.header, self.columns, private=private)


@dataclass(frozen=True)
class Chart:
    """A picture, as the numbers in it."""

    title: str
    kind: Literal["lines", "stack", "dots", "bars", "map"]
    """`bars` show the first series alone. A `map` has a row for each series, and shows its values as colours."""
    labels: Sequence[str]
    """One for each value of a series. If some are empty, only the others are marked on the axis."""
    series: dict[str, np.ndarray]
    quantity: str
    """What the values measure."""
    guides: dict[str, np.ndarray] = field(default_factory=dict)
    """Dashed lines to compare the series with."""
    along: str = ""
    """What the labels measure, if that is not plain."""

    def __post_init__(self) -> None:
        shapes = {np.shape(values) for values in (*self.series.values(), *self.guides.values())}
        if not (self.series and len(self.labels)) or shapes != {(len(self.labels),)}:
            raise InputError(f"the chart {self.title!r} needs series with one value for each label")


@dataclass(frozen=True)
class Summary:
    """A result in the game's own terms."""

    values: dict[str, Any] = field(default_factory=dict)
    """What `mpfl solve --json` prints as `summary`."""
    headlines: dict[str, Any] = field(default_factory=dict)
    """The few numbers to read first, by their captions."""
    sheets: list[Sheet] = field(default_factory=list)
    charts: list[Chart] = field(default_factory=list)

    @classmethod
    def joined(cls, parts: Sequence["Summary"]) -> "Summary":
        """One summary after the other."""
        return cls(
            {key: value for part in parts for key, value in part.values.items()},
            {caption: value for part in parts for caption, value in part.headlines.items()},
            [sheet for part in parts for sheet in part.sheets],
            [chart for part in parts for chart in part.charts],
        )
