"""Run every benchmark, or those named, each in a process of its own: `python -m benchmarks [NAME ...]`."""

import subprocess
import sys

BENCHMARKS = [
    "default_solver",
    "what_if",
    "rounds",
    "peer",
    "forms",
    "market",
    "features",
    "sweeps",
    "learning",
    "scale",
    "population",
    "federation",
    "masking",
    "drill",
    "cluster",
]
START_RAY = {"features", "cluster"}
LOOPBACK_ONLY = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def passes(name):
    command = [sys.executable, "-m", f"benchmarks.{name}"]
    return subprocess.run([*LOOPBACK_ONLY, *command] if name in START_RAY else command, check=False).returncode == 0


if missed := [name for name in sys.argv[1:] or BENCHMARKS if not passes(name)]:
    sys.exit(f"Targets were missed in: {', '.join(missed)}")
