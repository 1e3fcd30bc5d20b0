"""What a server may ask of the players, and what it may tell them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, reduce
from typing import Any, NamedTuple

import numpy as np

Values = dict[str, Any]
"""Arrays by name."""


@dataclass(frozen=True)
class Summed:
    """Each player gives an array, and the server receives only their sum. A federation can mask such a message.

    Attributes:
        shape: The array's shape.
        dtype: What it is sent as. Floats are added in float64, and whole numbers modulo the range of their type.
        finite: Whether a value that is not finite is a fault. If not, the sum is what IEEE arithmetic gives.
        counted: Whether it counts among the result's bits.
        scale: A size to which the values are near, if one is known. Under masks they then take a fifth of the room,
            keep digits down to 1e-18 of it, and overflow at 1e13 times it, which makes all of them NaN.
    """

    shape: tuple[int, ...] = ()
    dtype: str = "float64"
    finite: bool = True
    counted: bool = True
    scale: float | None = None


@dataclass(frozen=True, eq=False)
class PerPlayer:
    """Each player gives a vector, and the server receives them joined in player order.

    Attributes:
        lengths: One length for all, or one for each player.
        dtype: What it is sent as. Floats arrive as float64.
        finite: Whether a value that is not finite is a fault.
        counted: Whether it counts among the result's bits.
    """

    lengths: int | np.ndarray = 1
    dtype: str = "float64"
    finite: bool = True
    counted: bool = True

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PerPlayer) and all(map(np.array_equal, vars(self).values(), vars(other).values()))


@dataclass(frozen=True)
class Compressed:
    """Each player gives a vector as long as its strategy, which travels under the method's compressor.

    The server receives the decoded vectors joined in player order. They need not be finite.
    """


Message = Summed | PerPlayer | Compressed


class Sliced(NamedTuple):
    """An entry of an announcement of which each player receives only its own part.

    Attributes:
        values: The players' vectors, joined in player order.
        lengths: One length for all, or one for each player.
    """

    values: Any
    lengths: int | np.ndarray


class Relayed(NamedTuple):
    """An entry of an announcement that passes on a `Compressed` message of this round, as it came.

    Attributes:
        message: The message's name.
        to_everyone: Whether each player receives everyone's, and not only its own, which costs nothing.
        encoded: The message. A strategy leaves this out, and the run fills it in.
    """

    message: str
    to_everyone: bool
    encoded: Any = None


Announcement = dict[str, Any]
"""By name: an array of any shape and type that every player receives, a `Sliced` or a `Relayed`."""


@cache
def is_float(dtype: Any) -> bool:
    """Also for bfloat16, which NumPy does not count among its floats."""
    return np.dtype(dtype).kind not in "biu"


def widened(array: Any) -> Any:
    """Floats as float64, and whole numbers as they are."""
    return array.astype(np.float64, copy=False) if is_float(array.dtype) else array


def added(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """The sum of the values of a `Summed` message."""
    return np.asarray(reduce(np.add, map(widened, arrays)))


def offsets(lengths: int | np.ndarray, players: int) -> np.ndarray:
    """Where each player's part of a joined vector begins, and where the last one ends."""
    return np.concatenate([[0], np.cumsum(np.broadcast_to(lengths, players))])
