"""The paper's server for `Sum` and `Mean` where it may learn only sums: it holds the total, and no strategy."""

import math
from typing import Any

import numpy as np

from mpfl.game.roster import Roster
from mpfl.local.hosted import Hosted
from mpfl.local.summed_increments import SummedIncrements, kept_count, kept_entries
from mpfl.messages.message import Announcement, Message, Summed, Values
from mpfl.server.relay import Relay, RelayState, Replica, follow
from mpfl.server.strategy import Setting
from mpfl.server.termination import Gauge, Window


class SummedRelay(Relay):
    """In its state, `x` is the total, and `anchor` is the distance from where the window began."""

    def work(self, hosted: Hosted) -> SummedIncrements:
        return SummedIncrements(hosted, shares_strategy=self.shares_strategy, downlink=self.downlink)

    def opening(self, roster: Roster) -> dict[str, Message]:
        assert roster.total is not None
        return {"total": Summed((roster.total.size,)), "squares": Summed()}

    def init(self, setting: Setting) -> tuple[RelayState, Announcement]:
        total, size = setting.opening["total"], math.sqrt(setting.opening["squares"])
        self._kept = kept_count(setting.roster, self.channel.compressors)
        state = self._first(Replica(total, total[None], Gauge.first(size)))._replace(anchor=0.0)
        return state, self.replica(state)

    def messages(self, state: RelayState) -> dict[str, Message]:
        # The start's size says nothing of the first step's. The scale changes seldom, since a new one must be sent.
        size = float(state.replica.gauge.size) if state.replica.gauge.limit else 0.0
        scale = 256.0 ** math.ceil(math.log(size, 256)) if 1e-70 < size < 1e70 else None
        total = Summed((self._kept or len(state.replica.x),), finite=False, scale=scale)
        return {"total": total, "squares": Summed((3,), finite=False, counted=False)}

    def step(self, state: RelayState, received: Values) -> tuple[RelayState, Announcement]:
        (total, observation, gauge), (length, size, distance) = state.replica, np.sqrt(received["squares"])
        if not np.isfinite(received["total"]).all():
            length = np.inf
        elif self._kept is None:
            total = received["total"]
        else:
            setting, total = self.setting, np.zeros_like(total) if self.shares_strategy else total.copy()
            kept = kept_entries(self._kept, len(total), np.uint64(setting.seed), setting.first_round + state.rounds)
            total[kept] = received["total"]
        observation, change = follow(self._down, observation, total[None], state.rounds)
        replica = Replica(total, observation, gauge.after(length, size))
        state = self.advanced(state._replace(anchor=distance), replica, 1)
        return state, change | ({"new_window": np.zeros(0)} if state.window.opened == state.rounds else {})

    def outcome(self, state: RelayState) -> dict[str, Any]:
        assert self.setting.roster.total is not None
        return {"total": self.setting.roster.total.unravel(state.replica.x)}

    def strategies(self, state: RelayState) -> None:
        return None

    def replica(self, state: RelayState) -> Announcement:
        return {"observation": state.replica.observation}

    def save(self, state: RelayState) -> Values:
        saved = super().save(state)
        return {"total" if name == "x" else name: value for name, value in saved.items()}

    def restore(self, saved: Values, version: int) -> RelayState:
        if "total" in saved:
            return super().restore(saved | {"x": saved["total"]}, version)
        state = super().restore(saved, version)  # of a run that began without masks
        replica = state.replica._replace(x=self.setting.roster.view.table(saved["x"])[0])
        window = Window(
            state.window.shortest, state.rounds, error=state.window.error if self.terminate(state) else np.inf
        )
        return state._replace(replica=replica, window=window, anchor=0.0)

    def _true(self, state: RelayState) -> np.ndarray:
        return np.asarray(state.replica.x)[None]

    def _close_window(self, state: RelayState) -> RelayState:
        return state._replace(
            window=state.window.next(state.rounds, float(state.anchor), state.replica.gauge), anchor=0.0
        )
