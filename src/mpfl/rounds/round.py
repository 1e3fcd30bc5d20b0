"""One round, written once: the players propose, the server combines, the players commit.

A runner only decides where the two halves run, and whether inside a compiled loop.
"""

from collections.abc import Mapping
from enum import IntEnum
from typing import NamedTuple, Protocol

import numpy as np

from mpfl.arrays import Array
from mpfl.messages.message import Announcement, Message, Summed, Values

ORACLE_CALLS = {"oracle_calls": Summed((), "int64", counted=False)}
"""Goes with every round's messages."""
NORMS = {name: Summed(finite=False) for name in ("squared_size", "squared_distance")}
"""Of the strategies, and of their difference from the reference."""
BLACK_BOXES = {"black_boxes": Summed((), "int32")}
"""Goes with the opening's messages. If there are any, `RESOLUTION` is asked for after each round."""
RESOLUTION = {name: Summed(finite=False) for name in ("squared_size", "squared_resolution")}
VERDICT = {"discontent": Summed((3,), "int64"), "squared_regret": Summed(finite=False)}
"""How many players would rather move, how many of those even without fresh samples, and how many are in doubt.
Then the squared distances of the first."""


class Task(IntEnum):
    OPEN = 0
    PROPOSE = 1
    CHECK = 2
    MEASURE = 3


class Question(NamedTuple):
    """Something that every player is to answer."""

    task: Task
    messages: Mapping[str, Message]
    round: Array
    size: float = 0.0
    """For the check, as is `tol`."""
    tol: float = 0.0
    counted: bool = False
    """Whether the messages that say so count among the result's bits."""


class Opening(NamedTuple):
    """How the players begin under a strategy. Vectors are flat."""

    start: np.ndarray | None = None
    reference: np.ndarray | None = None
    first_round: int = 0
    stage: tuple[str, ...] = ()
    """The names of the successors that lead from the method's own strategy to this one."""
    handed_over: bool = False
    """Whether to start from where the players are."""


class Proposers(Protocol):
    def ask(self, question: Question) -> Values:
        """The players' messages, added up or joined. A `Compressed` one stays encoded."""

    def announce(self, announcement: Announcement, counted: bool = False) -> None: ...


class Combiner(Protocol):
    def messages(self) -> Mapping[str, Message]: ...

    def combine(self, uplink: Values, round: Array) -> Announcement: ...


def play_round(server: Combiner, players: Proposers, round: Array, counted: bool = True) -> tuple[Announcement, Array]:
    """Returns what was announced, and the oracle calls made."""
    uplink = players.ask(Question(Task.PROPOSE, {**server.messages(), **ORACLE_CALLS}, round, counted=counted))
    calls = uplink.pop("oracle_calls")
    announcement = server.combine(uplink, round)
    players.announce(announcement, counted)
    return announcement, calls
