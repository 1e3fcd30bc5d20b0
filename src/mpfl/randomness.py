"""Random numbers as a function of (seed, purpose, player, round), so that chunks, restarts and runners change nothing.

Keys are ordinary JAX keys, which samplers and users' compressors pass to `jax.random`. The built-in parts draw from
them with SplitMix64 instead: it fuses into the code around it, whereas one Threefry call on a CPU costs as much as
several local steps of a small game.
"""

import math
from enum import IntEnum

import jax
import jax.numpy as jnp
import numpy as np

from mpfl.arrays import Array, namespace

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


class Purpose(IntEnum):
    COMPRESSION = 1
    BATCHES = 2
    TABLE = 3
    PROBES = 4
    CHECK = 5
    PARTICIPANTS = 6
    DOWNLINK = 7


def _mix(word: Array) -> Array:
    word = (word ^ (word >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    word = (word ^ (word >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return word ^ (word >> np.uint64(31))


def derive(seed: Array, purpose: Purpose, players: Array, round: Array = 0) -> Array:
    """A 64-bit stream identifier for each player."""
    xp = namespace(seed, players, round)
    word = xp.asarray(seed, dtype=np.uint64).reshape(1)
    for part in (int(purpose), round, players):
        word = _mix(_mix(word + _GOLDEN) ^ xp.asarray(part).astype(np.uint64))
    return word


def as_key(stream: Array) -> Array:
    """The JAX key of a stream identifier."""
    halves = jnp.stack([stream >> np.uint64(32), stream], axis=-1).astype(np.uint32)
    return jax.random.wrap_key_data(halves, impl="threefry2x32")


def as_stream(key: Array) -> Array:
    """The inverse of `as_key`."""
    halves = jax.random.key_data(key).astype(np.uint64)
    return halves[..., 0] << np.uint64(32) | halves[..., 1]


def words(stream: Array, shape: tuple[int, ...]) -> Array:
    """Uniform 64-bit words: an array of `shape` for each stream."""
    counters = namespace(stream).arange(1, math.prod(shape) + 1, dtype=np.uint64)
    return _mix(stream[..., None] + counters * _GOLDEN).reshape(*stream.shape, *shape)


def uniform(stream: Array, shape: tuple[int, ...]) -> Array:
    """Uniform on [0, 1)."""
    return (words(stream, shape) >> np.uint64(11)).astype(np.int64) * 2.0**-53


def integers(stream: Array, shape: tuple[int, ...], limit: int) -> Array:
    """Uniform on 0 … limit − 1, for a limit below 2³¹."""
    return (uniform(stream, shape) * limit).astype(np.int32)
