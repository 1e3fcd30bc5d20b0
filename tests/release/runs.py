"""The runs that were stored, in public names only, so that the first release and today's can both make them."""

import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from scipy.optimize import LinearConstraint

import mpfl
from mpfl.runners.grpc import join, serve

STORED = Path(__file__).parent / "stored"
FAMILIES = "cournot", "personalized", "charging"
NAMES = "alder", "birch", "cedar"
PAUSE, END = 5, 12
"""Rounds: where a run was paused, and where a paper method's run ends."""


def loss(own, others, sample, cost):
    return jnp.sum((cost + own + 0.5 * others - sample) * own + 0.1 * jnp.logaddexp(0.0, own))


def game(*, bounded=True, capped=False, observe=mpfl.Sum, cost=1.0):
    samples = 8 + 4 * np.sin(np.arange(3 * 6 * 4) ** 2).reshape(3, 6, 4)
    box = mpfl.Box(0.0, 2.5) if bounded else None
    players = [
        mpfl.Player(loss, np.ones(4), data=samples[i], params={"cost": cost + i}, constraint=box, name=name)
        for i, name in enumerate(NAMES)
    ]
    return mpfl.Game(players, observe(), shared=LinearConstraint(np.ones((1, 12)), ub=20.0) if capped else None)


def paused_run(name):
    """The game, the method and the settings of `auto` or `paper`."""
    if name == "auto":
        return game(capped=True), mpfl.auto(), {}
    return game(), mpfl.c_pearl_svrg(0.02, local_steps=3, batch_size=2, compressor=mpfl.RandK(2)), {"tol": None}


def sweep(store):
    method = mpfl.c_pearl_sgd(0.1, local_steps=2, batch_size=2, compressor=mpfl.RandK(2))
    reference = [np.full(4, 2.0)] * 3
    return mpfl.sweep(
        game(), method, step_sizes=[0.1, 0.01], seeds=1, max_rounds=END, reference=reference, checkpoint=store
    )


def paper_runs():
    """Between them, each of the paper's methods and each compressor, with and without a set."""
    steps = {"step_size": 0.02, "local_steps": 3, "batch_size": 2}
    free, mean = game(bounded=False), game(bounded=False, observe=mpfl.Mean)
    return {
        "pearl_sgd": (free, mpfl.pearl_sgd(**steps)),
        "pearl_svrg": (mean, mpfl.pearl_svrg(**steps)),
        "c_pearl_sgd": (game(), mpfl.c_pearl_sgd(**steps, compressor=mpfl.Quantize(4))),
        "c_pearl_svrg": (free, mpfl.c_pearl_svrg(**steps, compressor=mpfl.RandK(2))),
        "pearl_prox": (free, mpfl.pearl_prox(**steps, proximal=0.5, compressor=mpfl.TopK(2))),
        "strategy_pearl_sgd": (free, mpfl.strategy_pearl_sgd(**steps)),
        "naive_pearl_sgd": (free, mpfl.naive_pearl_sgd(**steps, compressor=mpfl.Natural())),
    }


def figures(result):
    counts = {name: int(getattr(result, name)) for name in ("rounds", "bits_up", "bits_down", "oracle_calls")}
    return {**counts, "x": np.array(result.x).tolist(), "residual": result.history["residual"].tolist()}


def federate(game, method, credentials, checkpoints, terms=None, **settings):
    """Run the coordinator here and each player in a thread. Both folders have a folder for each party."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"

    def own(party):
        return {"credentials": credentials / party, "checkpoint": checkpoints / party, "timeout": 60, "terms": terms}

    with ThreadPoolExecutor() as pool:
        players = [
            pool.submit(join, game.roster, each, address, method=method, **own(each.name)) for each in game.players
        ]
        result = serve(game.roster, method, listen=address, throw=False, **own("coordinator"), **settings)
        return result, [player.result() for player in players]
