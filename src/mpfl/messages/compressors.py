"""Compressors: how a vector becomes a message.

Every built-in `decode` is exact arithmetic, so that all machines arrive at the same replica bit for bit.
"""

import math
from abc import abstractmethod
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from mpfl import randomness
from mpfl.arrays import Array, Part, PyTree, to_numpy
from mpfl.errors import InputError
from mpfl.messages.packing import pack, unpack
from mpfl.validation import require_count

_SHORT = 32


class Compressor(Part):
    """Subclass this, with `encode`, `decode` and `omega`, to add a compressor.

    A message is any pytree of arrays whose shapes depend only on the dimension. Its bits are those arrays' bytes, times
    eight. Sender and receivers get the same `key`, so what follows from it need not be sent.
    """

    traceable: ClassVar[bool] = True
    dense: ClassVar[bool] = False
    """Whether it sends every coordinate, so that a sum of its messages does not show who sent which."""

    @abstractmethod
    def encode(self, vector: Array, key: Array) -> PyTree:
        """The message for a float64 vector."""

    @abstractmethod
    def decode(self, message: PyTree, key: Array, dimension: int) -> Array:
        """The vector that a message stands for."""

    @abstractmethod
    def omega(self, dimension: int) -> float | None:
        """The ω in E‖Q(v) − v‖² ≤ ω‖v‖², or `None` if the compressor is biased, which turns on error feedback."""

    def require_dimension(self, dimension: int) -> None:
        """Raise `InputError` if vectors of this dimension cannot be compressed."""

    def encode_rows(self, rows: Array, streams: Array) -> PyTree:
        """A message for each row, stacked along axis 0."""
        return to_numpy(_encode_rows(self, rows, streams))

    def decode_rows(self, messages: PyTree, streams: Array, dimension: int) -> Array:
        """The inverse of `encode_rows`."""
        return to_numpy(_decode_rows(self, messages, streams, dimension))


@eqx.filter_jit
def _encode_rows(compressor: Compressor, rows: Array, streams: Array) -> PyTree:
    return jax.vmap(compressor.encode)(rows, randomness.as_key(streams))


@eqx.filter_jit
def _decode_rows(compressor: Compressor, messages: PyTree, streams: Array, dimension: int) -> Array:
    decoded = jax.vmap(lambda message, key: compressor.decode(message, key, dimension))
    return decoded(messages, randomness.as_key(streams)).astype(np.float64)


class Uncompressed(Compressor):
    """Every value as it is, in float32 unless `dtype` says otherwise."""

    dtype: str = "float32"
    dense: ClassVar[bool] = True

    def encode(self, vector: Array, key: Array) -> Array:
        return vector.astype(self.dtype)

    def decode(self, message: Array, key: Array, dimension: int) -> Array:
        return message.astype(np.float64)

    def omega(self, dimension: int) -> float:
        return 0.0

    def encode_rows(self, rows: Array, streams: Array) -> Array:
        return self.encode(rows, None)

    def decode_rows(self, messages: Array, streams: Array, dimension: int) -> Array:
        return self.decode(messages, None, dimension)


class _Sparsifier(Compressor):
    k: int

    def __check_init__(self) -> None:
        require_count(f"{type(self).__name__}'s k", self.k)

    def require_dimension(self, dimension: int) -> None:
        if self.k > dimension:
            raise InputError(f"{type(self).__name__}({self.k}) keeps more coordinates than its strategy's {dimension}")


class RandK(_Sparsifier):
    """Keep `k` of the d coordinates, drawn without replacement and scaled by d/k. Unbiased, with ω = d/k − 1.

    The positions follow from the key, so a message is k float32 values.
    """

    def encode(self, vector: Array, key: Array) -> Array:
        if len(vector) <= _SHORT:
            values = jnp.where(self._selection(key, len(vector)), vector, 0.0).sum(1)
        else:
            values = vector.at[_shuffle(self.k, key, len(vector))].get(mode="promise_in_bounds")
        return (values * (len(vector) / self.k)).astype(np.float32)

    def decode(self, message: Array, key: Array, dimension: int) -> Array:
        if dimension <= _SHORT:
            return jnp.where(self._selection(key, dimension), message[:, None], 0.0).sum(0)
        kept = _shuffle(self.k, key, dimension)
        return jnp.zeros(dimension).at[kept].set(message, unique_indices=True, mode="promise_in_bounds")

    def _selection(self, key: Array, dimension: int) -> Array:
        """A row for each kept coordinate, marking it. On a short vector this is quicker than a shuffle."""
        draws = randomness.words(randomness.as_stream(key), (dimension,))
        return (draws[:, None] > draws).sum(1, dtype=np.int32) == jnp.arange(self.k)[:, None]

    def omega(self, dimension: int) -> float:
        return dimension / self.k - 1


