"""What a worker asks of a cluster, and how many such workers fit."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from mpfl.game.game import Game
from mpfl.game.population import entries_of

_PROCESS_BYTES = 2**29
"""About what a worker takes before it holds any data."""
_VARIABLE_BYTES = 100
"""What the leanest strategies hold for each variable. Newton's method on a general loss takes over ten times that."""
_NO_GPU = {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}

Nodes = Sequence[Mapping[str, Any]]
"""As `ray.nodes()` lists them."""

_log = logging.getLogger(__name__)


def hiding_gpus(options: Mapping[str, Any]) -> dict[str, str]:
    """The variables to set for a worker with these options, but for those that they set themselves.

    Ray shows all of a node's GPUs to a worker that has reserved none, and JAX would take most of their memory.
    """
    given = (options.get("runtime_env") or {}).get("env_vars") or {}
    return {} if options.get("num_gpus") else {name: value for name, value in _NO_GPU.items() if name not in given}


def least_bytes(game: Game) -> int:
    """About the least that the players take at their sites. What a `Loader` will return is not known."""
    leaves = jax.tree.leaves([entry.data for _, entry in entries_of(game.players)])
    arrays = {id(leaf): getattr(leaf, "nbytes", 0) for leaf in leaves if 0 not in getattr(leaf, "strides", ())}
    return _VARIABLE_BYTES * game.roster.dimension + 2 * sum(arrays.values())  # as given, and stacked


def sized(
    nodes: Nodes, options: Mapping[str, Any], game_bytes: int, players: int, wanted: int | None = None
) -> tuple[int, dict[str, Any]]:
    """The number of workers, as `wanted` or the most that fit, and their options.

    Each reserves the memory for its share, so that Ray puts it on a node that has it. A `memory` in `options` is kept.
    """
    if options.get("memory"):
        return min(players, wanted or max(1, _capacity(nodes, options))), dict(options)
    most = min(players, wanted or max(1, _capacity(nodes, {**options, "memory": _PROCESS_BYTES})))
    for workers in [most] if wanted else range(most, 0, -1):
        reserving = {**options, "memory": _PROCESS_BYTES + game_bytes // workers}
        if _capacity(nodes, reserving) >= workers:
            return workers, reserving
    if not wanted and _capacity(nodes, options):  # otherwise the nodes may be yet to come
        _log.warning("the game needs %.1f GB or more, and may not fit on the cluster's nodes", game_bytes / 1e9)
    return most, dict(options)


def most_cpus(nodes: Nodes) -> float:
    """Of any one node."""
    return float(max(node["Resources"].get("CPU", 0) for node in nodes if node["Alive"]))


def _capacity(nodes: Nodes, options: Mapping[str, Any]) -> int:
    """How many workers fit, each on one node. Of those that reserve nothing to compute with, one does."""
    needs = {"CPU": options.get("num_cpus"), "GPU": options.get("num_gpus"), **(options.get("resources") or {})}
    computes, needs["memory"] = any(needs.values()), options.get("memory")
    fitting = sum(
        min(int(node["Resources"].get(name, 0) / need + 1e-9) for name, need in needs.items() if need)
        for node in nodes
        if node["Alive"] and any(needs.values())
    )
    return fitting if computes else min(fitting, 1)
