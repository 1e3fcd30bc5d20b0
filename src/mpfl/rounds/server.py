"""The server's half of each round, and what it measures on the way."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from mpfl.arrays import Array, compile_with, namespace
from mpfl.game.roster import Roster
from mpfl.local.work import Control
from mpfl.rounds.links import Links, Parts
from mpfl.rounds.method import Method
from mpfl.rounds.round import ServerSetup, ServerState, combine
from mpfl.rounds.snapshot import Snapshot, nest, part
from mpfl.server.pilot import Pilot

_DIVERGENT_GROWTH = 1e15


class Gauge(NamedTuple):
    """What the server has measured so far."""

    peak: Array
    """The largest ‖x‖ of the run."""
    limit: Array
    """The size beyond which the run has diverged. It is 0 until something has moved."""
    residual: Array
    """The length of the last increments, relative to `peak`."""
    squared_distance: Array
    """From the reference, if there is one."""
    diverged: Array


def combine_and_gauge(
    setup: ServerSetup,
    reference: Array | None,
    state: ServerState,
    gauge: Gauge,
    uplink: Parts,
    round: Array,
    pilot: Pilot | None = None,
) -> tuple[ServerState, Gauge, Parts]:
    """`combine`, with the readings that the history and the stopping rule need."""
    state, downlink, increments = combine(setup, state, uplink, round, pilot)
    xp = namespace(state.x)
    size = xp.linalg.norm(state.x)
    gauge = gauge._replace(peak=xp.maximum(gauge.peak, size), squared_distance=_squared_distance(state.x, reference))
    if increments is not None:
        length = xp.linalg.norm(increments)
        limit = xp.where((gauge.limit == 0) & (length > 0), _DIVERGENT_GROWTH * (gauge.peak + length), gauge.limit)
        residual = xp.where(length == 0, 0.0, length / xp.maximum(gauge.peak, length))
        # A pilot retreats from points at which a loss is not finite, and judges divergence itself.
        diverged = (pilot is None) & (~xp.isfinite(length) | ((length > 0) & (size > limit)))
        gauge = gauge._replace(limit=limit, residual=xp.where(xp.isfinite(length), residual, 1.0), diverged=diverged)
    return state, gauge, downlink


def _squared_distance(x: Array, reference: Array | None) -> Array:
    return np.float64(0.0) if reference is None else ((x - reference) ** 2).sum()


class Server:
    """Knows the roster and the method, and learns nothing else but messages. Use it with float64 enabled."""

    state: ServerState
    gauge: Gauge
    pilot: Pilot | None

    def __init__(
        self, roster: Roster, method: Method, *, seed: int, tol: float | None, reference: np.ndarray | None
    ) -> None:
        self.roster, self.method, self.reference, self._tol = roster, method, reference, tol
        self.links = Links(roster, method, np.arange(len(roster)))
        self.setup = ServerSetup(self.links, method.shares_strategy, np.uint64(seed))
        bind: Callable[..., Any] = compile_with if method.traceable else partial
        self._combine = bind(combine_and_gauge, self.setup, reference)
        self._last: tuple[ServerState | None, Any] = None, None
        self._bits: dict[tuple[Control | None, ...], tuple[int, int]] = {}

    def begin(self, x: np.ndarray) -> np.ndarray:
        """Start from the joint strategy `x`. Returns the view's table, which the players need to begin."""
        table = self.roster.view.table(x)
        self.state = ServerState(x, table, np.zeros_like(x) if self.links.priced else None)
        distance = _squared_distance(x, self.reference)
        self.gauge = Gauge(np.linalg.norm(x), np.float64(0.0), np.float64(1.0), distance, np.False_)
        server = self.method.server
        self.pilot = None if server is None else Pilot(server, self.roster, self.method.local.steerable, self._tol, x)
        return table

    @property
    def control(self) -> Control | None:
        """What the players are to do next."""
        return None if self.pilot is None else self.pilot.control

    def combine(self, round: int, uplink: Parts) -> Parts:
        """Take a round's uplink and return its downlink, which goes out behind the new `control`."""
        fetched, unfetched = self._last
        # Compiled code takes its own outputs back faster than their copies.
        carried = unfetched if fetched is self.state else (self.state, self.gauge)
        outcome = self._combine(*carried, uplink, np.int64(round), self.pilot)
        self.state, self.gauge, downlink = jax.tree.map(np.asarray, outcome)
        self._last = self.state, outcome[:2]
        return downlink

    def snapshot(self) -> Snapshot:
        """The state between two rounds."""
        pilot = {} if self.pilot is None else self.pilot.snapshot()
        return nest("state", self.state._asdict()) | nest("gauge", self.gauge._asdict()) | nest("pilot", pilot)

    def restore(self, snapshot: Snapshot) -> None:
        """The inverse of `snapshot`."""
        saved = part(snapshot, "state")
        self.begin(saved["x"])
        self.state = ServerState(saved["x"], saved["table"], saved.get("tolls"))
        self.gauge = Gauge(**part(snapshot, "gauge"))
        if self.pilot is not None:
            self.pilot.restore(part(snapshot, "pilot"))

    def bits(self, asked: Control | None, answered: Control | None) -> tuple[int, int]:
        """The bits up and down of a round that begins with one control and ends with another."""
        if (asked, answered) not in self._bits:
            self._bits[asked, answered] = self.links.bits_up(asked), self.links.bits_down(answered)
        return self._bits[asked, answered]
