"""Every number that a user gives has a limit, and a value beyond it is refused by name."""

import inspect
import math
from typing import get_args

import numpy as np
import pytest
from typer.testing import CliRunner

import mpfl
from mpfl.cli.app import app

HUGE = 10**400
NUMERIC = int, float, int | None, float | None
GAME = mpfl.games.quadratic(players=2, dimension=2, samples=3)
METHOD = mpfl.pearl_sgd(0.1, 1)


def solving(**settings):
    return mpfl.solve(GAME, METHOD, **{"max_rounds": 1, "throw": False} | settings)


def sweeping(**settings):
    return mpfl.sweep(GAME, METHOD, **{"max_rounds": 1, "seeds": 1, "reference": [np.zeros(2)] * 2} | settings)


def stepping(**settings):
    return mpfl.pearl_prox(**{"step_size": 0.1, "local_steps": 1, "proximal": 1.0} | settings)


def private(**settings):
    return mpfl.Privacy(**{"epsilon": 1, "delta": 1e-5} | settings)


def checking(**settings):
    return mpfl.check_equilibrium(GAME, [np.zeros(2)] * 2, **settings)


def searching(**settings):
    return mpfl.equilibria(GAME, **settings)


def designing(**settings):
    return mpfl.design(lambda _: GAME, lambda x, theta: theta**2, 1.0, **settings)


NUMBERS = {
    searching: ["starts", "seed"],
    designing: ["max_solves"],
    solving: ["tol", "max_rounds", "max_bits", "seed"],
    sweeping: ["max_rounds", "max_bits", "seeds", "workers", "step_sizes", "local_steps"],
    stepping: ["step_size", "local_steps", "batch_size", "proximal"],
    checking: ["tol", "seed"],
    mpfl.train: [
        "learning_rate",
        "local_steps",
        "batch_size",
        "compression",
        "participation",
        "patience",
        "quorum",
        "grace",
    ],
    private: ["epsilon", "delta", "clip", "rounds", "secret"],
    mpfl.RandK: ["k"],
    mpfl.TopK: ["k"],
    mpfl.Quantize: ["bits"],
    mpfl.Minifloat: ["bits"],
    mpfl.Anderson: ["memory"],
    mpfl.GrpcRunner: ["timeout"],
    mpfl.RayRunner: ["workers", "num_cpus", "num_gpus", "timeout"],
    mpfl.games.quadratic: ["seed", "players", "dimension", "samples", "coupling"],
    mpfl.games.spectrum: ["seed", "sensors", "antennas", "samples", "eta"],
}


@pytest.mark.parametrize(("function", "name"), [(each, name) for each, names in NUMBERS.items() for name in names])
def test_a_number_beyond_its_limits_is_refused(function, name):
    for value in (HUGE, -1, math.inf, math.nan, "1"):
        with pytest.raises(mpfl.InputError, match=name.removesuffix("s")):
            function(**{name: value})


@pytest.mark.parametrize(("local_steps", "batch_size"), [(10**7, 100), (1, 10**7)])
def test_batches_that_cannot_fit_in_memory_are_refused(local_steps, batch_size):
    with pytest.raises(mpfl.InputError, match="in memory"):
        mpfl.solve(mpfl.games.quadratic(), mpfl.pearl_sgd(0.1, local_steps, batch_size))


def callbacks(typer):
    yield from (command.callback for command in typer.registered_commands)
    for group in typer.registered_groups:
        yield from callbacks(group.typer_instance)


def test_every_numeric_option_states_its_range():
    options = {
        f"{command.__name__} {name}": get_args(parameter.annotation)
        for command in callbacks(app)
        for name, parameter in inspect.signature(command).parameters.items()
    }
    numeric = {name: each[1] for name, each in options.items() if each and each[0] in NUMERIC}
    assert "solve batch_size" in numeric
    assert [name for name, option in numeric.items() if None in (option.min, option.max)] == []


@pytest.mark.parametrize(
    "arguments",
    [
        "solve quadratic --method pearl-sgd --step-size 1 --local-steps 100000000000000000000",
        "solve quadratic --method pearl-sgd --step-size 1 --local-steps 1 --batch-size 10000000000",
        "solve quadratic --method pearl-prox --step-size 1 --local-steps 1 --proximal nan",
        "solve quadratic --method c-pearl-sgd --step-size 1 --local-steps 1 --compressor randk:" + "9" * 5000,
        "solve quadratic --max-bits nan",
        "solve quadratic --set samples=10000000000",
        "solve quadratic --set seed=" + "9" * 5000,
        "compare quadratic --local-steps 100000000000000000000",
        "compare quadratic --step-size inf",
        "analyze quadratic --target nan",
    ],
    ids=lambda arguments: arguments[:90],
)
def test_a_command_refuses_it_without_a_traceback(arguments):
    assert CliRunner().invoke(app, arguments.split()).exit_code == 2
