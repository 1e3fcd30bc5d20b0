"""One kind of message, for many players at once."""

from collections.abc import Sequence
from functools import lru_cache

import equinox as eqx
import jax
import numpy as np

from mpfl import randomness
from mpfl.arrays import Array, Part, PyTree
from mpfl.game.partition import Partition, classify
from mpfl.messages.compressors import Compressor
from mpfl.messages.layout import bytes_of

Messages = tuple[PyTree, ...]
"""For each cohort of a channel, its members' messages stacked along axis 0."""


class Channel(Part):
    """Codes a vector per player. Players with the same length and compressor form a cohort, coded in one call."""

    players: Array
    partition: Partition
    compressors: tuple[Compressor, ...]

    @staticmethod
    def of(players: np.ndarray, sizes: np.ndarray, compressors: Compressor | Sequence[Compressor]) -> "Channel":
        if isinstance(compressors, Compressor):
            partition = Partition(sizes, classify(sizes.tolist()).values())
            return Channel(players, partition, (compressors,) * len(partition.widths))
        kinds = {identity: _Kind(compressors[places[0]]) for identity, places in classify(map(id, compressors)).items()}
        cohorts = classify(zip(sizes.tolist(), (kinds[id(each)] for each in compressors), strict=True)).values()
        return Channel(players, Partition(sizes, cohorts), tuple(compressors[places[0]] for places in cohorts))

    def using(self, compressor: Compressor) -> "Channel":
        return Channel(self.players, self.partition, (compressor,) * len(self.compressors))

    def encode(self, flat: Array, seed: Array, round: Array) -> Messages:
        """Encode the players' vectors, given joined in player order."""
        cohorts = zip(self.compressors, self.partition.split(flat), self._streams(seed, round), strict=True)
        return tuple(compressor.encode_rows(rows, streams) for compressor, rows, streams in cohorts)

    def decode(self, messages: Messages, seed: Array, round: Array) -> Array:
        """The players' decoded vectors, joined in player order."""
        cohorts = zip(self.compressors, messages, self._streams(seed, round), self.partition.widths, strict=True)
        return self.partition.join([compressor.decode_rows(*cohort) for compressor, *cohort in cohorts])

    def _streams(self, seed: Array, round: Array) -> list[Array]:
        streams = randomness.derive(seed, randomness.Purpose.COMPRESSION, self.players, round)
        return [streams] if len(self.compressors) == 1 else [streams[places] for places in self.partition.places]

    @property
    def lengths(self) -> list[int]:
        """The bytes of one member's message, for each cohort."""
        return [sum(map(bytes_of, jax.tree.leaves(form))) for form in self.forms()]

    @property
    def total_bytes(self) -> int:
        """The bytes of all the players' messages."""
        return sum(len(places) * length for places, length in zip(self.partition.places, self.lengths, strict=True))

    def forms(self) -> list[PyTree]:
        """The shapes and types of one member's message, for each cohort."""
        cohorts = zip(self.compressors, self.partition.widths, strict=True)
        return [form_of(compressor, width) for compressor, width in cohorts]


class _Kind:
    """Compares compressors by value, also those that hold arrays."""

    def __init__(self, compressor: Compressor) -> None:
        self.compressor = compressor
        leaves, structure = jax.tree.flatten(compressor)
        self.key = structure, tuple(np.asarray(leaf).tobytes() if eqx.is_array(leaf) else leaf for leaf in leaves)

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Kind) and self.key == other.key


def form_of(compressor: Compressor, width: int) -> PyTree:
    """The shapes and types of one message's arrays."""
    return _form(_Kind(compressor), width)


@lru_cache(maxsize=4096)
def _form(kind: _Kind, width: int) -> PyTree:
    compressor = kind.compressor
    if compressor.traceable:
        return jax.eval_shape(lambda vector: compressor.encode(vector, jax.random.key(0)), np.zeros(width))
    return jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), compressor.encode(np.zeros(width), None)
    )
