"""The limits on numbers that users give, which the command and the library share."""

import reprlib
from numbers import Integral, Real
from typing import Any

from mpfl.errors import InputError

MOST_COUNT = 2**31 - 1
MOST_BUDGET = 2**63 - 1
"""Of rounds, and of bits."""
MOST_SEED = 2**64 - 1
MOST_LOCAL_STEPS = 10**7
MOST_BATCH = 10**7
MOST_RUNS = 100_000
"""In one sweep."""
MOST_SECONDS = 10**9
MOST_NUMBERS = 2**28
"""In one array whose size follows from a setting, and not from the user's data: 2 GiB."""


def require_count(name: str, value: object, most: float = MOST_COUNT, least: int = 1) -> None:
    """Raise `InputError` unless `value` is a whole number from `least` to `most`."""
    if not isinstance(value, Integral) or not least <= int(value) <= most:
        raise InputError(f"{name} must be a whole number from {least:,} to {most:,}, not {_shown(value)}")


def require_number(name: str, value: Any, most: float = 1e300) -> None:
    """Raise `InputError` unless `value` is a number from 0 to `most`."""
    if not (_is_real(value) and 0 <= value <= most):
        raise InputError(f"{name} must be a number from 0 to {most:g}, not {_shown(value)}")


def require_positive(name: str, value: Any, most: float = 1e300, what: str = "number") -> None:
    """Raise `InputError` unless `value` is a number above 0, and at most `most`."""
    if not (_is_real(value) and 0 < value <= most):
        raise InputError(f"{name} must be a positive {what}, up to {most:g}, not {_shown(value)}")


def require_room(what: str, numbers: int, most: int = MOST_NUMBERS) -> None:
    """Raise `InputError` if a setting asks for more numbers in memory than the limit."""
    if numbers > most:
        raise InputError(f"{what} would take {numbers:,} numbers in memory, and the limit is {most:,}")


def _is_real(value: object) -> bool:
    return isinstance(value, Real)


def _shown(value: object) -> str:
    too_long = isinstance(value, int) and value.bit_length() > 1000  # Python refuses to print the longest
    return "a number of hundreds of digits" if too_long else reprlib.repr(value)
