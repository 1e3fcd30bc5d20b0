"""Hashes of arrays, which are the same in any process."""

import hashlib
import zlib
from collections.abc import Iterable

import jax
import numpy as np

from mpfl.arrays import Array


def octets(array: Array) -> Array:
    """An array's bytes as a flat NumPy array. It may hold random keys."""
    if (
        type(array) is not np.ndarray
        and isinstance(array, jax.Array)
        and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
    ):
        array = jax.random.key_data(array)
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def digest(*parts: Array | str) -> bytes:
    """The SHA-256 of some texts and arrays, joined. Add an array's type and shape as a text where they may differ."""
    hashed = hashlib.sha256()
    for part in parts:
        hashed.update(part.encode() if isinstance(part, str) else octets(part))
    return hashed.digest()


def checksum(arrays: Iterable[Array]) -> int:
    """The sum of the arrays' CRC-32s, modulo 2³². It is quick, and notices accidents only."""
    return sum(zlib.crc32(np.ascontiguousarray(array).data) for array in arrays) % 2**32
