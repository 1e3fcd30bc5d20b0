"""The players who run in one process, and their half of a server strategy's rounds."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import jax
import numpy as np

from mpfl import hashing
from mpfl.arrays import Array, PyTree, to_numpy
from mpfl.errors import InputError
from mpfl.game.blame import naming
from mpfl.game.partition import Partition
from mpfl.game.player import Player
from mpfl.game.roster import Roster
from mpfl.local.work import LocalWork
from mpfl.messages.compressors import Compressor
from mpfl.messages.message import Values
from mpfl.messages.transform import Transform
from mpfl.oracles.jax.group import Group
from mpfl.oracles.jax.stacking import build_groups


@dataclass(eq=False)
class Hosted:
    """The players at one site: all of them locally, one in a federation, a share of them on a cluster.

    A flat vector holds their coordinates joined in player order.
    """

    roster: Roster
    indices: np.ndarray
    """Their places in the roster, which follow each other."""
    players: Sequence[Player]
    local: LocalWork
    """The method's local work."""
    compressors: Compressor | Sequence[Compressor]
    """The method's compressor, or one for each player of the roster."""
    public_seed: np.uint64
    private_seed: np.uint64
    start: np.ndarray
    """Where they begin, flat and perhaps outside their sets: `x0`, `start=`, or the point of a hand-over."""
    first_round: int = 0
    """The rounds of the runs that this one continues. Add it to the round when drawing random numbers."""
    folder: Path | None = None
    """A private folder of a federation's player, for what must outlast a return to a checkpoint."""
    transforms: Sequence[Transform] = ()
    """The method's. If there are any, one player is hosted alone."""
    searches: bool = True
    """Whether the check searches widely a loss that is not proved convex. A solve that is checked later need not."""
    masked: bool = False
    """Whether only `Summed` messages can be sent."""

    @cached_property
    def _stacked(self) -> tuple[list[Group], Partition]:
        groups, grouping = build_groups(self.roster, self.indices.tolist(), self.players)
        return jax.device_put(groups), grouping

    @property
    def groups(self) -> list[Group]:
        """The players, stacked by form. They are traced on first use."""
        return self._stacked[0]

    @property
    def grouping(self) -> Partition:
        """Splits a flat vector into a matrix for each group, and joins those again."""
        return self._stacked[1]

    def prepare(self) -> list[PyTree]:
        """Each group as the local work takes it."""
        prepared = []
        for group in self.groups:
            with naming(self.roster.names[group.index[0]]):
                prepared.append(self.local.prepare(group, self.private_seed))
        return prepared

    def transformed(self, name: str, value: Array, round: int, purpose: int = 1) -> np.ndarray:
        """A value after the transforms. The site calls this on all that is sent, with its task as the `purpose`."""
        value = np.asarray(value)
        for place, transform in enumerate(self.transforms):
            origin = self.private_seed, self.indices[0], self.first_round + round, purpose, place
            random = np.random.default_rng(int.from_bytes(hashing.digest(np.array(origin, np.uint64), name)))
            value, shape = np.asarray(transform.apply(name, value, random)), value.shape
            if value.shape != shape:
                raise InputError(f"{type(transform).__name__} changed the shape of {name!r}: {shape} to {value.shape}")
        return value

    def raise_failure(self) -> None:
        """Raise what a player's oracle raised inside compiled code."""
        for group in self.groups if "_stacked" in vars(self) else ():
            group.raise_failure()

    def feasible(self, x: np.ndarray) -> np.ndarray:
        """The nearest point in the players' own sets."""
        if all(group.constraint is None for group in self.groups):
            return x
        return self.grouping.join(to_numpy(_project(self.groups, self.grouping.split(x))))


@jax.jit
def _project(groups: list[Group], strategies: list[Array]) -> list[Array]:
    return [group.map(Group.project, rows) for group, rows in zip(groups, strategies, strict=True)]


class Work(ABC):
    """The players' half of a server strategy: one object for all the players at a site.

    It is called with `opening`, `commit`, and then `propose` and `commit` for each round. Of a `Summed` message it
    gives the sum over its own players, and of any other their vectors joined in player order.
    """

    x: np.ndarray
    """The players' current strategies, flat."""
    oracle_calls: int = 0
    """The per-sample gradients that the last `propose` took, with the `commit` before it."""

    def opening(self) -> Values:
        """The values that the strategy's `opening` asks for."""
        return {"x": self.x}

    @abstractmethod
    def commit(self, announcement: Values) -> None:
        """Take in an announcement, with these players' part of each `Sliced` entry. Do not write to its arrays."""

    @abstractmethod
    def propose(self, round: int) -> Values:
        """The values that the strategy's `messages` asks for. Rounds count from 0."""

    def check(self, size: float, tol: float) -> Values:
        """`gains`, `distances` relative to `size`, and `content`, with an entry for each player.

        It is needed unless the strategy `checks_itself`. What it returns becomes part of the report.
        """
        raise NotImplementedError(f"{type(self).__name__} has no equilibrium check")

    def report(self) -> Values:
        """What the result holds of these players: flat arrays in player order, among them a feasible `x`."""
        return {"x": self.x}

    def replica(self) -> Values:
        """These players' copy of what the strategy's `replica` returns."""
        return {}

    def common(self) -> Values:
        """What must be the same at all who take part in a round of only some, or else their masks do not cancel."""
        return self.replica()

    @abstractmethod
    def snapshot(self) -> Values:
        """All that changes from round to round. It is taken after a `commit`."""

    @abstractmethod
    def restore(self, snapshot: Values) -> None:
        """The inverse of `snapshot`, on an object that has had its first `commit`."""
