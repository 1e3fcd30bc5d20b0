"""All that the players hold between two rounds of the Newton solver, and so all that a checkpoint does."""

from dataclasses import dataclass, field, fields

import numpy as np

from mpfl.local.newton.iterate import Iterate
from mpfl.local.newton.linearisation import Direction
from mpfl.messages.message import Values
from mpfl.snapshot import nest, part

_NESTED = {"iterate": Iterate, "accepted": Iterate, "direction": Direction, "answers": dict}


def nothing() -> np.ndarray:
    """Stands for an array that does not exist yet."""
    return np.zeros(0)


@dataclass
class State:
    x: np.ndarray
    responds: np.ndarray
    """Whether a player has met negative curvature, and so moves to a best response before it linearises."""
    multipliers: np.ndarray
    orders: np.ndarray = field(default_factory=nothing)
    numbers: np.ndarray = field(default_factory=nothing)
    point: np.ndarray = field(default_factory=nothing)
    """The announced observation, and then the prices."""
    pattern: np.ndarray = field(default_factory=nothing)
    length: np.ndarray = field(default_factory=nothing)
    """The least length of each coordinate, for the start."""
    iterate: Iterate | None = None
    accepted: Iterate | None = None

    steps: np.ndarray = field(default_factory=nothing)
    """The length of each player's last step. It is empty, as are the next four, unless it has just taken its own."""
    affine: np.ndarray = field(default_factory=nothing)
    """The step to a zero barrier that went with it."""
    change: np.ndarray = field(default_factory=nothing)
    """Of that step since the round before."""
    is_rough: np.ndarray = field(default_factory=nothing)
    """Whether a player knows that step to leave it short of the tolerance."""
    halved: np.ndarray = field(default_factory=nothing)
    """For each pair, in how many steps in a row its slack and its dual have fallen alike."""

    candidate: np.ndarray = field(default_factory=nothing)
    """Where the step to a zero barrier led: the answer, if the check passes. Before that, where an approach began."""
    candidate_point: np.ndarray = field(default_factory=nothing)
    answers: Values = field(default_factory=dict)
    """To the last check."""
    move: np.ndarray = field(default_factory=nothing)
    """Of the point, with the `direction` that the safeguard is trying."""
    direction: Direction | None = None

    def forget_step(self) -> None:
        self.steps = self.affine = self.change = self.is_rough = self.halved = nothing()

    def save(self) -> Values:
        saved = {}
        for name in (each.name for each in fields(self)):
            value = getattr(self, name)
            if name not in _NESTED:
                saved[name] = value
            elif value:
                saved |= nest(name, value if isinstance(value, dict) else value._asdict())
        return saved

    @staticmethod
    def restore(saved: Values) -> "State":
        nested = {name: kind(**entries) for name, kind in _NESTED.items() if (entries := part(saved, name))}
        plain = {name: value for name, value in saved.items() if "." not in name}
        return State(**plain, **nested)
