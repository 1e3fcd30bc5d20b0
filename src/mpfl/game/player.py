"""One participant in a game."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from mpfl.arrays import PyTree


@dataclass(frozen=True)
class Loader:
    """Data that is read where the player runs: `load()` returns the table. On a cluster the driver never holds it."""

    load: Callable[[], PyTree]


@dataclass(frozen=True, eq=False, repr=False)
class Player:
    """A player's loss, start and private knowledge. Only its name and the shapes are public.

    Args:
        loss: `loss(own, others, sample, **params)`, one sample's loss as a scalar, in plain JAX; or an `Oracle`, or a
            `BlackBox`.
        x0: The starting strategy: an array or any pytree.
        data: A pytree of arrays with samples along axis 0, a function `key -> sample`, a `Loader`, or `None`, for
            which `sample` is `None`. Give NumPy arrays: those made with `jax.numpy` are float32 already.
        params: Private constants, passed to `loss` by name.
        constraint: The set that the strategy must stay in: one such as `Box`, a function that projects onto it, SciPy's
            `LinearConstraint` on the flattened strategy, its `NonlinearConstraint` with a JAX function of `own`, or a
            list of these, which means their intersection.
        name: What messages and results call the player. The default is `player-INDEX`.
        contribution: A JAX function of `own`. Its value, and not the strategy, is then what `Sum`, `Mean`, `Neighbors`
            and `OnTotal` add up, and `others` has its form.
    """

    loss: Any
    x0: PyTree
    data: PyTree | Callable[[Any], PyTree] | Loader | None = None
    params: Mapping[str, Any] | None = None
    constraint: Any = None
    name: str | None = None
    contribution: Callable[[PyTree], PyTree] | None = None

    def __repr__(self) -> str:
        return f"<Player {self.name or ''}>"
