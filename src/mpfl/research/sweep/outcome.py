"""What a sweep returns: its runs as tables, and each method at its best step size."""

import math
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from mpfl.errors import InputError
from mpfl.game.game import Game
from mpfl.research import theory
from mpfl.research.operator import beyond_the_paper
from mpfl.research.sweep.curve import Curve
from mpfl.research.sweep.grid import Setting
from mpfl.research.sweep.trial import COSTS, FLOOR, READINGS, Outcome
from mpfl.research.theory.coverage import NotCovered
from mpfl.rounds.method import Method
from mpfl.rounds.result import Status
from mpfl.server.training import is_maximised
from mpfl.storage.folder import Destination
from mpfl.storage.tables.writing import write_csv

OUTPUT = "comparison"
"""What a saved sweep is called in a folder that other output shares."""
_SETTING_TYPES = {"local_steps": "Int64", "step_size": "float64"}


@dataclass(frozen=True, eq=False)
class Series:
    """A setting's runs, by seed."""

    setting: Setting
    runs: dict[int, Outcome]
    metric: str | None = None
    """What the runs are compared by, if not their error."""

    @cached_property
    def curve(self) -> Curve:
        setting, histories = self.setting, [run.history for run in self.runs.values()]
        return Curve.of(setting.name, histories, setting.local_steps, setting.step_size)

    @property
    def rank(self) -> tuple[float, float]:
        """The paper's measure, the mean final error. Of those that end at the floor, the first to get there wins."""
        error = float(self.finals.mean())
        return (error, 0.0) if error > FLOOR else (FLOOR, self.curve.cost_to(FLOOR))

    @property
    def finals(self) -> np.ndarray:
        """Each run's last error, or its last metric, which is NaN if it failed."""
        if self.metric is None:
            return np.array(list(map(_final_error, self.runs.values())))
        runs = self.runs.values()
        return np.array([math.nan if run.status == Status.FAILED else self._readings(run)[-1] for run in runs])

    def _readings(self, run: Outcome) -> np.ndarray:
        if self.metric not in run.history and len(run.history["round"]) > 1:
            raise InputError(f"the runs have no {self.metric!r}: their history has {', '.join(run.history)}")
        return run.history.get(str(self.metric), np.full(1, np.nan))

    @property
    def keys(self) -> dict[str, Any]:
        return {
            "method": self.setting.name,
            "local_steps": self.setting.local_steps,
            "step_size": self.setting.step_size,
        }


