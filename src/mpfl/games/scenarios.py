"""Scenarios: one game, solved under several values of its settings."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from mpfl.errors import InputError
from mpfl.games.catalog import Spec, load
from mpfl.rounds.result import Status
from mpfl.summary import Chart, Sheet, Summary
from mpfl.text import printable

MAX_SCENARIOS = 1_000


@dataclass(frozen=True)
class Scenario:
    """The outcome under one value of each varied key."""

    settings: dict[str, Any]
    status: Status
    message: str
    rounds: int
    summary: Summary
    """Without its tables."""

    @property
    def converged(self) -> bool:
        """Whether the summary is that of an equilibrium."""
        return self.status is Status.CONVERGED

    @property
    def name(self) -> str:
        """Such as `elasticity = 0.3, carbon_tax = 20`."""
        return _named(self.settings)

    def figures(self) -> dict[str, Any]:
        """The summary's single numbers, and each owner's or site's where it has one for each."""
        flat: dict[str, Any] = {}
        for key, value in self.summary.values.items():
            flat |= {f"{key}.{name}": each for name, each in value.items()} if isinstance(value, dict) else {key: value}
        return {key: value for key, value in flat.items() if isinstance(value, Real)}


class Scenarios:
    """Every combination of some values of a game's keys. All are read, and refused if faulty, before any is solved.

    Args:
        spec: As for `load`.
        vary: The values of each key.
        settings: Keys that are replaced in all scenarios.
    """

    def __init__(self, spec: Spec, vary: Mapping[str, Sequence[Any]], /, **settings: Any) -> None:
        count = math.prod(map(len, vary.values()))
        if not vary or not 0 < count <= MAX_SCENARIOS:
            raise InputError(f"Vary at least one key, in 1 to {MAX_SCENARIOS:,} combinations of values.")
        if both := sorted(vary.keys() & settings.keys()):
            raise InputError(f"The key {both[0]!r} is both set and varied.")
        self._spec, self._settings = spec, settings
        self.cases = [dict(zip(vary, values, strict=True)) for values in itertools.product(*vary.values())]
        self.notes: list[str] = []
        self.inputs: list[Path] = []
        for case in reversed(self.cases):  # each is read again later, so that only one is ever in memory
            try:
                loaded = load(spec, **settings, **case)
            except InputError as error:
                raise InputError(f"With {_named(case)}: {error}") from error
            self.description = loaded.description
            self.notes = list(dict.fromkeys(loaded.notes + self.notes))
            self.inputs = list(dict.fromkeys(loaded.inputs + self.inputs))

    def solve(self, **options: Any) -> Iterator[Scenario]:
        """Each scenario in turn, with options as for `mpfl.solve`. One that fails is marked as such."""
        for case in self.cases:
            loaded = load(self._spec, **self._settings, **case)
            result = loaded.solve(throw=False, **options)
            with np.errstate(all="ignore"):  # a diverged run's numbers overflow
                summary = replace(loaded.summarize(result), sheets=[])
            yield Scenario(case, result.status, result.message, result.rounds, summary)
            if result.status is Status.INTERRUPTED:
                return


def compared(scenarios: Sequence[Scenario]) -> Summary:
    """A table of the headline figures, one of all single numbers, and charts of the scenarios that converged."""
    names = [scenario.name for scenario in scenarios]
    captions = _keys([scenario.summary.headlines for scenario in scenarios])
    verdicts = [[str(each.status), each.rounds, *map(each.summary.headlines.get, captions)] for each in scenarios]
    labels = [", ".join(map(_spelled, scenario.settings.values())) for scenario in scenarios]
    header = [", ".join(scenarios[0].settings), *labels]
    overview = Sheet("overview", "Headlines", header, [["Status", "Rounds", *captions], *verdicts], True, True)

    rows = list(map(_row, scenarios))
    keys = _keys(rows)
    table = Sheet("scenarios", "Every figure", keys, [[row.get(key) for row in rows] for key in keys])

    solved = {name: each for name, each in zip(names, scenarios, strict=True) if each.converged}
    charts = _overlays(solved)
    for caption in captions:
        values = [each.summary.headlines.get(caption, np.nan) for each in solved.values()]
        if all(isinstance(value, Real) for value in values) and len({*values} - {np.nan}) > 1:
            charts.append(Chart(caption, "bars", list(solved), {caption: np.array(values, dtype=float)}, caption))
    return Summary(sheets=[overview, table], charts=charts)


def _row(scenario: Scenario) -> dict[str, Any]:
    settings = {key: _spelled(value) for key, value in scenario.settings.items()}
    outcomes = {"converged": scenario.converged, "rounds": scenario.rounds} | scenario.figures()
    return settings | {f"{key} (outcome)" if key in settings else key: value for key, value in outcomes.items()}


def _overlays(scenarios: dict[str, Scenario]) -> list[Chart]:
    """Each of the game's line charts that all scenarios have over the same labels, with its first line from each."""
    own = [
        {chart.title: chart for chart in each.summary.charts if chart.kind == "lines"} for each in scenarios.values()
    ]
    charts = []
    for title, first in own[0].items() if own else ():
        line = next(iter(first.series))
        if all(title in each and each[title].labels == first.labels and line in each[title].series for each in own):
            series = {name: each[title].series[line] for name, each in zip(scenarios, own, strict=True)}
            charts.append(replace(first, title=f"{title}: {line}", series=series, guides={}))
    return charts


def _keys(rows: Sequence[Mapping[str, Any]]) -> list[str]:
    return list(dict.fromkeys(key for row in rows for key in row))


def _spelled(value: Any) -> str:
    return "none" if value is None else printable(str(value))


def _named(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{key} = {_spelled(value)}" for key, value in settings.items())
