"""The players' half of the paper's round when the aggregate comes down compressed too."""

from typing import Any

import jax
import numpy as np

from mpfl import randomness
from mpfl.arrays import PyTree
from mpfl.local.hosted import Hosted
from mpfl.local.increments import Increments
from mpfl.local.summed_increments import SummedIncrements
from mpfl.messages.compressors import Compressor
from mpfl.messages.message import Values


def streams(seed: Any, rows: np.ndarray, round: int) -> np.ndarray:
    """For these rows of an observation."""
    return np.asarray(randomness.derive(seed, randomness.Purpose.DOWNLINK, rows, round))


def decoded(compressor: Compressor, messages: PyTree, streams: np.ndarray, width: int) -> np.ndarray:
    """What both sides add to the observation. An unbiased compressor is scaled back, or it would overshoot."""
    return np.asarray(compressor.decode_rows(messages, streams, width)) / (1 + (compressor.omega(width) or 0.0))


class Decoding(Increments):
    """Reads the entries `change.0`, `change.1` and so on, which are the arrays of `downlink`'s messages."""

    def __init__(self, hosted: Hosted, downlink: Compressor, **options: Any) -> None:
        super().__init__(hosted, **options)
        self._downlink, self._round = downlink, 0
        self._rows = hosted.indices if hosted.roster.view.personal else np.zeros(1, int)
        self._blank: Any = None

    def propose(self, round: int) -> Values:
        self._round = self.hosted.first_round + round
        return super().propose(round)

    def commit(self, announcement: Values) -> None:
        if "change.0" in announcement:
            shape, keys = self.state.observation.shape, streams(self.hosted.public_seed, self._rows, self._round)
            self._blank = self._blank or jax.tree.flatten(self._downlink.encode_rows(np.zeros(shape), keys))
            blanks, structure = self._blank
            leaves = (announcement[f"change.{place}"].reshape(each.shape) for place, each in enumerate(blanks))
            announcement = announcement | {
                "change": decoded(self._downlink, structure.unflatten(leaves), keys, shape[1])
            }
        super().commit(announcement)


class SummedDecoding(Decoding, SummedIncrements):
    """The same under masks."""
