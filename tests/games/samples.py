"""Games and results for tests that need no solver."""

from importlib import resources
from pathlib import Path

import numpy as np

from mpfl.rounds.result import EquilibriumCheck, Result, Status

EXAMPLE = Path(__file__).parents[2] / "examples" / "market" / "market.toml"


def template(kind):
    return Path(resources.files("mpfl.cli") / "templates" / kind / "game.toml")


def columns_of(path):
    table = np.genfromtxt(path, delimiter=",", names=True, dtype=None, encoding="utf-8")
    return {name: table[name] for name in table.dtype.names}


def load_table(days):
    days = np.atleast_2d(days)
    day, hour = np.indices(days.shape).reshape(2, -1)
    return {"day": day, "hour": hour, "load": days.ravel()}


def result_at(x, names, **changes):
    count, rounds = len(names), np.arange(4)
    fields = {
        "status": Status.CONVERGED,
        "message": "Converged.",
        "rounds": 3,
        "bits_up": 2**40,
        "bits_down": 1600,
        "oracle_calls": 30,
        "multipliers": np.zeros(0),
        "history": {"round": rounds, "bits": 800 * rounds, "oracle_calls": 10 * rounds, "residual": 0.01**rounds},
        "check": EquilibriumCheck(list(names), np.linspace(0, 1e-12, count), np.zeros(count), np.ones(count, bool)),
        "settings": {"method": {"name": "auto"}, "tol": 1e-8, "max_bits": None, "seed": 7},
    }
    return Result(x=list(x), names=list(names), **(fields | changes))
