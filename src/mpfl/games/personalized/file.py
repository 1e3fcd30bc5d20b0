"""The keys of a `personalized` game file."""

from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, field_validator

from mpfl.errors import InputError
from mpfl.game.game import Game
from mpfl.game.learner import Privacy
from mpfl.game.observation import Mean
from mpfl.game.player import Player
from mpfl.game.roster import Roster
from mpfl.game.weights import shared_weights
from mpfl.games.game_file import GameFile, Names, NotNegative, Number, Part
from mpfl.games.personalized.coding import Coding, Label, Missing, feature_columns, find_levels
from mpfl.games.personalized.game import private_site, site
from mpfl.games.personalized.outcome import Study
from mpfl.games.personalized.sites import RangedSamples, Samples, Task
from mpfl.games.source import LoadedGame
from mpfl.storage.tables.reading import read_table
from mpfl.storage.tables.spec import TableSpec
from mpfl.storage.tables.table import Table
from mpfl.summary import Sheet
from mpfl.text import counted, fold, some


class Budget(BaseModel):
    """Each site's, as in `mpfl.Privacy`."""

    model_config = ConfigDict(extra="forbid", frozen=True)
    epsilon: Annotated[Number, Field(gt=0, le=1000)]
    delta: Annotated[Number, Field(ge=1e-12, le=0.5)]


