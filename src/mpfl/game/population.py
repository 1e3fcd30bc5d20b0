"""Many players of one form, held as arrays."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from itertools import accumulate
from typing import Any, overload

import jax
import numpy as np

from mpfl.arrays import PyTree
from mpfl.errors import InputError
from mpfl.game.blame import blaming
from mpfl.game.constraints import Ball, Box, FixedTotal, Simplex, split
from mpfl.game.player import Loader, Player
from mpfl.game.shape import Shape, flatten, holds_numbers

SETS = (Box, FixedTotal, Simplex, Ball)
"""The sets whose arrays have a leading axis of players."""


@dataclass(frozen=True, eq=False, repr=False)
class Population:
    """Many players of one form, as one entry of a `Game`'s list. `result.x` has an entry for each of them.

    Every array in `x0`, `data`, `params` and a set such as `Box` has a leading axis of players. Scalars, and whatever
    a function closes over, are common to all. So are a sampler, a projection and SciPy's constraints.

    Args:
        loss: One player's loss, as in `Player`.
        x0: The starting strategies.
        data: The players' tables, with samples along axis 1; or a sampler, or a `Loader` of the tables.
        params: Their constants.
        constraint: Their sets.
        contribution: As in `Player`.
        names: One for each player. The default is `player-INDEX`, by its place in the game.
    """

    loss: Any
    x0: PyTree
    data: Any = None
    params: Any = None
    constraint: Any = None
    contribution: Callable[[PyTree], PyTree] | None = None
    names: Sequence[str] | None = None

    def __post_init__(self) -> None:
        if isinstance(self.names, str):
            raise InputError(f"a Population's names must be a list with one for each player, not {self.names!r}")
        if self.names is not None:
            object.__setattr__(self, "names", list(map(str, self.names)))
        for name in ("x0", "data", "params", "constraint"):
            try:
                object.__setattr__(self, name, map_arrays(lambda array: array, getattr(self, name)))
            except ValueError:
                raise InputError(f"a Population's {name} holds a list whose rows differ in length") from None
        (first, count), *others = self._lengths or [("", 0)]
        if not count:
            raise InputError("a Population needs at least one player: give x0 a leading axis of players")
        for name, length in others:
            if length != count:
                raise InputError(
                    f"a Population's {first} is for {count:,} players, but its {name} for {length:,}. Every array "
                    "needs a leading axis of players: repeat a common one with np.broadcast_to, or close over it"
                )

    def __len__(self) -> int:
        return self._lengths[0][1]

    def __repr__(self) -> str:
        return f"<Population of {len(self):,} players>"

    def player(self, place: int) -> Player:
        """One of them."""
        name = None if self.names is None else self.names[place]
        return Player(self.loss, name=name, contribution=self.contribution, **self._taken(place))

    def part(self, start: int, stop: int) -> "Population":
        """Some of them. The arrays are not copied."""
        names = None if self.names is None else self.names[start:stop]
        return replace(self, names=names, **self._taken(slice(start, stop)))

    @cached_property
    def shape(self) -> Shape:
        """Of one player's strategy."""
        return Shape.of(_rows_of(self.x0, 0))

    def starts(self) -> np.ndarray:
        """`x0`, with a flat row for each player."""
        return self.shape.fill_rows(self.x0, len(self))

    @cached_property
    def _lengths(self) -> list[tuple[str, int]]:
        found: list[tuple[str, int]] = []
        for name in ("x0", "data", "params", "constraint"):
            found += [(name, len(array)) for array in arrays_of(getattr(self, name))]
        return found if self.names is None else [*found, ("names", len(self.names))]

    def _taken(self, which: int | slice) -> dict[str, Any]:
        taken = {name: _rows_of(getattr(self, name), which) for name in ("x0", "data", "params", "constraint")}
        if isinstance(self.data, Loader):
            taken["data"] = Loader(partial(_load_rows, self.data, len(self), which))
        return taken


