"""The Ray runner's speed-up, its driver's memory and the cost of its rounds, on two nodes with a core each:

unshare -n sh -c 'ip link set lo up && python -m benchmarks.cluster'
"""

import argparse
import os
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import psutil

import mpfl
from benchmarks.federation import METHOD, largest_difference, timed_solve
from benchmarks.harness import Target, print_table, report
from benchmarks.population import LIMIT
from benchmarks.scale import write_fleet
from mpfl.runners.ray import RayRunner
from tests.runners.ray.cluster import NOT_ISOLATED, add_node, isolated, local_cluster, workers_cpu_seconds

SITES, FEATURES, CROWD, FLEET = 8, 50, 100_000, 1_000_000


@contextmanager
def on_one_core(core):
    """Processes started meanwhile stay on this core. Ray only counts CPUs: one worker would otherwise use both."""
    usual = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {core})
    try:
        yield
    finally:
        os.sched_setaffinity(0, usual)


def clinics(rows):
    def loss(own, others, sample):
        return jnp.logaddexp(0.0, -sample @ own) + 0.05 * ((own - others) ** 2).sum() + 0.01 * own @ own

    def table(seed):
        return np.random.default_rng(seed).standard_normal((rows, FEATURES)) + 0.1

    loaders = [mpfl.Loader(partial(table, seed)) for seed in range(SITES)]
    return mpfl.Game([mpfl.Player(loss, np.zeros(FEATURES), loader) for loader in loaders], mpfl.Mean())


def crowd():
    def loss(own, others, _, wish):
        return (0.5 * (own - wish) ** 2 + 0.5 * own * others).sum()

    wishes, box = np.random.default_rng(0).uniform(0, 2, (CROWD, 24)), mpfl.Box(0.0, 1.0)
    return mpfl.Game([mpfl.Player(loss, np.zeros(24), None, {"wish": wish}, box) for wish in wishes], mpfl.Mean())


def peak_memory(action):
    """The most resident bytes of this process while `action` runs."""
    process, done, readings = psutil.Process(), threading.Event(), []

    def watch():
        while not done.wait(0.005):
            readings.append(process.memory_info().rss)

    threading.Thread(target=watch).start()
    try:
        action()
    finally:
        done.set()
    return max(readings)


def memory_target():
    def run(rows):
        return peak_memory(lambda: mpfl.solve(clinics(rows), METHOD, tol=None, max_rounds=5, runner="ray"))

    rows = 40_000
    run(100)  # the driver's own imports and compilations
    small, large = run(rows), run(10 * rows)
    data = SITES * rows * FEATURES * 8 / 1e6
    detail = f"{small / 1e6:.0f} and {large / 1e6:.0f} MB, for {data:,.0f} and {10 * data:,.0f} MB of data"
    return Target("Driver's peak memory at tenfold data", large / small, at_most=1.05, detail=detail)


def speed_target():
    game, method = clinics(2_000), mpfl.pearl_svrg(0.01, 1_600, 200)
    timings = {1: [], 2: []}
    for _ in range(3):
        for workers, each in timings.items():
            each.append(timed_solve(game, method, tol=None, max_rounds=16, runner=RayRunner(workers))[2])
    one, two = min(timings[1]), min(timings[2])
    detail = f"{1e3 * one:.0f} and {1e3 * two:.0f} ms a round"
    return Target("Speed of two one-core workers, to one's", one / two, at_least=1.6, detail=detail)


class FleetRun(NamedTuple):
    seconds: float
    round_seconds: float
    driver_cpu: float
    driver_round_cpu: float
    """Without Ray's own threads, whose time grows with the wait."""
    worker_cpu: float
    """Of the busiest, from the start of its process."""


def run_fleet(vehicles, workers):
    """A fleet under a feeder limit, from the call to the result."""
    with tempfile.TemporaryDirectory() as folder:
        write_fleet(Path(folder), vehicles)
        game = mpfl.games.load(Path(folder, "game.toml"), feeder_limit=LIMIT * vehicles).game
    laps = []
    with workers_cpu_seconds() as busy:
        began = time.perf_counter(), time.process_time()
        mpfl.solve(
            game, runner=RayRunner(workers), callback=lambda _: laps.append((time.perf_counter(), time.thread_time()))
        )
        seconds, cpu = time.perf_counter() - began[0], time.process_time() - began[1]
    round_seconds, round_cpu = np.median(np.diff(laps, axis=0), axis=0)
    return FleetRun(seconds, round_seconds, cpu, round_cpu, max(busy))


def fleet_targets(vehicles):
    small = run_fleet(vehicles // 10, 2)  # which also leaves both runs below with nothing to import or compile
    one, two = (run_fleet(vehicles, workers) for workers in (1, 2))

    def speed(name, seconds):
        detail = f"{seconds(one):.3g} and {seconds(two):.3g} s"
        return Target(name, seconds(one) / seconds(two), at_least=1.7, detail=detail)

    detail = (
        f"{1e3 * small.driver_round_cpu:.1f} and {1e3 * two.driver_round_cpu:.1f} ms; {two.driver_cpu:.1f} s in all"
    )
    growth = two.driver_round_cpu / small.driver_round_cpu
    return [
        speed(f"Speed of two workers on {vehicles:,} vehicles, to one's", lambda run: run.seconds),
        speed("The same, in a round", lambda run: run.round_seconds),
        speed("The same, by the CPU time of the driver and one worker", lambda run: run.driver_cpu + run.worker_cpu),
        Target("Driver's CPU time in a round, at tenfold vehicles", growth, at_most=2, detail=detail),
    ]


def cost_rows():
    quadratic = mpfl.games.quadratic()
    cases = {
        "quadratic, C-PEARL-SVRG": (quadratic, METHOD, {"tol": None, "max_rounds": 2_000}),
        "quadratic, default solver": (quadratic, None, {}),
        f"{CROWD:,} players, default solver": (crowd(), None, {}),
    }
    for name, (game, method, settings) in cases.items():
        result, start, seconds = timed_solve(game, method, runner="ray", **settings)
        local, _, local_seconds = timed_solve(game, method, **settings)
        payload = (result.bits_up + result.bits_down) / 8 / result.rounds / len(result.names)
        timings = f"{1e3 * local_seconds:,.2f}", f"{1e3 * seconds:,.2f}", f"{start:.1f}"
        yield name, *timings, result.rounds, f"{payload:.0f}", f"{largest_difference(result, local):.1e}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fleet", type=int, metavar="VEHICLES", help="only two workers against one, on such a fleet")
    vehicles = parser.parse_args().fleet
    if not isolated():
        sys.exit(NOT_ISOLATED)
    first, second, *_ = cores = sorted(os.sched_getaffinity(0))
    with on_one_core(first), local_cluster() as cluster:
        with on_one_core(second):
            add_node(cluster)
        cluster.wait_for_nodes()
        for thread in psutil.Process().threads():  # the driver may use any core
            os.sched_setaffinity(thread.id, cores)
        if vehicles:
            return report("Cluster", fleet_targets(vehicles))
        targets = [memory_target(), speed_target(), *fleet_targets(FLEET)]
        columns = ["Game", "Local, ms a round", "Ray, ms a round", "Ray start, s", "Rounds", "Payload, B", "Difference"]
        print_table("The cost of a round on two workers (bytes are for one player, both ways)", columns, cost_rows())
    return report("Cluster", targets)


if __name__ == "__main__":
    sys.exit(main())
