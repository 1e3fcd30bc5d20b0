"""The derivative of an equilibrium's conditions in the parameters, by JAX: one pass, however many there are.

It covers the usual places for many parameters: losses, their params and data, contributions, bounds and totals.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from mpfl.arrays import Array, PyTree
from mpfl.derivatives.linearised import Linearised
from mpfl.derivatives.parameters import Family
from mpfl.game.constraints import Box, FixedTotal, Projection, Simplex, split
from mpfl.game.game import Game
from mpfl.game.partition import classify
from mpfl.game.player import Loader, Player
from mpfl.game.population import Population, count_of, entries_of
from mpfl.game.rows import is_nonlinear
from mpfl.game.shape import Shape, by_column, flatten
from mpfl.local.implicit.conditions import picking_of
from mpfl.local.sets import Sets
from mpfl.oracles.jax.kernels import kernel
from mpfl.oracles.jax.program import Routine, unwrap
from mpfl.oracles.jax.tracing import trace


class Untraceable(Exception):
    """A parameter enters the game where this module cannot follow it."""


class Record(NamedTuple):
    """The trace of the players' Lagrangians, bounds, totals and contributions, as functions of a point and of θ."""

    routine: Routine
    totals: list[int]
    """The players whose totals move with θ."""


class Traced:
    """∂R/∂θ for the `chosen` leaves of θ. Making one raises, in any way, if JAX cannot follow them."""

    def __init__(
        self, family: Family, theta: np.ndarray, chosen: list[int], linearised: Linearised, record: Record | None
    ) -> None:
        leaves, conditions = family.split(theta), linearised.players.conditions
        if len(conditions.kinks.places):
            raise Untraceable
        self.places = np.concatenate([np.arange(family.size)[family.places[leaf]] for leaf in chosen])
        self._ends = np.cumsum([leaves[leaf].size for leaf in chosen])[:-1]
        weights, in_contributions = _through_contributions(linearised)
        self._leaves, self._point = [leaves[leaf] for leaf in chosen], [linearised.x, conditions.others, weights]
        self.record = record or _record(family, leaves, chosen, self._point, conditions.model.sets)
        self._placing = sparse.hstack([*_placings(linearised, self.record.totals), in_contributions], format="csr")

    def forward(self, directions: np.ndarray) -> np.ndarray:
        """For a vector, or for each column of a matrix."""
        parts = np.split(directions[self.places].reshape(len(self.places), -1), self._ends)
        tangents = [part.T.reshape(-1, *leaf.shape) for part, leaf in zip(parts, self._leaves, strict=True)]
        changes = np.asarray(_forward(self.record.routine, self._leaves, self._point, tangents))
        return (self._placing @ changes.T).reshape(-1, *directions.shape[1:])

    def reverse(self, weights: np.ndarray) -> np.ndarray:
        """The entries at `places` of the gradient of `weights`·R."""
        found = _reverse(self.record.routine, self._leaves, self._point, weights @ self._placing)
        return np.concatenate([np.ravel(each) for each in found])


def _record(family: Family, leaves: list[Array], chosen: list[int], point: list[np.ndarray], sets: Sets) -> Record:
    moving: list[int] = []

    def parts(x: Array, others: Array, weights: Array, *varied: Array) -> list[Array]:
        given = dict(enumerate(leaves)) | dict(zip(chosen, varied, strict=True))
        game = family.game_of(list(given.values()))
        lower, upper, totals, moving[:] = _sets(game, sets.lower, sets.upper)
        contributions = _contributions(game, x) if len(weights) else jnp.zeros(0)
        return [_losses(game, x, others) + weights @ contributions, lower, upper, totals, contributions]

    routine = trace(parts, [*point, *(leaves[leaf] for leaf in chosen)])
    if any(isinstance(each, np.ndarray) and each.dtype == np.float32 for each in routine.constants):
        raise Untraceable  # JAX may have put the caller's float32 copy of an array in the place of the array
    return Record(detached(routine), moving)


def detached(routine: Routine) -> Routine:
    """With copies of its constants, as arrays. So other numbers need no other compiled code.

    Nor does it keep alive JAX's float64 view of a user's array, which would break the user's own float32 code.
    """
    return Routine(routine.program, tuple(unwrap(each).copy() for each in routine.constants))


def _outputs(routine: Routine, leaves: list[Array], point: list[Array]) -> Array:
    def split_off(x: Array) -> tuple[Array, list[Array]]:
        lagrangian, *rest = routine(x, *point[1:], *leaves)
        return lagrangian, rest

    gradient, rest = jax.grad(split_off, has_aux=True)(point[0])
    return jnp.concatenate([gradient, *rest])


@kernel
def _forward(routine: Routine, leaves: list[Array], point: list[Array], tangents: list[Array]) -> Array:
    def along(tangent: list[Array]) -> Array:
        return jax.jvp(lambda leaves: _outputs(routine, leaves, point), (leaves,), (tangent,))[1]

    return jax.lax.map(along, tangents)  # one at a time, since a loss's table may be large


