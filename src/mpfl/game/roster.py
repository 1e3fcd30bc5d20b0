"""The public description of a game: all that a server knows."""

from collections.abc import Mapping, Sequence, Sized
from typing import TYPE_CHECKING

import numpy as np

from mpfl.arrays import PyTree
from mpfl.errors import InputError
from mpfl.game.observation import Everything, Observation
from mpfl.game.shape import Shape
from mpfl.game.shared import SharedConstraints

if TYPE_CHECKING:
    from scipy.optimize import LinearConstraint


class Roster:
    """Names, shapes, what players observe, and shared constraints.

    Args:
        strategies: For each player by name, in player order, any value shaped like its strategy.
        observe: As in `Game`.
        shared: As in `Game`.
    """

    def __init__(
        self,
        strategies: Mapping[str, PyTree],
        observe: Observation | None = None,
        shared: "LinearConstraint | None" = None,
    ) -> None:
        if not strategies:
            raise InputError("a game needs at least one player")
        if not isinstance(observe, Observation | None):
            raise InputError(f"observe must be Sum(), Mean(), Neighbors(weights) or None, not {observe!r}")
        self.names = list(strategies)
        self.shapes = [_shape_of(strategy, name, "x0") for name, strategy in strategies.items()]
        self.sizes = np.array([shape.size for shape in self.shapes])
        if not self.sizes.all():
            raise InputError(
                f"player {self.names[self.sizes.argmin()]!r}: x0 holds no numbers. In a module, only arrays count"
            )
        self.starts = np.cumsum(self.sizes) - self.sizes
        self.dimension = int(self.sizes.sum())
        self.observe = observe
        self.view = (observe or Everything()).bind(self.names, self.shapes)
        self.shared = None if shared is None else SharedConstraints.of(shared, self.dimension)

    def __len__(self) -> int:
        return len(self.names)

    def ravel(self, strategies: Sequence[PyTree], what: str = "the point") -> np.ndarray:
        """Join one strategy per player into the flat joint strategy. `what` names them in errors."""
        if isinstance(strategies, Mapping) or not isinstance(strategies, Sized):
            raise InputError(f"{what} must be a list with a strategy for each player, like result.x")
        if len(strategies) != len(self):
            raise InputError(f"{what} has {len(strategies)} strategies for {len(self)} players")
        vectors = []
        for name, shape, strategy in zip(self.names, self.shapes, strategies, strict=True):
            try:
                vectors.append(shape.read(strategy, what))
            except InputError as error:
                raise InputError(f"player {name!r}: {error}") from None
            except ValueError:
                raise InputError(f"player {name!r}: {what} is a list whose rows differ in length") from None
        joint = np.concatenate(vectors)
        if not np.isfinite(joint).all():
            raise InputError(f"player {self.owner(int(np.argmin(np.isfinite(joint))))!r}: {what} is not finite")
        return joint

    def unravel(self, joint: np.ndarray) -> list[PyTree]:
        """The inverse of `ravel`."""
        blocks = zip(self.shapes, self.starts.tolist(), strict=True)
        return [shape.unravel(joint[start : start + shape.size].copy()) for shape, start in blocks]

    def root_mean_squares(self, joint: np.ndarray) -> np.ndarray:
        """Of each player's coordinates."""
        return np.sqrt(np.add.reduceat(joint**2, self.starts) / self.sizes)

    def owner(self, coordinate: int) -> str:
        """The name of the player that a coordinate of the joint strategy belongs to."""
        return self.names[np.searchsorted(self.starts, coordinate, side="right") - 1]

    def coordinates(self, players: np.ndarray) -> np.ndarray:
        """Where the strategies of these players stand in the joint strategy."""
        sizes = self.sizes[players]
        return np.repeat(self.starts[players] - (np.cumsum(sizes) - sizes), sizes) + np.arange(sizes.sum())


def _shape_of(strategy: PyTree, name: str, what: str) -> Shape:
    try:
        return Shape.of(strategy)
    except ValueError:
        raise InputError(f"player {name!r}: {what} is a list whose rows differ in length") from None
