"""Sorting players into groups of the same form."""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np

from mpfl.arrays import PyTree, is_key
from mpfl.errors import InputError
from mpfl.game.blame import naming
from mpfl.game.partition import Partition, classify
from mpfl.game.player import Player
from mpfl.game.population import Population, entries_of, loaded
from mpfl.game.roster import Roster
from mpfl.oracles.jax.group import Group
from mpfl.oracles.jax.intake import Intake
from mpfl.oracles.jax.population import stack_population
from mpfl.oracles.jax.program import Baked, Literal, Shared, is_shared


def build_groups(roster: Roster, indices: Sequence[int], players: Sequence[Player]) -> tuple[list[Group], Partition]:
    """Check and stack `players`, who stand at `indices` in the roster. Needs float64 enabled."""
    intake = Intake(roster)
    members, places, populations = [], [], []
    for first, entry in entries_of(players):
        if isinstance(entry, Population):
            own = np.arange(first, first + len(entry))
            with naming(roster.names[indices[first]]):
                entry = loaded(entry)
                group = stack_population(intake, indices[first], entry)
            if group is not None:
                populations.append((_finished(roster, group), own))
                continue
        alone = map(entry.player, range(len(entry))) if isinstance(entry, Population) else [entry]
        for place, player in enumerate(alone, first):
            with naming(roster.names[indices[place]]):
                members.append(intake.member(indices[place], player))
            places.append(place)
    groups, classes = stack(roster, members)
    found = [*zip(groups, map(np.array(places, int).__getitem__, classes), strict=True), *populations]
    found.sort(key=lambda each: each[1][0])
    return [group for group, _ in found], Partition(roster.sizes[np.asarray(indices)], [own for _, own in found])


def stack(roster: Roster, members: Sequence[Group]) -> tuple[list[Group], list[list[int]]]:
    """A group for each form among the unstacked `members`, and the places of those in it."""
    flat = [jax.tree.flatten(member) for member in members]
    classes = list(classify(structure for _, structure in flat).values())
    return [_stack(roster, [flat[place] for place in places]) for places in classes], classes


def _stack(roster: Roster, members: list[tuple[list[Any], Any]]) -> Group:
    columns = zip(*(leaves for leaves, _ in members), strict=True)
    return _finished(roster, members[0][1].unflatten(map(_stack_leaf, columns)))


def _finished(roster: Roster, group: Group) -> Group:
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
    if isinstance(first, jax.Array):
        return jax.numpy.stack(column) if is_key(first) else np.array(column)
    if len(column) == 1:
        return np.asarray(first)[None]
    return np.array([np.asarray(leaf) for leaf in column] if isinstance(first, Literal) else column)


def form_of(group: Group) -> Hashable:
    """Equal for groups that can be `joined`."""
    leaves, structure = jax.tree.flatten(group, is_leaf=is_shared)
    return structure, *(id(leaf.array) if is_shared(leaf) else (leaf.shape[1:], leaf.dtype) for leaf in leaves)


def joined(groups: Sequence[Group]) -> Group:
    """The members of these groups, in order."""

    def join(first: Any, *others: Any) -> Any:
        if is_shared(first) or not others:
            return first
        return (jax.numpy if is_key(first) else np).concatenate([first, *others])

    return jax.device_put(jax.tree.map(join, *groups, is_leaf=is_shared))


def members_of(places: np.ndarray | None, group: Group, *rows: PyTree) -> tuple[Any, ...]:
    """The group, and arrays with a row for each member, cut down to the members at `places`, or whole for `None`."""

    def take(leaf: Any) -> Any:
        return leaf if isinstance(leaf, Shared) else leaf[places]

    whole = group, *rows
    return whole if places is None else jax.tree.map(take, whole, is_leaf=is_shared)
