"""A fleet under a feeder limit, against Clarabel with all the data: `python -m benchmarks.population [--million]`.

Each run is a new process, and time is its CPU time after the imports. Ours includes reading the table, building,
compiling and the check. Clarabel's includes building its matrices, without the hours in which a vehicle is away.
"""

import argparse
import multiprocessing
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import clarabel
import numpy as np
from scipy import sparse

from benchmarks.harness import Target, print_table, report
from benchmarks.scale import HOURS, peak_bytes, write_fleet
from mpfl.games.catalog import load
from mpfl.solving import solve
from mpfl.storage.results import save_result

LIMIT = 3.0  # for each vehicle


class Run(NamedTuple):
    solved: bool
    rounds: int
    seconds: float
    peak_bytes: int
    fleet_load: np.ndarray
    saving_seconds: float = 0.0


def federated(folder, vehicles):
    started = time.process_time()
    result = solve(load(folder / "game.toml", feeder_limit=LIMIT * vehicles).game, throw=False, progress=False)
    solved, peak = time.process_time(), peak_bytes()
    save_result(result, folder / "out")
    return Run(result.converged, result.rounds, solved - started, peak, result.total, time.process_time() - solved)


def central(folder, vehicles):
    """The minimum of the game's potential, with the fleet's load as further variables."""
    game = load(folder / "game.toml", feeder_limit=LIMIT * vehicles).game
    [fleet] = game.players.entries
    started = time.process_time()
    slope, wear, prices = fleet.params["price_slope"], fleet.params["wear"], fleet.params["idle_price"][0]
    vehicle, hour = np.nonzero(fleet.constraint.upper)
    size, each, hours = len(hour), sparse.eye_array(len(hour)), sparse.eye_array(HOURS)
    by_vehicle, by_hour = (
        sparse.csr_array((np.ones(size), (rows, np.arange(size))), (count, size))
        for rows, count in ((vehicle, vehicles), (hour, HOURS))
    )
    rows = sparse.block_array([[by_vehicle, None], [by_hour, -hours], [-each, None], [each, None], [None, hours]])
    most = fleet.constraint.upper[vehicle, hour]
    bounds = np.concatenate([fleet.constraint.total, np.zeros(HOURS + size), most, game.roster.shared.upper])
    hessian = sparse.diags_array(np.repeat([slope + wear, slope], [size, HOURS]), format="csc")
    cones = [clarabel.ZeroConeT(vehicles + HOURS), clarabel.NonnegativeConeT(2 * size + HOURS)]
    settings = clarabel.DefaultSettings()
    settings.verbose = False
    found = clarabel.DefaultSolver(hessian, np.append(np.zeros(size), prices), rows.tocsc(), bounds, cones, settings)
    found = found.solve()
    seconds = time.process_time() - started
    return Run(str(found.status) == "Solved", found.iterations, seconds, peak_bytes(), np.array(found.x[size:]))


def measure(vehicles, *solvers):
    process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    with tempfile.TemporaryDirectory() as folder, process:
        process.submit(write_fleet, Path(folder), vehicles).result()
        return [process.submit(solver, Path(folder), vehicles).result() for solver in solvers]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vehicles", type=int, default=100_000)
    parser.add_argument("--million", action="store_true", help="also ten times as many, without Clarabel")
    chosen = parser.parse_args()

    ours, theirs = measure(chosen.vehicles, federated, central)
    runs = [("mpfl", chosen.vehicles, ours), ("Clarabel", chosen.vehicles, theirs)]
    apart = np.linalg.norm(ours.fleet_load - theirs.fleet_load) / np.linalg.norm(theirs.fleet_load)
    targets = [
        Target("Time / Clarabel's", ours.seconds / theirs.seconds, at_most=1 / 3),
        Target("Distance between their loads", apart, at_most=1e-5),
    ]
    if chosen.million:
        [large] = measure(10 * chosen.vehicles, federated)
        runs.append(("mpfl", 10 * chosen.vehicles, large))
        targets += [
            Target("Ten times the vehicles: time", large.seconds / ours.seconds, at_most=12),
            Target("Ten times the vehicles: peak memory / 6 GB", large.peak_bytes / 6e9, at_most=1),
            Target("Ten times the vehicles: rounds", large.rounds, at_most=30),
        ]
    rows = [
        [
            name,
            f"{count:,}",
            run.rounds,
            f"{run.seconds:.1f}",
            f"{run.peak_bytes / 1e9:.2f}",
            f"{run.saving_seconds:.1f}",
        ]
        for name, count, run in runs
    ]
    print_table("Runs", ["Solver", "Vehicles", "Rounds or steps", "CPU s", "Peak GB", "Saving, CPU s"], rows)
    return report(
        "A population", [Target("Runs not solved", sum(not run.solved for *_, run in runs), at_most=0), *targets]
    )


if __name__ == "__main__":
    sys.exit(main())
