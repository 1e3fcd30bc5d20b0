"""Following a long vector with few bits, by messages that add up.

Each round sends one slice of the vector: every K-th coordinate. The slice is turned by a fixed random rotation, which
makes its coordinates about normal whatever the network, and what the receiver's copy still lacks of it is rounded to a
grid. Nothing is lost for good: the next time that the slice is sent, the difference holds what was left out.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mpfl import randomness

COARSEST, FINEST = 1, 2**20
"""Levels on each side of zero."""


@dataclass(frozen=True)
class Slices:
    """A vector of `size` numbers as `count` rotated slices of one width."""

    size: int
    count: int

    @cached_property
    def width(self) -> int:
        from scipy.fft import next_fast_len  # slow to import, and only training needs it

        return int(next_fast_len(-(-self.size // self.count), real=True))

    def rotate(self, part: np.ndarray) -> np.ndarray:
        """The coordinates of `vector[number::count]`, for any number."""
        from scipy.fft import dct

        padded = np.zeros(self.width, np.float32)
        np.multiply(part, self._signs[: len(part)], out=padded[: len(part)])
        return np.asarray(dct(padded, norm="ortho", overwrite_x=True))

    def unrotate(self, coordinates: np.ndarray, number: int) -> np.ndarray:
        """The inverse of `rotate` for slice `number`."""
        from scipy.fft import idct

        length = len(range(number, self.size, self.count))
        return np.asarray(idct(coordinates, norm="ortho")[:length] * self._signs[:length])

    @cached_property
    def _signs(self) -> np.ndarray:
        return np.where(randomness.uniform(np.zeros(1, np.uint64), (self.width,))[0] < 0.5, -1, 1).astype(np.float32)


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
        digits = Grid(levels, senders)._digits
        return Grid(min(FINEST, max(levels, (int(2 ** (64 / digits) * (1 - 1e-12)) - 1) // (2 * senders))), senders)

    def words(self, count: int) -> int:
        """How many words hold `count` numbers."""
        return -(-count // self._digits)

    def spacing(self, mean_square: float) -> np.float32:
        """About the spacing that rounds normal numbers of this mean square with the least error."""
        return np.float32(math.sqrt((1.5 + 2.4 * math.log(self.levels)) * mean_square) / self.levels)

    def round(self, values: np.ndarray, spacing: np.float32) -> np.ndarray:
        """The nearest levels, as float32."""
        return np.rint(values / spacing).clip(-self.levels, self.levels) if spacing else np.zeros_like(values)

    def pack(self, levels: np.ndarray) -> np.ndarray:
        digits = np.zeros(self.words(len(levels)) * self._digits, np.int64)
        digits[: len(levels)] = levels
        return digits.view(np.uint64).reshape(-1, self._digits) @ self._powers

    def unpack(self, words: np.ndarray, count: int) -> np.ndarray:
        """The sum of the levels that were packed into the words that add up to `words`, as float32."""
        middle = self._base // 2
        shifted = words.astype(np.uint64) + np.uint64(middle) * self._powers.sum()
        digits = shifted[:, None] // self._powers % np.uint64(self._base)
        return (digits.ravel()[:count].view(np.int64) - middle).astype(np.float32)

    @property
    def _base(self) -> int:
        return 2 * self.levels * self.senders + 1

    @cached_property
    def _digits(self) -> int:
        return max(digits for digits in range(1, 64) if self._base**digits <= 2**64)

    @cached_property
    def _powers(self) -> np.ndarray:
        return np.array([self._base**place for place in range(self._digits)], np.uint64)
