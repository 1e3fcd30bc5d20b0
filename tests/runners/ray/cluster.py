"""A real Ray cluster on loopback.

Left to itself Ray probes cloud metadata and other outside addresses. So it starts only with the settings here, and only
where loopback is the one interface that is up:

    unshare -n sh -c 'ip link set lo up && pytest tests/runners/ray'

Without root, write `unshare -rn`.
"""

import os
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import psutil

NOT_ISOLATED = "Ray starts only in a network namespace: unshare -n sh -c 'ip link set lo up && COMMAND'"

# Ray forks to start its servers. Once a process has used gRPC, gRPC's fork handlers abort some of its children
# (https://github.com/grpc/grpc/issues/43055). gRPC reads this at its first use, so it is set on import.
os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"


def isolated():
    return [name for name, interface in psutil.net_if_stats().items() if interface.isup] == ["lo"]


@contextmanager
def local_cluster(**environment):
    """A head node with one CPU, to which this process is connected."""
    if not isolated():
        raise RuntimeError(NOT_ISOLATED)
    with tempfile.TemporaryDirectory(prefix="ray-", ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").touch()
        environment |= {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            "JAX_COMPILATION_CACHE_DIR": str(Path(home, "compiled")),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
        with mock.patch.dict(os.environ, environment):
            import ray
            from ray.cluster_utils import Cluster

            cluster = Cluster()
            try:
                # Ray's own wait of a minute before it gives a node up would be most of a test.
                checks = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 1000}
                add_node(cluster, _system_config=checks)
                ray.init(address=cluster.address, _node_ip_address="127.0.0.1", include_dashboard=False)
                yield cluster
            finally:
                ray.shutdown()
                cluster.shutdown()


def add_node(cluster, **settings):
    return cluster.add_node(num_cpus=1, include_dashboard=False, node_ip_address="127.0.0.1", **settings)


@contextmanager
def workers_cpu_seconds():
    """Collects each actor's, from the start of its process, as its run ends."""
    from mpfl.runners.ray.actors import Actors

    seconds, leave = [], Actors.__exit__

    def read_clocks(actors, *error):
        clocks = [actor.__ray_call__.remote(lambda _: time.process_time()) for actor in actors._actors.values()]
        seconds.extend(actors._ray.get(clocks))
        leave(actors, *error)

    with mock.patch.object(Actors, "__exit__", read_clocks):
        yield seconds
