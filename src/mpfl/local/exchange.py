"""What learners and their server both work out from the roster: who takes part, and the form of the messages."""

import math
from functools import cached_property
from typing import Any

import numpy as np

from mpfl import randomness
from mpfl.errors import InputError
from mpfl.game.observation import Mean, Neighbors, Sum
from mpfl.game.roster import Roster
from mpfl.messages.grid import FINEST, Grid

NAME_BYTES, DIGEST_BYTES = 512, 16
"""Of the metrics' names, and of the digest of the first weights, in the opening exchange."""
EVERYONE = -1
"""In place of a player's index, in a turn."""
TURN = 5
"""A turn is: the player; the slice that comes down to it, with its round and spacing; and its next uplink's spacing."""
ROTATIONS = 2**24
"""After so many rounds they repeat, since a turn is float32."""

_NARROWEST_SLICE = 64
_MOST_COST_OF_MASKS = 2
_OTHER_BITS = 32 * (TURN + 6)


class Exchange:
    """Each learner's *copy* is what the others can know of its shared weights. Its *view* is what it knows of theirs.

    Both are held in `count` slices, each of every `count`-th weight. In a round, what one slice of each copy lacks is
    sent up, and likewise of each view down. Nothing is lost for good: what the rounding leaves out is still lacking
    when that slice is next sent.
    """

    def __init__(self, roster: Roster, compression: float | None, participation: float, masked: bool = False) -> None:
        observe, self.players, self.masked = roster.observe, len(roster), masked
        if getattr(observe, "axis", None) is not None or roster.contributions is not None:
            raise InputError("learners observe whole weights: use Mean(), Sum() or Neighbors(weights), or no observe")
        self.sizes: list[int] = roster.sizes.tolist()
        self.summed = isinstance(observe, Sum)
        self.aggregated = observe is not None
        self.active = min(self.players, max(2 if self.summed else 1, round(participation * self.players)))
        """How many take part in a round. The sum over one would be no secret."""
        self.personal = not self.summed or self.active < self.players
        """Whether each learner has a view of its own."""
        self.divisor = self.players - 1 if isinstance(observe, Mean) else 1
        self.links: Any = observe.links().astype(np.float32) if isinstance(observe, Neighbors) else None
        self._choose(compression or (30 if self.aggregated else 4))

    @cached_property
    def starts(self) -> np.ndarray:
        """Of each learner's slice, where they are joined."""
        return np.cumsum([0, *self.widths])

    @cached_property
    def view_widths(self) -> np.ndarray:
        widths = np.diff(self.starts)
        return widths if self.aggregated else widths.sum() - widths

    def slice_of(self, vector: np.ndarray, number: int) -> np.ndarray:
        """Padded with a zero where it is shorter than the first."""
        part, padded = vector[number :: self.count], np.zeros(-(-len(vector) // self.count), np.float32)
        padded[: len(part)] = part
        return padded

    def weight_of_others(self, player: int) -> float:
        """`others` over the own weights, if everyone's are equal."""
        return (self.players - 1) / self.divisor if self.summed else float(self.links[[player]].sum())

    def participants(self, seed: int, round: int) -> np.ndarray:
        """Who takes part in a round, in increasing order."""
        if self.active == self.players:
            return np.arange(self.players)
        draws = randomness.derive(seed, randomness.Purpose.PARTICIPANTS, np.arange(self.players), round)
        return np.sort(np.argsort(draws)[: self.active])

    def _choose(self, compression: float) -> None:
        """The fewest slices, and then the finest grids, that save this factor over float32 both ways.

        Masked words need room for their sum, which may cost up to half of the saving. The slices and the levels are the
        same with and without masks, so that a local run shows what a federation would learn.
        """
        receivers, senders = 1 if self.aggregated else self.players - 1, self.active if self.summed else 1
        budget = 32 * (1 + receivers) * sum(self.sizes) / compression

        def bits(up: Grid) -> int:
            words = sum(up.words(width) + receivers * self.down.words(width) for width in self.widths)
            return 64 * words + _OTHER_BITS * self.players

        def fits(count: int, up: int, down: int) -> bool:
            self.count, self.widths = count, [-(-size // count) for size in self.sizes]
            levels = min(Grid.at_least(up).levels, Grid.at_least(up, senders).levels)
            plain, addable = Grid(levels), Grid(levels, senders)
            self.up, self.down = addable if self.masked else plain, Grid.at_least(down)
            return bits(plain) <= budget and bits(addable) <= _MOST_COST_OF_MASKS * budget

        # Sending each slice often matters more than sending it finely.
        most = max(1, min(self.sizes) // _NARROWEST_SLICE)
        count, levels = max(1, min(most, math.floor(compression / 20))), 1
        while not fits(count, levels, levels) and count < most:
            count += 1
        while levels < FINEST and fits(count, 2 * levels, 2 * levels):
            levels *= 2
        # What is left goes to the downlink, whose rounding is not averaged over the learners.
        if not fits(count, levels, min(FINEST, 2 * levels)):
            fits(count, levels, levels)
