"""What a worker asks of a cluster, and how many such workers fit."""

from collections.abc import Iterable, Mapping
from typing import Any

_PROCESS_BYTES = 2**29
"""About what a worker takes before it holds any data."""
_NO_GPU = {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}


def with_own_gpus_only(options: Mapping[str, Any]) -> dict[str, Any]:
    """Ray shows all of a node's GPUs to a worker that has reserved none, and JAX would take most of their memory."""
    if options.get("num_gpus"):
        return dict(options)
    environment = dict(options.get("runtime_env") or {})
    return {**options, "runtime_env": environment | {"env_vars": _NO_GPU | (environment.get("env_vars") or {})}}


def room(nodes: Iterable[Mapping[str, Any]], options: Mapping[str, Any]) -> int:
    """How many workers fit on the nodes that `ray.nodes()` lists. Each must fit on one node. It is at least 1."""
    needs = {
        "CPU": options.get("num_cpus"),
        "GPU": options.get("num_gpus"),
        **(options.get("resources") or {}),
    }
    if not any(needs.values()):
        return 1
    needs["memory"] = options.get("memory") or _PROCESS_BYTES
    fitting = (
        min(int(node["Resources"].get(name, 0) / need + 1e-9) for name, need in needs.items() if need)
        for node in nodes
        if node["Alive"]
    )
    return max(1, sum(fitting))
