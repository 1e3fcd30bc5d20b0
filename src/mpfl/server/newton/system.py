"""The server's linear system: the move of the point that makes the players' predicted outputs agree with it.

With S the players' response and a their move if the point stood still, the outputs move by a + S·move. The unknowns
are the move of what is observed and of the prices of the shared rows.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from mpfl.local.newton.equilibration import ruiz
from mpfl.local.newton.iterate import scatter
from mpfl.local.newton.kkt import factorise
from mpfl.local.newton.linearisation import REGULARISATION
from mpfl.server.newton.prices import Prices, Rows

_DENSE_SHARE = 0.1
_ALWAYS_DENSE = 200
_SINGULAR, _BREAKDOWN = 1e14, 1e30
_ROUNDING = 16 * np.finfo(np.float64).eps


class Move(NamedTuple):
    point: np.ndarray
    prices: Prices
    usage: np.ndarray


class System:
    """Factorises at once.

    Args:
        response: S.
        observed: How many entries of the point are observed values.
        rows: The shared rows at the players' usage.
        prices: Their slacks and prices.
        reach: For each output, how far the players could move it.
        energy: The size of the losses, which sets that of a price.
    """

    def __init__(
        self, response: sparse.csr_array, observed: int, rows: Rows, prices: Prices, reach: np.ndarray, energy: float
    ) -> None:
        self._response, self._observed, self._rows, self._prices = response, observed, rows, prices
        size, jacobian = response.shape[0], rows.jacobian
        self._scale = rows.scale(reach[observed:])
        least = REGULARISATION * self._scale / (np.abs(prices.price) + energy / self._scale)  # for rows that repeat
        self._ratio = np.where(prices.weight > 0, prices.slack / prices.price, 0.0)
        self._softness = self._ratio + np.where(least > 0, least, prices.weight == 0)
        # Where rows outnumber the usage, those that are clearly slack are eliminated, which loses no digits.
        is_slack = (self._softness * energy > 1e-4 * self._scale**2) & (prices.weight > 0)
        self._is_kept = ~(is_slack & (is_slack.sum() > size - observed))
        self._firmness = np.where(self._is_kept, 0.0, 1 / self._softness)
        curvature = rows.hessian
        if not self._is_kept.all():
            eliminated = jacobian.T @ (sparse.diags_array(self._firmness) @ jacobian)
            curvature = eliminated if curvature is None else curvature + eliminated

        self._felt = np.flatnonzero(np.bincount(response.indices, minlength=size)[:observed])
        reading = spreading = sparse.csr_array(
            (np.ones(len(self._felt)), (np.arange(len(self._felt)), self._felt)), (len(self._felt), size)
        )
        diagonal = [np.ones(len(self._felt)), self._softness[self._is_kept]]
        if size > observed:
            on_usage = sparse.eye_array(size - observed, size, k=observed, format="csr")
            reading = spreading = sparse.vstack([reading, jacobian[self._is_kept] @ on_usage], "csr")
            if curvature is not None:
                reading, spreading = (
                    sparse.vstack([reading, curvature @ on_usage], "csr"),
                    sparse.vstack([spreading, on_usage], "csr"),
                )
                diagonal.append(np.ones(size - observed))
        self._reading, self._spreading = reading, spreading.T
        self._factorise(np.concatenate(diagonal), reading @ response @ self._spreading)

    def solve(self, move: np.ndarray, surplus: np.ndarray, barrier: float) -> Move:
        """`move` is a, with what the observed values exceed the point by. `surplus` is that for the usage's prices."""
        prices, rows, observed, is_kept = self._prices, self._rows, self._observed, self._is_kept
        excess = rows.values + prices.slack
        excess = np.where(np.abs(excess) > _ROUNDING * self._scale, excess, 0.0)
        pull = np.where(prices.weight > 0, barrier * prices.weight / prices.price - prices.slack, 0.0)
        push = excess + pull
        point = np.concatenate([np.zeros(observed), surplus + rows.on_usage(self._firmness * push)])
        side = self._reading @ (move + self._response @ point)
        kept = slice(len(self._felt), len(self._felt) + is_kept.sum())
        side[kept] += push[is_kept]
        unknowns = self._columns * self._solver(self._row_units * side) if len(side) else side
        point += self._spreading @ unknowns
        outputs = move + self._response @ point
        point[:observed] = outputs[:observed]
        point[self._felt] = unknowns[: len(self._felt)]
        price = self._firmness * (rows.jacobian @ outputs[observed:] + push)
        price[is_kept] = unknowns[kept]
        slack = np.where(prices.weight > 0, pull - self._ratio * price, 0.0)
        return Move(point, Prices(price, slack, prices.weight), outputs[observed:])

    def _factorise(self, diagonal: np.ndarray, feedback: sparse.csr_array) -> None:
        """Of diag(`diagonal`) − `feedback`, in units in which neither of the two has an entry far above 1."""
        size, entries = len(diagonal), feedback.tocoo()
        rows, columns = (np.concatenate([np.arange(size), each]) for each in entries.coords)
        values = np.concatenate([diagonal, -entries.data])
        self._row_units, self._columns = ruiz(values, rows, columns, size, passes=6, order=1)
        values *= self._row_units[rows] * self._columns[columns]
        self.condition = 1.0
        """An estimate, before any regularisation."""
        for attempt in range(2 * (size > 0)):
            if size <= _ALWAYS_DENSE or len(values) > _DENSE_SHARE * size**2:
                self._solver = factorise(np.bincount(rows * size + columns, values, size**2).reshape(size, size))
            else:
                self._solver = factorise(sparse.csc_array((values, (rows, columns)), (size, size)))
            if attempt == 0:
                self.condition = float(np.nan_to_num(np.abs(self._solver(1 + scatter(size) / 2)).max(), nan=np.inf))
            if self.condition < _BREAKDOWN:
                break
            values[:size] += REGULARISATION

    @property
    def is_singular(self) -> bool:
        return self.condition > _SINGULAR
