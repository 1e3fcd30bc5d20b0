"""One method's progress, over several seeds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from mpfl.errors import InputError
from mpfl.research.sweep.trial import History
from mpfl.rounds.result import Result


@dataclass(frozen=True, eq=False, repr=False)
class Curve:
    """Runs that differ only in their seed, at the rounds that all of them recorded."""

    name: str
    local_steps: int | None
    step_size: float | None
    columns: History
    """The columns of a result's history, each with a row per seed."""

    @staticmethod
    def of(
        name: str, histories: Sequence[History], local_steps: int | None = None, step_size: float | None = None
    ) -> "Curve":
        common = reduce(np.intersect1d, (history["round"] for history in histories))
        kept = [np.searchsorted(history["round"], common) for history in histories]
        names = [column for column in histories[0] if all(column in history for history in histories)]
        columns = {
            column: np.array([history[column][rows] for history, rows in zip(histories, kept, strict=True)])
            for column in names
        }
        return Curve(name, local_steps, step_size, columns)

    @staticmethod
    def of_results(results: Sequence[Result], name: str | None = None) -> "Curve":
        method = results[0].settings["method"]
        local = method["local"] or method["server"]["local"]
        local_steps, step_size = local.get("local_steps"), local.get("step_size", local.get("learning_rate"))
        local_steps = local_steps if isinstance(local_steps, int) else None
        histories = [result.history for result in results]
        return Curve.of(
            name or method["name"], histories, local_steps, step_size if isinstance(step_size, float) else None
        )

    def column(self, name: str) -> np.ndarray:
        if name not in self.columns:
            hint = "solve with reference=..., or use 'residual'" if name == "error" else f"use one of {[*self.columns]}"
            raise InputError(f"the runs of {self.name} have no {name!r}: {hint}")
        return self.columns[name]

    def mean(self, name: str = "error") -> np.ndarray:
        """A column's mean over the seeds."""
        return self.column(name).mean(axis=0)

    def deviation(self, name: str = "error") -> np.ndarray:
        """A column's standard deviation over the seeds."""
        return self.column(name).std(axis=0)

    def cost_to(self, error: float, cost: str = "round") -> float:
        """The `round`, `bits` or `oracle_calls` at which the mean error is first at most `error`, or infinity."""
        return float(self.mean(cost)[self.mean() <= error].min(initial=math.inf))

    def __repr__(self) -> str:
        return f"<Curve {self.name}: τ = {self.local_steps}, γ = {self.step_size}, {len(self.columns['round'])} seeds>"
