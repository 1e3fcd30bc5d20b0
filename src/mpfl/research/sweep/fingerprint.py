"""Names for runs that change whenever their result could.

Functions cannot be compared by name: a researcher edits a loss or a compressor and runs the script again. So a run is
named after the program that one of its rounds is lowered to, every array that goes into that program, and our source.
"""

import json
from functools import cache
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import numpy as np

from mpfl.arrays import PyTree
from mpfl.game.game import Game
from mpfl.hashing import digest
from mpfl.messages.transform import Transform
from mpfl.methods import pearl_sgd
from mpfl.research.operator import beyond_the_paper
from mpfl.research.sweep.grid import Setting
from mpfl.research.sweep.trial import Terms
from mpfl.research.theory.coverage import with_steps
from mpfl.rounds.compiled import CompiledSite, traced_round
from mpfl.rounds.engine import Engine
from mpfl.rounds.method import Method
from mpfl.rounds.round import Opening
from mpfl.runners.planning import plan
from mpfl.server.strategy import ServerStrategy


def fingerprints(terms: Terms, settings: list[Setting]) -> list[str | None]:
    """One for each setting, or `None` where it runs Python code that cannot be seen into."""
    game, shared = terms.game, terms.game.roster.shared
    if beyond_the_paper(game) or not (shared is None or (shared.is_linear and game.roster.contributions is None)):
        return [None] * len(settings)  # no round of the paper's shows all of such a game
    assert terms.reference is not None
    common = _digest(
        [version("mpfl"), jax.__version__, repr((terms.max_rounds, terms.max_bits, terms.thin)), _solver_source()],
        [game.roster.ravel(terms.reference, "the reference"), _shared_constraints(game)],
    )
    programs: dict[tuple[str, int | None, bool], str | None] = {}
    found = []
    for setting in settings:
        # Step sizes are data to the program, so one lowering serves them all.
        family = setting.name, setting.local_steps, setting.step_size is None
        if family not in programs:
            programs[family] = _program(game, setting.method)
        program = programs[family]
        found.append(program and _digest([common, program, json.dumps(setting.method.describe())], []))
    return found


def _program(game: Game, method: Method) -> str | None:
    if not method.traceable:
        # Our source stands for such a method's code, and any traceable method shows all of the game.
        return _program(Game(game.players, game.observe), pearl_sgd(1.0, 1, 1)) if _built_in(method) else None
    if isinstance(getattr(method.local, "step_size", None), np.ndarray):
        method = with_steps(method, step_size=1.0)
    with jax.enable_x64(True):
        roster, server = game.roster, plan(game.roster, method).server()
        site = CompiledSite(roster, method, range(len(roster)), game.players, public_seed=0, private_seed=0)
        Engine(server, site).open(Opening())
        inputs = *site.inputs(), server.state.replica, np.int64(0)
        text = _one_round.lower(*inputs).as_text()  # type: ignore[attr-defined]
        if "python_cpu_callback" in text or "python_gpu_callback" in text:
            return None
        # The round shows only a loss's gradient, and the default solver also reads its value.
        return _digest([text], (inputs, site.fingerprints()))


_one_round = eqx.filter_jit(traced_round)


def _built_in(part: Any) -> bool:
    if isinstance(part, eqx.Module | ServerStrategy | Transform):
        return type(part).__module__.startswith("mpfl.") and all(map(_built_in, vars(part).values()))
    if isinstance(part, dict | list | tuple):
        return all(map(_built_in, part.values() if isinstance(part, dict) else part))
    return not callable(part)


@cache
def _solver_source() -> str:
    layers = (
        Path(__file__).parents[2] / layer for layer in ("game", "oracles", "local", "messages", "server", "rounds")
    )
    return _digest([file.read_text("utf-8") for layer in layers for file in sorted(layer.rglob("*.py"))], [])


def _shared_constraints(game: Game) -> list[np.ndarray]:
    if (shared := game.roster.shared) is None:
        return []
    return [*shared.numbers(), shared.lower, shared.upper]


def _digest(texts: list[str], arrays: PyTree) -> str:
    leaves = filter(eqx.is_array, jax.tree.leaves(arrays))
    return digest(json.dumps(texts), *chain(*((f"{leaf.dtype}{leaf.shape}", leaf) for leaf in leaves))).hex()
