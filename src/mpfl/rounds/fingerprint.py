"""Noticing that a player's private knowledge has changed, without keeping it."""

import re
import zlib
from typing import Any

import jax
import numpy as np

from mpfl.game.blame import blaming, naming
from mpfl.game.learner import Learner
from mpfl.game.weights import to_host
from mpfl.hashing import octets
from mpfl.local.hosted import Hosted
from mpfl.oracles.jax.group import Group
from mpfl.oracles.jax.program import Shared
from mpfl.oracles.training.samples import Samples


def fingerprints(hosted: Hosted, x0: np.ndarray) -> np.ndarray:
    """For each player, a CRC-32 of its loss, data, parameters, constraint and start. It is the same in any process."""
    if isinstance(hosted.players[0], Learner):
        names = (hosted.roster.names[index] for index in hosted.indices)
        return np.array(list(map(_of_learner, names, hosted.players)), dtype=np.uint64)
    return hosted.grouping.by_player(list(map(_of_group, hosted.groups, hosted.grouping.split(x0))))


def _of_learner(name: str, learner: Any) -> int:
    """Its loss is not traced here, so a change in that goes unnoticed."""
    weights = learner.weights()
    with naming(name), blaming("its data cannot be read"):
        samples = Samples(learner.data, "data").checksum()
    privacy = learner.privacy and (learner.privacy.epsilon, learner.privacy.delta)
    total = zlib.crc32(repr((samples, weights.changing, weights.shared, privacy)).encode())
    for array in weights.arrays:
        total = zlib.crc32(octets(to_host(array)), total)
    return total


def _of_group(group: Group, x0: np.ndarray) -> np.ndarray:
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
