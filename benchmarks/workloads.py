"""A workload for each feature: a game, and what is done with it from Python and from the command."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import jax
import numpy as np

import mpfl
from benchmarks import surveyed_games
from benchmarks.scale import write_fleet
from benchmarks.surveyed_games import SETS, SHARED, consumers, write_market, write_sites
from mpfl.cli.names import parse_method

INTERFACES = "python", "command", "grpc", "ray"
_PAPER = {"step_size": 0.02, "local_steps": 10, "batch_size": 10}
_ROUNDS, _TRAINING_ROUNDS = 200, 10


@dataclass(frozen=True)
class Solve:
    """A game and a method, in the terms of `mpfl solve`."""

    settings: dict = field(default_factory=dict)
    method: dict = field(default_factory=dict)
    game: str | Callable = "consumers"
    """A function of `surveyed_games` or a built-in game by name, or what writes a game file."""
    budget: dict = field(default_factory=dict)
    changed: Callable = lambda method: method
    """Gives the method what the command has no option for."""
    through: tuple = INTERFACES

    def prepare(self, folder, scale):
        """The GAME argument and its settings."""
        if callable(self.game):
            self.game(folder, scale)
            return str(folder / "game.toml"), {}
        if hasattr(surveyed_games, self.game):
            return f"{Path(surveyed_games.__file__).resolve()}:{self.game}", self.settings | {"scale": scale}
        return self.game, {"samples": 100 * scale}

    def call(self, folder, scale, runner):
        spec, settings = self.prepare(folder, scale)
        method = self.changed(parse_method(**self.method)) if self.method else None
        return partial(mpfl.games.load(spec, **settings).solve, method, runner=runner, **self.budget)

    def command(self, folder, scale):
        spec, settings = self.prepare(folder, scale)
        options = {"method" if key == "name" else key: value for key, value in (self.method | self.budget).items()}
        given = [f"--set={key}={json.dumps(value)}" for key, value in settings.items()]
        return ["solve", spec, "--json", *given, *(f"--{key.replace('_', '-')}={options[key]}" for key in options)]


@dataclass(frozen=True)
class Task:
    """Anything else. `call` returns what is to be timed, and `command` the command's arguments."""

    call: Callable
    command: Callable | None = None
    through: tuple = ("python",)


def _paper(name, **settings):
    return Solve(method={"name": name} | _PAPER | settings, budget={"tol": None, "max_rounds": _ROUNDS})


def _from_python(changed, solve):
    return replace(solve, changed=changed, through=("python", "grpc", "ray"))


def _training(**settings):
    return Solve(settings, game="learners", budget={"max_rounds": _TRAINING_ROUNDS})


def _checking(folder, scale, runner):
    game = consumers(scale, "box")
    return lambda: mpfl.check_equilibrium(game, [player.x0 for player in game.players])


def _sweeping(folder, scale, runner):
    game, method = consumers(scale), mpfl.pearl_svrg(**_PAPER)
    return lambda: mpfl.sweep(
        game, method, step_sizes=[0.1, 0.03, 0.01, 0.003], seeds=5, max_rounds=_ROUNDS, runner=runner
    )


def _reading(kind, folder, scale, runner):
    import pandas as pd

    write_market(folder, scale)
    table, path = pd.read_csv(folder / "load.csv"), folder / f"copy.{kind}"
    {"csv": table.to_csv, "xlsx": table.to_excel, "parquet": table.to_parquet}[kind](path, index=False)
    return lambda: mpfl.games.load(folder / "game.toml", load=str(path))


def _reporting(folder, scale, runner):
    from mpfl.cli.output import summarize_and_save

    write_market(folder, scale)
    loaded = mpfl.games.load(folder / "game.toml")
    result = mpfl.solve(loaded.game)
    return lambda: summarize_and_save(loaded, result, folder / "out")


def _crowded(scale):
    return lambda crowding: consumers(scale, "box", crowding=crowding)


