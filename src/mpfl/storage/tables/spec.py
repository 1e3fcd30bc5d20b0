"""How a game file names a table."""

import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, Self
from zoneinfo import ZoneInfo

from pydantic import BaseModel, ConfigDict, ValidationInfo, field_validator, model_validator


class TableSpec(BaseModel):
    """A path, a path with options, or from Python a DataFrame or a dict of columns."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    path: Path
    sheet: str | None = None
    encoding: str = "utf-8"
    decimal: Literal[".", ","] | None = None
    columns: dict[str, str | list[str] | float] = {}
    """For a column that the table does not have under its name: its heading, headings to add up, or a constant."""
    skip_rows: frozenset[int] = frozenset()
    stamps: Literal["start", "end"] | None = None
    """Whether a time names the start or the end of its step."""
    time_zone: ZoneInfo | None = None
    skip_incomplete_days: bool = False
    data: Any = None
    """Columns held in memory. `path` then only names the table in messages."""

    def advice(self, option: str) -> str:
        """How to give this table an option, for a message."""
        return f'name the table in the game file as {{ path = "{self.path.name}", {option} }}'

    def advice_to_skip(self, row: int) -> str:
        """How to be rid of a row, for a message."""
        return f"Delete it, or {self.advice(f'skip_rows = {sorted(self.skip_rows | {row})}')}."

    @model_validator(mode="wrap")
    @classmethod
    def _from_short_forms(cls, value: Any, validate: Callable[[Any], Self], info: ValidationInfo) -> Self:
        if isinstance(value, str | os.PathLike):
            return validate({"path": value})
        if hasattr(value, "keys") and len(value) and all(map(_is_column, (value[key] for key in value))):
            return cls.model_construct(path=Path(f"<{info.field_name}>"), data=value)
        if not (isinstance(value, cls) or (isinstance(value, Mapping) and "data" not in value)):
            raise ValueError('give a path in quotes, or { path = "...", ... }')
        return validate(value)

    @field_validator("path")
    @classmethod
    def _beside_the_game_file(cls, path: Path, info: ValidationInfo) -> Path:
        return (info.context or {}).get("folder", Path()) / path

    @field_validator("columns", mode="before")
    @classmethod
    def _known_kinds(cls, columns: Any) -> Any:
        for column, source in columns.items() if isinstance(columns, Mapping) else ():
            headings = source if isinstance(source, list) else [source]
            constant = isinstance(source, int | float) and not isinstance(source, bool) and math.isfinite(source)
            if not (constant or (headings and all(isinstance(heading, str) for heading in headings))):
                raise ValueError(f"give {column!r} a heading in quotes, a list of headings to add up, or a number")
        return columns

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, encoding: str) -> str:
        try:
            "a".encode(encoding)
        except LookupError:
            raise ValueError(f"{encoding!r} is not a text encoding") from None
        return encoding


def _is_column(value: Any) -> bool:
    return hasattr(value, "__len__") and not isinstance(value, str | Mapping)
