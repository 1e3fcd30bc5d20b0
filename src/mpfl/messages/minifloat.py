"""The default solver's quantiser: short floating-point numbers under a common exponent."""

from typing import ClassVar

import numpy as np

from mpfl.arrays import Array
from mpfl.messages.compressors import Compressor
from mpfl.messages.packing import pack, unpack
from mpfl.validation import require_count

_EXPONENT_BITS = 5
_NOT_FINITE = -128


class Minifloat(Compressor):
    """Round each coordinate to the nearest float of `bits` bits: a sign, five bits of exponent, and the mantissa.

    Each coordinate keeps its relative accuracy down to about 1e-9 of the largest, whatever their units. A message is
    one byte for the common exponent, then the codes. It runs in NumPy, so changing `bits` compiles nothing.
    """

    bits: int
    traceable: ClassVar[bool] = False
    dense: ClassVar[bool] = True

    def __check_init__(self) -> None:
        require_count("Minifloat's bits", self.bits, most=32, least=6)

    def encode_rows(self, rows: Array, streams: Array) -> tuple[Array, Array]:
        sizes = np.abs(rows)
        largest = sizes.max(-1, initial=0.0)
        # The byte counts pairs of binades, to span 1e±76.
        pairs = np.maximum((np.frexp(largest)[1] + 1) // 2, -127)
        pairs = np.where(np.isfinite(largest) & (pairs <= 127), pairs, _NOT_FINITE).astype(np.int8)
        dropped = 52 - self._mantissa_bits
        codes = (sizes.view(np.int64) - self._floor(pairs) + (1 << dropped - 1)) >> dropped
        codes = np.clip(codes, 0, 2 ** (self.bits - 1) - 1).astype(np.uint32)
        return pairs, pack(codes | np.signbit(rows).astype(np.uint32) << np.uint32(self.bits - 1), self.bits)

    def decode_rows(self, messages: tuple[Array, Array], streams: Array, dimension: int) -> Array:
        pairs, octets = messages
        codes = unpack(octets, self.bits, dimension).astype(np.int64)
        sizes = codes & (2 ** (self.bits - 1) - 1)
        signed = (sizes << 52 - self._mantissa_bits) + self._floor(pairs) | codes >> self.bits - 1 << 63
        rows = np.where(sizes > 0, signed.view(np.float64), 0.0)
        rows[pairs == _NOT_FINITE] = np.nan
        return rows

    def encode(self, vector: Array, key: Array) -> tuple[Array, Array]:
        pairs, octets = self.encode_rows(np.asarray(vector)[None], None)
        return pairs[0], octets[0]

    def decode(self, message: tuple[Array, Array], key: Array, dimension: int) -> Array:
        return self.decode_rows((message[0][None], message[1][None]), None, dimension)[0]

    def omega(self, dimension: int) -> float:
        """The rounding is not random, but so small a bias needs no error feedback."""
        return 4.0 ** -(self._mantissa_bits + 1)

    @property
    def _mantissa_bits(self) -> int:
        return self.bits - 1 - _EXPONENT_BITS

    @staticmethod
    def _floor(pairs: np.ndarray) -> np.ndarray:
        """The float64 bit pattern that code 0 would stand for."""
        return (2 * pairs[:, None].astype(np.int64) + 1023 - 2**_EXPONENT_BITS) << 52
