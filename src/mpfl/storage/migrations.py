"""Reading the checkpoints of earlier releases as today's."""

import json

import numpy as np

from mpfl.snapshot import Snapshot, nest, part


def from_version_1(old: Snapshot) -> Snapshot:
    """A run's checkpoint, or a player's or an actor's part of one."""
    return _run(old) if "identity" in old else _site(old) if "state.x" in old else old


def _site(old: Snapshot) -> Snapshot:
    state = {"x": old["state.x"], "observation": old["state.table"], "unsent": old.get("state.unsent")}
    return nest("work0", state | nest("memories", part(old, "memories")))


def _run(old: Snapshot) -> Snapshot:
    identity, rows = json.loads(old["identity"].tobytes()), part(old, "run.rows")
    if identity["reference"] is None:
        del rows["squared_distance"]
    new = {name: old[name] for name in ("identity", "fingerprints")} | nest("history", rows)
    new |= {"first_round": np.array(0), "stage": np.array([], dtype=str)}
    x = old["server.state.x"]
    if identity["method"]["server"] is not None:  # that solver's memory means nothing to its successor
        return new | {"start": x}

    gauge, window, players = part(old, "server.gauge"), part(old, "run.windows"), part(old, "players")
    settled = str(old.get("run.verdict.status")) in ("converged", "not_best_response")
    state = {
        "x": x,
        "observation": old["server.state.table"] if identity["game"]["observe"] != "everything" else x[None],
        "size": np.linalg.norm(x),
        **{name: gauge[name] for name in ("peak", "limit", "residual", "diverged")},
        **{name: window[name] for name in ("shortest", "opened", "speed")},
        "error": 0.0 if settled else np.inf,
        "rounds": len(rows["residual"]) - 1,
        "anchor": window["x"],
        "failed_distance": old["run.verdict.failed_distance"],
    }
    new |= {"server.version": np.array(1)} | nest("server.state", state)
    return new | nest("players", _site(players) if "state.x" in players else players)
