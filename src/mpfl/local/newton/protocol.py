"""What the two halves of the Newton solver say to each other."""

from collections.abc import Mapping
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from mpfl.game.observation import Sum
from mpfl.game.roster import Roster

TRIAL_STEPS = np.append(0.5 ** np.arange(15), 0.0)
"""The common steps that one round of the safeguard tries."""
WARM = 1e-3
"""How far inside its set a warm start moves, and its barrier, relative to a cold one."""
PROXIMAL_WEIGHTS = 1e-11, 1e-8, 1e-5
"""What makes a singular system solvable, relative to the stiffness. The server chooses among them."""
TILES = 1
_LARGEST_UNTILED = 512
_MOST_TILES = 2048


class Action(IntEnum):
    """What an announcement tells the players to do."""

    APPROACH = 0
    """Those whose loss is not quadratic go to a best response, since it says little far from there."""
    START = 1
    """Centre an iterate near the strategies."""
    STEP = 2
    """Each takes the longest step along the Newton direction that its own rows allow."""
    STAY = 3
    RETURN = 4
    """Go back to the last accepted point."""
    TRY = 5
    """Report the merit at each of the `TRIAL_STEPS` along the direction."""
    TAKE = 6
    """All take the same one of those."""
    MEASURE = 7
    """Move to the last accepted point, within the own set, and report what the others see there."""
    CHECK = 8
    """Run the equilibrium check at the strategies as they are."""
    DEVIATE = 9
    """Move to the better strategies that the check found, and report what the others see there."""
    FINISH = 10
    """The point that was checked is the answer."""
    REST = 11
    WITHDRAW = 12
    """Keep only a share of the approach, and report what the others see there."""


LINEARISING = Action.START, Action.STEP, Action.STAY, Action.RETURN, Action.TAKE
"""The actions that a linearisation follows."""


class Orders(NamedTuple):
    """An announcement's whole numbers, a byte each."""

    action: Any
    accept: Any = False
    """Keep the point just linearised as the last accepted one."""
    bits: Any = 64
    """Of each entry of the next response matrix. With 0, the last one still holds, and `TILES` asks for its tiles."""
    proximal: Any = 1
    """The place in `PROXIMAL_WEIGHTS` of the weight that a player adds where its own system is singular."""
    singular: Any = False
    """Whether the whole game's system is, so that every player adds it."""
    safeguarded: Any = False
    restarts: Any = 0
    warm: Any = False
    """Whether the start is taken to be near the answer."""


class Numbers(NamedTuple):
    """An announcement's other numbers."""

    barrier: Any = 0.0
    step: Any = 1.0
    """With `STEP`, the longest step; with `TAKE` or `WITHDRAW`, the step; with `DEVIATE`, the chance to go."""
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
    """Of players, with most messages."""

    undefined: Any = 0
    doubtful: Any = 0
    """Whose loss is undefined or newly not convex, which a forecast outside its domain could explain."""
    singular: Any = 0
    off_pattern: Any = 0
    """Whose response has an entry that the server's pattern lacks."""
    unbounded: Any = 0
    """Who found no best response, as their loss falls for ever."""
    unchecked: Any = 0
    discontent: Any = 0
    certain: Any = 0
    """Who are discontent even without fresh samples."""
    deviating: Any = 0
    """Who have found a better strategy that no Newton step would lead to."""
    soft: Any = 0
    """Whose loss has terms that a stiff pull towards the others hides."""


class Layout:
    """A player's response matrix has a row for each value that others see of it and each entry of the usage, and a
    column for each value that it observes and each price. For `Sum` and `Mean` all have one shape, and are added up.

    Such a sum that is large is cut into square tiles, and the players first say which of those they can touch.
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
        self.is_tiled = self.is_summed and int(self.rows[0]) > _LARGEST_UNTILED
        self.tile = -(-int(self.rows[0]) // _MOST_TILES) or 1
        """A tile's side."""
        self.tiles = -(-int(self.rows[0]) // self.tile)
        """Along a side of the matrix."""
        self.count_type = np.min_scalar_type(len(roster))

    def places(self, tiles: np.ndarray) -> np.ndarray:
        """Where the entries of the tiles with these numbers stand in the flattened matrix, in order."""
        size, within = int(self.rows[0]), np.arange(self.tile)
        rows, columns = (each[:, None] * self.tile + within for each in np.divmod(tiles, self.tiles))
        is_inside = (rows < size)[:, :, None] & (columns < size)[:, None]
        return np.sort((rows[:, :, None] * size + columns[:, None])[is_inside])


def narrowed(layout: Layout, pattern: np.ndarray, announcement: Mapping[str, Any]) -> np.ndarray:
    """The places of the entries that are sent after this announcement. With none, all are, or their tiles."""
    if "tiles" in announcement:
        return layout.places(np.flatnonzero(np.unpackbits(announcement["tiles"])))
    if "pattern" in announcement:
        kept = np.flatnonzero(np.unpackbits(announcement["pattern"]))
        return pattern[kept].astype(int) if len(pattern) else kept
    return pattern
