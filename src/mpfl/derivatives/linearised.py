"""A whole game's equilibrium conditions R(z) = 0, linearised at a result and factorised."""

from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from mpfl.errors import NotDifferentiable
from mpfl.game.game import Game
from mpfl.game.population import joint_start
from mpfl.local.hosted import Hosted
from mpfl.local.implicit.binding import RESOLUTION, Model
from mpfl.local.implicit.coupled import Coupled
from mpfl.local.implicit.linear import Equations
from mpfl.methods import auto
from mpfl.rounds.result import Result
from mpfl.server.implicit import CouplingConditions, usage_prices

CONTINUUM = "it seems to lie in a continuum of equilibria, since its conditions leave a direction free"


class Linearised:
    """The unknowns z are the players' and then the server's. Use it with float64 enabled."""

    def __init__(self, game: Game, result: Result, model: Model | None = None) -> None:
        self.roster = roster = game.roster
        if roster.trains:
            raise NotDifferentiable("learners are trained for a number of rounds, and not solved to an equilibrium")
        self.x = x = roster.ravel(result.x)
        self._settings = result.settings
        model = model or self._model(game)
        self._total = total = model.coupling.total(x) if model.coupling.is_summed else np.zeros(0)
        usage, start = model.coupling.usage(x), joint_start(roster.shapes, 0, game.players)
        prices = usage_prices(roster.shared, usage, result.multipliers)
        duals = None if result.duals is None else np.concatenate(result.duals)
        usual, first = np.abs(x).mean(), np.abs(start).mean() or 1.0
        self.players = players = Coupled(model, x, total, prices, duals, usual if usual > RESOLUTION * first else first)
        self.coupling = coupling = CouplingConditions(
            roster.shared, total, usage, result.multipliers, players.reach, players.energy
        )

        self._split = players.matrix.shape[0]
        blocks = [
            [players.matrix, players.inputs @ coupling.announced],
            [-coupling.sums @ players.outputs, coupling.matrix],
        ]
        self._is_weak = np.r_[players.conditions.is_weak, coupling.is_weak]
        self._equations = Equations(sparse.block_array(blocks), np.r_[players.shifts, coupling.shifts], self._is_weak)
        self.sizes = np.r_[players.conditions.sizes, coupling.sizes]
        """Of each equation's terms."""

    def residual(self, game: Game) -> np.ndarray:
        """R for a slightly different game, less what is the same in all."""
        own, sums = np.split(self.players.residual(self._model(game)), [self._split])
        return np.r_[own, self.coupling.residual(game.roster.shared) - self.coupling.sums @ sums]

    def move(self, change: np.ndarray) -> np.ndarray:
        """The change of z that offsets this change of R, or each column of them."""
        return self._equations.solve(-change)

    def adjoint(self, weights: np.ndarray) -> np.ndarray:
        """The gradient of `weights`·x in R."""
        return self._equations.solve_transposed(-np.pad(weights, (0, len(self.sizes) - len(weights))))

    def strategies(self, move: np.ndarray) -> np.ndarray:
        return move[: len(self.x)]

    def multipliers(self, move: np.ndarray) -> np.ndarray:
        return self.coupling.of_multipliers(move[self._split :])

    def duals(self, move: np.ndarray) -> list[np.ndarray]:
        conditions = self.players.conditions
        sets, rows, first = conditions.model.sets, conditions.rows.places, len(self.x) + len(conditions.bounds.places)
        joined, counts = sets.duals(np.bincount(rows, move[first : first + len(rows)], len(sets.row_lower)))
        return np.split(joined, np.cumsum(counts)[:-1])

    @cached_property
    def free_move(self) -> np.ndarray | None:
        """A move of z, drawn at random, along which the strategies change and the conditions hold, if there is one."""
        return self._equations.free_move(len(self.x))

    @property
    def may_be_rough(self) -> bool:
        """Whether something binds at no price, or repeats something else. Otherwise `require_smooth` never raises."""
        if self._is_weak.any() or len(self.players.conditions.at_an_edge):
            return True
        return self._equations.free_move(len(self.sizes)) is not None

    def determines(self, weights: np.ndarray) -> bool:
        """Whether `weights`·x is the same at all the equilibria nearby."""
        if self.free_move is None:
            return True
        free, length = self.strategies(self.free_move), self.players.conditions.length
        return bool(abs(weights @ free) <= 1e-5 * (np.abs(weights) @ length) * np.abs(free / length).max())

    def require_smooth(self, change: np.ndarray) -> None:
        """Raise `NotDifferentiable` unless the same constraints go on binding, whichever way R changes by this."""
        conditions, names = self.players.conditions, self.roster.names
        if len(conditions.at_an_edge):
            raise NotDifferentiable(f"the set of player {names[conditions.at_an_edge[0]]!r} is on the point of binding")
        is_missed = self._equations.misses(self.move(change), -change)
        if (is_missed & ~self._is_weak).any():
            raise NotDifferentiable(
                "constraints that repeat each other bind, and the parameters move them apart, or they break a tie"
            )
        if is_missed.any():
            first = int(is_missed.argmax())
            what = (
                f"a constraint or a kink of player {names[conditions.owners[first]]!r}"
                if first < self._split
                else f"row {self.coupling.row(first - self._split)} of the shared constraints"
            )
            raise NotDifferentiable(
                f"{what} is on the point of binding, so the two sides' slopes differ. Move the parameters a little"
            )

    def _model(self, game: Game) -> Model:
        return model_of(game, self.x, self._settings)


def model_of(game: Game, x: np.ndarray, settings: dict[str, Any] | None = None) -> Model:
    """The players as a run with these settings saw them."""
    method, roster, settings = auto(), game.roster, settings or {}
    seed, samples = np.uint64(settings.get("seed", 0)), settings.get("method", {}).get("local", {}).get("samples")
    hosted = Hosted(
        roster, np.arange(len(roster)), game.players, method.local, method.compressors_for(roster), seed, seed, x
    )
    return Model.of(hosted, samples or method.describe()["local"]["samples"])
