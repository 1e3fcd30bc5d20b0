"""The players' half of the paper's round where the server may learn only sums.

Each player adds its own compressed increment at once, and sends its part of the new total.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from mpfl import randomness
from mpfl.arrays import Array, compile_with, namespace
from mpfl.game.roster import Roster
from mpfl.local.hosted import Hosted
from mpfl.local.increments import Increments, Setup, State, commit, moved, propose, sent_as
from mpfl.messages.channel import Channel
from mpfl.messages.codec import Codec, channel_of
from mpfl.messages.compressors import Compressor, RandK
from mpfl.messages.downlink import change_in
from mpfl.messages.message import Values


def kept_count(roster: Roster, compressors: Any) -> int | None:
    """How many entries of the total Rand-k keeps, or `None` for a compressor that keeps all."""
    first = compressors if isinstance(compressors, Compressor) else compressors[0]
    assert roster.total is not None
    return min(first.k, roster.total.size) if isinstance(first, RandK) else None


def kept_entries(count: int, width: int, seed: Array, round: int) -> np.ndarray:
    """Rand-k's positions in the total. All players keep the same, or an entry would show the one who kept it."""
    stream = randomness.derive(seed, randomness.Purpose.COMPRESSION, np.zeros(1, int), round)
    return np.sort(np.argpartition(randomness.words(stream, (width,))[0], count - 1)[:count])


def _total(setup: Setup, axis: int | None, x: Array) -> Array:
    blocks = zip(setup.shapes, setup.grouping.split(x), strict=True)
    return sum(shape.sum_rows(rows, axis).sum(0) for shape, rows in blocks)


def _step(
    setup: Setup,
    codec: Codec,
    axis: int | None,
    state: State,
    anchor: Array,
    weights: Array | None,
    round: Array,
    transform: Callable[[Array], Array] | None = None,
) -> tuple[State, Array]:
    """Also returns, as one vector: the oracle calls, the three squared norms and the total."""
    before = state.x
    state, vector, calls = propose(setup, state, round)
    xp, vector = namespace(vector), vector if transform is None else transform(vector)
    decoded = codec.decode(codec.encode(vector, round), round) if weights is None else vector * weights
    state = commit(setup, state, decoded, xp.zeros_like(state.observation))
    measured = decoded - before if setup.shares_strategy else decoded, state.x, state.x - anchor
    figures = xp.stack([np.float64(0) + calls, *(each @ each for each in measured)])
    return state, xp.concatenate([figures, _total(setup, axis, state.x)])


class SummedIncrements(Increments):
    """Sends `total`, and as `squares` the squared norms of its increment, of x, and of x's move in this window."""

    def __init__(self, hosted: Hosted, *, shares_strategy: bool, downlink: Compressor | None) -> None:
        roster = hosted.roster
        assert roster.total is not None
        self._width, self._kept = roster.total.size, kept_count(roster, hosted.compressors)
        super().__init__(hosted, relayed=True, shares_strategy=shares_strategy, downlink=downlink)
        channel = channel_of(roster, hosted.compressors, hosted.indices)
        codec = Codec(channel, channel, hosted.public_seed, np.int64(hosted.first_round))
        traceable = hosted.local.traceable and all(each.traceable for each in channel.compressors)
        bind: Callable[..., Any] = compile_with if traceable and not hosted.transforms else partial
        self._step = bind(_step, self.setup, codec, roster.axis)
        self._anchor = self.x
        entries = np.arange(self._width)[None]
        spread = [roster.shapes[index].spread_rows(entries, roster.axis)[0] for index in hosted.indices]
        self._entries = np.concatenate(spread).astype(int)
        """For each coordinate, the entry of the total that it adds into."""

    def opening(self) -> Values:
        return {"total": _total(self.setup, self.hosted.roster.axis, self.x), "squares": self.x @ self.x}

    def commit(self, announcement: Values) -> None:
        if sent := change_in(announcement):
            change = self.setup.change(sent, self.round)
            self.state = self.state._replace(observation=moved(np.asarray(self.state.observation), change))
        else:
            super().commit(announcement)
        if "new_window" in announcement:
            self._anchor = self.x

    def propose(self, round: int) -> Values:
        hosted, weights = self.hosted, None
        kept: Any = slice(None)
        if self._kept is not None:
            kept = kept_entries(self._kept, self._width, hosted.public_seed, hosted.first_round + round)
            weights = np.zeros(self._width)
            weights[kept] = self._width / self._kept
            weights = weights[self._entries]
        name = sent_as(self.setup.shares_strategy)
        transform = partial(hosted.transformed, name, round=round) if hosted.transforms else None
        self.state, sent = self._step(self.state, self._anchor, weights, np.int64(round), transform)
        sent = np.asarray(sent)
        self.oracle_calls, self.round = int(sent[0]), round
        return {"squares": sent[1:4], "total": sent[4:][kept]}

    def replica(self) -> Values:
        return {"observation": self.state.observation}

    def snapshot(self) -> Values:
        return super().snapshot() | {"anchor": self._anchor}

    def restore(self, snapshot: Values) -> None:
        super().restore(snapshot)
        self._anchor = snapshot.get("anchor", self.x)  # a run that began without masks opens a new window

    def _omega(self, channel: Channel) -> np.ndarray:
        omega = super()._omega(channel)
        return omega if self._kept is None else np.full_like(omega, self._width / self._kept - 1)
