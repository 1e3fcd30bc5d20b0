"""Which of a table's headings means a column."""

import re
from collections.abc import Iterator, Mapping, Sequence

from mpfl.text import fold

_UNIT = re.compile(r"_?[(\[][^(\[]*[)\]]$")


class Headings:
    """A header row. Case, accents and word separators do not count, and a unit in brackets may follow a name."""

    def __init__(self, names: Sequence[str], sources: Mapping[str, str | list[str] | float]) -> None:
        self._names = names
        self._sources = {fold(column): source for column, source in sources.items()}
        self._whole: dict[str, list[int]] = {}
        self._without_unit: dict[str, list[int]] = {}
        for position, name in enumerate(map(fold, self._names)):
            self._whole.setdefault(name, []).append(position)
            self._without_unit.setdefault(_UNIT.sub("", name), []).append(position)

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, position: int) -> str:
        return self._names[position]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def constant(self, column: str) -> float | None:
        """The number that the game file gives in place of a column."""
        source = self._sources.get(fold(column))
        return source if isinstance(source, float) else None

    def sought(self, column: str) -> list[str]:
        """The headings under which a column should stand in this table: several for a sum, none for a constant."""
        source = self._sources.get(fold(column), column)
        return source if isinstance(source, list) else [source] if isinstance(source, str) else []

    def absent(self, column: str) -> list[str]:
        """Those of the headings sought for a column that are not there."""
        return [heading for heading in self.sought(column) if not self.find(heading)]

    def find(self, heading: str) -> list[int]:
        """The positions of the headings that read like this one."""
        name = fold(heading)
        return self._whole.get(name) or self._without_unit.get(name, [])
