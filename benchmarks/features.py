"""Every feature's time and memory, cold and warm, at a usual size and at ten times that.

    python -m benchmarks.features [--through python command grpc ray] [--only PATTERN ...] [--cpu] [--list]

Cold is a new process with nothing compiled. Through Python and the runners, warm is a second call in that process;
through the command, it is a second process that finds the first one's compiled code. The paper's methods run 200
rounds, and learners 10. Memory is the peak of the calling process. Through gRPC, every game on a total is masked, but
for the paper's methods. Ray is timed only inside `unshare -n`.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import Target, best_seconds, print_table, report
from benchmarks.workloads import INTERFACES, WORKLOADS
from tests.runners.ray.cluster import NOT_ISOLATED, isolated, local_cluster, workers_cpu_seconds

ROOT = Path(__file__).resolve().parents[1]


class Timing(NamedTuple):
    cold: float
    warm: float
    megabytes: float

    def cells(self):
        return f"{self.cold:.2f}", f"{self.warm:.3f}", f"{self.megabytes:.0f}"


class Failed(Exception):
    """A row has no timing."""


def time_here(feature, interface, scale, cpu):
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        workers = []
        if interface == "ray":
            stack.enter_context(local_cluster())
            workers = stack.enter_context(workers_cpu_seconds())

        def clock():
            return time.process_time() + sum(os.times()[2:4]) + sum(workers) if cpu else time.perf_counter()

        action = WORKLOADS[feature].call(Path(folder), scale, "local" if interface == "python" else interface)
        cold = best_seconds(action, 1, clock)
        print(json.dumps([cold, best_seconds(action, 2 if interface == "python" and cold < 5 else 1, clock)]))


def run(command, cache, cpu):
    """A new process's output, seconds and peak megabytes."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    environment |= {"XDG_CACHE_HOME": str(cache), "PYTHONPATH": path}
    began = time.perf_counter()
    with subprocess.Popen([sys.executable, "-m", *command], stdout=subprocess.PIPE, env=environment) as process:
        printed = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise Failed(f"it ended with status {os.waitstatus_to_exitcode(status)}")
    return printed, usage.ru_utime + usage.ru_stime if cpu else time.perf_counter() - began, usage.ru_maxrss / 1024


def measure(feature, interface, scale, cpu):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if interface != "command":
            command = ["benchmarks.features", "--here", feature, interface, str(scale), *["--cpu"] * cpu]
            printed, _, peak = run(command, folder / "cache", cpu)
            return Timing(*json.loads(printed.splitlines()[-1]), peak)
        command = ["mpfl", *WORKLOADS[feature].command(folder, scale)]
        _, cold, peak = run(command, folder / "cache", cpu)
        compiled = set(folder.glob("cache/**/*-cache"))
        _, warm, _ = run(command, folder / "cache", cpu)
        if set(folder.glob("cache/**/*-cache")) != compiled:
            raise Failed("its second run compiled again")
        return Timing(cold, warm, peak)


def survey(interface, features, scales, cpu):
    """Print the table of one interface, and return its targets."""
    found, failed = {}, []
    for feature in features:
        try:
            found[feature] = [measure(feature, interface, scale, cpu) for scale in scales]
        except Failed as fault:
            failed.append(f"{feature}: {fault}")
        cells = [" ".join(timing.cells()) for timing in found[feature]] if feature in found else ["failed"]
        print(f"{interface}, {feature}:", " | ".join(cells), file=sys.stderr)  # since a whole table takes long
    columns = [f"{name}, {scale}x" for scale in scales for name in ("Cold", "Warm", "MB")]
    rows = [(feature, *(cell for timing in sizes for cell in timing.cells())) for feature, sizes in found.items()]
    print_table(f"Through {interface}, in {'CPU ' * cpu}seconds", ["Feature", *columns], rows)
    targets = [Target(f"{interface}: rows that failed", len(failed), at_most=0, detail="; ".join(failed))]
    if found and scales == [1, 10]:
        growth, feature = max((large.warm / usual.warm, feature) for feature, (usual, large) in found.items())
        targets.append(
            Target(f"{interface}: worst warm time at 10x / at usual size", growth, at_most=12, detail=feature)
        )
    return targets


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--through", nargs="+", choices=INTERFACES, default=INTERFACES)
    parser.add_argument("--only", nargs="+", default=[""], help="features in whose name one of these patterns is found")
    parser.add_argument("--scales", nargs="+", type=int, default=[1, 10], help="multiples of the usual size")
    parser.add_argument(
        "--cpu", action="store_true", help="the CPU time of all processes but Ray's own, and not the clock"
    )
    parser.add_argument("--list", action="store_true", help="only name the features")
    parser.add_argument("--here", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.here:
        return time_here(*options.here[:2], int(options.here[2]), options.cpu)

    chosen = [feature for feature in WORKLOADS if any(re.search(pattern, feature) for pattern in options.only)]
    if options.list:
        return print_table(
            "Features", ["Feature", "Through"], [(each, ", ".join(WORKLOADS[each].through)) for each in chosen]
        )
    targets = []
    for interface in options.through:
        if interface == "ray" and not isolated():
            print(NOT_ISOLATED)
        elif features := [feature for feature in chosen if interface in WORKLOADS[feature].through]:
            targets += survey(interface, features, options.scales, options.cpu)
    return report("Features", targets)


if __name__ == "__main__":
    sys.exit(main())
