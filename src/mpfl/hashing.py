"""Hashes of arrays, which are the same in any process."""

import hashlib
import re
import zlib
from collections.abc import Iterable

import jax
import numpy as np

from mpfl.arrays import Array, is_key


def octets(array: Array) -> Array:
    """An array's bytes as a flat NumPy array. It may hold random keys."""
    if type(array) is not np.ndarray and is_key(array):
        array = jax.random.key_data(array)
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def digest(*parts: Array | str) -> bytes:
    """The SHA-256 of some texts and arrays, joined. Add an array's type and shape as a text where they may differ."""
    hashed = hashlib.sha256()
    for part in parts:
        hashed.update(part.encode() if isinstance(part, str) else octets(part))
    return hashed.digest()


def crc(*parts: Array | str) -> int:
    """The same as a CRC-32, which is quick, and notices accidents only."""
    total = 0
    for part in parts:
        total = zlib.crc32(part.encode() if isinstance(part, str) else octets(part), total)
    return total


def crc_by_row(start: int, arrays: Iterable[Array], rows: int) -> np.ndarray:
    """The CRC-32 `start`, continued over each row of these arrays."""
    totals = [start] * rows
    for array in arrays:
        totals = list(map(zlib.crc32, octets(array).reshape(rows, -1), totals))
    return np.array(totals, dtype=np.uint64)


def without_addresses(value: object) -> str:
    """As text, less the addresses of functions, which differ between processes."""
    return re.sub(r"0x[0-9a-f]+", "", str(value))


def checksum(arrays: Iterable[Array]) -> int:
    """The sum of the arrays' CRC-32s, modulo 2³²."""
    return sum(zlib.crc32(np.ascontiguousarray(array).data) for array in arrays) % 2**32
