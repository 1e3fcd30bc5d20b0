"""The change in an aggregate, on its way down.

The server sends what the players' observation still lacks, so no rounding is lost for good, and the fixed points are
the same under any compressor.
"""

import equinox as eqx
import jax
import numpy as np

from mpfl import randomness
from mpfl.arrays import Array, Part
from mpfl.errors import InputError
from mpfl.game.roster import Roster
from mpfl.messages.channel import form_of
from mpfl.messages.compressors import Compressor
from mpfl.messages.layout import bytes_of
from mpfl.messages.message import Announcement, Sliced

Change = tuple[Array, ...]
"""The arrays of the messages for each row of an observation, flat."""


class DownlinkCodec(Part):
    """For the rows of the observation that some players hold. Without a compressor, a change is float32."""

    compressor: Compressor | None
    rows: Array
    width: int = eqx.field(static=True)
    personal: bool = eqx.field(static=True)
    seed: Array
    first_round: Array

    @staticmethod
    def of(
        roster: Roster, players: np.ndarray, compressor: Compressor | None, seed: Array = 0, first_round: int = 0
    ) -> "DownlinkCodec | None":
        """`None` if players follow each other's increments, and so are sent no aggregate."""
        view = roster.view
        if view.complete:
            if compressor is None:
                return None
            raise InputError("downlink needs Sum, Mean or Neighbors: otherwise increments come down as they went up")
        width = view.others_shape(roster.shapes[0]).size
        try:
            if compressor is not None:
                compressor.require_dimension(width)
        except InputError as error:
            raise InputError(f"the downlink: {error}") from None
        rows = players if view.personal else np.zeros(1, int)
        return DownlinkCodec(compressor, rows, width, view.personal, np.uint64(seed), np.int64(first_round))

    @property
    def omega(self) -> float:
        return (self.compressor and self.compressor.omega(self.width)) or 0.0

    @property
    def bits(self) -> int:
        """That one player receives."""
        return 8 * sum(map(bytes_of, self._forms))

    def encode(self, lack: Array, round: Array) -> Change:
        if self.compressor is None:
            return (lack.astype(np.float32).reshape(-1),)
        messages = self.compressor.encode_rows(lack, self._streams(round))
        return tuple(leaf.reshape(-1) for leaf in jax.tree.leaves(messages))

    def decode(self, change: Change, round: Array) -> Array:
        """What both sides add to the observation."""
        if self.compressor is None:
            return change[0].astype(np.float64).reshape(-1, self.width)
        leaves = (leaf.reshape(len(self.rows), *form.shape) for leaf, form in zip(change, self._forms, strict=True))
        messages = jax.tree.unflatten(jax.tree.structure(form_of(self.compressor, self.width)), leaves)
        rows = self.compressor.decode_rows(messages, self._streams(round), self.width)
        # Unbiased, it would overshoot. The rounding keeps the product from being fused with the sum that follows.
        return (rows * (1 / (1 + self.omega))).astype(np.float32).astype(np.float64) if self.omega else rows

    def blank(self) -> Change:
        return tuple(np.zeros(len(self.rows) * form.size, form.dtype) for form in self._forms)

    def announced(self, change: Change) -> Announcement:
        """As the entries `change`, `change.1` and so on."""
        entries = (Sliced(leaf, len(leaf) // len(self.rows)) if self.personal else leaf for leaf in change)
        return dict(zip(map(_name, range(len(change))), entries, strict=True))

    @property
    def _forms(self) -> list[jax.ShapeDtypeStruct]:
        if self.compressor is None:
            return [jax.ShapeDtypeStruct((self.width,), np.float32)]
        return jax.tree.leaves(form_of(self.compressor, self.width))

    def _streams(self, round: Array) -> Array:
        return randomness.derive(self.seed, randomness.Purpose.DOWNLINK, self.rows, self.first_round + round)


def change_in(announcement: Announcement) -> Change:
    """The inverse of `announced`. It is empty if there is none."""
    entries: list[Array] = []
    while (entry := announcement.get(_name(len(entries)))) is not None:
        entries.append(entry.values if isinstance(entry, Sliced) else entry)
    return tuple(entries)


def _name(place: int) -> str:
    return f"change.{place}" if place else "change"
