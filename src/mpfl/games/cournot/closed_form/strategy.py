"""The server's half, and the game that asks for it."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from mpfl.game.game import Game
from mpfl.games.cournot.closed_form.work import OwnersWork
from mpfl.local.hosted import Hosted, Work
from mpfl.messages.message import Values
from mpfl.server.newton.strategy import Newton
from mpfl.server.separable import Separable
from mpfl.storage.tables.hourly import HOURS


@dataclass(frozen=True)
class ClosedForm(Separable):
    """Nothing ties one day to another, so the owners' response is a matrix for each day."""

    def work(self, hosted: Hosted) -> Work:
        return OwnersWork(hosted)

    def _response_shape(self, size: int) -> tuple[int, ...]:
        return size // HOURS, HOURS, HOURS

    def _response(self, state: Values, by_day: np.ndarray) -> sparse.csr_array:
        days = np.arange(len(by_day) + 1)
        return sparse.bsr_array((by_day, days[:-1], days)).tocsr()


class ClosedFormMarket(Game):
    """A game of `Owner`s without shared constraints."""

    def specialised(self, method: Any) -> Any:
        is_plain = type(method.server) is Newton and not method.transforms
        return replace(method, server=ClosedForm(method.server)) if is_plain else method
