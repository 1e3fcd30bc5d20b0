"""Summed messages as 64-bit words that add up exactly, without carries, so that masks can be added to them.

A float becomes signed digits of 52 bits, one to a word. The 12 bits left over hold the sum of up to 2,048 players.
"""

import math
import secrets
from typing import NamedTuple

import numpy as np

from mpfl.messages.message import Summed, is_float

MOST_PLAYERS = 2_048
_DIGIT_BITS = 52
_BELOW, _ABOVE = 1, 1 << 32
"""A word counts the values that are −∞ in its lower half, and +∞ in its upper. NaN counts as both."""


class Overflow(ArithmeticError):
    """A value is too large for its digits."""


class FixedPoint(NamedTuple):
    """The words of one message."""

    message: Summed
    digits: int
    """For each value. Whole numbers have none, and take one word each."""
    lowest: int
    """The exponent of two that the last digit counts."""
    flags: int
    """The words that count values which are not finite: one for each value, one for all, or none."""

    @staticmethod
    def of(message: Summed) -> "FixedPoint":
        if not is_float(message.dtype):
            return FixedPoint(message, 0, 0, 0)
        if message.scale is not None:
            return FixedPoint(message, 2, math.frexp(message.scale)[1] - 61, int(not message.finite))
        flags = 0 if message.finite else math.prod(message.shape)
        # Float64 keeps all its digits from 1e-70 to 1e70, and float32 from 1e-32 to its own limit.
        return FixedPoint(message, *((10, -286) if message.dtype == "float64" else (5, -132)), flags)

    @property
    def words(self) -> int:
        return math.prod(self.message.shape) * max(1, self.digits) + self.flags

    @property
    def limit(self) -> float:
        """The least size that does not fit."""
        return math.ldexp(1.0, min(1023, self.lowest + _DIGIT_BITS * self.digits))

    def encode(self, value: np.ndarray) -> tuple[np.ndarray, bool]:
        """The words, and whether a finite value was too large. It counts as infinite if the message may hold such."""
        value = np.ravel(value)
        if not self.digits:
            return value.astype(np.int64), False
        flags, overflows = np.zeros(self.flags, np.int64), False
        if not (fits := np.abs(value) < self.limit).all():
            if not self.flags:
                raise Overflow(f"it holds a value beyond ±{self.limit:.0e}")
            overflows = bool((np.isfinite(value) & ~fits).any())
            each = ~fits * (_BELOW * ~(value > 0) + _ABOVE * ~(value < 0))
            flags[:] = each if self.flags == len(value) else _BELOW + _ABOVE
            value = np.where(fits, value, 0.0)
        leading = np.trunc(value * np.ldexp(1.0, -self._exponents)[:, None])
        leading[:-1] -= leading[1:] * 2.0**_DIGIT_BITS
        digits = leading.astype(np.int64)
        if flags.any():  # a sum that lacks this player's part would show the others', so it is made meaningless
            spoilt = np.broadcast_to(flags != 0, digits.shape)
            digits[spoilt] = np.frombuffer(secrets.token_bytes(8 * int(spoilt.sum())), np.int64)
        return np.concatenate([digits.ravel(), flags]), overflows

    def decode(self, words: np.ndarray) -> np.ndarray:
        """The sum that a sum of words stands for."""
        shape, words = self.message.shape, words.view(np.int64)
        if not self.digits:
            return words.astype(self.message.dtype).reshape(shape)
        digits, flags = np.split(words, [len(words) - self.flags])
        total = (digits.reshape(self.digits, -1) * np.ldexp(1.0, self._exponents)[:, None]).sum(0)
        if flags.any():
            with np.errstate(invalid="ignore"):
                total = total + np.where(flags >= _ABOVE, np.inf, 0.0) - np.where(flags % _ABOVE, np.inf, 0.0)
        return total.reshape(shape)

    @property
    def _exponents(self) -> np.ndarray:
        return self.lowest + _DIGIT_BITS * np.arange(self.digits)
