"""What a sweep costs beyond its runs. Run as `python -m benchmarks.sweeps`.

With `--reproduction` it also runs `mpfl reproduce` in full and with `--quick`, which takes a few minutes.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from multiprocessing import get_context

import jax
import psutil

import mpfl
from benchmarks.harness import Target, best_seconds, report

STEP_SIZES, SEEDS, ROUNDS = (1e-3, 3e-4, 1e-4, 1e-5), 5, 2000
RUNS = len(STEP_SIZES) * SEEDS
ROW_BYTES = 5 * 8


def method(step_size=STEP_SIZES[0], local_steps=20):
    return mpfl.c_pearl_svrg(step_size, local_steps, 10, mpfl.RandK(5))


def time_targets():
    game = mpfl.games.quadratic()
    shared = {"max_rounds": ROUNDS, "reference": mpfl.theory.equilibrium(game), "progress": False}
    compilations = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, _, **details: compilations.append(event) if event.endswith("backend_compile_duration") else None
    )

    def single(step_size=STEP_SIZES[0], seed=0):
        mpfl.solve(game, method(step_size), tol=None, seed=seed, **shared)

    def grid(**placement):
        mpfl.sweep(game, method(), step_sizes=STEP_SIZES, seeds=SEEDS, **shared, **placement)

    def cold(action):
        jax.clear_caches()
        compilations.clear()
        return best_seconds(action, 1, time.process_time), len(compilations)

    def trial():
        (first, one), (swept, many) = cold(single), cold(grid)
        singles = best_seconds(
            lambda: [single(*run) for run in product(STEP_SIZES, range(SEEDS))], 1, time.process_time
        )
        return first, swept, singles, many / one

    single()
    *timings, compiled = zip(*(trial() for _ in range(5)), strict=True)
    first, seconds, singles = map(min, timings)
    ratio = seconds / (singles + first - singles / RUNS)
    serial, threaded = best_seconds(grid, 2), best_seconds(lambda: grid(workers=2), 2)
    with tempfile.TemporaryDirectory() as folder:
        stored, resumed = (best_seconds(lambda: grid(checkpoint=folder), 1, time.process_time) for _ in range(2))
    return [
        Target(f"Cold sweep / ({RUNS} warm runs + one compilation)", ratio, at_most=1, detail=f"{seconds:.1f} s CPU"),
        Target("Compilations of the sweep / of one run", max(compiled), at_most=1),
        Target("Two workers / one", threaded / serial, at_most=0.75, detail=f"{serial:.1f} s with one"),
        Target("Resuming a finished sweep / running it", resumed / stored, at_most=0.1, detail=f"{resumed:.2f} s CPU"),
    ]


def peak_memory(rounds):
    """The peak resident bytes of this process, and the rows kept, after a sweep of cheap rounds."""
    import resource

    game, cheap = mpfl.games.quadratic(), mpfl.pearl_sgd(1e-3, 1, 1)
    runs = mpfl.sweep(game, cheap, step_sizes=STEP_SIZES, seeds=SEEDS, max_rounds=rounds, progress=False)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if psutil.MACOS else 1024), len(runs.history)


def memory_targets(short=10_000, long=200_000):
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as fresh:
        (before, few), (after, many) = fresh.map(peak_memory, (short, long))
    histories = RUNS * (long - short) * ROW_BYTES
    growth = f"{before / 1e6:.0f} MB at {short:,} rounds, {after / 1e6:.0f} MB at {long:,}"
    return [
        Target(
            "Growth of peak memory / of the runs' full histories",
            (after - before) / histories,
            at_most=1,
            detail=growth,
        ),
        Target(f"Rows kept at {long // short}× the rounds", many / few, at_most=2, detail=f"{many // RUNS:,} a run"),
    ]


def reproduction_targets():
    def seconds(*options):
        """CPU seconds of a first use, with nothing compiled and nothing stored."""
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-m", "mpfl", "reproduce", "--out", folder, *options]
            fresh = os.environ | {"JAX_COMPILATION_CACHE_DIR": f"{folder}/compiled"}
            run = lambda: subprocess.run(command, env=fresh, check=True, capture_output=True)  # noqa: E731
            return best_seconds(run, 1, lambda: os.times().children_user + os.times().children_system)

    quick, full = seconds("--quick"), seconds()
    return [
        Target("Quick reproduction / full", quick / full, at_most=0.1, detail=f"{quick:.1f} s and {full:.0f} s CPU")
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--reproduction", action="store_true")
    reproduce = parser.parse_args().reproduction
    targets = [*memory_targets(), *time_targets(), *(reproduction_targets() if reproduce else [])]
    return report(f"A sweep of {len(STEP_SIZES)} step sizes × {SEEDS} seeds on the quadratic game", targets)


if __name__ == "__main__":
    sys.exit(main())
