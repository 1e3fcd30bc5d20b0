"""The server's half, and the game that asks for it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, cast

import numpy as np
from scipy import sparse

from mpfl.game.game import Game
from mpfl.game.roster import Roster
from mpfl.games.cournot.closed_form.work import PartiesWork, Party
from mpfl.local.hosted import Hosted, Work
from mpfl.server.closed_form import ClosedForm
from mpfl.server.newton.strategy import Newton
from mpfl.storage.tables.hourly import HOURS


@dataclass(frozen=True)
class Market(ClosedForm):
    """The parties send sums by period, *channel* and hour, and a matrix of their responses for each period.

    The channels are the sales, the emissions if they are capped, and the network's rows.
    """

    days: int
    hours: int
    """Of a period."""
    is_capped: bool
    rows: int
    is_warm: bool

    def work(self, hosted: Hosted) -> Work:
        return PartiesWork(hosted, self.hours, self.is_warm)

    def shapes(self, roster: Roster) -> tuple[int, tuple[int, ...]]:
        periods, side = self.days * HOURS // self.hours, (1 + self.is_capped + self.rows) * self.hours
        return periods * side, (periods, side, side)

    @cached_property
    def to_outputs(self) -> sparse.csr_array:
        """To each hour's sales, each day's emissions, and the network's rows by day, row and hour."""
        hours = self.days * HOURS
        parts = [
            np.arange(hours).reshape(self.days, 1, HOURS),
            hours + np.arange(self.days).repeat(HOURS * self.is_capped).reshape(self.days, -1, HOURS),
            hours + self.days * self.is_capped + np.arange(hours * self.rows).reshape(self.days, -1, HOURS),
        ]
        places = np.hstack(parts).reshape(self.days, -1, HOURS // self.hours, self.hours).swapaxes(1, 2).ravel()
        return sparse.csr_array((np.ones(len(places)), (places, np.arange(len(places)))))

    def response(self, sent: np.ndarray) -> sparse.csr_array:
        periods = np.arange(len(sent) + 1)
        return self.to_outputs @ sparse.bsr_array((sent, periods[:-1], periods)).tocsr() @ self.to_outputs.T

    def announced(self, point: np.ndarray) -> np.ndarray:
        return point @ self.to_outputs


class MarketGame(Game):
    """A game of `Party` players."""

    def specialised(self, method: Any, is_warm: bool) -> Any:
        if type(method.server) is not Newton or method.transforms:
            return method
        markets = [cast(Party, each).market for each in self.players]
        rules, hours = markets[0].rules, HOURS if any(each.has_ramps or len(each.stores) for each in markets) else 1
        server = Market(method.server, rules.days, hours, rules.emissions_cap is not None, len(rules.limits), is_warm)
        return replace(method, server=server)