def _shuffle(count: int, key: Array, size: int) -> Array:
    """The first `count` of a random permutation of 0 … size − 1, at a cost that does not depend on `size`.

    This is the swap-or-not shuffle of Hoang, Morris and Rogaway. The closing rotation makes each coordinate's chance
    of being drawn exactly equal, which is all that unbiasedness and ω rest on.
    """
    passes = 12
    words = randomness.words(randomness.as_stream(key), (2, passes + 1))
    pivots = ((words[0] >> np.uint64(32)) * np.uint64(size) >> np.uint64(32)).astype(np.int32)
    factors, offsets = words[1].astype(np.uint32) | np.uint32(1), (words[1] >> np.uint64(32)).astype(np.uint32)

    def swap(places: Array, draw: tuple[Array, Array, Array]) -> tuple[Array, None]:
        pivot, factor, offset = draw
        partners = jnp.where(places > pivot, pivot + size, pivot) - places
        coin = jnp.maximum(places, partners).astype(np.uint32) * factor + offset
        return jnp.where(coin >> np.uint32(31), partners, places), None

    places, _ = jax.lax.scan(swap, jnp.arange(count, dtype=np.int32), (pivots[1:], factors[1:], offsets[1:]))
    return jnp.where(places < pivots[0], places + size, places) - pivots[0]


class TopK(_Sparsifier):
    """Keep the `k` largest coordinates, as float32 values with their positions.

    Top-k is biased, so it has no ω and the paper's guarantees do not cover it. A player therefore keeps what it has not
    sent and goes on from there (error feedback).
    """

    def encode(self, vector: Array, key: Array) -> tuple[Array, Array]:
        values = vector.astype(np.float32)
        kept = _largest(jnp.abs(values), self.k)
        return values[kept], pack(kept, _index_width(len(vector)))

    def decode(self, message: tuple[Array, Array], key: Array, dimension: int) -> Array:
        values, positions = message
        return jnp.zeros(dimension).at[unpack(positions, _index_width(dimension), self.k)].set(values)

    def omega(self, dimension: int) -> None:
        return None


def _largest(sizes: Array, k: int) -> Array:
    """The places of the k largest of these non-negative float32s, in time linear in their number."""
    if len(sizes) <= 1024:
        return jax.lax.top_k(sizes, k)[1]
    codes = jax.lax.bitcast_convert_type(sizes, np.int32)  # ordered as the numbers are

    def set_bit(done: Array, threshold: Array) -> Array:
        raised = threshold | (2**30 >> done).astype(np.int32)
        return jnp.where((codes >= raised).sum(dtype=np.int32) >= k, raised, threshold)

    threshold = jax.lax.fori_loop(0, 31, set_bit, np.int32(0))
    above, tied = codes > threshold, codes == threshold
    chosen = above | (tied & (jnp.cumsum(tied, dtype=np.int32) <= k - above.sum()))
    ranks = jnp.where(chosen, jnp.cumsum(chosen, dtype=np.int32) - 1, k)
    return jnp.zeros(k, np.int32).at[ranks].set(jnp.arange(len(sizes), dtype=np.int32), mode="drop")


def _index_width(dimension: int) -> int:
    return max(1, (dimension - 1).bit_length())


class Quantize(Compressor):
    """Round each coordinate at random to one of the levels that `bits` bits spread over ±max|v| (QSGD). Unbiased.

    A message is one float32 and `bits` bits a coordinate. From two bits on, zero is a level, and with
    L = 2^(bits − 1) − 1, ω = min((d − 1)/(4L²), √d/L). With one bit, ω = d − 1.
    """

    bits: int
    dense: ClassVar[bool] = True

    def __check_init__(self) -> None:
        require_count("Quantize's bits", self.bits, most=24)

    @property
    def _intervals(self) -> int:
        return max(1, 2**self.bits - 2)

    def encode(self, vector: Array, key: Array) -> tuple[Array, Array]:
        # Rounded up, so that the largest coordinate stays within the levels.
        spacing = (jnp.abs(vector).max() * (2 * (1 + 2.0**-23) / self._intervals)).astype(np.float32)
        place = vector / jnp.where(spacing > 0, spacing, 1.0) + self._intervals / 2
        levels = jnp.floor(place + randomness.uniform(randomness.as_stream(key), vector.shape))
        return spacing, pack(jnp.clip(levels, 0, self._intervals), self.bits)

    def decode(self, message: tuple[Array, Array], key: Array, dimension: int) -> Array:
        spacing, levels = message
        return (unpack(levels, self.bits, dimension).astype(np.float64) - self._intervals / 2) * spacing

    def omega(self, dimension: int) -> float:
        levels = self._intervals / 2
        return min((dimension - 1) / (4 * levels**2), math.sqrt(dimension) / levels if self.bits > 1 else math.inf)


class Natural(Compressor):
    """Round each coordinate at random to a power of two (Horváth et al.): 9 bits each. Unbiased, with ω = 1/8."""

    dense: ClassVar[bool] = True

    def encode(self, vector: Array, key: Array) -> Array:
        bits = jax.lax.bitcast_convert_type(vector.astype(np.float32), np.uint32)
        # Random bits added to the mantissa carry into the exponent with just the chance that leaves no bias.
        noise = (randomness.words(randomness.as_stream(key), vector.shape) >> np.uint64(41)).astype(np.uint32)
        return pack(jnp.where(jnp.isfinite(vector), bits + noise, bits) >> np.uint32(23), 9)

    def decode(self, message: Array, key: Array, dimension: int) -> Array:
        bits = unpack(message, 9, dimension) << np.uint32(23)
        return jax.lax.bitcast_convert_type(bits, np.float32).astype(np.float64)

    def omega(self, dimension: int) -> float:
        return 1 / 8
