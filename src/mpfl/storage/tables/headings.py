"""Which of a table's headings means a column."""

import re
from collections.abc import Iterator, Mapping, Sequence

from mpfl.text import fold

_UNIT = re.compile(r"_?[(\[][^(\[]*[)\]]$")


class Headings:
    """A header row. Case, accents and word separators do not count, and a unit in brackets may follow a name."""

    def __init__(self, names: Sequence[str], renamed: Mapping[str, str]) -> None:
        self._names = names
        self._renamed = {fold(column): heading for column, heading in renamed.items()}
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

    def sought(self, column: str) -> str:
        """The heading under which a column should stand in this table."""
        return self._renamed.get(fold(column), column)

    def find(self, column: str) -> list[int]:
        """The positions of the headings that mean `column`."""
        name = fold(self.sought(column))
        return self._whole.get(name) or self._without_unit.get(name, [])
