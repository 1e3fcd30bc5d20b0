"""Whole numbers of any width, packed end to end into bytes, most significant bit first."""

from functools import cache, reduce
from operator import or_

import numpy as np

from mpfl.arrays import Array, namespace


def pack(codes: Array, width: int) -> Array:
    """Pack the last axis of `codes`, each below 2**width with width ≤ 32, into ⌈count·width/8⌉ bytes."""
    xp = namespace(codes)
    codes = codes.astype(np.uint32)
    count = codes.shape[-1]
    if width % 8 == 0:
        octets = codes[..., None] >> xp.arange(width - 8, -1, -8, dtype=np.uint32)
        return octets.astype(np.uint8).reshape(*codes.shape[:-1], -1)
    # Eight codes fill `width` bytes, and each of those bytes is made of the same few codes in every block.
    octets = _regroup(_blocks(codes, 8), 8, width).astype(np.uint8)
    return octets.reshape(*codes.shape[:-1], -1)[..., : -(-count * width // 8)]


def unpack(octets: Array, width: int, count: int) -> Array:
    """The inverse of `pack`, as uint32."""
    xp = namespace(octets)
    octets = octets.astype(np.uint32)
    if width % 8 == 0:
        parts = octets.reshape(*octets.shape[:-1], count, -1) << xp.arange(width - 8, -1, -8, dtype=np.uint32)
        return parts.sum(-1, dtype=np.uint32)
    codes = _regroup(_blocks(octets, width), width, 8) & np.uint32(2**width - 1)
    return codes.reshape(*octets.shape[:-1], -1)[..., :count]


def _blocks(values: Array, size: int) -> Array:
    xp, (*leading, count) = namespace(values), values.shape
    padded = xp.concatenate([values, xp.zeros((*leading, -count % size), values.dtype)], axis=-1)
    return padded.reshape(*leading, -1, size)


@cache
def _overlaps(target: int, source: int) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """How a block's `target`-bit fields are put together from its `source`-bit ones, a layer at a time.

    A layer gives, for each target field: a source field that overlaps it, and its shifts to the left and right.
    """
    starts = np.arange(source) * target
    first, last = starts // source, (starts + target - 1) // source
    layers = []
    for offset in range((last - first).max() + 1):
        field = np.minimum(first + offset, last)
        shift = starts + target - (field + 1) * source
        layers.append((field, np.maximum(shift, 0).astype(np.uint32), np.maximum(-shift, 0).astype(np.uint32)))
    return layers


def _regroup(blocks: Array, target: int, source: int) -> Array:
    """Bits beyond the target's width are left for the caller to drop."""
    return reduce(or_, (blocks[..., field] << left >> right for field, left, right in _overlaps(target, source)))
