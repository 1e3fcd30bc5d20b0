"""mpfl against NashOpt's general GNEP solver, whole process against whole process, both with default settings.

Run as `python -m benchmarks.peer`. NashOpt is central: it sees every loss. Neither side has a compilation cache.
"""

import json
import os
import subprocess
import sys

import numpy as np

import mpfl
from benchmarks.harness import Target, best_seconds, report
from benchmarks.known import published_bounds, published_entries, published_game, published_losses

FIRMS, HOURS = 20, 24


def market():
    rng = np.random.default_rng(0)
    load = 2000 * (1 + 0.25 * np.sin(np.arange(HOURS) * 2 * np.pi / HOURS))
    return rng.uniform(10, 40, FIRMS), rng.uniform(0.02, 0.2, FIRMS), rng.uniform(60, 200, FIRMS), 100 / load


def market_loss(own, others, sample, cost, cost_slope, price_slope):
    return (cost + 0.5 * cost_slope * own - 130 + price_slope * (own + others)) @ own


def market_answer():
    """Given an hour's total, each firm's output is explicit, so one root per hour solves the game."""
    from scipy.optimize import brentq

    cost, cost_slope, capacity, price_slopes = market()

    def outputs(total, slope):
        return np.clip((130 - slope * total - cost) / (cost_slope + slope), 0, capacity)

    totals = [brentq(lambda total, s=slope: outputs(total, s).sum() - total, 0, 1e5) for slope in price_slopes]
    return np.array(list(map(outputs, totals, price_slopes))).T.ravel()


def with_mpfl(name):
    if name != "market":
        return np.concatenate(mpfl.solve(published_game(published_entries()[name])).x)
    *firms, price_slope = market()
    players = [
        mpfl.Player(
            market_loss,
            np.zeros(HOURS),
            None,
            {"cost": c, "cost_slope": s, "price_slope": price_slope},
            mpfl.Box(0, cap),
        )
        for c, s, cap in zip(*firms, strict=True)
    ]
    return np.concatenate(mpfl.solve(mpfl.Game(players, mpfl.Sum())).x)


def with_nashopt(name):
    from nashopt import GNEP

    if name == "market":
        cost, cost_slope, capacity, price_slope = market()

        def firm(i):
            def loss(x):
                outputs = x.reshape(FIRMS, HOURS)
                return market_loss(outputs[i], outputs.sum(0) - outputs[i], None, cost[i], cost_slope[i], price_slope)

            return loss

        upper = np.repeat(capacity, HOURS)
        return (
            GNEP([HOURS] * FIRMS, list(map(firm, range(FIRMS))), lb=0 * upper, ub=upper).solve(0 * upper, verbose=0).x
        )

    entry = published_entries()[name]
    ends = np.cumsum(entry["sizes"])

    def central(loss, params, start, end):
        return lambda x: loss(x[start:end], x[np.r_[:start, end : ends[-1]]], None, **params)

    losses = [
        central(*pair, end - size, end)
        for pair, size, end in zip(published_losses(entry), entry["sizes"], ends, strict=True)
    ]
    matrix, limit = np.array(entry["shared"]["A"], dtype=float), np.array(entry["shared"]["b"], dtype=float)
    shared = {"g": lambda x: matrix @ x - limit, "ng": len(limit), "variational": True} if len(limit) else {}
    lower, upper = published_bounds(entry)
    return GNEP(entry["sizes"], losses, lb=lower, ub=upper, **shared).solve(np.array(entry["x0"], float), verbose=0).x


def whole_process(solver, name, answer, repeats):
    """Seconds, and the relative error."""
    command, printed = [sys.executable, "-m", "benchmarks.peer", solver, name], []
    environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    seconds = best_seconds(lambda: printed.append(subprocess.check_output(command, env=environment)), repeats)
    return seconds, np.linalg.norm(json.loads(printed[0].splitlines()[-1]) - answer) / np.linalg.norm(answer)


def target(name, answer, at_least, peer_repeats=3):
    ours, our_error = whole_process("mpfl", name, answer, 3)
    theirs, their_error = whole_process("nashopt", name, answer, peer_repeats)
    detail = f"{theirs:.1f} s, error {their_error:.0e} / {ours:.1f} s, error {our_error:.0e}"
    return Target(f"{name}: NashOpt / mpfl", theirs / ours, at_least=at_least, detail=detail)


def main():
    if sys.argv[1:]:
        solver, name = sys.argv[1:]
        print(json.dumps(np.asarray({"mpfl": with_mpfl, "nashopt": with_nashopt}[solver](name)).tolist()))
        return 0
    targets = [target(name, np.array(entry["x"]), 1) for name, entry in published_entries().items()]
    return report("Whole processes", [*targets, target("market", market_answer(), 20, peer_repeats=1)])


if __name__ == "__main__":
    sys.exit(main())
