"""What a solve returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mpfl.errors import MpflError
from mpfl.game.learner import Spent
from mpfl.game.partition import pieces
from mpfl.game.roster import Roster
from mpfl.status import Status as Status

_UNCHECKED = Status.DIVERGED, Status.INTERRUPTED, Status.COMPLETED, Status.STOPPED, Status.FAILED


@dataclass(frozen=True)
class EquilibriumCheck:
    """What each player found on trying to do better alone. Each array has one entry per player."""

    names: list[str]
    gains: np.ndarray
    """The largest fall in the player's loss that it found, in the units of that loss."""
    distances: np.ndarray
    """How far the player is from a best response, relative to the size of the strategies.

    It is infinite at a maximum, a saddle or a poor local minimum."""
    content: np.ndarray
    """Whether the player has no reason to move, within the tolerance."""
    searched: np.ndarray | None = None
    """Whether the player's loss was seen not to be convex, so that its answer rests on a search and is no proof."""
    deviations: list[Any] | None = None
    """The better strategy that each player found, shaped like its `x0`. For one who is content, its own strategy."""

    @staticmethod
    def of(roster: Roster, answers: Mapping[str, np.ndarray], copy: bool = True) -> "EquilibriumCheck":
        """From the players' flat answers."""
        return EquilibriumCheck(
            roster.names,
            answers["gains"],
            answers["distances"],
            answers["content"] != 0,
            answers["searched"] != 0 if "searched" in answers else None,
            roster.unravel(answers["deviations"], copy) if "deviations" in answers else None,
        )

    @property
    def passed(self) -> bool:
        """Whether every player is content."""
        return bool(self.content.all())

    @property
    def discontent(self) -> list[str]:
        """The names of the players who would rather move."""
        return [self.names[index] for index in np.flatnonzero(~self.content)]


@dataclass(frozen=True, repr=False)
class Result:
    """The strategies that a run ended on, its verdict and its cost."""

    x: list[Any]
    """Each player's strategy, shaped like its `x0`, in NumPy float64, and inside its own constraint set.

    A learner's is its trained model. It is `None` at the coordinator of a masked federation, as is `check`."""
    names: list[str]
    status: Status
    message: str
    """The verdict in plain words, with what to try after a failure."""
    rounds: int
    bits_up: int
    bits_down: int
    oracle_calls: int
    """Per-sample gradients, over all players."""
    multipliers: np.ndarray
    """The price of each shared constraint: positive at an upper bound, negative at a lower one."""
    history: dict[str, np.ndarray]
    """A row per round from round 0: `round`, `bits`, `oracle_calls`, `residual`, and with a reference `error`."""
    check: EquilibriumCheck | None
    """`None` after `tol=None`, divergence or an interruption."""
    settings: dict[str, Any]
    """The method, tolerance, budgets, seed and runner, as JSON values."""
    transport: dict[str, int] = field(default_factory=dict)
    """What a runner with a network counted on it."""
    privacy: dict[str, Spent] = field(default_factory=dict)
    """For each learner with a privacy budget, by name: the `epsilon` and `delta` that it has spent."""
    missed: dict[str, list[int]] = field(default_factory=dict)
    """The rounds, counted from 1, that went on without each player who was late or gone."""
    total: Any = None
    """The sum of the players' contributions, in the form of one. `None` if they differ in shape."""
    duals: list[np.ndarray] | None = None
    """For each player, the multipliers of the rows of its own `LinearConstraint`s and `NonlinearConstraint`s, as
    listed: positive at an upper bound, negative at a lower one. `None` if the method does not find them."""
    sensitivity: dict[str, Any] | None = None
    """Under `with_sensitivity`, the derivatives of `total` and `multipliers`, if they exist. They are not saved."""

    @property
    def converged(self) -> bool:
        """Whether `x` is an equilibrium to the tolerance asked for."""
        return self.status is Status.CONVERGED

    def __repr__(self) -> str:
        return f"<Result {self.status}: {self.rounds} rounds, {self.bits_up + self.bits_down} bits>"


def from_report(roster: Roster, report: Mapping[str, np.ndarray], status: Status) -> dict[str, Any]:
    """The fields of a result that are the players' own: `x`, `check` and `duals`, as far as their report has them.

    They are views of the report's arrays.
    """
    checked = "content" in report and status not in _UNCHECKED
    duals = pieces(report["duals"], report["dual_counts"].astype(int)) if "duals" in report else None
    return {
        "x": roster.unravel(report["x"], copy=False) if "x" in report else None,
        "check": EquilibriumCheck.of(roster, report, copy=False) if checked else None,
        "duals": duals,
    }


@dataclass(frozen=True)
class Progress:
    """What a `callback` is told after each round. `progress["accuracy"]` is any column of the round's history."""

    round: int
    bits: int
    """So far, up and down together."""
    metrics: dict[str, float]
    """What was measured in this round: `residual`, or with `train` the `loss` and the scores on validation data."""

    @property
    def residual(self) -> float:
        return self.metrics.get("residual", np.nan)

    def __getitem__(self, name: str) -> float:
        return ({"round": self.round, "bits": self.bits} | self.metrics)[name]


class NotConverged(MpflError):
    """A run ended without an equilibrium. `result` holds where it got to."""

    def __init__(self, result: Result) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        return self.result.message
