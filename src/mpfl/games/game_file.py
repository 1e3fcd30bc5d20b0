"""Game files: TOML settings that name a family of games and its tables."""

import json
import re
import reprlib
import tomllib
from abc import abstractmethod
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self, TypeVar, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from mpfl.errors import InputError
from mpfl.files import atomic_write
from mpfl.games.source import Share, Source
from mpfl.storage.inputs import read_text
from mpfl.storage.tables.spec import TableSpec
from mpfl.summary import Sheet
from mpfl.text import some, suggest

FORMAT_VERSION = 1
MAX_BYTES = 16 << 20
# The parser's time and memory grow with the square of the number of parts in a dotted key.
_DEEP_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){32}""")

T = TypeVar("T")


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("give a number, or leave the key out")
    return value


def _distinct(names: list[str]) -> list[str]:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"{repeated[0]!r} is listed twice")
    return names


Number = Annotated[float, BeforeValidator(_not_a_flag), Field(allow_inf_nan=False)]
Positive = Annotated[Number, Field(gt=0)]
NotNegative = Annotated[Number, Field(ge=0)]
Names = Annotated[list[str], AfterValidator(_distinct), Field(min_length=1)]


@dataclass(frozen=True)
class Part:
    """Keys of a game file, and the tables that they name."""

    keys: dict[str, Any]
    sheets: list[Sheet]
    texts: dict[str, str] = field(default_factory=dict)
    """Other files, by name."""

    @classmethod
    def naming(cls, sheets: list[Sheet]) -> Self:
        """With a key for each table, under the table's name."""
        return cls({sheet.name: sheet.file_name for sheet in sheets}, sheets)


class GameFile(BaseModel, Source):
    """The keys of one family. A party to a federation has the same file, less the tables that are not its own."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    family: ClassVar[str]
    _place: str = ""

    reveal: bool = False
    """In a federation: give the coordinator every strategy."""
    keys: dict[str, str] | None = None
    """In a federation: the fingerprint of each player's key."""

    @classmethod
    def from_keys(cls, keys: Mapping[str, Any], path: Path | None = None) -> Self:
        """Check the keys, with paths taken from the folder of `path`. Every fault is reported at once."""
        place = str(path or cls.family)
        try:
            file = cls.model_validate(keys, context={"folder": path.parent if path else Path()})
        except ValidationError as error:
            faults = sorted(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
            raise InputError(f"{place}: " + " ".join(map(cls._explain, faults[:5]))) from None
        file._place = place
        return file

    @classmethod
    def _explain(cls, fault: Any) -> str:
        *parents, last = map(str, fault["loc"])
        key = ".".join([*parents, last])
        if fault["type"] == "missing":
            return f"The key {key!r} is missing."
        if fault["type"] == "extra_forbidden":
            model = _model_in(cls.model_fields[parents[0]].annotation) if parents else cls
            known = [name for name in model.model_fields if name != "data"]
            return f"There is no key {key!r}." + (suggest(last, known) or f" The keys are {some(known, 20)}.")
        if parents and last in cls.model_fields and not isinstance(fault["input"], str | dict):
            return f"{last!r} stands below [{parents[0]}], so it counts as a part of it. Move it above."
        problem = fault["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        return f"{key} = {reprlib.repr(fault['input'])}: {problem}."

    def needed(self, key: str, value: T | None) -> T:
        """A value that the coordinator's copy of the file may lack, but that is needed now."""
        if value is None:
            raise InputError(f"{self._place}: The key {key!r} is missing.")
        return value

    def match_roster(self, place: str, present: list[str], roster: list[str] | None, wanted: list[str]) -> None:
        """Refuse data for a player who is not on the roster, and the lack of data for one who is `wanted`."""
        if roster and (strangers := sorted(set(present) - set(roster))):
            raise InputError(f"{self._place}: the roster does not list {some(strangers)}, whom {place} has.")
        if absent := sorted(set(wanted) - set(present)):
            raise InputError(f"{self._place}: {place} has nothing for {some(absent)}.{suggest(absent[0], present)}")

    def inputs(self) -> list[Path]:
        values = [value for _, value in self]
        values += [table for value in values if isinstance(value, dict) for table in value.values()]
        return [value.path for value in values if isinstance(value, TableSpec)]

    @abstractmethod
    def public_keys(self) -> dict[str, Any]:
        """The settings that stand in every party's file, other than tables and the roster."""

    def terms(self) -> dict[str, Any]:
        return {"game": self.family, **self.public_keys(), **self._consent()}

    def _consent(self) -> dict[str, Any]:
        return {name: value for name in ("reveal", "keys") if (value := getattr(self, name))}

    @abstractmethod
    def parts(self) -> tuple[Part, dict[str, Part]]:
        """What is public beyond `public_keys`, and what is each player's own."""

    def shares(self) -> tuple[Share, dict[str, Share]]:
        public, own = self.parts()
        keys = {"version": FORMAT_VERSION, "game": self.family, **self.public_keys(), **self._consent(), **public.keys}
        public = Part(keys, public.sheets, public.texts)
        players: dict[str, Share] = {name: partial(_write, public, part) for name, part in own.items()}
        return partial(_write, public, Part({}, [])), players


def _model_in(annotation: Any) -> type[BaseModel]:
    """The `Model` of `Model`, `Model | None` or `dict[str, Model]`."""
    return next(each for each in get_args(annotation) or [annotation] if issubclass(each, BaseModel))


def read_keys(path: Path) -> dict[str, Any]:
    """The keys of a game file whose version can be read."""
    text = read_text(path, max_bytes=MAX_BYTES)
    too_deep = InputError(f"{path} nests its values too deeply.")
    if _DEEP_KEY.search(text):
        raise too_deep
    try:
        keys = tomllib.loads(text)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        number = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(number[1]) - 1][:80] if number else ""
        hint = " Write a path with / or in single quotes." if "\\" in line else ""
        raise InputError(f"{path} is not valid TOML: {error}{line and f', in {line!r}'}.{hint}") from None
    if str(version := keys.pop("version", FORMAT_VERSION)) != str(FORMAT_VERSION):
        raise InputError(f"{path} has version {version!r}, and this mpfl reads version {FORMAT_VERSION}.")
    return keys


def _write(public: Part, own: Part, folder: Path) -> Path:
    # Tables are written afresh, never copied: a workbook may hold other players' sheets.
    for sheet in public.sheets:
        sheet.write(folder)
    for sheet in own.sheets:
        sheet.write(folder, private=True)
    lines = [f"{key} = {_toml(value)}\n" for key, value in (public.keys | own.keys).items() if value is not None]
    for name, text in (public.texts | {"game.toml": "".join(lines)}).items():
        with atomic_write(folder / name) as file:
            file.write(text.encode())
    return folder / "game.toml"


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{_toml(key)} = {_toml(item)}" for key, item in value.items()) + " }"
    return json.dumps(value, ensure_ascii=False)
