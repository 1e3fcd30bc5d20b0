"""The public description of a game: all that a server knows."""

from collections.abc import Callable, Mapping, Sequence, Sized
from itertools import chain, repeat
from operator import attrgetter
from typing import Any

import numpy as np

from mpfl.arrays import PyTree
from mpfl.errors import InputError
from mpfl.game.observation import Everything, Observation, OnContributions, Sum
from mpfl.game.partition import runs
from mpfl.game.shape import Shape, sizes_of
from mpfl.game.shared import SharedConstraints
from mpfl.game.weights import SharedWeights, is_torch, shared_weights


class Roster:
    """Names, shapes, what players observe, and shared constraints.

    Args:
        strategies: For each player by name, in player order, any value shaped like its strategy. For a learner,
            `shared_weights(model, share)`, or a PyTorch model that is shared whole.
        observe: As in `Game`.
        shared: As in `Game`.
        contributions: If players have a `contribution`: for each by name, any value shaped like it.
        repeats: If each of those entries stands for several players in a row: all their names, and how many each is.
    """

    closed_form: Callable[[Any], Any] | None = None
    """From the Newton strategy to one that takes its steps sooner, if the game's family has one."""

    def __init__(
        self,
        strategies: Mapping[str, PyTree],
        observe: Observation | None = None,
        shared: Any = None,
        contributions: Mapping[str, PyTree] | None = None,
        *,
        repeats: tuple[list[str], list[int]] | None = None,
    ) -> None:
        if not strategies:
            raise InputError("a game needs at least one player")
        if not isinstance(observe, Observation | None):
            raise InputError(f"observe must be Sum(), Mean(), Neighbors(weights) or None, not {observe!r}")
        strategies = {name: shared_weights(each) if is_torch(each) else each for name, each in strategies.items()}
        learners = [isinstance(each, SharedWeights) for each in strategies.values()]
        self.trains = all(learners)
        """Whether the players are learners."""
        if any(learners) and not self.trains:
            raise InputError(f"player {list(strategies)[learners.index(False)]!r} is not a Learner, as the others are")
        self.names, counts = repeats or (list(strategies), [1] * len(strategies))

        def shapes_of(values: Mapping[str, PyTree], what: str) -> list[Shape]:
            shapes = (shape_of(values[name], name, what) for name in strategies)
            return list(chain.from_iterable(map(repeat, shapes, counts)))

        self.shapes = shapes_of(strategies, "x0")
        self.sizes = sizes_of(self.shapes)
        if not self.sizes.all():
            raise InputError(
                f"player {self.names[self.sizes.argmin()]!r}: x0 holds no numbers. In a module, only arrays count"
            )
        self.starts = np.cumsum(self.sizes) - self.sizes
        self.dimension = int(self.sizes.sum())
        self.observe = observe
        self.contributions = None
        """The shape of each player's contribution, or `None` if they all contribute their strategies."""
        if contributions is not None:
            if odd := set(strategies).symmetric_difference(contributions):
                raise InputError(f"the contributions and the strategies differ in the name {min(odd)!r}")
            self.contributions = shapes_of(contributions, "its contribution")
        if observe is None or self.contributions is None:
            self.view = (observe or Everything()).bind(self.names, self.shapes)
        else:
            self.view = OnContributions(observe.bind(self.names, self.contributions), self.contributions[0])
        added = {shape for shape, *_ in runs(self.contributions or self.shapes)}
        self.axis = observe.axis if isinstance(observe, Sum) else None
        """What each contribution is summed over before they are added up."""
        self.total: Shape | None = None
        """The shape of the sum of contributions, if they can be added up."""
        if len({shape.summed(self.axis).shapes for shape in added}) == 1:
            self.total = (self.contributions or self.shapes)[0].summed(self.axis)
        unshared = shared is None or (type(shared) in (list, tuple) and not shared)
        width = None if self.total is None else self.total.size
        is_plain = width is not None and self.contributions is None and self.axis is None
        self.shared = None if unshared else SharedConstraints(shared, self.dimension, width, is_plain)

    def __len__(self) -> int:
        return len(self.names)

    def ravel(self, strategies: Sequence[PyTree], what: str = "the point") -> np.ndarray:
        """Join one strategy per player into the flat joint strategy. `what` names them in errors."""
        if isinstance(strategies, Mapping) or not isinstance(strategies, Sized):
            raise InputError(f"{what} must be a list with a strategy for each player, like result.x")
        if len(strategies) != len(self):
            raise InputError(f"{what} has {len(strategies)} strategies for {len(self)} players")
        given, vectors = list(strategies), []
        for shape, start, stop in runs(self.shapes):
            run = given[start:stop]
            if (
                set(map(type, run)) == {np.ndarray}
                and set(map(attrgetter("shape"), run)) == {shape.shapes[0]}
                and len(shape.shapes) == 1
            ):
                vectors.append(np.array(run, dtype=np.float64).ravel())
            else:
                vectors += (_read(shape, *each, what) for each in zip(run, self.names[start:stop], strict=True))
        joint = np.concatenate(vectors)
        if not np.isfinite(joint).all():
            raise InputError(f"player {self.owner(int(np.argmin(np.isfinite(joint))))!r}: {what} is not finite")
        return joint

    def unravel(self, joint: np.ndarray, copy: bool = True) -> list[PyTree]:
        """The inverse of `ravel`. Without `copy`, the strategies are views of `joint`."""
        strategies = []
        for shape, start, stop in runs(self.shapes):
            block = joint[self.starts[start] :][: (stop - start) * shape.size].reshape(stop - start, -1)
            strategies += shape.unravel_rows(block.copy() if copy else block)
        return strategies

    def owner(self, coordinate: int) -> str:
        """The name of the player that a coordinate of the joint strategy belongs to."""
        return self.names[np.searchsorted(self.starts, coordinate, side="right") - 1]

    def coordinates(self, players: np.ndarray) -> np.ndarray:
        """Where the strategies of these players stand in the joint strategy."""
        sizes = self.sizes[players]
        return np.repeat(self.starts[players] - (np.cumsum(sizes) - sizes), sizes) + np.arange(sizes.sum())


def _read(shape: Shape, strategy: PyTree, name: str, what: str) -> np.ndarray:
    try:
        return shape.read(strategy, what)
    except InputError as error:
        raise InputError(f"player {name!r}: {error}") from None
    except ValueError:
        raise InputError(f"player {name!r}: {what} is a list whose rows differ in length") from None


def shape_of(strategy: PyTree, name: str, what: str) -> Shape:
    try:
        return Shape.of(strategy)
    except ValueError:
        raise InputError(f"player {name!r}: {what} is a list whose rows differ in length") from None
