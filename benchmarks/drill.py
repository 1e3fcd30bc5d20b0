"""A hundred crashes, cuts and damaged checkpoints in real federations: `python -m benchmarks.drill`."""

import argparse
import os
import random
import sys
import tempfile
from collections import Counter
from itertools import count, cycle
from pathlib import Path

from benchmarks.harness import Target, print_table, report
from mpfl import Sum
from tests.runners.grpc.drill import FAULTS, SCENARIOS, Drill
from tests.runners.grpc.games import assert_same_run

FAULTS_PER_RUN = 10


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--masked", action="store_true", help="only the scenarios that run under masks")
    arguments = parser.parse_args()
    scenarios = [name for name in SCENARIOS if not arguments.masked or isinstance(SCENARIOS[name]()[0].observe, Sum)]
    rng, inflicted, runs, wrong = random.Random(arguments.seed), Counter(), count(), 0
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(Path(scratch, "compiled"))  # so that a restart is quick
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"

        def drill(scenario):
            return Drill(scenario, Path(scratch, str(next(runs))), rng.getrandbits(32))

        undisturbed = {scenario: drill(scenario).run([]) for scenario in scenarios}
        for done, scenario in enumerate(cycle(scenarios)):  # noqa: B007
            if (left := arguments.faults - inflicted.total()) <= 0:
                break
            disturbed = drill(scenario)
            try:
                result = disturbed.run(rng.choices(FAULTS, k=min(left, FAULTS_PER_RUN)))
                assert_same_run(result, undisturbed[scenario])
            except AssertionError as error:
                wrong += 1
                print(f"{scenario}: {error}", *(log.read_text()[-2000:] for log in disturbed.folder.glob("*/log")))
            inflicted += disturbed.inflicted

    print_table("Faults inflicted", ["Fault", "Times"], sorted(inflicted.items()))
    detail = f"{inflicted.total()} faults in {done} runs; strategies, prices, bits and history compared bit for bit"
    return report("Drill", [Target("Runs that differ from an undisturbed one", wrong, at_most=0, detail=detail)])


if __name__ == "__main__":
    sys.exit(main())
