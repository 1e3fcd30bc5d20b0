"""Noticing that a player's private knowledge has changed, without keeping it."""

from typing import Any

import jax
import numpy as np

from mpfl import hashing
from mpfl.game.blame import blaming, naming
from mpfl.game.learner import Learner
from mpfl.game.weights import to_host
from mpfl.local.hosted import Hosted
from mpfl.oracles.jax.group import Group
from mpfl.oracles.jax.program import is_shared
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
    return hashing.crc(repr((samples, weights.changing, weights.shared, privacy)), *map(to_host, weights.arrays))


def _of_group(group: Group, x0: np.ndarray) -> np.ndarray:
    leaves, structure = jax.tree.flatten(group, is_leaf=is_shared)
    common = hashing.crc(hashing.without_addresses(structure), *(leaf.array for leaf in leaves if is_shared(leaf)))
    own = [leaf for leaf in [*leaves, x0] if not is_shared(leaf) and leaf.size]
    return hashing.crc_by_row(common, own, len(group))
