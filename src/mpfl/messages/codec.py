"""The method's compressors, for `Compressed` messages."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np

from mpfl.arrays import Array, Part
from mpfl.errors import InputError
from mpfl.game.roster import Roster
from mpfl.messages.channel import Channel, Messages
from mpfl.messages.compressors import Compressor


class Codec(Part):
    """Codes the messages of some players, and decodes those of all. All of it is public."""

    own: Channel
    everyone: Channel
    seed: Array
    first_round: Array

    def encode(self, vectors: Array, round: Array) -> Messages:
        return self.own.encode(vectors, self.seed, self.first_round + round)

    def decode(self, messages: Messages, round: Array, everyone: bool = False) -> Array:
        return (self.everyone if everyone else self.own).decode(messages, self.seed, self.first_round + round)


_LATEST: WeakKeyDictionary[Roster, tuple[Compressor, Channel]] = WeakKeyDictionary()
"""For all the players of a roster. A run asks for it five times, and so does each run of a sweep."""


def channel_of(roster: Roster, compressors: Compressor | Sequence[Compressor], players: np.ndarray) -> Channel:
    """For vectors as long as these players' strategies. `compressors` is one for all, or one for each of the roster."""
    if not (isinstance(compressors, Compressor) and len(players) == len(roster)):
        return _channel(roster, compressors, players)
    if (latest := _LATEST.get(roster)) is None or latest[0] is not compressors:
        latest = _LATEST[roster] = compressors, _channel(roster, compressors, players)
    return latest[1]


def _channel(roster: Roster, compressors: Compressor | Sequence[Compressor], players: np.ndarray) -> Channel:
    own = compressors if isinstance(compressors, Compressor) else [compressors[index] for index in players]
    channel = Channel.of(players, roster.sizes[players], own)
    cohorts = zip(channel.compressors, channel.partition.places, channel.partition.widths, strict=True)
    for compressor, places, width in cohorts:
        try:
            compressor.require_dimension(width)
        except InputError as error:
            raise InputError(f"player {roster.names[players[places[0]]]!r}: {error}") from None
    return channel
