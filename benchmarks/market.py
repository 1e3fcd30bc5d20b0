"""The RTS-GMLC markets through the command, against Clarabel on the same central problems, as whole processes.

Run as `python -m benchmarks.market`. The command finds each day's equilibrium and its competitive outcome, so Clarabel
solves those two programs for each day, with its default tolerances. mpfl starts without compiled code.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
import tomllib
from pathlib import Path
from types import SimpleNamespace

import numpy as np

FOLDER = Path(__file__).resolve().parents[2] / "shared" / "data" / "rts_gmlc"


def with_clarabel(name, days=slice(None), conducts=(False, True)):
    """A function that solves these days."""
    import pandas as pd

    from tests.games.central_market import ONE_BUS, Grid, solve_day

    keys = tomllib.loads((FOLDER / f"{name}.toml").read_text())
    units, stores, load = (pd.read_csv(FOLDER / keys[table]) for table in ("generators", "storage", "load"))
    grid = Grid.read(FOLDER / keys["network"]) if "network" in keys else ONE_BUS
    given = {"stores": stores, "grid": grid, "tol": 1e-8}
    return lambda: [
        solve_day(units, day, keys["reference_price"], keys["elasticity"], competitive=competitive, **given)
        for day in load["load"].to_numpy().reshape(-1, 24)[days]
        for competitive in conducts
    ]


def warm_day(days=range(15, 366, 30)):
    """One day's equilibrium, in a process that has solved one before. Both sides state the problem from its tables."""
    import mpfl
    from benchmarks.harness import Target, best_seconds
    from mpfl.games.cournot.game import market_game

    [market] = mpfl.games.load(FOLDER / "year.toml").solve_in_parts.args
    ours, theirs = (
        best_seconds(action, clock=time.process_time) / len(days)
        for action in (
            lambda: [mpfl.solve(market_game(market.on([day]))) for day in days],
            with_clarabel("year", days, [False]),
        )
    )
    return Target(
        "a day, warm: time over Clarabel's", ours / theirs, at_most=2, detail=f"{ours:.3f}, {theirs:.3f} CPU s"
    )


def federated_year():
    """Masked, with each party in a thread of this process, from the public description that `mpfl serve` has."""
    import mpfl
    from benchmarks.harness import Target
    from mpfl.games.catalog import open_source
    from tests.runners.grpc.federation import Federation

    source, began = open_source(FOLDER / "year.toml", {}), time.process_time()
    roster = source.build_roster()
    parties = SimpleNamespace(roster=roster, players=[source.build_player(name)[0] for name in roster.names])
    with tempfile.TemporaryDirectory() as folder:
        result, _ = Federation(Path(folder), parties).run()
    middle = time.process_time()
    local = mpfl.games.load(FOLDER / "year.toml").solve()
    ratio = (middle - began) / (time.process_time() - middle)
    difference = np.abs(np.ravel(result.total) / np.ravel(local.total) - 1).max()
    sent = (result.transport["payload_bytes_up"] + result.transport["mask_bytes"]) / len(roster) / result.rounds
    detail = f"{ratio:.1f} times the local CPU time, {sent / 1e6:.0f} MB a player and round, apart by {difference:.0e}"
    return Target("year, in a federation: rounds", result.rounds, at_most=50, detail=detail)


def timed(*arguments):
    """CPU seconds, seconds on the clock and standard output."""
    with tempfile.TemporaryDirectory() as cache:
        began, before = time.perf_counter(), sum(os.times()[2:4])
        settings = os.environ | {"JAX_COMPILATION_CACHE_DIR": cache}
        run = subprocess.run([sys.executable, "-m", *arguments], env=settings, stdout=subprocess.PIPE, check=True)
        return sum(os.times()[2:4]) - before, time.perf_counter() - began, run.stdout


def targets(name, speed):
    from benchmarks.harness import Target

    cpu, clock, printed = timed("mpfl", "solve", str(FOLDER / f"{name}.toml"), "--json")
    their_cpu, their_clock, _ = timed("benchmarks.market", name)
    result, expected = json.loads(printed), json.loads((FOLDER / f"expected_{name}.json").read_text())
    found, expected = (each.get("price_by_bus") or {"all": each["price"]} for each in (result["summary"], expected))
    error = max(np.abs(np.divide(found[bus], prices) - 1).max() for bus, prices in expected.items())
    times = f"{cpu:.1f} against {their_cpu:.1f} CPU s; {clock:.1f} against {their_clock:.1f} s on the clock"
    return [
        Target(f"{name}: relative error of the prices", error, at_most=1e-5),
        Target(f"{name}: most rounds of any day", result["rounds"], at_most=50),
        Target(f"{name}: times as fast as Clarabel", their_cpu / cpu, at_least=speed, detail=times),
    ]


if __name__ == "__main__":
    if len(sys.argv) > 1:
        with_clarabel(sys.argv[1])()
    elif not FOLDER.is_dir():
        print(f"Skipped: {FOLDER} is absent.")
    else:
        from benchmarks.harness import report

        sys.exit(report("Markets", [*targets("year", 2), *targets("network", 1), warm_day(), federated_year()]))
