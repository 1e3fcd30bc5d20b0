"""The runs that release 0.2.0 stored. With that release, `python -m tests.release.second` writes them."""

import json
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import jax
import numpy as np
from scipy.optimize import LinearConstraint

import mpfl
from tests.release import runs
from tests.release.runs import END, PAUSE

STORED = Path(__file__).parent / "stored-0.2.0"
NAMES = "newton", "first-order", "market", "separable", "training"
FIELDS = "x", "total", "duals", "multipliers", "history", "rounds", "bits_up"


def fit(model, others, batch):
    return ((batch[0] @ model["weights"] - batch[1]) ** 2).mean() + 0.1 * mpfl.distance(model, others)


def crowded(own, others, sample, wish):
    return (own * (own / 2 - wish + others / 2)).sum()


def run(name, folder):
    """The game, the method and the settings. `folder` is for a privacy ledger."""
    if name == "market":
        return mpfl.games.load(runs.STORED / "games" / "cournot" / "game.toml").game, None, {}
    if name == "separable":
        wishes = np.tile([[1.0], [4.0]], (1000, 1))
        crowd = mpfl.Population(crowded, 0 * wishes, None, {"wish": wishes}, mpfl.Box(0.0, 2.0))
        return mpfl.Game([crowd], mpfl.Mean()), None, {}
    if name == "training":
        inputs = np.sin(np.arange(2 * 100 * 8, dtype=np.float32) ** 2).reshape(2, 100, 8)
        budgets = None, mpfl.Privacy(8, 1e-3, rounds=END, ledger=folder / "ledger.json", secret=1)
        learners = [
            mpfl.Learner(fit, {"weights": np.zeros(8, np.float32)}, (own, own.sum(1)), privacy=budget)
            for own, budget in zip(inputs, budgets, strict=True)
        ]
        return mpfl.Game(learners, mpfl.Mean()), None, {"max_rounds": END}
    game = runs.game(capped=True)
    if name == "first-order":
        return game, mpfl.Method(mpfl.ProximalResponse(), server=mpfl.Anderson()), {}
    rows = [mpfl.Box(0.0, 2.5), LinearConstraint([[1, -1, 0, 0]], -0.1, 0.1)]
    players = [mpfl.Player(each.loss, each.x0, each.data, each.params, rows, each.name) for each in game.players]
    return mpfl.Game(players, game.observe, game.shared), None, {}


def flat(tree):
    return np.concatenate([[], *map(np.ravel, jax.tree.leaves(tree))]).tolist()


def figures(result):
    """Of the result's numbers, as many as show that it is whole."""
    numbers = {name: flat(getattr(result, name))[:100] for name in FIELDS}
    return numbers | {"status": str(result.status), "epsilon": [each.epsilon for each in result.privacy.values()]}


def write(credentials):
    expected = {}
    for name in NAMES:
        game, method, settings = run(name, STORED)
        mpfl.solve(game, method, max_rounds=PAUSE, checkpoint=STORED / name, throw=False)
        for older in sorted((STORED / name).glob("*.npz"))[:-1]:
            older.unlink()
        with TemporaryDirectory() as scratch:
            unbroken = mpfl.solve(run(name, Path(scratch))[0], method, **settings)
        expected[name] = figures(unbroken)
        if name in ("newton", "training"):
            mpfl.save_result(unbroken, STORED / "results" / name)
    masked, _ = runs.federate(run("newton", STORED)[0], None, credentials, STORED / "masked", max_rounds=PAUSE)
    mpfl.save_result(masked, STORED / "results" / "masked")
    expected["masked"] = figures(masked)
    (STORED / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    from tests.release.conftest import redated_credentials

    STORED.mkdir()
    with TemporaryDirectory() as scratch:
        write(redated_credentials(shutil.copytree(runs.STORED / "throwaway-credentials", Path(scratch, "keys"))))
