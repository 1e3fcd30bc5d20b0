"""What the two halves of the Newton solver say to each other."""

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from mpfl.game.observation import Sum
from mpfl.game.roster import Roster

TRIAL_STEPS = 0.5 ** np.arange(16)
"""The common steps that one round of the safeguard tries."""


class Action(IntEnum):
    """What an announcement tells the players to do."""

    START = 0
    """Centre an iterate near the strategies."""
    STEP = 1
    """Each takes the longest step along the Newton direction that its own rows allow."""
    STAY = 2
    RETURN = 3
    """Go back to the last accepted point."""
    TRY = 4
    """Report the merit at each of the `TRIAL_STEPS` along the direction."""
    TAKE = 5
    """All take the same one of those."""
    CHECK = 6
    """Run the equilibrium check at the strategies as they are."""
    MEASURE = 7
    """Move into the own set, and report what the others see there."""
    DEVIATE = 8
    """The same, at the better strategies that the check found."""
    FINISH = 9
    """The point that was checked is the answer."""
    REST = 10


LINEARISING = Action.START, Action.STEP, Action.STAY, Action.RETURN, Action.TAKE


class Orders(NamedTuple):
    """An announcement's whole numbers, a byte each."""

    action: Any
    accept: Any = False
    """Keep the point just linearised as the last accepted one."""
    bits: Any = 64
    """Of each entry of the next response matrix. With 0, the last one still holds."""
    regularise: Any = 0
    """With k > 0, every player adds the proximal weight `REGULARISATION`·1000^(k − 1)."""
    safeguarded: Any = False


class Numbers(NamedTuple):
    """An announcement's other numbers."""

    barrier: Any = 0.0
    step: Any = 1.0
    """With `STEP`, the longest step; with `TAKE`, the step; with `DEVIATE`, who goes."""
    keep: Any = 0.0
    """The share of a slack or a dual that one step leaves at least."""
    size: Any = 0.0
    """Of the joint strategy. With 0, the players do not check."""
    tol: Any = 0.0


class Facts(NamedTuple):
    """Counts of players, sent once."""

    first_order: Any
    """Whose second derivatives are missing or too dear."""
    nonlinear: Any
    """Whose gradient or contribution is not affine."""
    varying: Any
    """Whose response matrix can change from round to round."""
    projected: Any
    """Whose set is known only by its projection."""


class Report(NamedTuple):
    """Sums over the players that go with each linearisation. dx is the last step to a zero barrier."""

    gap: Any
    """Σ s·y/weight."""
    pairs: Any
    steps: Any
    """The last step lengths."""
    residual: Any
    """The squares of the optimality conditions."""
    energy: Any
    """Σ force × length, without the prices."""
    size: Any
    """‖x + dx‖²"""
    error: Any
    """‖dx‖²"""
    change: Any
    """‖dx − the dx before‖²"""


class Counts(NamedTuple):
    """Of players, with each linearisation."""

    undefined: Any = 0
    doubtful: Any = 0
    """Whose loss is undefined or newly not convex, which a forecast outside its domain could explain."""
    singular: Any = 0
    nonconvex: Any = 0
    off_pattern: Any = 0
    """Whose response has an entry that the server's pattern lacks."""
    unchecked: Any = 0
    discontent: Any = 0
    certain: Any = 0
    """Who are discontent even without fresh samples."""


class Layout:
    """A player's response matrix has a row for each value that others see of it and each entry of the usage, and a
    column for each value that it observes and each price. For `Sum` and `Mean` all have one shape, and are added up.
    """

    def __init__(self, roster: Roster, players: np.ndarray) -> None:
        self.is_summed = isinstance(roster.observe, Sum)
        self.usage = 0 if roster.shared is None else roster.shared.size
        if roster.view.complete:
            self.seen, self.observed = roster.sizes[players], roster.dimension - roster.sizes[players]
        else:
            assert roster.total is not None
            self.seen = self.observed = np.full(1 if self.is_summed else len(players), roster.total.size)
        self.rows, self.columns = self.seen + self.usage, self.observed + self.usage
        self.entries = self.rows * self.columns
