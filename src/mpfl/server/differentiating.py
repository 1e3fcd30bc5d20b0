"""The derivatives of the total and the prices in a public setting, from two more rounds of sums."""

import math
from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np

from mpfl.errors import InputError, NotDifferentiable
from mpfl.game.observation import Sum
from mpfl.game.player import Player
from mpfl.game.roster import Roster
from mpfl.local.hosted import Hosted, Work
from mpfl.local.implicit.linear import Equations, slope
from mpfl.local.implicit.work import MOVE, POINT, DifferentiatingWork
from mpfl.messages.message import Announcement, Message, Summed, Values
from mpfl.server.implicit import CouplingConditions, usage_prices
from mpfl.server.strategy import ServerStrategy, Setting
from mpfl.status import Status

_MOST_ENTRIES = 1000
"""Of the total and the usage together. A player sends their square."""
_OWN = "sensitivity "


class Nearby:
    """The game at other values of the setting. Each party has its own, and the coordinator's builds no player."""

    def __init__(self, roster: Callable[[float], Roster], player: Callable[[float, str], Player] | None) -> None:
        self.roster, self.player = roster, player


class State(NamedTuple):
    inner: Any
    own: Values
    """`rounds` counts those that follow the equilibrium. `total` and `multipliers` are the derivatives."""


@dataclass(frozen=True)
class Differentiating(ServerStrategy):
    """Runs `inner` to an equilibrium, and then differentiates that in the setting called `sensitivity`.

    In the first further round the players add up how their parts of the total and the usage respond to the setting, the
    total and the prices. In the second they confirm that their constraints go on binding along the server's answer.
    """

    inner: ServerStrategy
    sensitivity: str
    value: float
    nearby: Nearby
    honours_shared: ClassVar[bool] = True
    checks_itself: ClassVar[bool] = True

    def work(self, hosted: Hosted) -> Work:
        if self.nearby.player is None:
            raise InputError("a player needs the function `player`, to build itself at other values of the setting")
        return DifferentiatingWork(self.inner.work(hosted), hosted, self.value, self.nearby.roster, self.nearby.player)

    def opening(self, roster: Roster) -> Mapping[str, Message]:
        shared = roster.shared
        if not isinstance(roster.observe, Sum) or (shared is not None and shared.shows_strategies):
            raise InputError(
                "a sensitivity from sums needs a game that observes Sum or Mean, with no nonlinear shared constraint "
                "on the joint strategy"
            )
        if _size(roster) > _MOST_ENTRIES:
            raise InputError(
                f"a sensitivity from sums takes a total and shared rows of {_MOST_ENTRIES:,} entries at most"
            )
        return self.inner.opening(roster)

    def init(self, setting: Setting) -> tuple[State, Announcement]:
        inner, announcement = self._inner.init(setting)
        return State(inner, {}), announcement

    def messages(self, state: State) -> Mapping[str, Message]:
        if not state.own:
            return self._inner.messages(state.inner)
        size, faults = _size(self.setting.roster), {"faults": Summed((), "int32")}
        shapes = {"response": (size, size + 1), "sums": (size,), "reach": (size,), "energy": ()}
        return faults | {name: Summed(shape, finite=False) for name, shape in shapes.items() if not state.own["rounds"]}

    def step(self, state: State, received: Values) -> tuple[State, Announcement]:
        roster, ended = self.setting.roster, State(state.inner, {"rounds": np.array(2)})
        if not state.own:
            inner, announcement = self._inner.step(state.inner, received)
            if self._inner.terminate(inner) is not Status.CONVERGED:
                return State(inner, {}), announcement
            total, multipliers = self._equilibrium(inner)
            usage = np.zeros(0) if roster.shared is None else roster.shared.on_total @ total  # enough for the prices
            point = np.concatenate([total, usage_prices(roster.shared, usage, multipliers)])
            return State(inner, {"rounds": np.array(0)}), {**announcement, POINT: point}
        if received["faults"]:
            return ended, {}
        if state.own["rounds"]:
            return State(state.inner, state.own | ended.own), {}
        try:
            move, derivatives = self._solve(state.inner, received)
        except (NotDifferentiable, InputError):
            return ended, {}
        return State(state.inner, derivatives | {"rounds": np.array(1)}), {MOVE: move}

    def terminate(self, state: State) -> Status | None:
        return self._inner.terminate(state.inner) if not state.own or state.own["rounds"] == 2 else None

    def closing(self, state: State) -> tuple[State, Announcement] | None:
        if state.own:  # the equilibrium stands, and its two rounds are let finish
            return state, {}
        closing = self._inner.closing(state.inner)
        return closing and (State(closing[0], {}), closing[1])

    def successors(self) -> Mapping[str, ServerStrategy]:
        return self.inner.successors()

    def hand_over(self, state: State) -> str | None:
        return self._inner.hand_over(state.inner)

    def readings(self, state: State) -> dict[str, float]:
        return self._inner.readings(state.inner)

    def outcome(self, state: State) -> dict[str, Any]:
        outcome, own, shape = self._inner.outcome(state.inner), state.own, self.setting.roster.total
        if shape is None or "total" not in own or own["rounds"] < 2:
            return outcome
        return outcome | {"sensitivity": {"total": shape.unravel(own["total"]), "multipliers": own["multipliers"]}}

    def explain(self, state: State, status: Status, report: Values) -> str | None:
        return self._inner.explain(state.inner, status, report)

    def replica(self, state: State) -> Announcement:
        return self._inner.replica(state.inner)

    def save(self, state: State) -> Values:
        return self._inner.save(state.inner) | {_OWN + name: array for name, array in state.own.items()}

    def restore(self, saved: Values, version: int) -> State:
        own = {name.removeprefix(_OWN): array for name, array in saved.items() if name.startswith(_OWN)}
        inner = {name: array for name, array in saved.items() if not name.startswith(_OWN)}
        return State(self._inner.restore(inner, version), own)

    @property
    def version(self) -> int:  # type: ignore[override]
        return self.inner.version

    @cached_property
    def _inner(self) -> ServerStrategy:
        inner = copy(self.inner)
        object.__setattr__(inner, "setting", self.setting)
        return inner

    def _equilibrium(self, inner: Any) -> tuple[np.ndarray, np.ndarray]:
        outcome, shape = self._inner.outcome(inner), self.setting.roster.total
        assert shape is not None
        return shape.ravel(outcome["total"]), outcome["multipliers"]

    def _solve(self, inner: Any, received: Values) -> tuple[np.ndarray, Values]:
        (total, multipliers), shared = self._equilibrium(inner), self.setting.roster.shared
        usage, response = received["sums"][len(total) :], received["response"]
        coupling = CouplingConditions(shared, total, usage, multipliers, received["reach"], float(received["energy"]))
        change = slope(lambda value: coupling.residual(self.nearby.roster(value).shared), self.value, coupling.sizes)
        matrix, side = (
            coupling.matrix - coupling.sums @ response[:, :-1] @ coupling.announced,
            coupling.sums @ response[:, -1] - change,
        )
        if not (np.isfinite(matrix).all() and math.isfinite(side.sum())):
            raise NotDifferentiable("a response is not finite")
        equations = Equations(matrix, coupling.shifts, coupling.is_weak)
        move = equations.solve(side)
        if equations.misses(move, side).any() or equations.free_move(len(side)) is not None:
            raise NotDifferentiable("the total or the prices are not determined")
        return coupling.announced @ move, {"total": move[: len(total)], "multipliers": coupling.of_multipliers(move)}


def _size(roster: Roster) -> int:
    return (roster.total.size if roster.total else 0) + (roster.shared.size if roster.shared else 0)
