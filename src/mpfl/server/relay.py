"""The paper's server: it passes the players' messages on, or the change that they make in an aggregate."""

import math
from functools import cached_property
from typing import NamedTuple

import jax
import numpy as np

from mpfl.arrays import Array, namespace
from mpfl.errors import InputError
from mpfl.game.observation import View
from mpfl.game.roster import Roster
from mpfl.local.hosted import Hosted
from mpfl.local.increments import Increments, moved, point, sent_as
from mpfl.messages.channel import Channel
from mpfl.messages.compressors import Compressor
from mpfl.messages.downlink import DownlinkCodec
from mpfl.messages.message import Announcement, Compressed, Message, Relayed, Values
from mpfl.server.accuracy import yardstick
from mpfl.server.strategy import ServerStrategy, Setting
from mpfl.server.termination import Gauge, Window
from mpfl.status import Status


class Replica(NamedTuple):
    """The part of the state that each round changes."""

    x: Array
    observation: Array
    """As the players have it, which trails the true one by the last message's rounding."""
    gauge: Gauge


class RelayState(NamedTuple):
    replica: Replica
    rounds: int
    window: Window
    anchor: Array
    """Where the window began."""
    failed_distance: float = math.inf
    """The players' distance from a best response when the check last failed."""


def combine(
    view: View, shares_strategy: bool, downlink: DownlinkCodec | None, replica: Replica, decoded: Array, round: Array
) -> tuple[Replica, Announcement]:
    """Add the players' messages, and answer them."""
    xp = namespace(replica.x, decoded)
    x = moved(replica.x, decoded, shares_strategy)
    gauge = replica.gauge.after(xp.linalg.norm(decoded - replica.x if shares_strategy else decoded), xp.linalg.norm(x))
    observation, change = follow(downlink, replica.observation, view.table(x), round)
    return Replica(x, observation, gauge), {"steps": Relayed(sent_as(shares_strategy), view.complete)} | change


def follow(downlink: DownlinkCodec | None, observation: Array, true: Array, round: Array) -> tuple[Array, Announcement]:
    """Send what the players' observation lacks. Returns what they then have."""
    if downlink is None:
        return true, {}
    change = downlink.encode(true - observation, round)
    return moved(observation, downlink.decode(change, round)), downlink.announced(change)


class Relay(ServerStrategy):
    """It holds the joint strategy. `channel` carries all the players' messages. The rest is as in `Method`."""

    def __init__(self, channel: Channel, shares_strategy: bool, downlink: Compressor | None = None) -> None:
        self.channel, self.shares_strategy, self.downlink = channel, shares_strategy, downlink

    def work(self, hosted: Hosted) -> Increments:
        return Increments(hosted, relayed=True, shares_strategy=self.shares_strategy, downlink=self.downlink)

    def init(self, setting: Setting) -> tuple[RelayState, Announcement]:
        x, view = setting.opening["x"], setting.roster.view
        state = self._first(Replica(x, view.table(x), Gauge.first(float(np.linalg.norm(x)))))
        return state, self.replica(state)

    def messages(self, state: RelayState) -> dict[str, Message]:
        return {sent_as(self.shares_strategy): Compressed()}

    def step(self, state: RelayState, received: Values) -> tuple[RelayState, Announcement]:
        public = self.setting.roster.view, self.shares_strategy, self._down
        replica, announcement = combine(*public, state.replica, received[sent_as(self.shares_strategy)], state.rounds)
        return self.advanced(state, replica, 1), announcement

    def horizon(self, state: RelayState) -> float:
        """How many rounds may run before `advanced` must see one."""
        return math.inf if self.setting.tol is None else state.window.closes - state.rounds

    def advanced(self, state: RelayState, replica: Replica, rounds: int) -> RelayState:
        """The state after so many rounds have led to `replica`."""
        state = state._replace(replica=replica, rounds=state.rounds + rounds)
        return self._close_window(state) if self.horizon(state) <= 0 else state

    def terminate(self, state: RelayState) -> Status | None:
        if state.replica.gauge.diverged:
            return Status.DIVERGED
        tol, window = self.setting.tol, state.window
        if tol is None or window.opened != state.rounds or not window.error <= tol:
            return None
        # Players who are at rest on an old observation have not converged.
        lag = 0.0 if self.downlink is None else np.linalg.norm(self._true(state) - state.replica.observation)
        return Status.CONVERGED if lag <= tol * self.size(state) else None

    def closing(self, state: RelayState) -> tuple[RelayState, Announcement] | None:
        if state.rounds == state.window.opened:
            return None
        closed = self._close_window(state)
        return (closed, {}) if self.terminate(closed) else None

    def retry(self, state: RelayState, distance: float) -> RelayState | None:
        if distance > state.failed_distance / 2 or distance == math.inf:
            return None
        return state._replace(failed_distance=distance, window=state.window._replace(error=math.inf))

    def readings(self, state: RelayState) -> dict[str, float]:
        return {"residual": float(state.replica.gauge.residual)}

    def strategies(self, state: RelayState) -> np.ndarray | None:
        return np.asarray(state.replica.x)

    def size(self, state: RelayState) -> float:
        return yardstick(float(state.replica.gauge.size), float(state.replica.gauge.peak))

    def replica(self, state: RelayState) -> Announcement:
        return point(self.setting.roster, np.asarray(state.replica.x), np.asarray(state.replica.observation))

    def most_bits_down(self, state: RelayState) -> int:
        return self.bits(self.setting.roster)[1]

    def bits(self, roster: Roster) -> tuple[int, int]:
        """Up and down, in every round."""
        up = 8 * self.channel.total_bytes
        down = DownlinkCodec.of(roster, self.channel.players, self.downlink)
        return up, up * (len(roster) - 1) if down is None else len(roster) * down.bits

    def save(self, state: RelayState) -> Values:
        x, observation, gauge = state.replica
        rest = {"rounds": state.rounds, "anchor": state.anchor, "failed_distance": state.failed_distance}
        return {"x": x, "observation": observation, **gauge._asdict(), **state.window._asdict(), **rest}

    def restore(self, saved: Values, version: int) -> RelayState:
        saved = super().restore(saved, version)
        if "x" not in saved:
            raise InputError("the checkpoints are those of a masked run, which cannot go on without masks")
        replica = Replica(saved["x"], saved["observation"], Gauge(*(saved[name] for name in Gauge._fields)))
        window = Window(*(saved[name].item() for name in Window._fields))
        return RelayState(replica, int(saved["rounds"]), window, saved["anchor"], float(saved["failed_distance"]))

    @cached_property
    def _down(self) -> DownlinkCodec | None:
        setting = self.setting
        return DownlinkCodec.of(setting.roster, self.channel.players, self.downlink, setting.seed, setting.first_round)

    def _true(self, state: RelayState) -> np.ndarray:
        """The observation."""
        return np.asarray(self.setting.roster.view.table(np.asarray(state.replica.x)))

    def _first(self, replica: Replica) -> RelayState:
        """A window is long enough for a sparsifier to have sent most coordinates."""
        cohorts = zip(self.channel.compressors, self.channel.partition.widths, strict=True)
        omega = max(compressor.omega(width) or 0.0 for compressor, width in cohorts)
        omega = max(omega, 0.0 if self._down is None else self._down.omega)
        return RelayState(replica, 0, Window(math.ceil(8 * (1 + omega))), replica.x)

    def _close_window(self, state: RelayState) -> RelayState:
        x, _, gauge = jax.tree.map(np.asarray, state.replica)
        window = state.window.next(state.rounds, float(np.linalg.norm(x - state.anchor)), gauge)
        return state._replace(window=window, anchor=x)