@kernel
def _reverse(routine: Routine, leaves: list[Array], point: list[Array], weights: Array) -> list[Array]:
    return jax.vjp(lambda leaves: _outputs(routine, leaves, point), leaves)[1](weights)[0]


def _placings(linearised: Linearised, totals: list[int]) -> list[sparse.csr_array]:
    """From the gradient, the lower bounds, the upper bounds and those players' totals to the equations."""
    conditions, count, size = linearised.players.conditions, len(linearised.sizes), len(linearised.x)
    sets, bounds, rows = conditions.model.sets, conditions.bounds, conditions.rows
    is_upper = bounds.is_upper(conditions.multipliers[: len(bounds.places)])
    sides = [
        -picking_of(size + np.flatnonzero(side), count).T @ picking_of(bounds.places[side], size)
        for side in (~is_upper, is_upper)
    ]
    # Of a player's rows that are not SciPy's, its total is the first.
    own = np.setdiff1d(rows.places, sets.duals(np.arange(len(sets.row_lower)))[0])
    players, firsts = np.unique(sets.row_owners.index[own], return_index=True)
    equations = np.searchsorted(rows.places, own[firsts][np.searchsorted(players, totals)])
    return [sparse.eye_array(count, size), *sides, -picking_of(size + len(bounds.places) + equations, count).T]


def _through_contributions(linearised: Linearised) -> tuple[np.ndarray, sparse.csr_array]:
    """The price of each entry of the contributions, and the Jacobian of the equations in them."""
    players, roster, count = linearised.players, linearised.roster, len(linearised.sizes)
    coupling = players.conditions.model.coupling
    if roster.contributions is None or roster.total is None:
        return np.zeros(0), sparse.csr_array((count, 0))
    width = roster.total.size
    adding = sparse.kron(np.ones((1, len(roster))), sparse.eye_array(width), format="csr")
    using = (sparse.csr_array((0, width)) if roster.shared is None else roster.shared.on_total) @ adding
    sums = sparse.vstack([adding, using] if coupling.is_summed else [using])
    seen = sparse.csr_array((players.matrix.shape[0], adding.shape[1])) if roster.view.complete else players.in_seen
    summing = sparse.eye_array(adding.shape[1]) if roster.axis is None else coupling.over_axis
    in_contributions = sparse.vstack([seen, -linearised.coupling.sums @ sums])
    return players.conditions.prices @ using @ summing, in_contributions @ summing


def _losses(game: Game, x: Array, others: Array) -> Array:
    """The sum of the players' losses. Those who share a function and a form are evaluated together."""
    roster, entries = game.roster, list(entries_of(game.players))
    seen = {roster.shapes[first]: roster.view.others_shape(roster.shapes[first]) for first, _ in entries}
    widths = np.repeat([seen[roster.shapes[first]].size for first, _ in entries], [count_of(e) for _, e in entries])
    flat = [flatten((_table(entry), dict(entry.params or {}))) for _, entry in entries]
    keys = (
        first if isinstance(entry, Population) else (id(entry.loss), roster.shapes[first], form, *map(_form, leaves))
        for (first, entry), (leaves, form) in zip(entries, flat, strict=True)
    )
    total = jnp.zeros(())
    for places in classify(keys).values():
        (first, entry), (leaves, structure) = entries[places[0]], flat[places[0]]
        arrays = [place for place, leaf in enumerate(leaves) if _is_array(leaf)]
        if isinstance(entry, Population):
            members = first + np.arange(len(entry))
            columns = {place: _stacked([leaves[place]])[0] for place in arrays if np.ndim(leaves[place])}
        else:
            members = np.array([entries[place][0] for place in places])
            columns = {place: _stacked([flat[each][0][place] for each in places]) for place in arrays}
        shapes = roster.shapes[first], seen[roster.shapes[first]]
        own = x[roster.starts[members, None] + np.arange(shapes[0].size)]
        observed = others[(np.cumsum(widths) - widths)[members, None] + np.arange(shapes[1].size)]
        total += jax.vmap(partial(_mean_loss, entry.loss, shapes, structure, leaves))(own, observed, columns).sum()
    return total


def _mean_loss(
    loss: Callable[..., Array],
    shapes: tuple[Shape, Shape],
    structure: Any,
    leaves: list[Any],
    own: Array,
    others: Array,
    arrays: dict[int, Array],
) -> Array:
    data, params = structure.unflatten(arrays.get(place, leaf) for place, leaf in enumerate(leaves))
    of_sample = partial(loss, shapes[0].unravel(own), shapes[1].unravel(others), **params)
    return jax.vmap(of_sample)(data).mean() if jax.tree.leaves(data) else of_sample(data)


