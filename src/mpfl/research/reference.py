"""The equilibrium that errors are measured from."""

import jax
import numpy as np

from mpfl.arrays import PyTree
from mpfl.errors import InputError
from mpfl.game.game import Game
from mpfl.research.operator import Operator, beyond_the_paper
from mpfl.rounds.result import Result, Status
from mpfl.runners.planning import run

_TOL = 1e-10
_SEED = 2**63  # beyond a sweep's seeds, so that no run shares the reference's draws
NEGLIGIBLE_MONOTONICITY = 1e-10
"""A μ below this, relative to the size of the Jacobian, cannot be told from rounding."""


class NoEquilibrium(InputError):
    """The default solver found none."""


def equilibrium(game: Game) -> list[PyTree]:
    """The game's equilibrium to high accuracy, as a list like `result.x`.

    It is one linear solve for an affine, strongly monotone game without constraints, and a run of the default solver
    for any other.

    Raises:
        InputError: If none is found.
    """
    with jax.enable_x64(True):
        x = _solved(game) if isinstance(game, Game) and beyond_the_paper(game) else locate(game, Operator(game))
        return game.roster.unravel(x)


def locate(game: Game, operator: Operator) -> np.ndarray:
    """`equilibrium` as a flat vector."""
    if operator.affine and operator.fits_dense and not (operator.sampled or operator.constrained or game.shared):
        offset, jacobian = operator.linearise(np.zeros_like(operator.x0))
        finite = np.isfinite(jacobian).all() and np.isfinite(offset).all()
        if finite and np.linalg.eigvalsh(jacobian + jacobian.T)[0] > NEGLIGIBLE_MONOTONICITY * np.abs(jacobian).max():
            return np.linalg.solve(jacobian, -offset)
    return _solved(game)


def _solved(game: Game) -> np.ndarray:
    if game.roster.trains:
        raise NoEquilibrium("learners are trained, and have no equilibrium to measure from")
    result = unless_interrupted(run(game, tol=_TOL, seed=_SEED, throw=False, progress=False))
    if result.status is Status.SAMPLING_NOISE or (result.check is not None and result.check.passed):
        return game.roster.ravel(result.x)
    raise NoEquilibrium(f"found no equilibrium to measure from: {result.message.rstrip('.')}")


def unless_interrupted(result: Result) -> Result:
    """`solve` turns Ctrl-C into a status. Whatever is made of many solves has to turn it back."""
    if result.status is Status.INTERRUPTED:
        raise KeyboardInterrupt
    return result
