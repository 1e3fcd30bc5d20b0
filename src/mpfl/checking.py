"""The equilibrium check, on any point."""

from collections.abc import Sequence

import jax
import numpy as np

from mpfl.arrays import PyTree
from mpfl.errors import InputError
from mpfl.game.game import Game
from mpfl.game.population import joint_start
from mpfl.local.check import Check
from mpfl.local.hosted import Hosted
from mpfl.methods import auto
from mpfl.rounds.result import EquilibriumCheck, Result
from mpfl.server.accuracy import DEFAULT_TOL, yardstick
from mpfl.validation import MOST_SEED, require_count, require_positive


def check_equilibrium(
    game: Game,
    x: Result | Sequence[PyTree],
    multipliers: np.ndarray | None = None,
    *,
    tol: float = DEFAULT_TOL,
    seed: int = 0,
) -> EquilibriumCheck:
    """Ask each player how much it could gain by deviating alone from `x`.

    Args:
        game: The game.
        x: A result, or a list like `result.x`.
        multipliers: The prices of the shared constraints, which players pay as they deviate. A result brings its own.
        tol: The relative accuracy that `x` is held to, as in `solve`.
        seed: Fixes the restarts of the search, and the fresh samples of players with a sampler.

    Raises:
        InputError: If `x` breaks a shared constraint, or the multipliers do not belong to it.
    """
    require_positive("tol", tol, most=1.0)
    require_count("the seed", seed, MOST_SEED, least=0)
    roster = game.roster
    if isinstance(x, Result):
        multipliers = x.multipliers if multipliers is None else multipliers
        x = x.x
    joint = roster.ravel(x)
    start = joint_start(roster.shapes, 0, game.players)
    size = yardstick(float(np.linalg.norm(joint)), float(max(np.linalg.norm(joint), np.linalg.norm(start))))
    with jax.enable_x64(True), np.errstate(all="ignore"):
        key = np.uint64(seed)
        check = Check(Hosted(roster, np.arange(len(roster)), game.players, auto().local, [], key, key, joint))
        coupling, prices = check.coupling, np.zeros(0)
        if roster.shared is not None:
            if multipliers is None or np.shape(multipliers) != roster.shared.lower.shape:
                raise InputError(
                    f"the check needs one multiplier for each of the {len(roster.shared.lower)} shared constraints"
                )
            multipliers, usage = np.asarray(multipliers, dtype=np.float64), coupling.usage(joint)
            slack = 100 * tol * size * np.sqrt(coupling.sensitivity(joint).usage.power(2).sum(1))
            roster.shared.require_complementary(usage, multipliers, slack)
            prices = multipliers @ roster.shared.linearise(usage)[1]
        seen = coupling.seen(joint)
        observation = coupling.total(joint) if coupling.is_summed else roster.view.table(seen).ravel()
        found = check(joint, coupling.others(observation, seen), prices, size, tol)
    return EquilibriumCheck.of(roster, found)