def _table(entry: Player | Population) -> PyTree:
    data: Any = entry.data
    if callable(data) or isinstance(data, Loader):
        raise Untraceable
    return by_column(data)


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, float | list) or (hasattr(leaf, "__array__") and not isinstance(leaf, np.integer))


def _form(leaf: Any) -> tuple[Any, Any]:
    if isinstance(leaf, jax.Array):
        return leaf.shape, leaf.dtype.kind
    if _is_array(leaf):
        return np.shape(leaf), np.asarray(leaf).dtype.kind
    return type(leaf), leaf if isinstance(leaf, int | str | np.integer) else id(leaf)


def _stacked(column: list[Any]) -> Array:
    if all(leaf is column[0] for leaf in column[1:]) and len(column) > 1:
        return jnp.broadcast_to(_stacked(column[:1]), (len(column), *np.shape(column[0])))
    stack = jnp.stack(column) if any(map(_is_traced, column)) else np.array(column)
    return stack.astype({"f": np.float64, "i": np.int64}.get(stack.dtype.kind, stack.dtype))


def _contributions(game: Game, x: Array) -> Array:
    roster, entries, found, owners = game.roster, list(entries_of(game.players)), [], []
    for places in classify((id(entry.contribution), roster.shapes[first]) for first, entry in entries).values():
        members = np.concatenate([entries[place][0] + np.arange(count_of(entries[place][1])) for place in places])
        function, shape = entries[places[0]][1].contribution or (lambda own: own), roster.shapes[members[0]]
        rows = jax.vmap(shape.on_flat(function))(x[roster.starts[members, None] + np.arange(shape.size)])
        found.append(rows.ravel())
        owners.append(np.repeat(members, rows.shape[1]))
    return jnp.concatenate(found)[np.argsort(np.concatenate(owners), kind="stable")]


def _sets(game: Game, lower: np.ndarray, upper: np.ndarray) -> tuple[Array, Array, Array, list[int]]:
    """The bounds, and the totals that move with the parameters, with their players."""
    roster, shared = game.roster, game.roster.shared
    if shared is not None and not shared.is_linear:
        for given in shared.given if type(shared.given) in (list, tuple) else [shared.given]:
            size = roster.total.size if roster.total and hasattr(given, "constraint") else roster.dimension
            _require_constant(getattr(given, "constraint", given), Shape.array((size,)))
    moved: dict[str, list[tuple[np.ndarray, Array]]] = {"lower": [], "upper": [], "total": []}
    for first, entry in entries_of(game.players):
        shape, count = roster.shapes[first], count_of(entry)
        for name, value in _traced_fields(*split(entry.constraint), shape):
            fill = partial(_filled, Shape.array(()) if name == "total" else shape)
            if isinstance(entry, Population):
                axes = jax.tree.map(lambda leaf: 0 if np.ndim(leaf) else None, value)
                fill = jax.vmap(fill, (axes,), axis_size=count)
            values = fill(value).ravel()
            moved[name].append(((first if name == "total" else roster.starts[first]) + np.arange(len(values)), values))

    def joined(name: str) -> tuple[np.ndarray, Array]:
        places, values = zip((np.zeros(0, int), jnp.zeros(0)), *moved[name], strict=True)
        return np.concatenate(places), jnp.concatenate(values)

    (low, lows), (high, highs), (players, totals) = map(joined, moved)
    return jnp.asarray(lower).at[low].set(lows), jnp.asarray(upper).at[high].set(highs), totals, players.tolist()


def _traced_fields(first: Any, rest: list[Any], shape: Shape) -> Iterator[tuple[str, Any]]:
    is_plain = isinstance(first, Box | FixedTotal | Simplex)
    is_plain &= not any(isinstance(part, Box | FixedTotal | Simplex) for part in rest)
    for part in rest if is_plain else [first, *rest]:
        _require_constant(part, shape)
    for name, value in vars(first).items() if is_plain else ():
        if any(map(_is_traced, jax.tree.leaves(value))):
            yield name, value


def _filled(shape: Shape, value: PyTree) -> Array:
    """`Shape.fill`, for traced values."""
    if len(shape.shapes) == 1 and type(value) in (list, tuple):
        value = jnp.asarray(value)
    values = jax.tree.leaves(value) if jax.tree.structure(value) == shape.structure else [value] * len(shape.shapes)
    return jnp.concatenate([jnp.broadcast_to(*pair).ravel() for pair in zip(values, shape.shapes, strict=True)])


def _require_constant(part: Any, shape: Shape) -> None:
    if part is None:
        return
    held = list(vars(part).values())
    if function := part.function if isinstance(part, Projection) else part.fun if is_nonlinear(part) else None:
        held += jax.make_jaxpr(shape.on_flat(function))(np.zeros(shape.size)).consts
    for other in getattr(part, "others", ()):
        _require_constant(other, shape)
    if any(map(_is_traced, jax.tree.leaves(held))):
        raise Untraceable


def _is_traced(leaf: Any) -> bool:
    return isinstance(leaf, jax.core.Tracer)
