"""`mpfl solve`."""

import os
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mpfl.cli import options
from mpfl.cli.sensitivity import Derivatives
from mpfl.errors import InputError

if TYPE_CHECKING:
    from mpfl.rounds.result import Result
    from mpfl.summary import Summary


class Runner(StrEnum):
    """Where the players run."""

    LOCAL = "local"
    GRPC = "grpc"
    RAY = "ray"


@options.solving
def solve(
    run: options.Solving,
    game: options.GameSpec,
    settings: options.Settings = None,
    runner: Annotated[
        Runner, typer.Option(case_sensitive=False, help="One process, a process for each player, or a Ray cluster.")
    ] = Runner.LOCAL,
    ray_address: Annotated[str | None, typer.Option(metavar="ADDRESS", help="The cluster for --runner ray.")] = None,
    checkpoint: Annotated[
        Path | None, typer.Option(metavar="DIR", file_okay=False, help="Keep checkpoints here, and resume from them.")
    ] = None,
    sensitivity: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY", help="Report how the summary moves with this number of the game. May be repeated."),
    ] = None,
) -> None:
    """Find a game's equilibrium. Exits with 0 when solved, 1 when not converged and 2 on bad input."""
    budget, replaced = run.budget(), options.chosen_settings(settings)
    if ray_address is not None:
        if runner is not Runner.RAY:
            raise InputError("--ray-address needs --runner ray.")
        os.environ["RAY_ADDRESS"] = ray_address

    from mpfl.cli import output
    from mpfl.games.catalog import load
    from mpfl.storage.results import load_result, result_destination

    with output.stdout_kept_clean(run.as_json):
        recipe = run.recipe()
        loaded = load(game, **replaced)
        output.print_notes(loaded.notes)
        derivatives = Derivatives(game, sensitivity or [], replaced)
        if run.out:
            result_destination(run.out, loaded.inputs).prepare(["result.npz"])  # the rest can be written from it
        result = loaded.solve(
            recipe,
            seed=run.seed,
            throw=False,
            runner=runner.value,
            start=load_result(run.start, like=loaded.game) if run.start else None,
            checkpoint=checkpoint,
            **budget,
        )
        out = run.destination(result, checkpoint)

        def summarize(result: "Result") -> "Summary":
            return derivatives.added(loaded.summarize(result), result, lambda each: each.of_game(loaded, result))

        summary = output.summarize_and_save(replace(loaded, summarize=summarize), result, out)

    if run.as_json:
        output.print_json(result, summary, loaded.notes, **derivatives.as_json())
    else:
        output.print_result(result, summary, loaded.description, out)
    raise typer.Exit(0 if result.status.is_success and derivatives.complete else 1)
