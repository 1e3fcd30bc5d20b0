"""The paper's server: it passes the players' messages on, or the change that they make in an aggregate."""

import math
from typing import NamedTuple

import jax
import numpy as np

from mpfl.arrays import Array, namespace
from mpfl.errors import InputError
from mpfl.game.observation import View
from mpfl.game.roster import Roster
from mpfl.local.hosted import Hosted
from mpfl.local.increments import Increments, addressed, moved, point, sent_as
from mpfl.messages.channel import Channel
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


def combine(view: View, shares_strategy: bool, replica: Replica, decoded: Array) -> tuple[Replica, Array | None]:
    """Add the players' messages. Also returns the change in an aggregate, as it is sent."""
    xp = namespace(replica.x, decoded)
    x = moved(replica.x, decoded, shares_strategy)
    gauge = replica.gauge.after(xp.linalg.norm(decoded - replica.x if shares_strategy else decoded), xp.linalg.norm(x))
    if view.complete:
        return Replica(x, view.table(x), gauge), None
    change = (view.table(x) - replica.observation).astype(np.float32)
    return Replica(x, moved(replica.observation, change.astype(np.float64)), gauge), change


def answer(view: View, shares_strategy: bool, change: Array | None) -> Announcement:
    steps = {"steps": Relayed(sent_as(shares_strategy), to_everyone=view.complete)}
    return steps if change is None else steps | {"change": addressed(view, change)}


class Relay(ServerStrategy):
    """It holds the joint strategy. `channel` carries all the players' messages."""

    def __init__(self, channel: Channel, shares_strategy: bool) -> None:
        self.channel, self.shares_strategy = channel, shares_strategy

    def work(self, hosted: Hosted) -> Increments:
        return Increments(hosted, relayed=True, shares_strategy=self.shares_strategy)

    def init(self, setting: Setting) -> tuple[RelayState, Announcement]:
        x, view = setting.opening["x"], setting.roster.view
        state = self._first(Replica(x, view.table(x), Gauge.first(float(np.linalg.norm(x)))))
        return state, self.replica(state)

    def messages(self, state: RelayState) -> dict[str, Message]:
        return {sent_as(self.shares_strategy): Compressed()}

    def step(self, state: RelayState, received: Values) -> tuple[RelayState, Announcement]:
        public = self.setting.roster.view, self.shares_strategy
        replica, change = combine(*public, state.replica, received[sent_as(self.shares_strategy)])
        return self.advanced(state, replica, 1), answer(*public, change)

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
        return Status.CONVERGED if tol is not None and window.opened == state.rounds and window.error <= tol else None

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
        if roster.view.complete:
            return up, up * (len(roster) - 1)
        return up, 32 * len(roster) * roster.view.others_shape(roster.shapes[0]).size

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

    def _first(self, replica: Replica) -> RelayState:
        """A window is long enough for a sparsifier to have sent most coordinates."""
        cohorts = zip(self.channel.compressors, self.channel.partition.widths, strict=True)
        omega = max(compressor.omega(width) or 0.0 for compressor, width in cohorts)
        return RelayState(replica, 0, Window(math.ceil(8 * (1 + omega))), replica.x)

    def _close_window(self, state: RelayState) -> RelayState:
        x, _, gauge = jax.tree.map(np.asarray, state.replica)
        window = state.window.next(state.rounds, float(np.linalg.norm(x - state.anchor)), gauge)
        return state._replace(window=window, anchor=x)
