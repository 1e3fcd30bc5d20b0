"""The server's half, and the game that asks for it."""

from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
from scipy import sparse

from mpfl.game.game import Game
from mpfl.games.cournot.closed_form.work import Owner, OwnersWork
from mpfl.local.hosted import Hosted, Work
from mpfl.messages.message import Values
from mpfl.server.newton.strategy import Newton
from mpfl.server.separable import Separable
from mpfl.storage.tables.hourly import HOURS


@dataclass(frozen=True)
class ClosedForm(Separable):
    """Nothing ties one period of so many `hours` to another, so the owners' response is a matrix for each."""

    hours: int

    def work(self, hosted: Hosted) -> Work:
        return OwnersWork(hosted, self.hours)

    def _response_shape(self, size: int) -> tuple[int, ...]:
        return size // self.hours, self.hours, self.hours

    def _response(self, state: Values, responses: np.ndarray) -> sparse.csr_array:
        periods = np.arange(len(responses) + 1)
        return sparse.bsr_array((responses, periods[:-1], periods)).tocsr()


class ClosedFormMarket(Game):
    """A game of `Owner`s without shared constraints."""

    def specialised(self, method: Any) -> Any:
        if type(method.server) is not Newton or method.transforms:
            return method
        markets = (cast(Owner, each).market for each in self.players)
        are_tied = any(each.has_ramps or len(each.stores) for each in markets)
        return replace(method, server=ClosedForm(method.server, HOURS if are_tied else 1))
