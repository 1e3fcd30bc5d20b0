"""One run of a sweep, wherever it takes place."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mpfl.arrays import PyTree
from mpfl.game.game import Game
from mpfl.research.reference import unless_interrupted
from mpfl.rounds.method import Method
from mpfl.runners.job import Runner
from mpfl.runners.planning import run

COSTS = ("round", "bits", "oracle_calls")
READINGS = ("error", "residual")
FLOOR = 1e-18
"""Errors below this tell more of rounding, and of the reference, than of a method."""
_SIGNIFICANT_BITS = 8
_SETTLED = 1e-10

History = dict[str, np.ndarray]


class Terms(NamedTuple):
    """What all runs of a sweep share."""

    game: Game
    reference: Sequence[PyTree] | None
    """`None` for learners."""
    max_rounds: int | None
    max_bits: float | None
    thin: bool
    runner: Runner | str = "local"


class Outcome(NamedTuple):
    status: str
    history: History


def run_trial(terms: Terms, trial: tuple[Method, int]) -> Outcome:
    """Spend the budget on one method and seed. An accelerated method stops early once it has nothing left to gain."""
    method, seed = trial
    result = run(
        terms.game,
        method,
        tol=None if method.server is None else _SETTLED,
        max_rounds=terms.max_rounds,
        max_bits=terms.max_bits,
        seed=seed,
        reference=terms.reference,
        throw=False,
        runner=terms.runner,
        progress=False,
    )
    history = unless_interrupted(result).history
    return Outcome(str(result.status), thinned(history) if terms.thin else history)


def thinned(history: History) -> History:
    """Every round up to 256, then 128 rounds for each doubling, and the last. Runs of any length keep the same ones."""
    rounds = history["round"]
    spacing = 1 << np.maximum(0, np.frexp(rounds)[1].astype(np.int64) - _SIGNIFICANT_BITS)
    kept = np.flatnonzero((rounds % spacing == 0) | (rounds == rounds[-1]))
    return {name: history[name][kept] for name in history}
