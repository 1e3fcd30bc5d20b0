"""Noticing that a player's private knowledge has changed, without keeping it."""

import re
import zlib

import jax
import numpy as np

from mpfl.hashing import octets
from mpfl.oracles.jax.group import Group
from mpfl.oracles.jax.program import Shared


def fingerprints(group: Group, x0: np.ndarray) -> np.ndarray:
    """For each member, a CRC-32 of its loss, data, parameters, constraint and start. It is the same in any process."""
    leaves, structure = jax.tree.flatten(group, is_leaf=lambda node: isinstance(node, Shared))
    common = zlib.crc32(re.sub(r"0x[0-9a-f]+", "", str(structure)).encode())  # less the addresses of functions
    for leaf in leaves:
        if isinstance(leaf, Shared):
            common = zlib.crc32(octets(leaf.array), common)
    sums = [common] * len(group)
    for leaf in [*leaves, x0]:
        if not isinstance(leaf, Shared) and leaf.size:
            sums = list(map(zlib.crc32, octets(leaf).reshape(len(group), -1), sums))
    return np.array(sums, dtype=np.uint64)
