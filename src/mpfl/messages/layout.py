"""A channel's messages as bytes."""

import math
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from mpfl.arrays import Array
from mpfl.game.partition import Partition

if TYPE_CHECKING:
    from mpfl.messages.channel import Channel, Messages


class Layout:
    """The players' messages follow each other in player order. Each is its arrays one after another, little-endian."""

    def __init__(self, channel: "Channel") -> None:
        self.channel = channel
        places = channel.partition.places
        lengths = channel.partition.by_player(list(map(np.full, map(len, places), channel.lengths)))
        self._octets = Partition(lengths, places)
        first, *rest = forms = channel.forms()
        self._sole = first if isinstance(first, jax.ShapeDtypeStruct) and not rest else None
        """The form of a message, if it is one array and the same for all. Its bytes then need no rearranging."""
        self._forms: list[tuple[list[Any], Any]] = list(map(jax.tree.flatten, forms))
        self._all_floats = all(jnp.issubdtype(leaf.dtype, np.floating) for leaves, _ in self._forms for leaf in leaves)
        self.offsets = [0, *accumulate(lengths.tolist())]
        """Where each player's message begins, and where the last one ends."""

    def pack(self, messages: "Messages") -> bytes:
        if self._sole is not None:
            return np.asarray(messages[0]).tobytes()
        matrices = []
        for places, cohort in zip(self._octets.places, messages, strict=True):
            leaves = [np.ascontiguousarray(leaf) for leaf in jax.tree.leaves(cohort)]
            rows = [leaf.reshape(len(places), -1).view(np.uint8) for leaf in leaves]
            matrices.append(np.concatenate(rows, axis=1))
        return self._octets.join(matrices).tobytes()

    def unpack(self, packed: bytes) -> "Messages":
        """The inverse of `pack`, for bytes of the right length."""
        if self._sole is not None:
            return (np.frombuffer(packed, self._sole.dtype).reshape(len(self.offsets) - 1, *self._sole.shape),)
        messages = []
        matrices = self._octets.split(np.frombuffer(packed, np.uint8))
        for matrix, (forms, structure) in zip(matrices, self._forms, strict=True):
            leaves, start = [], 0
            for form in forms:
                end = start + bytes_of(form)
                leaves.append(matrix[:, start:end].copy().view(form.dtype).reshape(len(matrix), *form.shape))
                start = end
            messages.append(structure.unflatten(leaves))
        return tuple(messages)

    def not_finite(self, messages: "Messages", seed: Array, round: Array) -> list[int]:
        """The places of the players whose messages stand for a vector that is not finite."""
        if self._all_floats and all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(messages)):
            return []  # which spares most compressors a second decoding
        partition = self.channel.partition
        finite = partition.split(np.isfinite(self.channel.decode(messages, seed, round)))
        return np.flatnonzero(~partition.by_player([rows.all(1) for rows in finite])).tolist()


def bytes_of(form: jax.ShapeDtypeStruct) -> int:
    return math.prod(form.shape) * form.dtype.itemsize