class PersonalizedFile(GameFile):
    """A site's rows, and the scale of its features, are its own. The names of the columns are public."""

    family = "personalized"

    task: Task
    target: str
    coupling: NotNegative
    ridge: NotNegative = 0.0
    features: Names | None = None
    ignore: list[str] = []  # noqa: RUF012 (Pydantic copies defaults)
    levels: dict[str, Annotated[list[Label], Field(min_length=1)]] = {}  # noqa: RUF012
    """The values of each column of categories. Without a roster, those of text are found in the tables."""
    positive: Annotated[list[Label], Field(min_length=1)] | None = None
    missing: Missing | None = None
    holdout: Annotated[Number, Field(ge=0, lt=1)] = 0.0
    holdout_seed: Annotated[int, Field(ge=0)] = 0
    privacy: Budget | None = None
    ranges: dict[str, tuple[Number, Number]] = {}  # noqa: RUF012
    """With privacy: the public lower and upper end of each column of numbers."""
    sites: dict[str, TableSpec] = {}  # noqa: RUF012
    roster: Names | None = None
    """Every site's name, where `sites` has only one party's table."""

    @field_validator("privacy", mode="before")
    @classmethod
    def _take_the_object(cls, given: Any) -> Any:
        plain = isinstance(given, Privacy) and given == Privacy(given.epsilon, given.delta)
        return {"epsilon": given.epsilon, "delta": given.delta} if plain else given

    @field_validator("sites")
    @classmethod
    def _name_tables_in_memory(cls, sites: dict[str, TableSpec]) -> dict[str, TableSpec]:
        return {
            name: spec if spec.data is None else spec.model_copy(update={"path": Path(f"<{name}>")})
            for name, spec in sites.items()
        }

    def build(self) -> LoadedGame:
        study, notes = self._study(self._names())
        game = Game([self._site(name, study) for name in study.training], Mean())
        sizes = f"{counted(len(study.training), 'site')}, {counted(len(study.features), 'feature')}"
        description = f"Personalised {self.task} regression of {self.target}: {sizes}"
        return LoadedGame(game, description, lambda result: study.summarize(result.x), notes, self.inputs())

    def build_roster(self) -> Roster:
        weights = np.zeros(len(self._coding().terms) + 1)
        return Roster(dict.fromkeys(self._names(), shared_weights(weights) if self.privacy else weights), Mean())

    def build_player(self, name: str) -> tuple[Player, list[str]]:
        study, notes = self._study([name])
        return self._site(name, study), notes

    def public_keys(self) -> dict[str, Any]:
        coding = self._coding()
        keys = self.model_dump(include={"task", "target", "coupling", "ridge", "positive"}, exclude_none=True)
        keys |= self.model_dump(mode="json", include={"privacy", "ranges"}) if self.privacy else {}
        return keys | {"features": coding.features} | ({"levels": coding.levels} if coding.levels else {})

    def own_sheets(self, name: str, strategy: Any) -> list[Sheet]:
        return self._study([name])[0].summarize([strategy]).sheets

    def parts(self) -> tuple[Part, dict[str, Part]]:
        coding, samples, _ = self._read(self._names())
        private = self.model_dump(include={"holdout", "holdout_seed", "missing"}, exclude_defaults=True)
        own = {
            name: Part({**private, "sites": {name: "samples.csv"}}, [coding.sheet(rows)])
            for name, rows in samples.items()
        }
        return Part({"roster": list(samples)}, []), own

    def _names(self) -> list[str]:
        names = self.roster or list(self.sites)
        if len(names) < 2:
            raise InputError(f'{self._place}: list two or more tables under [sites], each as name = "file.csv".')
        return names

    def _coding(self, tables: list[Table] | None = None) -> Coding:
        """What all sites share: as the file lists it, or else as found in every site's table."""
        if self.features and self.ignore:
            raise InputError(f"{self._place}: give 'features' or 'ignore', not both.")
        if self.features and fold(self.target) in map(fold, self.features):
            raise InputError(f"{self._place}: the target {self.target!r} is also listed under 'features'.")
        if self.positive and self.task != "logistic":
            raise InputError(f"{self._place}: 'positive' is for task = \"logistic\".")
        if self.roster:
            features, tables = self.needed("features", self.features), []
        else:
            tables = tables or self._tables(self._names())
            features = self.features or feature_columns(tables, self.target, self.ignore)
        # Levels that were found in the tables would show which values occur.
        levels = find_levels(self._place, [] if self.privacy else tables, features, self.levels)
        return Coding(features, levels, self.target, self.task, self.positive)

    def _tables(self, names: list[str]) -> list[Table]:
        self.match_roster("[sites]", list(self.sites), self.roster, wanted=names)
        return [read_table(self.sites[name], self.target, *(self.features or [])) for name in names]

    def _read(self, names: list[str]) -> tuple[Coding, dict[str, Samples], list[str]]:
        tables, whole = self._tables(names), names == self._names()
        coding = self._coding(tables if whole else None)
        samples = coding.read(tables, self.missing)
        for table, rows in zip(tables, samples, strict=True):
            if self.holdout and len(rows.target) < 2:
                raise InputError(f"{table.place} has one row, so none can be held out.")
        notes = [note for table in tables for note in table.notes]
        if whole:
            notes += coding.review(self._place, tables, self.levels)
        return coding, dict(zip(names, samples, strict=True)), notes

    def _study(self, names: list[str]) -> tuple[Study, list[str]]:
        coding, samples, notes = self._read(names)
        features, training, held_out = coding.terms, {}, {}
        ranges = self._ranges(coding)

        def completed(rows: Samples, known: Samples) -> Samples:
            return rows.filled(known) if ranges is None else RangedSamples.of(rows, ranges, self.task)

        for name, rows in samples.items():
            if self.holdout:
                rows, aside = rows.hold_out(self.holdout, self.holdout_seed)
                held_out[name] = completed(aside, rows)
            training[name] = completed(rows, rows)
        for name, rows in training.items():
            if constant := [feature for feature, same in zip(features, rows.constant, strict=True) if same]:
                notes.append(f"Site {name!r} has one value only for {some(constant)}: the saved coefficient is 0.")
            if self.task == "logistic" and not self.ridge and np.ptp(rows.target) == 0:
                notes.append(f"Site {name!r} has one outcome only, so alone it has no best model. Set ridge above 0.")
        return Study(self.task, self.ridge, features, training, held_out), notes

    def _ranges(self, coding: Coding) -> np.ndarray | None:
        """Of each term, and of the target, if the sites train in private."""
        if self.privacy is None:
            if self.ranges:
                raise InputError(f"{self._place}: 'ranges' is for training with 'privacy'.")
            return None
        given = {fold(name): ends for name, ends in self.ranges.items()}
        needed = [name for name in coding.features if name not in coding.levels] + [self.target] * (
            self.task == "linear"
        )
        if absent := [name for name in needed if fold(name) not in given]:
            raise InputError(
                f"{self._place}: with 'privacy', a site may not scale a column by its own values. Give {some(absent)} "
                f"a range that is known without the data: ranges = {{ {absent[0]} = [lowest, highest] }}. "
                "List a category's values under 'levels'."
            )
        for name, (lower, upper) in self.ranges.items():
            if fold(name) not in map(fold, needed) or not lower < upper:
                fault = "has a lower end that is not below its upper" if lower >= upper else "needs none"
                raise InputError(f"{self._place}: 'ranges' lists {name!r}, which {fault}.")
        columns = [*coding.terms, self.target]
        return np.array([given[fold(name)] if name in needed else (0, 1) for name in columns], float)

    def _site(self, name: str, study: Study) -> Player:
        if self.privacy is not None and isinstance(samples := study.training[name], RangedSamples):
            privacy = Privacy(self.privacy.epsilon, self.privacy.delta)
            return private_site(name, samples, self.ridge, self.coupling, privacy)
        return site(name, study.training[name], self.task, self.ridge, self.coupling)