class Sweep:
    """The runs of `sweep`. Its tables are pandas DataFrames, and an error is ‖x − x*‖²/‖x₀ − x*‖².

    Attributes:
        resumed: How many of the runs were read from the checkpoint.
        metric: What the runs are compared by: `error`, or for learners a column of the history.
    """

    def __init__(self, series: Sequence[Series], resumed: int = 0, maximize: bool | None = None) -> None:
        self._series, self.resumed = series, resumed
        rivals: dict[tuple[str, int | None], list[Series]] = {}
        for each in series:
            rivals.setdefault((each.setting.name, each.setting.local_steps), []).append(each)
        self.metric = series[0].metric or "error"

        def rank(each: Series) -> Any:
            if each.metric is None:
                return each.rank
            return np.nan_to_num(each.finals.mean() * (-1 if is_maximised(self.metric, maximize) else 1), nan=math.inf)

        self._best = [min(group, key=rank) for group in rivals.values()]

    @property
    def table(self) -> pd.DataFrame:
        """A row per run, with its final costs and error. `best` marks the chosen step sizes."""
        best = set(self._best)
        return _frame(
            each.keys
            | {"seed": seed, "status": run.status, "rounds": run.history["round"][-1]}
            | {cost: run.history[cost][-1] for cost in COSTS[1:]}
            | {self.metric: final}
            | ({} if each.metric else {"residual": run.history["residual"][-1]})
            | {"best": each in best}
            for each in self._series
            for (seed, run), final in zip(each.runs.items(), each.finals, strict=True)
        )

    @property
    def best(self) -> pd.DataFrame:
        """A row per method and τ: the step size with the lowest mean final error, and the means over its seeds."""
        return _frame(map(_summary, self._best))

    @property
    def history(self) -> pd.DataFrame:
        """A row per run and recorded round."""
        return _stack(
            [each.keys | {"seed": seed} | run.history for each in self._series for seed, run in each.runs.items()]
        )

    @property
    def curves(self) -> list[Curve]:
        """The curve of each row of `best`."""
        return [each.curve for each in self._best]

    def curve(self, name: str, local_steps: int | None = None) -> Curve:
        """A method's curve at its best step size. `local_steps` is needed if it was run with several."""
        return self._find(name, local_steps).curve

    def method(self, name: str, local_steps: int | None = None) -> Method:
        """A method with its best step size, ready for `solve`."""
        return self._find(name, local_steps).setting.method

    def guarantees(self, game: Game, constants: theory.Constants | None = None) -> dict[Curve, theory.Guarantee]:
        """The guarantee of each of `curves` that the theorem covers, for the `bounds` of a plot."""
        if isinstance(game, Game) and beyond_the_paper(game):
            return {}
        constants, found = constants or theory.constants(game), {}
        for each in self._best if constants.strongly_monotone else []:
            with suppress(NotCovered):
                found[each.curve] = theory.guarantee(game, each.setting.method, constants)
        return {curve: guarantee for curve, guarantee in found.items() if guarantee.applies}

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write `table` as runs.csv, `best` as best.csv, and the means and deviations of `curves` as curves.csv.

        An earlier comparison in the folder is replaced whole. No other file is replaced or removed.
        """
        with Destination(Path(folder), OUTPUT).saving() as draft:
            self.write(draft)

    def write(self, folder: Path) -> None:
        """Write the files of `save` into an empty folder."""
        for name, frame in (("runs", self.table), ("best", self.best), ("curves", tabulate(self.curves))):
            write_frame(folder / f"{name}.csv", frame)

    def _find(self, name: str, local_steps: int | None) -> Series:
        found = [
            each for each in self._best if each.setting.name == name and local_steps in (None, each.setting.local_steps)
        ]
        if len(found) != 1:
            choices = ", ".join(str((each.setting.name, each.setting.local_steps)) for each in self._best)
            raise InputError(f"{(name, local_steps)} does not name one curve: choose from {choices}")
        return found[0]

    def __repr__(self) -> str:
        form = "{:.4g}" if self._series[0].metric else "{:.2e}"
        formatters = dict.fromkeys([self.metric, f"{self.metric}_std"], form.format)
        return self.best.to_string(index=False, formatters=formatters)


def tabulate(curves: Sequence[Curve]) -> pd.DataFrame:
    """The numbers that a plot of these curves shows."""
    names = dict.fromkeys([*READINGS, *curves[0].columns])
    readings = [name for name in names if name not in COSTS and all(name in curve.columns for curve in curves)]
    return _stack(
        [
            {"method": curve.name, "local_steps": curve.local_steps, "step_size": curve.step_size}
            | {"round": curve.column("round")[0]}
            | {name: curve.mean(name) for name in (*COSTS[1:], *readings)}
            | {f"{name}_std": curve.deviation(name) for name in readings}
            for curve in curves
        ]
    )


def write_frame(path: Path, frame: pd.DataFrame) -> None:
    """Write a table as CSV, with an empty cell for what is missing."""
    write_csv(path, list(frame), frame.astype(object).where(frame.notna(), None).itertuples(index=False))


def _final_error(run: Outcome) -> float:
    error = float(run.history["error"][-1])
    return math.inf if run.status == Status.DIVERGED or math.isnan(error) else error


def _summary(series: Series) -> dict[str, Any]:
    runs = series.runs.values()
    errors, name = series.finals, series.metric or "error"
    means = [np.mean([run.history[cost][-1] for run in runs]) for cost in COSTS]
    return (
        series.keys
        | {name: errors.mean(), f"{name}_std": errors.std() if np.isfinite(errors).all() else math.nan}
        | dict(zip(("rounds", *COSTS[1:]), means, strict=True))
        | {"seeds": len(errors), "diverged": int((~np.isfinite(errors)).sum())}
    )


def _frame(rows: Any) -> pd.DataFrame:
    return pd.DataFrame(rows).astype(_SETTING_TYPES)


def _stack(parts: list[dict[str, Any]]) -> pd.DataFrame:
    """One table from parts whose values are columns, or single values to repeat."""
    lengths = [len(part["round"]) for part in parts]
    return _frame(
        {
            name: np.concatenate([part.get(name, np.full(len(part["round"]), np.nan)) for part in parts])
            if np.ndim(example)
            else np.repeat([part[name] for part in parts], lengths)
            for name, example in max(parts, key=len).items()
        }
    )
