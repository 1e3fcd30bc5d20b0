"""What a player does between two messages."""

from abc import abstractmethod
from enum import IntEnum
from typing import ClassVar, NamedTuple

import numpy as np

from mpfl.arrays import Array, Part, PyTree
from mpfl.oracles.jax.group import Group


class Mode(IntEnum):
    """What the server asks of the players next."""

    RESPOND = 0
    CALIBRATE = 1
    """Report how strongly the variables act on each other, instead of an increment."""
    OPTIMISTIC_START = 2
    OPTIMISTIC = 3
    """Respond, expecting the others' last move to be repeated."""


class Control(NamedTuple):
    """The two bytes with which an accelerating server opens each message. The paper's methods send none."""

    mode: Mode = Mode.RESPOND
    damping_exponent: int = 0
    step_bits: int = 0
    """The width of the step that follows, a multiple of two up to 32. With 0 there is no step."""

    @property
    def damping(self) -> float:
        """The proximal weight, relative to each coordinate's stiffness."""
        return 2.0**self.damping_exponent

    def to_bytes(self) -> bytes:
        return bytes([self.mode << 6 | self.step_bits // 2, self.damping_exponent + 128])

    @staticmethod
    def from_bytes(octets: bytes) -> "Control":
        first, second = octets
        return Control(Mode(first >> 6), second - 128, 2 * (first & 63))


class Situation(NamedTuple):
    """What a group of players knows at the start of a round, with a row per member."""

    x: Array
    others: Array
    seed: Array
    round: Array
    first_round: Array = 0
    """The rounds of the runs that this one continues. Random numbers are drawn for `first_round + round`."""
    prices: Array | None = None
    """The shared constraints' price for each coordinate."""
    scales: tuple[Array, Array] | None = None
    """The units that the server proposes for `x` and for `others`, if it does."""
    control: Control | None = None


class Proposal(NamedTuple):
    """A group's work, with a row per member."""

    target: Array | None
    """Where each member would move to."""
    note: Array | None
    """What the server's mode asks for besides."""
    memory: PyTree
    oracle_calls: Array


class LocalWork(Part):
    traceable: ClassVar[bool] = True
    """Whether `propose` can run inside a compiled loop."""
    steerable: ClassVar[bool] = False
    """Whether it follows a server's `Control` and pays coordinate prices."""

    def prepare(self, group: Group, seed: np.uint64) -> PyTree:
        """What `propose` will be given for this group. Raises `InputError` if the work cannot be done on it."""
        return group

    def start(self, x: np.ndarray, others: np.ndarray) -> PyTree:
        """The memory that a group begins with."""
        return None

    @abstractmethod
    def propose(self, prepared: PyTree, situation: Situation, memory: PyTree) -> Proposal: ...
