"""A game's joint gradient F, with its derivatives and the spread of its samples. All of it needs float64 enabled."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from mpfl.arrays import Array, PyTree, to_numpy
from mpfl.errors import InputError
from mpfl.game.game import Game
from mpfl.game.observation import View
from mpfl.game.partition import Partition
from mpfl.game.population import joint_start, with_further_constraints
from mpfl.local.sketch import on_a_table
from mpfl.oracles.jax.derivatives import OTHERS, OWN, gradient_of
from mpfl.oracles.jax.group import Group
from mpfl.oracles.jax.objective import Objective
from mpfl.oracles.jax.stacking import build_groups
from mpfl.randomness import Purpose

SAMPLER_DRAWS = 16_384
MAX_DENSE_DIMENSION = 2048
_MAX_DENSE_WORK = 1e10
_VALUES_AT_ONCE = 2**22
_POWER_STEPS = 100


def beyond_the_paper(game: Game) -> str | None:
    """Why the game is not a gradient F with a projection for each player, if it is not."""
    roster = game.roster
    if roster.trains:
        return "its players are learners"
    if roster.contributions is not None and not roster.view.complete:
        return "its players observe contributions, and not strategies"
    for place, _ in with_further_constraints(game.players):
        return f"the set of player {roster.names[place]!r} has no simple projection"
    return None


class Operator(eqx.Module):
    """F on the flat joint strategy. A sampler is stood for by a fixed table of its draws."""

    groups: list[Group]
    grouping: Partition
    view: View
    x0: np.ndarray
    sampled: bool = eqx.field(static=True)

    def __init__(self, game: Game) -> None:
        if not isinstance(game, Game):
            raise InputError(f"the theory needs a Game, not a {type(game).__name__}")
        roster = game.roster
        if reason := beyond_the_paper(game):
            raise InputError(f"the paper's theory and methods do not cover this game: {reason}")
        groups, self.grouping = build_groups(roster, range(len(roster)), game.players)
        self.sampled = any(group.sampler is not None for group in groups)
        tabled = [on_a_table(group, np.uint64(0), Purpose.TABLE, SAMPLER_DRAWS) for group in groups]
        self.groups = jax.device_put(tabled)
        self.view = roster.view
        self.x0 = joint_start(roster.shapes, 0, game.players)

    @property
    def affine(self) -> bool:
        """Whether the form of the losses proves F, and each sample's gradient, to be affine."""
        return all(gradient_of(group.loss).program.degree_in([OWN, OTHERS]) <= 1 for group in self.groups)

    @property
    def constrained(self) -> bool:
        return any(group.constraint is not None for group in self.groups)

    @property
    def fits_dense(self) -> bool:
        """Whether a matrix over the joint strategy, which takes a pass over the data per column, is affordable."""
        dimension = len(self.x0)
        return dimension <= 64 or (dimension <= MAX_DENSE_DIMENSION and dimension * self._work <= _MAX_DENSE_WORK)

    @property
    def _work(self) -> int:
        """Roughly the values that a pass over all samples touches."""
        tables = sum(leaf.size for group in self.groups for leaf in jax.tree.leaves(group.table))
        return tables + sum(len(group) * group.samples * group.shape.size for group in self.groups)

    def project(self, x: np.ndarray) -> np.ndarray:
        """The nearest point in the players' own sets."""
        return np.asarray(_project(self, x)) if self.constrained else x

    def linearise(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """F(x) and its Jacobian."""
        return to_numpy(_linearise(_gradient, self, x))

    def products(self, x: np.ndarray, vector: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Jv and Jᵀv, for the Jacobian J at `x`."""
        return to_numpy(_products(self, x, vector))

    def variance(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The variance of one sample's gradient, summed over the players, and the gradient of that."""
        return to_numpy(_variance_and_slope(self, x))

    def variance_hessian(self, x: np.ndarray) -> np.ndarray:
        return np.asarray(_linearise(_variance_slope, self, x)[1])

    def smoothness(self, x: np.ndarray, *, per_sample: bool) -> tuple[float, bool]:
        """The largest curvature at `x` of a player's loss, or of one sample's, and whether that is exact."""
        exact = all(_fits_hessians(group, per_sample) for group in self.groups)
        return float(_smoothness(self, x, per_sample)), exact

    def split(self, x: Array) -> Iterator[tuple[Group, Array, Array]]:
        """Each group with its members' `own` and `others`."""
        view, table = self.view, self.view.table(x)
        for group, own, places in zip(self.groups, self.grouping.split(x), self.grouping.places, strict=True):
            yield group, own, view.others(table[places] if view.personal else table, own, group.shape, places)

    def map(self, function: Callable[[Group, Array, Array], PyTree], x: Array) -> list[PyTree]:
        """`function(player, own, others)` for each player, stacked by group. Call it only while tracing."""
        return [group.map(function, *seen) for group, *seen in self.split(x)]


def _gradient(operator: Operator, x: Array) -> Array:
    return operator.grouping.join(operator.map(lambda player, own, others: Objective(player, others).gradient(own), x))


def _sample_gradient(player: Group, others: Array, row: tuple[Array, ...], own: Array) -> Array:
    return gradient_of(player.loss)(own, others, *row)[0]


def _variance(operator: Operator, x: Array) -> Array:
    def spread(player: Group, own: Array, others: Array) -> Array:
        if not player.table:
            return jnp.zeros(())
        return jax.vmap(lambda row: _sample_gradient(player, others, row, own))(player.table).var(0).sum()

    return sum(spreads.sum() for spreads in operator.map(spread, x))


_variance_slope = jax.grad(_variance, 1)
_variance_and_slope = eqx.filter_jit(jax.value_and_grad(_variance, 1))


@eqx.filter_jit
def _project(operator: Operator, x: Array) -> Array:
    return operator.grouping.join(operator.map(lambda player, own, _: player.project(own), x))


@eqx.filter_jit
def _linearise(function: Callable[[Operator, Array], Array], operator: Operator, x: Array) -> tuple[Array, Array]:
    value, derivative = jax.linearize(partial(function, operator), x)
    return value, _map_in_blocks(derivative, jnp.eye(len(x)), len(x), operator._work).T


@eqx.filter_jit
def _products(operator: Operator, x: Array, vector: Array) -> tuple[Array, Array]:
    _, derivative = jax.linearize(partial(_gradient, operator), x)
    return derivative(vector), jax.linear_transpose(derivative, x)(vector)[0]


@eqx.filter_jit
def _smoothness(operator: Operator, x: Array, per_sample: bool) -> Array:
    def largest(group: Group, player: Group, own: Array, others: Array) -> Array:
        dense = _fits_hessians(group, per_sample)
        if not (per_sample and player.table):
            return _curvature(Objective(player, others).gradient, own, dense)

        def of_row(row: tuple[Array, ...]) -> Array:
            return _curvature(partial(_sample_gradient, player, others, row), own, dense)

        return _map_in_blocks(of_row, player.table, group.samples, len(group) * len(own) ** (1 + dense)).max()

    return jnp.concatenate([group.map(partial(largest, group), *seen) for group, *seen in operator.split(x)]).max()


def _fits_hessians(group: Group, per_sample: bool) -> bool:
    players, size = len(group), group.shape.size
    rows = group.samples if per_sample else 1
    work = players * size**2 * (rows * size + group.samples)
    return size <= 4 or (work <= _MAX_DENSE_WORK / 5 and players * size**2 <= _VALUES_AT_ONCE)


def _curvature(gradient: Callable[[Array], Array], own: Array, dense: bool) -> Array:
    """The spectral norm of the Hessian: from the matrix, or from below by power iteration."""
    _, hessian = jax.linearize(gradient, own)
    if dense:
        return jnp.abs(jnp.linalg.eigvalsh(jax.lax.map(hessian, jnp.eye(len(own))))).max()

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        count, _, norm, vector = state
        image = hessian(vector)
        grown = jnp.linalg.norm(image)
        return count + 1, norm, grown, image / jnp.where(grown > 0, grown, 1.0)

    def growing(state: tuple[Array, ...]) -> Array:
        count, before, norm, _ = state
        return (count < _POWER_STEPS) & (norm > (1 + 1e-6) * before)

    start = np.random.default_rng(0).standard_normal(len(own))
    return jax.lax.while_loop(growing, step, (0, -1.0, 0.0, start / np.linalg.norm(start)))[2]


def _map_in_blocks(function: Callable[[PyTree], Array], rows: PyTree, count: int, values_per_row: int) -> Array:
    """Vectorised over as many rows at a time as keep memory small."""
    blocks = math.ceil(count * values_per_row / _VALUES_AT_ONCE)
    return jax.vmap(function)(rows) if blocks <= 1 else jax.lax.map(function, rows, batch_size=count // blocks or 1)
