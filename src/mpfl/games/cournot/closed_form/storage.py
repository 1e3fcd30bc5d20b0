"""Stores, whose level ties each hour to the next and the last to the first."""

from collections.abc import Iterator, Sequence

import numpy as np

from mpfl.games.cournot.closed_form.assets import PROXIMAL, Assets, loads_of
from mpfl.games.cournot.market import Market
from mpfl.local.newton.blocks import dense_inverses
from mpfl.storage.tables.hourly import HOURS

_SOFT_BALANCE = 1e-4
"""How far a store's balance yields to a change of its multiplier, relative to how far demand would."""
_NOW = np.arange(HOURS)
_NEXT = np.roll(_NOW, -1)


class Storage(Assets):
    """`x` is what a store draws, what it delivers and what it holds. `equal` prices each hour's balance of those."""

    def __init__(self, markets: Sequence[Market]) -> None:
        loads = np.hstack([loads_of(each.rules, each.places(each.stores)) for each in markets])
        super().__init__(markets[0].rules, HOURS, [len(each.stores) for each in markets], loads)
        columns = [(each.stores.power, each.stores.energy, each.stores.efficiency) for each in markets]
        power, energy, self._efficiency = np.concatenate(columns, axis=1)
        spread = np.ones((len(self._slope), 1))
        upper, start = (
            np.repeat(rows, HOURS, axis=0)[:, None] * spread
            for rows in ([power, power, energy], [power / 2, self._efficiency * power / 2, energy / 2])
        )
        self.limits, self.equal = np.stack([0 * upper, upper]), 0 * upper[:HOURS]
        self._centre(start, self.limits, power)

    def values(self, x: np.ndarray) -> np.ndarray:
        return x

    def on_x(self, forces: np.ndarray) -> np.ndarray:
        return forces

    def sold(self, x: np.ndarray) -> np.ndarray:
        return x[HOURS:-HOURS] - x[:HOURS]

    def charged(self, charge: np.ndarray) -> np.ndarray:
        return np.concatenate([-charge, charge, 0 * charge])

    def gradient(self, charge: np.ndarray) -> np.ndarray:
        return self.charged(charge) + self._valued(self.equal)

    def duals(self, owner: int) -> np.ndarray:
        return self.equal[..., self.owner == owner]

    def equality_residual(self, x: np.ndarray) -> np.ndarray:
        draws, delivers, holds = x.reshape(3, HOURS, *x.shape[1:])
        return holds[_NEXT] - holds - self._efficiency * draws + delivers

    def factorise(self, stiffness: np.ndarray) -> None:
        self._give = 1 / (stiffness + PROXIMAL * self._slope)
        draws, delivers, holds = self._give.reshape(3, HOURS, *stiffness.shape[1:])
        balance = np.zeros((HOURS, *holds.shape))
        yielding = self._efficiency**2 * draws + delivers + _SOFT_BALANCE / self._slope
        balance[_NOW, _NOW] = yielding + (holds + holds[_NEXT]) * (1 + 1e-15)
        balance[_NOW, _NEXT] = balance[_NEXT, _NOW] = -holds[_NEXT]
        inverses = dense_inverses(balance.reshape(HOURS, HOURS, -1).T)
        self._row_give = inverses.reshape(*holds.shape[1:], HOURS, HOURS)
        self._moved, self._yielded = self._efficiency * draws + delivers, draws + delivers

    def response_by_hour(self) -> Iterator[tuple[int, np.ndarray]]:
        give = -self._moved[:, None] * self._row_give.transpose(2, 3, 0, 1) * self._moved
        give[_NOW, _NOW] += self._yielded
        return ((hour, row[hour:]) for hour, row in enumerate(give))

    def solve(self, force: np.ndarray, corrects: bool = True) -> tuple[np.ndarray, np.ndarray]:
        free = -self._give * force
        equal = np.einsum("dsij,jds->ids", self._row_give, self.equality_residual(self.x + free if corrects else free))
        return free - self._give * self._valued(equal), equal

    def _valued(self, equal: np.ndarray) -> np.ndarray:
        """The transpose of `missed`."""
        return np.concatenate([-self._efficiency * equal, equal, equal[_NOW - 1] - equal])
