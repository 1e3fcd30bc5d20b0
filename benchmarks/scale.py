"""How time, memory and downlink traffic grow with the number of players: `python -m benchmarks.scale`.

Each run is a new process that builds the game, compiles and solves it with the default method. Time is CPU time.
Time and memory are counted from after the imports, whose fixed cost would flatter the ratios.
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
import scipy.optimize
import scipy.sparse

import mpfl
from benchmarks.harness import Target, print_table, report
from mpfl.games.catalog import load
from mpfl.solving import solve
from mpfl.storage.tables.writing import write_csv

HOURS = 24
GROWTH_TARGET = 1.2  # of time and memory, relative to the growth in players
FLAT_TARGET = 1.05
MEMORY_TARGET = 4e9


def write_fleet(folder: Path, vehicles: int) -> None:
    """A made-up town. Its base load grows with the fleet and its price slope shrinks, so that prices stay alike."""
    random = np.random.default_rng(0)
    arrival = random.normal(18, 1.5, vehicles).clip(13, 23).round(2)
    departure = random.normal(7.5, 1, vehicles).clip(5, 11).round(2)
    rate = random.choice([3.7, 7.4, 11.0], vehicles)
    energy = np.minimum(random.uniform(5, 30, vehicles), 0.9 * rate * (HOURS + departure - arrival)).round(1)
    rows = zip((f"ev-{number}" for number in range(vehicles)), arrival, departure, energy, rate, strict=True)
    write_csv(folder / "vehicles.csv", ["vehicle", "arrival", "departure", "energy", "rate"], rows)
    base = vehicles * (2 + 0.6 * np.cos((np.arange(HOURS) - 17) * np.pi / 12))
    write_csv(folder / "base_load.csv", ["hour", "load"], enumerate(base))
    (folder / "game.toml").write_text(
        'game = "charging"\nvehicles = "vehicles.csv"\nbase_load = "base_load.csv"\n'
        f"base_price = 0.05\nprice_slope = {0.05 / vehicles}\nwear = 0.01\n"
    )


def household_loss(own, others, _, wish, crowding):
    """A user's own loss: stay near a wished-for profile, and avoid the hours in which others consume."""
    return (0.5 * (own - wish) ** 2 + 0.1 * own**4 + crowding * own * others).sum()


def households(players: int, observe, crowding: float) -> "mpfl.Game":
    wishes = np.random.default_rng(0).uniform(0, 2, (players, HOURS))
    box = mpfl.Box(0.0, 1.0)
    return mpfl.Game(
        [
            mpfl.Player(household_loss, np.zeros(HOURS), None, {"wish": wish, "crowding": crowding}, box)
            for wish in wishes
        ],
        observe,
    )


def sparse_graph(players: int) -> scipy.sparse.csr_array:
    """Each player is linked to three others at random, both ways."""
    ends = np.tile(np.arange(players), 3), np.random.default_rng(1).integers(players, size=3 * players)
    links = scipy.sparse.csr_array((np.ones(3 * players), ends), shape=(players, players))
    return links + links.T


GAMES = {
    "charging": lambda players, folder: load(folder / "game.toml").game,
    "feeder": lambda players, folder: load(folder / "game.toml", feeder_limit=3.0 * players).game,
    "sum": lambda players, _: households(players, mpfl.Sum(), 1 / players),
    "neighbors": lambda players, _: households(players, mpfl.Neighbors(sparse_graph(players)), 0.15),
}


@dataclass(frozen=True)
class Run:
    players: int
    status: str
    rounds: int
    build_seconds: float
    seconds: float
    added_bytes: int
    peak_bytes: int
    bits_down: float
    """Per player and round."""


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def measure(name: str, players: int, folder: Path) -> Run:
    before, started = peak_bytes(), time.process_time()
    game = GAMES[name](players, folder)
    built = time.process_time()
    result = solve(game, throw=False, progress=False)
    seconds, peak = time.process_time() - started, peak_bytes()
    bits_down = result.bits_down / players / result.rounds
    return Run(players, result.status, result.rounds, built - started, seconds, peak - before, peak, bits_down)


def measure_apart(name: str, players: int) -> Run:
    process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    with tempfile.TemporaryDirectory() as folder, process:
        process.submit(write_fleet, Path(folder), players).result()
        run = process.submit(measure, name, players, Path(folder)).result()
    print(name, run, file=sys.stderr)
    return run


def targets(name: str, runs: list[Run]) -> list[Target]:
    found = [Target(f"{name}: runs not converged", sum(run.status != "converged" for run in runs), at_most=0)]
    for small, large in pairwise(runs):
        step, allowed = f"{large.players:,} / {small.players:,} players", GROWTH_TARGET * large.players / small.players
        found += [
            Target(f"{name}: time", large.seconds / small.seconds, at_most=allowed, detail=step),
            Target(f"{name}: memory", large.added_bytes / small.added_bytes, at_most=allowed, detail=step),
            Target(f"{name}: bits down", large.bits_down / small.bits_down, at_most=FLAT_TARGET, detail=step),
        ]
    return [*found, Target(f"{name}: peak memory / 4 GB", runs[-1].peak_bytes / MEMORY_TARGET, at_most=1)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--games", nargs="+", choices=GAMES, default=list(GAMES))
    parser.add_argument("--players", nargs="+", type=int, default=[1_000, 10_000, 100_000])
    chosen = parser.parse_args()

    rows, found = [], []
    for name in chosen.games:
        runs = [measure_apart(name, players) for players in sorted(chosen.players)]
        found += targets(name, runs)
        for run in runs:
            costs = [run.build_seconds, run.seconds, run.added_bytes / 1e6, run.peak_bytes / 1e6, run.bits_down]
            rows.append([name, f"{run.players:,}", run.status, run.rounds, *(f"{cost:,.1f}" for cost in costs)])
    costs = ["Build, s", "In all, s", "Added MB", "Peak MB", "Bits down per player and round"]
    print_table("Runs", ["Game", "Players", "Status", "Rounds", *costs], rows)
    return report("Growth with the number of players", found)


if __name__ == "__main__":
    sys.exit(main())
