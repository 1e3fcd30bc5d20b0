"""`train` on MNIST against Ditto, plain loops and Opacus: `python -m benchmarks.learning [accuracy|time|privacy]`."""

import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import jax
import numpy as np
import optax
import torch

import mpfl
from benchmarks import digits
from benchmarks.digits import ROUNDS, accuracy, clients, game, in_jax, in_torch
from benchmarks.harness import Target, best_seconds, report
from mpfl.local.learner import pace
from tests.runners.grpc.federation import Federation

SEEDS, KINDS = (0, 1, 2), ("MLP", "CNN")
RIVALS_RATES = {"MLP": (0.1, 0.2, 0.4), "CNN": (0.2, 0.4)}
"""Of SGD in Ditto, FedAvg and training alone. Each is credited with its best."""
EPSILON, DELTA = 8.0, 1e-5
TIMED_ROUNDS = 50

solve = partial(mpfl.solve, progress=False)
cpu_seconds = partial(best_seconds, clock=time.process_time)


def accuracies(kind):
    ours, savings, rivals, scheduled = [], [], {rate: [] for rate in RIVALS_RATES[kind]}, []
    for seed in SEEDS:
        model, parties = in_jax(kind, seed), clients(seed)
        played = game(model, parties)
        result = solve(played, seed=seed)
        ours.append(accuracy(result.x, parties))
        savings.append(saving(played, result))
        for rate, found in rivals.items():
            loop = digits.JaxLoop(model, digits.sgd(rate))
            alone = digits.jax_rounds(loop, parties, ROUNDS, pull=0.0)
            found.append(
                [accuracy(each, parties) for each in (*digits.ditto(loop, parties, seed, [rate] * ROUNDS), alone)]
            )
        rates = [max(rivals) * pace(round, ROUNDS) for round in range(ROUNDS)]
        scheduled.append([accuracy(each, parties) for each in digits.ditto(loop, parties, seed, rates)])
    own, best = 100 * np.mean(ours), 100 * np.mean(list(rivals.values()), axis=1).max(0)
    names = "Ditto", "FedAvg", "training alone", "Ditto with train's schedule", "FedAvg with train's schedule"
    for name, theirs, least in zip(names, [*best, *100 * np.mean(scheduled, 0)], (-0.5, 0, 0, -0.5, 0), strict=True):
        yield Target(f"{kind}: points over {name}", own - theirs, at_least=least, detail=f"{own:.2f}%, {theirs:.2f}%")
    yield Target(f"{kind}: times fewer bits than Ditto", min(savings), at_least=30)

    with tempfile.TemporaryDirectory() as folder:  # the last seed again, with each party in a thread
        result, outcomes = Federation(Path(folder), played).run(seed=seed)
    detail = f"{accuracy([each.x for each in outcomes], parties):.2%} at seed {seed}, and {ours[-1]:.2%} unmasked"
    yield Target(f"{kind}: the same in a masked federation", saving(played, result), at_least=15, detail=detail)


def saving(played, result):
    return ROUNDS * 64 * played.roster.dimension / (result.bits_up + result.bits_down)


def times():
    parties = clients(0)
    for kind in KINDS:
        rounds = TIMED_ROUNDS if kind == "MLP" else TIMED_ROUNDS // 10
        models = {"JAX": in_jax(kind, 0), "PyTorch": in_torch(kind, 0)}
        loop = digits.JaxLoop(models["JAX"], optax.adam(1e-2))
        plain = {"JAX": partial(digits.jax_rounds, loop), "PyTorch": partial(digits.torch_rounds, models["PyTorch"])}
        digits.jax_rounds(loop, parties, 1)  # both sides are timed with nothing left to compile
        for framework, model in models.items():
            solve(game(model, parties), max_rounds=1)
            runs = partial(solve, game(model, parties), max_rounds=rounds), partial(plain[framework], parties, rounds)
            # In turns, so that other work on the machine weighs on both alike.
            ours, theirs = np.min([[cpu_seconds(run, 1) for run in runs] for _ in range(5)], axis=0)
            detail = f"{ours:.2f} s, {theirs:.2f} s"
            yield Target(f"{kind} in {framework}: time over a plain loop", ours / theirs, at_most=1.2, detail=detail)

    def fresh(equal):
        """With validation, and with compiling, which is where sizes could cost."""
        jax_model = in_jax("MLP", 0)
        learners = [mpfl.Learner(digits.loss, jax_model, a, validation=b) for a, b in clients(0, 50, equal)]
        jax.clear_caches()
        return cpu_seconds(lambda: solve(mpfl.Game(learners, mpfl.Mean()), max_rounds=10), 1)

    equal, unequal = fresh(True), fresh(False)
    yield Target(
        "50 clients: unequal over equal", unequal / equal, at_most=1.5, detail=f"{unequal:.2f} s, {equal:.2f} s"
    )


def privacy():
    from opacus.accountants import PRVAccountant

    ours, theirs, gaps = [], {0.5: [], 1.0: [], 2.0: []}, []
    for seed in SEEDS:
        parties, model = clients(seed), in_torch("MLP", seed)
        result = solve(game(in_jax("MLP", seed), parties, privacy=mpfl.Privacy(EPSILON, DELTA, secret=seed)), seed=seed)
        ours.append(accuracy(result.x, parties))
        for spent in result.privacy.values():
            accountant = PRVAccountant()
            accountant.history = [(steps.noise, steps.sampling_rate, steps.count) for steps in spent.steps]
            gaps.append(abs(accountant.get_epsilon(DELTA) - spent.epsilon))
        for rate, found in theirs.items():
            models = [digits.alone_under_opacus(model, data, EPSILON, DELTA, rate) for data, _ in parties]
            found.append(accuracy(models, parties))
    own, best = 100 * np.mean(ours), 100 * max(map(np.mean, theirs.values()))
    yield Target("ε = 8: points over Opacus alone", own - best, at_least=0, detail=f"{own:.2f}%, {best:.2f}%")
    yield Target("ε = 8: largest gap between the accountants", max(gaps), at_most=0.05, detail="Opacus adds 0.01")


PARTS = {
    "accuracy": lambda: [target for kind in KINDS for target in accuracies(kind)],
    "time": times,
    "privacy": privacy,
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # threads that wait would count as CPU time
    sys.exit(max(report(f"Learning: {part}", list(PARTS[part]())) for part in sys.argv[1:] or PARTS))
