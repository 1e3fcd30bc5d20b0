"""All that passes between the server and the players, wherever those are."""

import math
from typing import NamedTuple, Protocol

import numpy as np

from mpfl.messages.message import Values
from mpfl.rounds.round import BLACK_BOXES, NORMS, RESOLUTION, VERDICT, Opening, Proposers, Question, Task, play_round
from mpfl.rounds.server import Server
from mpfl.server.accuracy import yardstick
from mpfl.snapshot import Snapshot

_RESOLUTIONS, _LOOSEST_TOL = 10, 1e-2

Rows = dict[str, np.ndarray]
"""The record of some rounds, by column: `bits_up`, `bits_down`, `oracle_calls`, and what was measured."""


class Players(Proposers, Protocol):
    """All the players, as the server reaches them. A `Site` that hosts everyone is one, and so is each transport."""

    def fingerprints(self) -> np.ndarray:
        """A number for each player that changes when its private knowledge does."""

    def open(self, opening: Opening) -> None: ...

    def report(self) -> Values:
        """The players' part of the result, as flat arrays in player order."""

    def are_all_present(self) -> bool:
        """Whether a snapshot can be taken without waiting for one that is away."""

    def snapshot(self) -> Snapshot:
        """What `restore` needs to put the players back where they are now, between two rounds."""

    def restore(self, snapshot: Snapshot) -> None: ...


class Verdict(NamedTuple):
    """What the server learns from the equilibrium check."""

    discontent: int
    only_by_sampling: bool
    distance: float
    """The 2-norm of the discontent players' relative distances from a best response."""
    in_doubt: int
    """How many players cannot tell whether rounding hides a force on them."""


class Engine:
    """Runs rounds one at a time."""

    def __init__(self, server: Server, players: Players) -> None:
        self.server, self.players = server, players

    def open(self, opening: Opening, round: int = 0) -> None:
        """Begin a strategy, on both sides. The opening exchange is not counted."""
        server, players = self.server, self.players
        server.open(opening)
        players.open(opening)
        received = players.ask(Question(Task.OPEN, {**server.strategy.opening(server.roster), **BLACK_BOXES}, round))
        self._has_black_boxes = bool(received.pop("black_boxes"))
        players.announce(server.begin(received))

    def advance(self, round: int, most: int) -> Rows:
        """Run at least one and at most `most` rounds from `round` on, and none after one that ends the run."""
        server, bits_up = self.server, self.server.bits_up()
        announcement, calls = play_round(server, self.players, round)
        row = {"bits_up": bits_up, "bits_down": server.bits_down(announcement), "oracle_calls": calls}
        readings = server.strategy.readings(server.state) | self.error(round)
        return {name: np.array([value]) for name, value in (row | readings).items()}

    def attainable(self, round: int, tol: float) -> float:
        """`tol`, or the relative accuracy that the noise of black boxes leaves here, if that is less."""
        if not self._has_black_boxes:
            return tol
        sums = self.players.ask(Question(Task.MEASURE, RESOLUTION, round))
        size, resolution = (math.sqrt(abs(sums[name])) for name in RESOLUTION)
        return max(tol, min(_LOOSEST_TOL, _RESOLUTIONS * resolution / yardstick(size, max(size, 1.0))))

    def error(self, round: int) -> dict[str, float]:
        """The `squared_distance` from the reference, if there is one."""
        server, reference = self.server, self.server.opening.reference
        if reference is None:
            return {}
        if (x := server.strategy.strategies(server.state)) is not None:
            return {"squared_distance": float(((x - reference) ** 2).sum())}
        return {"squared_distance": float(self._norms(round)["squared_distance"])}

    def check(self, round: int, tol: float) -> Verdict:
        """Ask each player whether it could do better alone. The exchange is not counted."""
        server = self.server
        if (size := server.strategy.size(server.state)) is None:
            size = math.sqrt(self._norms(round)["squared_size"])
            size = yardstick(size, max(size, 1.0))
        answers = self.players.ask(Question(Task.CHECK, VERDICT, round, size, tol))
        discontent, certainly, in_doubt = answers["discontent"].tolist()
        return Verdict(discontent, discontent and not certainly, math.sqrt(abs(answers["squared_regret"])), in_doubt)

    def _norms(self, round: int) -> Values:
        return self.players.ask(Question(Task.MEASURE, NORMS, round))
