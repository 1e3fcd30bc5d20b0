"""Newton's method for a large population of separable quadratic losses."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from mpfl.game.observation import Sum
from mpfl.game.roster import Roster
from mpfl.local.hosted import Hosted, Work
from mpfl.local.separable.work import SeparableWork
from mpfl.server.closed_form import ClosedForm

_FEWEST_PLAYERS = 2000
_LONGEST_TOTAL = 512


@dataclass(frozen=True)
class Separable(ClosedForm):
    """The players send their total, and its responses to that total and to a price on each coordinate."""

    @staticmethod
    def suits(roster: Roster) -> bool:
        """As far as the public description tells. The players then say whether their losses and sets do."""
        return (
            isinstance(roster.observe, Sum)
            and len(roster) >= _FEWEST_PLAYERS
            and roster.contributions is None
            and roster.axis is None
            and roster.sizes[0] <= _LONGEST_TOTAL
            and (roster.shared is None or (roster.shared.is_linear and roster.shared.size <= _LONGEST_TOTAL))
        )

    def work(self, hosted: Hosted) -> Work:
        assert isinstance(hosted.roster.observe, Sum)
        return SeparableWork(hosted, hosted.roster.observe.divisor(len(hosted.roster)))

    def shapes(self, roster: Roster) -> tuple[int, tuple[int, ...]]:
        size = int(roster.sizes[0])
        return size, (2, size, size)

    @cached_property
    def to_outputs(self) -> sparse.csr_array | None:
        return None if self._usage is None else sparse.csr_array(np.vstack([np.eye(self._usage.shape[1]), self._usage]))

    def response(self, sent: np.ndarray) -> sparse.csr_array:
        assert self._usage is not None
        on_total = np.hstack([sent[0], sent[1] @ self._usage.T])
        return sparse.csr_array(np.vstack([on_total, self._usage @ on_total]))

    def announced(self, point: np.ndarray) -> np.ndarray:
        """The total and the price of each coordinate."""
        total, prices = np.split(point, self.setting.roster.sizes[:1])
        return np.stack([total, prices @ self._usage]) if len(prices) else total[None]

    @cached_property
    def _usage(self) -> np.ndarray | None:
        roster = self.setting.roster
        return np.zeros((0, roster.sizes[0])) if roster.shared is None else roster.shared.of_total()
