"""Repeating the round, wherever the players are."""

from typing import NamedTuple, Protocol

import numpy as np

from mpfl.local.deviation import Deviations
from mpfl.local.work import Control
from mpfl.rounds.links import Parts
from mpfl.rounds.server import Server
from mpfl.rounds.snapshot import Snapshot


class Players(Protocol):
    """All the players, as the server reaches them. A `Site` that hosts everyone is one, and so is each transport."""

    def opening(self, start: np.ndarray | None) -> np.ndarray: ...

    def begin(self, x: np.ndarray, table: np.ndarray) -> None: ...

    def propose(self, round: int, control: Control | None) -> tuple[Parts, int]: ...

    def commit(self, round: int, control: Control | None, downlink: Parts) -> None: ...

    def strategies(self) -> np.ndarray: ...

    def deviations(self, as_round: bool = False) -> Deviations:
        """`as_round` tells a transport that these messages count among the result's bits."""

    def fingerprints(self) -> np.ndarray:
        """A number for each player that changes when its private knowledge does."""

    def snapshot(self) -> Snapshot:
        """What `restore` needs to put the players back where they are now, between two rounds."""

    def restore(self, snapshot: Snapshot) -> None: ...


class Rows(NamedTuple):
    """The record of some rounds, with an entry per round."""

    bits_up: np.ndarray
    bits_down: np.ndarray
    oracle_calls: np.ndarray
    residual: np.ndarray
    squared_distance: np.ndarray

    @staticmethod
    def one(*values: float) -> "Rows":
        return Rows(*(np.array([value]) for value in values))


class Engine:
    """Runs rounds one at a time."""

    def __init__(self, server: Server, players: Players) -> None:
        self.server, self.players = server, players

    def advance(self, round: int, most: int) -> Rows:
        """Run at least one and at most `most` rounds from `round` on, and none after one that diverges."""
        server, asked = self.server, self.server.control
        uplink, calls = self.players.propose(round, asked)
        downlink = server.combine(round, uplink)
        self.players.commit(round, server.control, downlink)
        return Rows.one(
            *server.bits(asked, server.control), calls, server.gauge.residual, server.gauge.squared_distance
        )
