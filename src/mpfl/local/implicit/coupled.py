"""The players' linearised conditions, as the server needs them."""

import numpy as np
from scipy import sparse

from mpfl.errors import NotDifferentiable
from mpfl.game.observation import Neighbors
from mpfl.local.coupling import Coupling
from mpfl.local.implicit.binding import Model
from mpfl.local.implicit.conditions import Conditions, picking_of


class Coupled:
    """The conditions with `others` written in what a server announces, and what the players add up for it.

    Under `Sum` and `Mean` the players may be some of the game's. Otherwise they must be all.
    """

    def __init__(
        self,
        model: Model,
        x: np.ndarray,
        total: np.ndarray,
        prices: np.ndarray,
        duals: np.ndarray | None,
        usual: float,
    ) -> None:
        coupling, self._total, self._x = model.coupling, total, x
        self.conditions = conditions = Conditions(model, x, self._others(model), prices, duals, usual)
        seen, usage = (each @ conditions.strategies for each in conditions.sensitivity)
        tiling = sparse.kron(np.ones((model.sets.owners.players, 1)), sparse.eye_array(len(total)), format="csr")
        self.in_seen = conditions.cross @ _observing(coupling)
        """The Jacobian of the equations in what is seen of each player."""
        self.matrix = conditions.matrix + self.in_seen @ seen
        in_total = conditions.cross @ tiling / coupling.divisor if len(total) else sparse.csr_array((seen.shape[1], 0))
        self.inputs = sparse.hstack([in_total, usage.T], format="csr")
        """Their Jacobian in the total and the prices."""
        self.outputs = sparse.vstack([tiling.T @ seen, usage] if len(total) else [usage], format="csr")
        """That of the players' part of the total and of the usage, in the unknowns."""
        self.shifts = np.where(np.arange(self.matrix.shape[0]) < len(x), 1.0, -1.0)
        self.sums = self._sums(model)
        """The players' part of the total and of the usage."""
        self.reach = abs(self.outputs[:, : len(x)]) @ conditions.length + np.abs(self.sums)
        self.energy = float(conditions.terms @ conditions.length)
        self.sizes = np.r_[conditions.sizes, self.reach]
        """Of the terms of `residual`."""

    def residual(self, model: Model) -> np.ndarray:
        """The equations, and then the players' part of the total and of the usage, for slightly different players."""
        mine, theirs = (_form(each) for each in (self.conditions.model, model))
        if mine != theirs:
            raise NotDifferentiable("the game's variables, rows or kinks change in number with the parameters")
        return np.r_[self.conditions.residual(model, self._others(model)), self._sums(model)]

    def _others(self, model: Model) -> np.ndarray:
        coupling = model.coupling
        seen = coupling.seen(self._x)
        return coupling.others(self._total, seen) if coupling.is_summed else _observing(coupling) @ seen

    def _sums(self, model: Model) -> np.ndarray:
        coupling = model.coupling
        return np.r_[coupling.total(self._x) if coupling.is_summed else [], coupling.usage(self._x)]


def _form(model: Model) -> tuple[int, ...]:
    shared = model.coupling.roster.shared
    counts = len(model.sets.lower), len(model.sets.row_lower), len(model.losses.piece_owners)
    return *counts, *((0, 0) if shared is None else (shared.size, len(shared.lower)))


def _observing(coupling: Coupling) -> sparse.csr_array:
    """How `others` moves with what is seen of each player, if an announced total stands still."""
    size, observe = len(coupling.seen_owners.index), coupling.roster.observe
    if coupling.is_summed:
        return -sparse.eye_array(size, format="csr") / coupling.divisor
    if not isinstance(observe, Neighbors):
        return picking_of(coupling.others(np.arange(size), 0.0), size)
    return sparse.kron(observe.links(), sparse.eye_array(size // len(coupling.roster)), format="csr")