def _differentiating(folder, scale, runner):
    equilibrium = mpfl.equilibrium_of(_crowded(scale), runner=runner)
    return lambda: float(jax.grad(lambda crowding: sum(equilibrium(crowding)).sum())(0.05))


def _sensitivity_command(folder, scale):
    return [*Solve({"constraint": "box", "crowding": 0.05}).command(folder, scale), "--sensitivity=crowding"]


def _designing(folder, scale, runner):
    return lambda: mpfl.design(
        _crowded(scale), lambda x, _: (sum(x).mean() - 4) ** 2, np.array(0.05), (0, 0.5), runner=runner
    )


def _searching(folder, scale, runner):
    return partial(mpfl.equilibria, consumers(scale, "box"), starts=5, runner=runner)


def _comparing(folder, scale, runner):
    write_market(folder, scale, days=30)
    return lambda: list(mpfl.games.Scenarios(folder / "game.toml", {"elasticity": [0.2, 0.3, 0.4, 0.5]}).solve())


def _scenarios_command(folder, scale):
    write_market(folder, scale, days=30)
    return ["scenarios", str(folder / "game.toml"), "--json", "--vary=elasticity=0.2,0.3,0.4,0.5"]


WORKLOADS = {
    "method auto": Solve(),
    **{f"method {name}": _paper(name) for name in ("pearl-sgd", "pearl-svrg", "strategy-pearl-sgd")},
    "method pearl-prox": _paper("pearl-prox", proximal=1.0),
    **{f"method {name}": _paper(name, compressor="quantize:8") for name in ("c-pearl-sgd", "naive-pearl-sgd")},
    **{
        f"method c-pearl-svrg, {compressor}": _paper("c-pearl-svrg", compressor=compressor)
        for compressor in ("randk:20", "topk:20", "quantize:4", "natural")
    },
    "method accelerated": _from_python(mpfl.accelerated, replace(_paper("pearl-svrg"), budget={})),
    "downlink": _from_python(
        partial(replace, downlink=mpfl.Quantize(4)), _paper("c-pearl-svrg", compressor="quantize:4")
    ),
    **{f"set {name}": Solve({"constraint": name}) for name in SETS if name != "none"},
    **{f"shared {name}": Solve({"shared": name}) for name in SHARED if name != "none"},
    **{f"observe {name}": Solve({"observe": name}) for name in ("everything", "mean", "neighbors")},
    "contribution": Solve(game="owners"),
    "kinks": Solve({"kinks": True}),
    "masks": Solve(game="members", through=("grpc",)),
    "population": Solve(game="population", through=("python", "command", "ray")),
    "population, separable": Solve({"separable": True}, game="population", through=("python", "command", "ray")),
    "black box": Solve(game="black_boxes"),
    "black box with a gradient": Solve({"gradient": True}, game="black_boxes"),
    "learner in jax": _training(),
    "learner in torch": _training(framework="torch"),
    "learner in jax, private": _training(private=True),
    "learner in torch, private": _training(framework="torch", private=True),
    "game quadratic": Solve(game="quadratic"),
    "game spectrum": Solve(game="spectrum"),
    "game cournot": Solve(game=write_market),
    "game cournot, each day": Solve(game=lambda folder, scale: write_market(folder, 1, 7 * scale, "each-day")),
    "game cournot, network": Solve(game=lambda folder, scale: write_market(folder, scale, 1, buses=10 * scale)),
    "game personalized": Solve(game=write_sites),
    "game charging": Solve(game=lambda folder, scale: write_fleet(folder, 12 * scale)),
    "derivatives": Task(_differentiating, _sensitivity_command, INTERFACES),
    "design": Task(_designing, through=("python", "grpc", "ray")),
    "equilibria": Task(_searching, through=("python", "grpc", "ray")),
    "scenarios": Task(_comparing, _scenarios_command, ("python", "command")),
    "equilibrium check": Task(_checking),
    "sweep of 20 runs": Task(_sweeping, through=("python", "ray")),
    **{f"read {kind}": Task(partial(_reading, kind)) for kind in ("csv", "xlsx", "parquet")},
    "save with the report": Task(_reporting),
}
