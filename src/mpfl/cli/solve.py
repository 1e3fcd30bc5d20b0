"""`mpfl solve`."""

import os
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from mpfl.cli import options
from mpfl.errors import InputError


class Runner(StrEnum):
    """Where the players run."""

    LOCAL = "local"
    GRPC = "grpc"
    RAY = "ray"


def solve(
    game: options.GameSpec,
    out: options.Out = None,
    as_json: options.AsJson = False,
    settings: options.Settings = None,
    start: Annotated[Path | None, typer.Option(metavar="DIR", help="Start from a result saved with --out.")] = None,
    seed: options.Seed = 0,
    runner: Annotated[
        Runner, typer.Option(case_sensitive=False, help="One process, a process for each player, or a Ray cluster.")
    ] = Runner.LOCAL,
    ray_address: Annotated[str | None, typer.Option(metavar="ADDRESS", help="The cluster for --runner ray.")] = None,
    checkpoint: Annotated[
        Path | None, typer.Option(metavar="DIR", file_okay=False, help="Keep checkpoints here, and resume from them.")
    ] = None,
    method: options.MethodName = "auto",
    step_size: options.StepSize = None,
    local_steps: options.LocalSteps = None,
    batch_size: options.BatchSize = None,
    compressor: options.CompressorName = None,
    proximal: options.Proximal = None,
    tol: options.Tol = None,
    max_rounds: options.MaxRounds = None,
    max_bits: options.MaxBits = None,
) -> None:
    """Find a game's equilibrium. Exits with 0 when solved, 1 when not converged and 2 on bad input."""
    budget, replaced = options.chosen_budget(tol, max_rounds, max_bits), options.chosen_settings(settings)
    if ray_address is not None:
        if runner is not Runner.RAY:
            raise InputError("--ray-address needs --runner ray.")
        os.environ["RAY_ADDRESS"] = ray_address

    from mpfl.analysis.report.wording import succeeded
    from mpfl.analysis.results import load_result
    from mpfl.cli import output
    from mpfl.games.catalog import load
    from mpfl.runners.solve import solve as solve_game

    with output.stdout_kept_clean(as_json):
        recipe = options.chosen_method(method, step_size, local_steps, batch_size, compressor, proximal)
        loaded = load(game, **replaced)
        output.print_notes(loaded.notes)
        if out:
            output.prepare_folder(out)
        result = solve_game(
            loaded.game,
            recipe,
            seed=seed,
            throw=False,
            runner=runner.value,
            start=load_result(start, like=loaded.game) if start else None,
            checkpoint=checkpoint,
            **budget,
        )
        summary = output.summarize_and_save(loaded, result, out)

    if as_json:
        output.print_json(result, summary, loaded.notes)
    else:
        output.print_result(result, summary, loaded.description, out)
    raise typer.Exit(0 if succeeded(result) else 1)
