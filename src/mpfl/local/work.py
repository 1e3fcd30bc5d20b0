"""What a player does between two messages."""

from abc import abstractmethod
from typing import ClassVar, NamedTuple

import numpy as np

from mpfl.arrays import Array, Part, PyTree
from mpfl.oracles.jax.group import Group


class Situation(NamedTuple):
    """What a group of players knows at the start of a round, with a row per member."""

    x: Array
    others: Array
    seed: Array
    round: Array
    first_round: Array = 0
    """The rounds of the runs that this one continues. Random numbers are drawn for `first_round + round`."""


class Proposal(NamedTuple):
    """A group's work, with a row per member."""

    target: Array
    """Where each member would move to."""
    memory: PyTree
    oracle_calls: Array


class LocalWork(Part):
    traceable: ClassVar[bool] = True
    """Whether `propose` can run inside a compiled loop."""

    def prepare(self, group: Group, seed: np.uint64) -> PyTree:
        """What `propose` will be given for this group. Raises `InputError` if the work cannot be done on it."""
        return group

    def start(self, x: np.ndarray, others: np.ndarray) -> PyTree:
        """The memory that a group begins with."""
        return None

    @abstractmethod
    def propose(self, prepared: PyTree, situation: Situation, memory: PyTree) -> Proposal: ...
