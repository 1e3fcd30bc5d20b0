"""The paper's server, with the aggregate compressed on its way down.

It sends what the players' observation still lacks, so nothing is lost for good and the fixed points are the same.
"""

import math
from typing import Any

import jax
import numpy as np

from mpfl.errors import InputError
from mpfl.game.roster import Roster
from mpfl.local.downlink import Decoding, SummedDecoding, decoded, streams
from mpfl.local.hosted import Hosted
from mpfl.local.increments import moved
from mpfl.messages.channel import Channel
from mpfl.messages.compressors import Compressor
from mpfl.messages.message import Announcement, Sliced, Values
from mpfl.server.relay import Relay, RelayState, Replica
from mpfl.server.summed_relay import SummedRelay
from mpfl.server.termination import Window
from mpfl.status import Status


class CompressingRelay(Relay):
    def __init__(self, channel: Channel, shares_strategy: bool, downlink: Compressor, roster: Roster) -> None:
        super().__init__(channel, shares_strategy)
        if roster.view.complete:
            raise InputError(
                "downlink needs Sum, Mean or Neighbors: without them, increments come down as they went up"
            )
        self.downlink, self._width = downlink, roster.view.others_shape(roster.shapes[0]).size
        self._rows = np.arange(len(roster) if roster.view.personal else 1)
        try:
            downlink.require_dimension(self._width)
        except InputError as error:
            raise InputError(f"the downlink: {error}") from None

    def work(self, hosted: Hosted) -> Any:
        return Decoding(hosted, self.downlink, relayed=True, shares_strategy=self.shares_strategy)

    def step(self, state: RelayState, received: Values) -> tuple[RelayState, Announcement]:
        setting, before = self.setting, np.asarray(state.replica.observation)
        keys = streams(setting.seed, self._rows, setting.first_round + state.rounds)
        state, announcement = super().step(state, received)
        messages = self.downlink.encode_rows(self._true(state) - before, keys)
        observation = moved(before, decoded(self.downlink, messages, keys, self._width))
        del announcement["change"]
        for place, leaf in enumerate(map(np.asarray, jax.tree.leaves(messages))):
            personal = setting.roster.view.personal
            announcement[f"change.{place}"] = Sliced(leaf.ravel(), leaf[0].size) if personal else leaf
        return state._replace(replica=state.replica._replace(observation=observation)), announcement

    def terminate(self, state: RelayState) -> Status | None:
        """Players who are at rest on an old observation have not converged."""
        status = super().terminate(state)
        if status is Status.CONVERGED:
            lag = np.linalg.norm(self._true(state) - state.replica.observation)
            return status if lag <= (self.setting.tol or 0.0) * self.size(state) else None
        return status

    def most_bits_down(self, state: RelayState) -> int:
        message = self.downlink.encode_rows(np.zeros((1, self._width)), np.zeros(1, np.uint64))
        return 8 * len(self.setting.roster) * sum(leaf.nbytes for leaf in jax.tree.leaves(message))

    def _true(self, state: RelayState) -> np.ndarray:
        return np.asarray(self.setting.roster.view.table(np.asarray(state.replica.x)))

    def _first(self, replica: Replica) -> RelayState:
        state = super()._first(replica)
        rounds = math.ceil(8 * (1 + (self.downlink.omega(self._width) or 0.0)))
        return state._replace(window=Window(max(state.window.shortest, rounds)))


class CompressingSummedRelay(CompressingRelay, SummedRelay):
    """The same under masks."""

    def work(self, hosted: Hosted) -> Any:
        return SummedDecoding(hosted, self.downlink, shares_strategy=self.shares_strategy)

    def _true(self, state: RelayState) -> np.ndarray:
        return np.asarray(state.replica.x)[None]
