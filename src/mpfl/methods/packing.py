"""Whole numbers of any width, packed end to end into bytes, most significant bit first."""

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
    blocks = _blocks(codes, 8)
    first, shifts, touched = _overlaps(8, width)
    octets = _gather_bits(blocks, first, shifts, touched).astype(np.uint8)
    return octets.reshape(*codes.shape[:-1], -1)[..., : -(-count * width // 8)]


def unpack(octets: Array, width: int, count: int) -> Array:
    """The inverse of `pack`, as uint32."""
    xp = namespace(octets)
    octets = octets.astype(np.uint32)
    if width % 8 == 0:
        parts = octets.reshape(*octets.shape[:-1], count, -1) << xp.arange(width - 8, -1, -8, dtype=np.uint32)
        return parts.sum(-1, dtype=np.uint32)
    codes = _gather_bits(_blocks(octets, width), *_overlaps(width, 8)) & np.uint32(2**width - 1)
    return codes.reshape(*octets.shape[:-1], -1)[..., :count]


def _blocks(values: Array, size: int) -> Array:
    padding = [(0, 0)] * (values.ndim - 1) + [(0, -values.shape[-1] % size)]
    return namespace(values).pad(values, padding).reshape(*values.shape[:-1], -1, size)


def _overlaps(target: int, source: int) -> tuple[np.ndarray, np.ndarray, int]:
    """For each `target`-bit field of a block: the first `source`-bit field in it, and that one's shift to the left."""
    starts = np.arange(source) * target
    first = starts // source
    touched = int(((starts + target - 1) // source - first).max()) + 1
    return first, starts + target - (first + 1) * source, touched


def _gather_bits(blocks: Array, first: np.ndarray, shifts: np.ndarray, touched: int) -> Array:
    source = len(first)
    fields = np.uint32(0)
    for offset in range(touched):
        shift = shifts - offset * source
        part = blocks[..., np.minimum(first + offset, blocks.shape[-1] - 1)]
        left, right = np.clip(shift, 0, 31).astype(np.uint32), np.clip(-shift, 0, 31).astype(np.uint32)
        fields = fields | (part << left >> right) * (shift > -source).astype(np.uint32)
    return fields
