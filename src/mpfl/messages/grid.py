"""Long vectors in a few bits a coordinate, as messages that add up.

A vector is turned by a rotation that is new in each round, which makes its coordinates about normal whatever the
network, and is then rounded to a grid. Decoding adds whole numbers and multiplies once, so it gives the same bits on
every machine.
"""

import hashlib
import math
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

FINEST = 2**20
"""The most levels on each side of zero."""
_LARGEST_BLOCK = 128


@dataclass(frozen=True)
class Grid:
    """Whole numbers from −`levels` to `levels`, as the digits of 64-bit words.

    The base leaves room for the sum of `senders` of them. So words can be added, and masked, without being opened.
    """

    levels: int
    senders: int = 1

    @staticmethod
    def at_least(levels: int, senders: int = 1) -> "Grid":
        """With as many more levels as cost nothing."""
        base = int(2 ** (64 / Grid(levels, senders)._digits) * (1 - 1e-12))
        return Grid(min(FINEST, max(levels, (base - 1) // (2 * senders))), senders)

    def words(self, size: int) -> int:
        """How many words hold a vector of this size."""
        return -(-math.prod(_blocks(size)) // self._digits)

    def spacing(self, mean_square: float) -> np.float32:
        """About the spacing that rounds normal numbers of this mean square with the least error."""
        return np.float32(math.sqrt((1.5 + 2.4 * math.log(self.levels)) * mean_square) / self.levels)

    def encode(self, vector: np.ndarray, spacing: np.float32, round: int) -> tuple[np.ndarray, np.ndarray]:
        """The words for a float32 vector, and what they decode to."""
        block, columns = _blocks(len(vector))
        signed = np.zeros(block * columns, np.float32)
        if spacing:
            np.multiply(vector, _signs(len(vector), round), out=signed[: len(vector)])
            signed /= spacing * np.float32(math.sqrt(block))
        levels = np.rint(_transformed(signed.reshape(block, columns))).clip(-self.levels, self.levels)
        digits = np.zeros(self.words(len(vector)) * self._digits, np.int64)
        digits[: levels.size] = levels.ravel()
        words = digits.view(np.uint64).reshape(-1, self._digits) @ self._powers
        return words, self._turned_back(levels, len(vector), spacing, round)

    def decode(self, words: np.ndarray, size: int, spacing: np.float32, round: int) -> np.ndarray:
        """The sum of vectors encoded with this spacing in this round, from their words: added up, or joined."""
        middle, shape = self._base // 2, _blocks(size)
        shifted = words.astype(np.uint64, copy=False) + np.uint64(middle) * self._powers.sum()
        terms = len(words) // max(1, self.words(size))
        # Digit k is ⌊w / bᵏ⌋ − b·⌊w / bᵏ⁺¹⌋, which can be summed first. NumPy is quick with one divisor for a long row.
        digits = (shifted // self._powers[:, None]).reshape(self._digits, terms, self.words(size)).sum(1)
        digits[:-1] -= np.uint64(self._base) * digits[1:]
        levels = digits.T.ravel()[: math.prod(shape)].view(np.int64) - terms * middle
        return self._turned_back(levels.reshape(shape), size, spacing, round, terms)

    def _turned_back(
        self, levels: np.ndarray, size: int, spacing: np.float32, round: int, terms: int = 1
    ) -> np.ndarray:
        block = len(levels)
        exact = np.float32 if block * self._base * terms < 2**24 else np.float64
        sums = _transformed(levels.astype(exact, copy=False)).ravel()[:size].astype(np.float32, copy=False)
        return sums * _signs(size, round) * np.float32(float(spacing) / math.sqrt(block)) + np.float32(0)  # no −0

    @property
    def _base(self) -> int:
        return 2 * self.levels * self.senders + 1

    @cached_property
    def _digits(self) -> int:
        return max(digits for digits in range(1, 64) if self._base**digits <= 2**64)

    @cached_property
    def _powers(self) -> np.ndarray:
        return np.array([self._base**place for place in range(self._digits)], np.uint64)


def _blocks(size: int) -> tuple[int, int]:
    """A vector is padded to a matrix of this shape, and each column is rotated."""
    block = min(_LARGEST_BLOCK, 1 << max(0, size.bit_length() - 3))
    return block, -(-size // block)


def _transformed(matrix: np.ndarray) -> np.ndarray:
    """The Hadamard transform of each column, by two Kronecker factors, which take a fifth of the products."""
    rows, columns = matrix.shape
    inner = min(rows, 8)
    half = _hadamard(rows // inner) @ matrix.reshape(rows // inner, inner * columns)
    return (_hadamard(inner) @ half.reshape(rows // inner, inner, columns)).reshape(rows, columns)


@lru_cache
def _hadamard(size: int) -> np.ndarray:
    places = np.arange(size)
    return np.where(np.bitwise_count(places[:, None] & places) & 1, -1, 1).astype(np.float32)


@lru_cache(maxsize=4)
def _signs(size: int, round: int) -> np.ndarray:
    octets = hashlib.shake_128(b"%d" % round).digest(-(-size // 8))
    return 1 - 2 * np.unpackbits(np.frombuffer(octets, np.uint8), count=size).astype(np.float32)
