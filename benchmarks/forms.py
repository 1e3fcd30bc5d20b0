"""What it costs that players differ in shape, in new processes with nothing compiled.

Run as `python -m benchmarks.forms`. With `--against FOLDER`, a user's losses are also timed with the `mpfl` in there.
"""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pandas as pd

import mpfl
from benchmarks.harness import Target, print_table, report

HOUR = np.arange(24)


def from_tables(keys, tables):
    with tempfile.TemporaryDirectory() as folder:
        for name, columns in tables.items():
            pd.DataFrame(columns).to_csv(Path(folder, f"{name}.csv"), index=False)
        Path(folder, "game.toml").write_text("\n".join([*keys, *(f"{name} = '{name}.csv'" for name in tables)]))
        return mpfl.games.load(Path(folder, "game.toml")).solve()


def market(sizes, rng, capped=False):
    count = sum(sizes)
    units = {"owner": np.repeat([f"owner-{each}" for each in range(len(sizes))], sizes), "unit": np.arange(count)}
    units |= {"capacity": rng.uniform(50, 300, count), "cost": rng.uniform(10, 60, count), "cost_slope": 0.02}
    load = {"day": 1, "hour": HOUR, "load": 100 * count * (1 - 0.3 * np.cos(HOUR * np.pi / 12))}
    tables = {"generators": units | {"emissions": rng.uniform(0, 1, count)}, "load": load}
    keys = ["game = 'cournot'", "reference_price = 40", "elasticity = 0.3"]
    return from_tables(keys + [f"emissions_cap = {500 * count}"] * capped, tables)


def hospitals(sizes, rng):
    def site(rows):
        features = rng.normal(size=(5, rows))
        return dict(zip("abcde", features, strict=True)) | {"ill": 1 * (features[0] > rng.logistic(size=rows))}

    keys = ["game = 'personalized'", "task = 'logistic'", "target = 'ill'", "coupling = 1", "[sites]"]
    return from_tables(keys, {f"site-{place}": site(20 * size) for place, size in enumerate(sizes)})


def logit_loss(own, others, sample, cost, quality, rivals):
    appeal = jnp.exp(quality - own / 2)
    return (cost - own) @ appeal / (1 + appeal.sum() + jnp.exp(rivals - others / 2).sum())


def cournot_loss(own, others, sample, cost, quality, rivals):
    return (cost + quality * own - 30 + (own.sum() + others.sum()) / 10) @ own


def firms(loss, sizes, rng):
    """Each sees all the others' strategies, as it can in every release."""
    owner = np.repeat(np.arange(len(sizes)), sizes)
    cost, quality = rng.uniform(2, 8, len(owner)), rng.uniform(1, 3, len(owner))

    def firm(own):
        params = {"cost": cost[own], "quality": quality[own], "rivals": quality[~own]}
        return mpfl.Player(loss, cost[own] + 1, params=params, constraint=mpfl.Box(0.0, 50.0))

    return mpfl.solve(mpfl.Game([firm(owner == each) for each in range(len(sizes))]))


FAMILIES = {"market": market, "market under a cap": partial(market, capped=True), "hospitals": hospitals}
OWN = {"logit pricing": partial(firms, logit_loss), "Cournot": partial(firms, cournot_loss)}


def cpu_seconds(name, players, distinct, source=None):
    """After the imports."""
    settings = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"} | ({"PYTHONPATH": source} if source else {})
    command = [sys.executable, "-m", "benchmarks.forms", "--one", name, str(players), str(int(distinct))]
    return float(subprocess.check_output(command, env=settings))


def for_each_form(name, source=None, players=13):
    return (cpu_seconds(name, players, True, source) - cpu_seconds(name, players, False, source)) / (players - 1)


def main(option=None, *arguments):
    if option == "--one":
        name, players, distinct = arguments[0], *map(int, arguments[1:])
        sizes = list(range(1, players + 1)) if distinct else [(players + 1) // 2] * players
        assert mpfl.solve
        assert mpfl.games.load
        began = time.process_time()
        assert (FAMILIES | OWN)[name](sizes, np.random.default_rng(0)).converged
        return print(time.process_time() - began)
    targets = []
    for name in FAMILIES:
        distinct, equal = (cpu_seconds(name, 40, each) for each in (True, False))
        detail = f"{distinct:.2f} against {equal:.2f} CPU s"
        targets.append(Target(f"{name}: 40 sizes over one", distinct / equal, at_most=2, detail=detail))
    costs = {name: for_each_form(name) for name in OWN}
    print_table(
        "A user's loss", ["Loss", "CPU s for each form"], [(name, f"{cost:.2f}") for name, cost in costs.items()]
    )
    for name, cost in costs.items() if option == "--against" else ():
        theirs = for_each_form(name, arguments[0])
        targets.append(
            Target(f"{name}: a form, over the other's", cost / theirs, at_most=1 / 3, detail=f"{theirs:.2f} s")
        )
    return report("Players of different shapes", targets)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
