"""The same game written in other ways, none of which may change a solver's verdict."""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse as sp
from jax.flatten_util import ravel_pytree
from scipy.optimize import LinearConstraint, NonlinearConstraint

import mpfl
from benchmarks.generated import flat


class Variant(NamedTuple):
    """A game whose strategies are `scale` times the original's."""

    game: mpfl.Game
    scale: float = 1.0

    def solve(self, *arguments, **settings):
        """The result, with `x` in the original's units."""
        result = mpfl.solve(self.game, *arguments, **settings)
        return replace(result, x=_times(result.x, 1 / self.scale))


def variants(game, x):
    """Every variant by name. `x` is an equilibrium, as a list like `result.x`."""
    return {
        "larger units": in_other_units(game, 1e-3, 1e4),
        "smaller units": in_other_units(game, 1e3, 1e-4),
        "slack constraint": with_a_slack_constraint(game, x),
        "sets rewritten": with_sets_rewritten(game),
        "far start": from_further_away(game, x),
    }


def in_other_units(game, strategy=1e3, loss=1e-4):
    """With every strategy and contribution `strategy` times as large, and every loss `loss` times."""

    @cache  # players who shared a function go on sharing one
    def rescaled(function):
        def new_loss(own, others, *sample, **params):
            return loss * function(_times(own, 1 / strategy), _times(others, 1 / strategy), *sample, **params)

        return new_loss

    def player(old):
        changes = {"loss": rescaled(old.loss), "x0": _times(old.x0, strategy)}
        if getattr(old, "contribution", None) is not None:
            changes["contribution"] = _stretched(old.contribution, strategy)
        return replace(old, constraint=_scaled(old.constraint, strategy), **changes)

    return Variant(mpfl.Game(map(player, game.players), game.observe, _scaled(game.shared, strategy)), strategy)


def with_a_slack_constraint(game, x, room=1e3):
    """With one more shared row, which `x` meets with `room` times its size to spare."""
    x = flat(x)
    row = LinearConstraint(np.ones((1, len(x))), ub=(1 + room) * np.abs(x).sum())
    return Variant(mpfl.Game(game.players, game.observe, row if game.shared is None else [*_listed(game.shared), row]))


def with_sets_rewritten(game):
    """With boxes and totals as linear rows, balls as nonlinear ones, and linear rows negated, scaled and repeated."""

    def player(old):
        parts = [new for each in _listed(old.constraint) for new in _rewritten(each, old.x0)]
        return replace(old, constraint=parts or None)

    return Variant(mpfl.Game(map(player, game.players), game.observe, game.shared))


def from_further_away(game, x, times=1e3):
    """With each start `times` as far from `x`."""
    starts = [
        jax.tree.map(lambda start, end: end + times * (start - end), player.x0, own)
        for player, own in zip(game.players, x, strict=True)
    ]
    players = [replace(player, x0=start) for player, start in zip(game.players, starts, strict=True)]
    return Variant(mpfl.Game(players, game.observe, game.shared))


def _times(tree, factor):
    return jax.tree.map(lambda leaf: leaf * factor, tree)


def _stretched(function, factor):
    return lambda own: _times(function(_times(own, 1 / factor)), factor)


def _listed(constraint):
    return list(constraint) if isinstance(constraint, list | tuple) else [] if constraint is None else [constraint]


def _scaled(constraint, factor):
    match constraint:
        case None:
            return None
        case list() | tuple():
            return [_scaled(each, factor) for each in constraint]
        case mpfl.Box() | mpfl.FixedTotal() | mpfl.Simplex() | mpfl.Ball():
            return type(constraint)(**_times(vars(constraint), factor))
        case LinearConstraint(A=matrix, lb=lower, ub=upper):
            return LinearConstraint(matrix, lower * factor, upper * factor)
        case NonlinearConstraint(fun=function, lb=lower, ub=upper):
            return NonlinearConstraint(lambda own: function(_times(own, 1 / factor)), lower, upper)
        case mpfl.Projection(function):
            return _stretched(function, factor)
    if callable(constraint):
        return _stretched(constraint, factor)
    return mpfl.OnTotal(_scaled(constraint.constraint, factor))


def _rewritten(constraint, x0):
    def filled(bound):
        return flat(jax.tree.map(np.broadcast_to, jax.tree.broadcast(bound, x0), jax.tree.map(np.shape, x0)))

    size = len(flat(x0))
    match constraint:
        case mpfl.Box(lower, upper):
            return [LinearConstraint(-2 * sp.eye_array(size), -2 * filled(upper), -2 * filled(lower))]
        case mpfl.Simplex(total):
            return [mpfl.Box(0.0, np.inf), LinearConstraint(np.ones(size), total, total)]
        case mpfl.FixedTotal(lower, upper, total):
            return [mpfl.Box(lower, upper), LinearConstraint(np.ones(size), total, total)]
        case mpfl.Ball(radius, center):
            center = filled(center)
            return [NonlinearConstraint(lambda own: jnp.sum((ravel_pytree(own)[0] - center) ** 2), -np.inf, radius**2)]
        case LinearConstraint(A=matrix, lb=lower, ub=upper):
            return [constraint, LinearConstraint(-100 * sp.csr_array(matrix), -100 * upper, -100 * lower)]
    return [constraint]
