"""Every feature's time and memory, cold and warm, at a usual size and at ten times that.

    python -m benchmarks.features [--through python command grpc ray] [--only WORDS]

Cold is a new process with nothing compiled. Through Python and the runners, warm is a second call in that process;
through the command, it is a second process that finds the first one's compiled code. The paper's methods run 200
rounds. Memory is the peak of the calling process. Ray is timed only inside `unshare -n`.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path

import mpfl
from benchmarks.harness import Target, best_seconds, print_table, report
from benchmarks.workloads import SOLVES, consumers, write_market
from tests.runners.ray.cluster import NOT_ISOLATED, isolated, local_cluster

SCALES = (1, 10)
INTERFACES = ("python", "command", "grpc", "ray")
ROUNDS = 200


def solving(feature, folder, scale, runner):
    from mpfl.cli.names import parse_method

    workload = SOLVES[feature]
    spec, settings = workload.prepare(folder, scale)
    game = mpfl.games.load(spec, **settings).game
    budget = {"method": parse_method(**workload.method), "tol": None, "max_rounds": ROUNDS} if workload.method else {}
    return lambda: mpfl.solve(game, runner=runner, **budget)


def checking(folder, scale):
    game = consumers(scale, "box")
    return lambda: mpfl.check_equilibrium(game, [player.x0 for player in game.players])


def sweeping(folder, scale):
    game, method = consumers(scale), mpfl.pearl_svrg(0.02, 10, 10)
    return lambda: mpfl.sweep(game, method, step_sizes=[0.1, 0.03, 0.01, 0.003], seeds=5, max_rounds=ROUNDS)


def reading(kind):
    def prepare(folder, scale):
        import pandas as pd

        write_market(folder, scale)
        table, path = pd.read_csv(folder / "load.csv"), folder / f"copy.{kind}"
        {"csv": table.to_csv, "xlsx": table.to_excel, "parquet": table.to_parquet}[kind](path, index=False)
        return lambda: mpfl.games.load(folder / "game.toml", load=str(path))

    return prepare


def reporting(folder, scale):
    from mpfl.cli.output import summarize_and_save

    write_market(folder, scale)
    loaded = mpfl.games.load(folder / "game.toml")
    result = mpfl.solve(loaded.game)
    return lambda: summarize_and_save(loaded, result, folder / "out")


OTHERS = {
    "equilibrium check": checking,
    "sweep of 20 runs": sweeping,
    **{f"read {kind}": reading(kind) for kind in ("csv", "xlsx", "parquet")},
    "save with the report": reporting,
}


def time_here(feature, interface, scale):
    with tempfile.TemporaryDirectory() as name, local_cluster() if interface == "ray" else nullcontext():
        runner, folder = "local" if interface == "python" else interface, Path(name)
        action = OTHERS[feature](folder, scale) if feature in OTHERS else solving(feature, folder, scale, runner)
        print(json.dumps([best_seconds(action, 1), best_seconds(action, 2 if interface == "python" else 1)]))


def run(command, cache):
    """A new process's output, seconds and peak megabytes."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    environment |= {"XDG_CACHE_HOME": str(cache), "PYTHONPATH": str(Path(__file__).resolve().parents[1])}
    began = time.perf_counter()
    with subprocess.Popen([sys.executable, "-m", *command], stdout=subprocess.PIPE, env=environment) as process:
        printed = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    return printed, time.perf_counter() - began, usage.ru_maxrss / 1024


def measure(feature, interface, scale):
    """Cold seconds, warm seconds and peak megabytes."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if interface != "command":
            printed, _, peak = run(["benchmarks.features", "--here", feature, interface, str(scale)], folder / "cache")
            return *json.loads(printed.splitlines()[-1]), peak
        workload = SOLVES[feature]
        spec, settings = workload.prepare(folder, scale)
        command = [
            "mpfl",
            "solve",
            spec,
            "--json",
            *(f"--set={key}={json.dumps(value)}" for key, value in settings.items()),
        ]
        if workload.method:
            options = {
                "method" if key == "name" else key.replace("_", "-"): value for key, value in workload.method.items()
            }
            command += [f"--{key}={value}" for key, value in (options | {"tol": "none", "max-rounds": ROUNDS}).items()]
        _, cold, peak = run(command, folder / "cache")
        compiled = set(folder.glob("cache/**/*-cache"))
        _, warm, _ = run(command, folder / "cache")
        assert compiled
        assert set(folder.glob("cache/**/*-cache")) == compiled, "a second run must compile nothing"
        return cold, warm, peak


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--through", nargs="+", choices=INTERFACES, default=INTERFACES)
    parser.add_argument("--only", nargs="+", default=[""], help="features whose name contains one of these")
    parser.add_argument("--here", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.here:
        return time_here(*options.here[:2], int(options.here[2]))

    targets = []
    for interface in options.through:
        if interface == "ray" and not isolated():
            print(NOT_ISOLATED)
            continue
        features = [*SOLVES, *(OTHERS if interface == "python" else [])]
        chosen = [feature for feature in features if any(words in feature for words in options.only)]
        found = {feature: [measure(feature, interface, scale) for scale in SCALES] for feature in chosen}
        rows = [
            (feature, *(cell for cold, warm, peak in sizes for cell in (f"{cold:.2f}", f"{warm:.3f}", f"{peak:.0f}")))
            for feature, sizes in found.items()
        ]
        columns = [f"{name}{size}" for size in ("", ", 10x") for name in ("Cold, s", "Warm, s", "MB")]
        print_table(f"Through {interface}", ["Feature", *columns], rows)
        growth, feature = max((large[1] / usual[1], feature) for feature, (usual, large) in found.items())
        targets.append(
            Target(f"{interface}: worst warm time at 10x / at usual size", growth, at_most=12, detail=feature)
        )
    return report("Features", targets)


if __name__ == "__main__":
    sys.exit(main())
