"""The players' half of the two rounds that differentiate an equilibrium's total and prices."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import cast

import numpy as np

from mpfl.errors import InputError, NotDifferentiable
from mpfl.game.player import Player
from mpfl.game.roster import Roster
from mpfl.local.first_order.responses import ProximalResponse
from mpfl.local.hosted import Hosted, Work
from mpfl.local.implicit.binding import Model
from mpfl.local.implicit.coupled import Coupled
from mpfl.local.implicit.linear import Equations, slope
from mpfl.messages.message import Values

POINT, MOVE = "sensitivity point", "sensitivity move"
"""The announcements: the total and the usage's prices at the equilibrium, and then their derivatives."""


class DifferentiatingWork(Work):
    """Does as `inner` until the equilibrium is announced. `roster_at` and `player_at` give the game near `value`."""

    def __init__(
        self,
        inner: Work,
        hosted: Hosted,
        value: float,
        roster_at: Callable[[float], Roster],
        player_at: Callable[[float, str], Player],
    ) -> None:
        self._inner, self._hosted, self._value = inner, hosted, value
        self._roster_at, self._player_at = roster_at, player_at
        self._heard: Values = {}

    @property
    def x(self) -> np.ndarray:  # type: ignore[override]
        return self._inner.x

    def opening(self) -> Values:
        return self._inner.opening()

    def commit(self, announcement: Values) -> None:
        self._heard |= {name: announcement[name] for name in (POINT, MOVE) if name in announcement}
        if rest := {name: entry for name, entry in announcement.items() if name not in (POINT, MOVE)}:
            self._inner.commit(rest)

    def propose(self, round: int) -> Values:
        if POINT not in self._heard:
            uplink = self._inner.propose(round)
            self.oracle_calls = self._inner.oracle_calls
            return uplink
        size, self.oracle_calls = len(self._heard[POINT]), 0
        if self._linearised is None:
            nothing = np.zeros(size)
            return {
                "response": np.zeros((size, size + 1)),
                "sums": nothing,
                "reach": nothing,
                "energy": 0.0,
                "faults": 1,
            }
        players, equations, sides, moves, change = self._linearised
        if MOVE in self._heard:
            weights = np.append(self._heard[MOVE], 1.0)
            is_missed = equations.misses(moves @ weights, sides @ weights, np.abs(sides) @ np.abs(weights))
            return {"faults": int(is_missed.any() or len(players.conditions.at_an_edge) > 0)}
        response = players.outputs @ moves
        response[:, -1] += change
        return {
            "response": response,
            "sums": players.sums,
            "reach": players.reach,
            "energy": players.energy,
            "faults": 0,
        }

    def report(self) -> Values:
        return self._inner.report()

    def replica(self) -> Values:
        return self._inner.replica()

    def snapshot(self) -> Values:
        return self._inner.snapshot() | self._heard

    def restore(self, snapshot: Values) -> None:
        self._heard = {name: snapshot[name] for name in (POINT, MOVE) if name in snapshot}
        self._inner.restore({name: array for name, array in snapshot.items() if name not in self._heard})
        vars(self).pop("_linearised", None)

    @cached_property
    def _linearised(self) -> tuple[Coupled, Equations, np.ndarray, np.ndarray, np.ndarray] | None:
        """With a column for each announced entry and one for the setting: the equations' sides, and their solutions."""
        hosted, report = self._hosted, self._inner.report()
        roster, samples = hosted.roster, cast(ProximalResponse, hosted.local).samples
        assert roster.total is not None
        total, prices = np.split(self._heard[POINT], [roster.total.size])
        usual = max(np.abs(report["x"]).mean(), np.abs(total).mean() / len(roster)) or 1.0

        def residual(value: float) -> np.ndarray:
            others = [self._player_at(value, roster.names[index]) for index in hosted.indices]
            return players.residual(Model.of(replace(hosted, roster=self._roster_at(value), players=others), samples))

        try:
            players = Coupled(Model.of(hosted, samples), report["x"], total, prices, report.get("duals"), usual)
            own, change = np.split(slope(residual, self._value, players.sizes), [players.matrix.shape[0]])
            equations = Equations(players.matrix, players.shifts, players.conditions.is_weak)
        except (NotDifferentiable, InputError):  # the equilibrium itself must not be lost to this
            return None
        sides = -np.column_stack([players.inputs.toarray(), own])
        return players, equations, sides, equations.solve(sides), change
