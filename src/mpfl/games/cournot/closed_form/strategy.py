"""The server's half."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
from scipy import sparse

from mpfl.game.roster import Roster
from mpfl.games.cournot.closed_form.work import PartiesWork, Party, UnfitWork
from mpfl.games.cournot.market import Rules
from mpfl.local.hosted import Hosted, Work
from mpfl.messages.message import Message, Summed, Values
from mpfl.server.closed_form import ClosedForm
from mpfl.server.strategy import ServerStrategy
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

    def work(self, hosted: Hosted) -> Work:
        markets = [each.market for each in hosted.players if isinstance(each, Party) and each.market is not None]
        is_tied = self.hours < HOURS and any(each.has_ramps or len(each.stores) for each in markets)
        if is_tied or len(markets) < len(hosted.players):
            return UnfitWork(hosted, self.shapes(hosted.roster)[0], is_tied)
        return PartiesWork(hosted, self.hours)

    def opening(self, roster: Roster) -> Mapping[str, Message]:
        return {**super().opening(roster), "tied": Summed((), "int32")}

    def successors(self) -> Mapping[str, ServerStrategy]:
        return {**super().successors(), **({"market": replace(self, hours=HOURS)} if self.hours < HOURS else {})}

    def hand_over(self, state: Values) -> str | None:
        """Ramps are private, so only the opening shows whether they, or stores, make a period a whole day."""
        return "market" if self.hours < HOURS and self.setting.opening["tied"] else super().hand_over(state)

    def shapes(self, roster: Roster) -> tuple[int, tuple[int, ...]]:
        periods, side = self.days * HOURS // self.hours, (1 + self.is_capped + self.rows) * self.hours
        return periods * side, (periods, side, side)

    @cached_property
    def to_outputs(self) -> sparse.csr_array:
        places = self._places.ravel()
        return sparse.csr_array((np.ones(len(places)), (places, np.arange(len(places)))))

    def response(self, sent: np.ndarray) -> sparse.csr_array:
        periods, rows, columns = np.nonzero(sent)
        where = self._places[periods, rows], self._places[periods, columns]
        return sparse.csr_array((sent[periods, rows, columns], where), 2 * self.to_outputs.shape[:1])

    def announced(self, point: np.ndarray) -> np.ndarray:
        return point[self._places.ravel()]

    @cached_property
    def _places(self) -> np.ndarray:
        """By period, among each hour's sales, each day's emissions, and the network's rows by day, row and hour."""
        hours = self.days * HOURS
        parts = [
            np.arange(hours).reshape(self.days, 1, HOURS),
            hours + np.arange(self.days).repeat(HOURS * self.is_capped).reshape(self.days, -1, HOURS),
            hours + self.days * self.is_capped + np.arange(hours * self.rows).reshape(self.days, -1, HOURS),
        ]
        by_period = np.hstack(parts).reshape(self.days, -1, HOURS // self.hours, self.hours).swapaxes(1, 2)
        return by_period.reshape(hours // self.hours, -1)


def closed_form_of(rules: Rules) -> Callable[[ServerStrategy], Market] | None:
    """For `Roster.closed_form`."""
    if not rules.has_closed_form:
        return None
    return partial(Market, days=rules.days, hours=1, is_capped=rules.emissions_cap is not None, rows=len(rules.limits))
