"""Sorting players into groups of the same form."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from mpfl.errors import InputError
from mpfl.game.partition import Partition, classify
from mpfl.game.player import Player
from mpfl.game.roster import Roster
from mpfl.oracles.jax.group import Group
from mpfl.oracles.jax.intake import Intake
from mpfl.oracles.jax.program import Baked, Literal, Shared


def build_groups(roster: Roster, indices: Sequence[int], players: Sequence[Player]) -> tuple[list[Group], Partition]:
    """Check and stack `players`, who stand at `indices` in the roster. Needs float64 enabled."""
    intake = Intake(roster)
    members = []
    for index, player in zip(indices, players, strict=True):
        try:
            members.append(jax.tree.flatten(intake.member(index, player)))
        except InputError as error:
            raise InputError(f"player {roster.names[index]!r}: {error}") from error.__cause__
    classes = classify(structure for _, structure in members).values()
    groups = [_stack(roster, [members[place] for place in places]) for places in classes]
    return groups, Partition(roster.sizes[np.asarray(indices)], classes)


def _stack(roster: Roster, members: list[tuple[list[Any], Any]]) -> Group:
    columns = zip(*(leaves for leaves, _ in members), strict=True)
    group: Group = members[0][1].unflatten(map(_stack_leaf, columns))
    for fault, faulty in (group.constraint.faults() if group.constraint else {}).items():
        if faulty.any():
            raise InputError(f"player {roster.names[group.index[faulty.argmax()]]!r}: {fault}")
    return group if group.sampler else group.with_table(group.table, group.samples)


def _stack_leaf(column: tuple[Any, ...]) -> Any:
    first = column[0]
    if isinstance(first, Literal) and all(isinstance(leaf, Literal) and leaf == first for leaf in column):
        return Baked(first.value, first.dtype)
    if len(column) > 1 and np.ndim(first) > 0 and all(leaf is first for leaf in column):
        return Shared(first)
    if isinstance(first, jax.Array):  # which may be a random key, that NumPy cannot hold
        return jax.numpy.stack(column) if jax.dtypes.issubdtype(first.dtype, jax.dtypes.prng_key) else np.array(column)
    if len(column) == 1:
        return np.asarray(first)[None]
    return np.array([np.asarray(leaf) for leaf in column] if isinstance(first, Literal) else column)
