"""A workload for each feature, at a usual size and at `scale` times that."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from scipy.optimize import LinearConstraint

import mpfl
from benchmarks.scale import sparse_graph, write_fleet
from mpfl.storage.tables.writing import write_csv

PLAYERS, HOURS = 8, 24
SETS = {
    "none": None,
    "box": mpfl.Box(0.0, 1.0),
    "simplex": mpfl.Simplex(10.0),
    "ball": mpfl.Ball(3.0),
    "fixed-total": mpfl.FixedTotal(0.0, 1.0, 10.0),
    "projection": lambda x: x - x.mean(),
}


def _loss(own, others, sample, crowding):
    return (0.5 * (own - sample) ** 2 + crowding * own * others.reshape(-1, len(own)).sum(0)).sum()


def consumers(scale=1, constraint="none", observe="sum", shared=False):
    """A user's own game. Its strategies grow with `scale`, so that every runner can host it."""
    size = HOURS * scale
    views = {"sum": mpfl.Sum(), "mean": mpfl.Mean(), "neighbors": mpfl.Neighbors(sparse_graph(PLAYERS))}
    wishes = np.random.default_rng(0).uniform(0, 2, (PLAYERS, 100, size)) * np.linspace(0.5, 1.5, size)
    players = [mpfl.Player(_loss, np.zeros(size), table, {"crowding": 0.05}, SETS[constraint]) for table in wishes]
    limit = LinearConstraint(np.tile(np.eye(size), PLAYERS), ub=0.7 * PLAYERS) if shared else None
    return mpfl.Game(players, views.get(observe), limit)


def write_market(folder, scale):
    rng, units, days = np.random.default_rng(0), 30 * scale, 365 * scale
    columns = rng.uniform([20, 10, 0.01], [300, 60, 0.5], (units, 3)).T
    rows = zip((f"owner-{unit % 5}" for unit in range(units)), map(str, range(units)), *columns, strict=True)
    write_csv(folder / "generators.csv", ["owner", "unit", "capacity", "cost", "cost_slope"], rows)
    load = 80 * units * (1 + 0.2 * np.sin(np.arange(days * HOURS) * np.pi / 12)) * rng.uniform(0.9, 1.1, days * HOURS)
    write_csv(
        folder / "load.csv", ["day", "hour", "load"], ((i // HOURS + 1, i % HOURS, mw) for i, mw in enumerate(load))
    )
    keys = 'generators = "generators.csv"\nload = "load.csv"\nreference_price = 30.0\nelasticity = 0.3\n'
    (folder / "game.toml").write_text('game = "cournot"\n' + keys)


def write_sites(folder, scale):
    rng = np.random.default_rng(0)
    for site in range(4):
        features = rng.standard_normal((2000 * scale, 15))
        labels = features[:, : 3 + site].sum(1) + rng.logistic(size=len(features)) > 0
        write_csv(folder / f"{site}.csv", [*(f"x{i}" for i in range(15)), "y"], np.c_[features, labels].tolist())
    sites = "".join(f'site-{site} = "{site}.csv"\n' for site in range(4))
    keys = 'task = "logistic"\ntarget = "y"\ncoupling = 0.1\nridge = 0.01\n[sites]\n'
    (folder / "game.toml").write_text('game = "personalized"\n' + keys + sites)


@dataclass(frozen=True)
class Workload:
    """A game and a method, in the terms of `mpfl solve`."""

    settings: dict = field(default_factory=dict)
    method: dict = field(default_factory=dict)
    built_in: str | None = None
    write: object = None

    def prepare(self, folder, scale):
        """The GAME argument and its settings."""
        if self.write is not None:
            self.write(folder, scale)
            return str(folder / "game.toml"), {}
        if self.built_in is not None:
            return self.built_in, {"samples": 100 * scale}
        return f"{Path(__file__).resolve()}:consumers", self.settings | {"scale": scale}


def _paper(name, **settings):
    return Workload(method={"name": name, "step_size": 0.02, "local_steps": 10, "batch_size": 10} | settings)


SOLVES = {
    "method auto": Workload(),
    "method auto, shared constraints": Workload({"shared": True}),
    **{f"method {name}": _paper(name) for name in ("pearl-sgd", "pearl-svrg", "strategy-pearl-sgd")},
    "method pearl-prox": _paper("pearl-prox", proximal=1.0),
    **{f"method {name}": _paper(name, compressor="quantize:8") for name in ("c-pearl-sgd", "naive-pearl-sgd")},
    **{
        f"method c-pearl-svrg, {compressor}": _paper("c-pearl-svrg", compressor=compressor)
        for compressor in ("randk:20", "topk:20", "quantize:4", "natural")
    },
    **{f"set {name}": Workload({"constraint": name}) for name in SETS if name != "none"},
    **{f"observe {name}": Workload({"observe": name}) for name in ("everything", "mean", "neighbors")},
    "game quadratic": Workload(built_in="quadratic"),
    "game spectrum": Workload(built_in="spectrum"),
    "game cournot": Workload(write=write_market),
    "game personalized": Workload(write=write_sites),
    "game charging": Workload(write=lambda folder, scale: write_fleet(folder, 12 * scale)),
}