def map_arrays(function: Callable[[np.ndarray], Any], tree: Any) -> Any:
    """Apply a function to each array that has a leading axis of players, also inside sets."""
    if isinstance(tree, SETS):
        return replace(tree, **{each.name: map_arrays(function, getattr(tree, each.name)) for each in fields(tree)})
    if (
        type(tree) in (list, tuple)
        and any(isinstance(each, (*SETS, list, tuple)) for each in tree)
        and not _is_array(tree)
    ):
        return type(tree)(map_arrays(function, each) for each in tree)
    leaves, structure = flatten(tree)
    arrays = (_as_array(leaf) if holds_numbers(leaf) and np.ndim(leaf) else None for leaf in leaves)
    return structure.unflatten(
        leaf if array is None else function(array) for leaf, array in zip(leaves, arrays, strict=True)
    )


def _as_array(leaf: Any) -> Any:
    """A traced array stays one, so that an equilibrium can be differentiated in it."""
    return leaf if isinstance(leaf, jax.core.Tracer) else np.asarray(leaf)


def _is_array(node: Any) -> bool:
    """Whether this is a nested list of plain numbers."""
    return jax.tree_util.treedef_is_leaf(flatten(node)[1])


def arrays_of(tree: Any) -> list[np.ndarray]:
    """The arrays that have a leading axis of players."""
    found: list[np.ndarray] = []
    map_arrays(found.append, tree)
    return found


def _rows_of(tree: Any, which: int | slice) -> Any:
    return map_arrays(lambda array: array[which], tree)


def _load_rows(loader: Loader, players: int, which: int | slice) -> PyTree:
    data = loader.load()
    if any(len(array) != players for array in arrays_of(data)):
        raise InputError(f"the tables of a Population of {players:,} need a leading axis of that length")
    return _rows_of(data, which)


def loaded(population: Population) -> Population:
    """The population with its tables, if it has a `Loader` for them."""
    if not isinstance(population.data, Loader):
        return population
    with blaming("its loader failed"):
        return replace(population, data=population.data.load())


class Players(Sequence[Player]):
    """A game's players, among whom are populations. A member of one becomes a `Player` only when it is asked for."""

    def __init__(self, entries: Iterable[Player | Population]) -> None:
        self.entries = tuple(entries)
        self._starts = [0, *accumulate(map(count_of, self.entries))]

    def __len__(self) -> int:
        return self._starts[-1]

    @overload
    def __getitem__(self, which: int) -> Player: ...
    @overload
    def __getitem__(self, which: slice) -> Sequence[Player]: ...
    def __getitem__(self, which: int | slice) -> Player | Sequence[Player]:
        places = range(len(self))[which]
        if isinstance(places, int):
            at = bisect_right(self._starts, places) - 1
            entry = self.entries[at]
            return entry.player(places - self._starts[at]) if isinstance(entry, Population) else entry
        if places.step != 1:
            return [self[place] for place in places]
        spans = [(entry, places.start - first, places.stop - first) for first, entry in entries_of(self)]
        return Players(
            entry.part(max(start, 0), stop) if isinstance(entry, Population) else entry
            for entry, start, stop in spans
            if max(start, 0) < min(stop, count_of(entry))
        )


def count_of(entry: Player | Population) -> int:
    return len(entry) if isinstance(entry, Population) else 1


def entries_of(players: Sequence[Player]) -> Iterator[tuple[int, Player | Population]]:
    """The players and whole populations, each with the place at which it begins."""
    return zip(players._starts, players.entries, strict=False) if isinstance(players, Players) else enumerate(players)


def unnamed(players: Sequence[Player]) -> Sequence[Player]:
    """The players without their populations' names, which the roster has. Names that alone give a length stay."""
    if not isinstance(players, Players):
        return players
    return Players(
        replace(entry, names=None) if isinstance(entry, Population) and arrays_of(entry.x0) else entry
        for entry in players.entries
    )


def with_further_constraints(players: Sequence[Player]) -> Iterator[tuple[int, Player]]:
    """The players whose set is more than one that can be projected onto, with their places."""
    for first, entry in entries_of(players):
        if split(entry.constraint)[1]:
            yield from enumerate(
                map(entry.player, range(len(entry))) if isinstance(entry, Population) else [entry], first
            )


def joint_start(shapes: Sequence[Shape], first: int, players: Sequence[Player]) -> np.ndarray:
    """The `x0` of the players who stand from `first` on in a game of these `shapes`, flat."""
    return np.concatenate(
        [
            entry.starts().ravel() if isinstance(entry, Population) else shapes[first + place].ravel(entry.x0)
            for place, entry in entries_of(players)
        ]
    )
