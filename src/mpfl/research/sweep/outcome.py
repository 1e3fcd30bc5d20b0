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
from mpfl.research.sweep.curve import Curve
from mpfl.research.sweep.grid import Setting
from mpfl.research.sweep.trial import COSTS, FLOOR, READINGS, Outcome
from mpfl.research.theory.coverage import NotCovered
from mpfl.rounds.method import Method
from mpfl.rounds.result import Status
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

    @cached_property
    def curve(self) -> Curve:
        setting, histories = self.setting, [run.history for run in self.runs.values()]
        return Curve.of(setting.name, histories, setting.local_steps, setting.step_size)

    @property
    def rank(self) -> tuple[float, float]:
        """The paper's measure, the mean final error. Of those that end at the floor, the first to get there wins."""
        error = float(np.mean([_final_error(run) for run in self.runs.values()]))
        return (error, 0.0) if error > FLOOR else (FLOOR, self.curve.cost_to(FLOOR))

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
    """

    def __init__(self, series: Sequence[Series], resumed: int = 0) -> None:
        self._series, self.resumed = series, resumed
        rivals: dict[tuple[str, int | None], list[Series]] = {}
        for each in series:
            rivals.setdefault((each.setting.name, each.setting.local_steps), []).append(each)
        self._best = [min(group, key=lambda each: each.rank) for group in rivals.values()]

    @property
    def table(self) -> pd.DataFrame:
        """A row per run, with its final costs and error. `best` marks the chosen step sizes."""
        best = set(self._best)
        return _frame(
            each.keys
            | {"seed": seed, "status": run.status, "rounds": run.history["round"][-1]}
            | {cost: run.history[cost][-1] for cost in COSTS[1:]}
            | {"error": _final_error(run), "residual": run.history["residual"][-1], "best": each in best}
            for each in self._series
            for seed, run in each.runs.items()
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
        return self.best.to_string(index=False, formatters=dict.fromkeys(["error", "error_std"], "{:.2e}".format))


def tabulate(curves: Sequence[Curve]) -> pd.DataFrame:
    """The numbers that a plot of these curves shows."""
    return _stack(
        [
            {"method": curve.name, "local_steps": curve.local_steps, "step_size": curve.step_size}
            | {"round": curve.column("round")[0]}
            | {name: curve.mean(name) for name in (*COSTS[1:], *READINGS)}
            | {f"{name}_std": curve.deviation(name) for name in READINGS}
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
    errors = np.array([_final_error(run) for run in runs])
    means = [np.mean([run.history[cost][-1] for run in runs]) for cost in COSTS]
    return (
        series.keys
        | {"error": errors.mean(), "error_std": errors.std() if np.isfinite(errors).all() else math.nan}
        | dict(zip(("rounds", *COSTS[1:]), means, strict=True))
        | {"seeds": len(errors), "diverged": int(np.isinf(errors).sum())}
    )


def _frame(rows: Any) -> pd.DataFrame:
    return pd.DataFrame(rows).astype(_SETTING_TYPES)


def _stack(parts: list[dict[str, Any]]) -> pd.DataFrame:
    """One table from parts whose values are columns, or single values to repeat."""
    lengths = [len(part["round"]) for part in parts]
    return _frame(
        {
            name: np.concatenate([part[name] for part in parts])
            if np.ndim(first)
            else np.repeat([part[name] for part in parts], lengths)
            for name, first in parts[0].items()
        }
    )
