"""`mpfl scenarios`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from mpfl.cli import options
from mpfl.errors import InputError
from mpfl.text import counted, printable

_FILES = ("scenarios.csv", "scenarios.json", "report.html")


def scenarios(
    game: options.GameSpec,
    vary: Annotated[
        list[str],
        typer.Option(metavar="KEY=A,B,…", help="The values of a key. If repeated, every combination is solved."),
    ],
    settings: options.Settings = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", file_okay=False, help="Save one table and one report here.")
    ] = None,
    as_json: options.AsJson = False,
    seed: options.Seed = 0,
    tol: options.Tol = None,
    max_rounds: options.MaxRounds = None,
) -> None:
    """Solve a game for several values of its keys, and compare the outcomes. Exits with 1 unless all converge."""
    varied, replaced = _varied(vary), options.chosen_settings(settings)
    budget = options.chosen_budget(tol, max_rounds, None)

    from mpfl.cli import output
    from mpfl.games.scenarios import Scenarios, compared
    from mpfl.report.page import write_comparison
    from mpfl.storage.folder import Destination
    from mpfl.storage.results import to_json, write_json

    with output.stdout_kept_clean(as_json):
        study = Scenarios(game, varied, **replaced)
        output.print_notes(study.notes)
        destination = out and Destination(out, "scenarios", study.inputs)
        if destination:
            destination.prepare(_FILES)
        solved = []
        try:
            for scenario in study.solve(seed=seed, **budget):
                solved.append(scenario)
                progress = f"{len(solved)} of {len(study.cases)}, {scenario.name}: {scenario.status.replace('_', ' ')}"
                typer.echo(printable(progress), err=True)
        except KeyboardInterrupt:  # what is solved is kept
            if not solved:
                raise
        comparison, title = compared(solved), f"{study.description}, in {counted(len(solved), 'scenario')}"
        failures = [f"{each.name}: {each.message}" for each in solved if not each.converged]
        failures += [f"Interrupted after {len(solved)} of {len(study.cases)}."] * (len(solved) < len(study.cases))
        rows = [vars(each) | {"converged": each.converged, "summary": each.summary.values} for each in solved]
        content = {"version": 1, "converged": not failures, "scenarios": rows, "notes": study.notes}
        if destination:
            with destination.saving() as draft:
                comparison.sheets[-1].write(draft)
                write_json(draft / "scenarios.json", to_json(content))
            with destination.saving(same_run=True) as draft:
                write_comparison(draft / "report.html", comparison, title=title, failures=failures, notes=study.notes)

    if as_json:
        typer.echo(json.dumps(to_json(content), allow_nan=False))
    else:
        output.print_comparison(comparison, title, failures, out)
    raise typer.Exit(1 if failures else 0)


def _varied(assignments: list[str]) -> dict[str, list[Any]]:
    """Each value is read as for `--set`. One that has commas of its own, such as a list, needs all to be TOML."""
    varied: dict[str, list[Any]] = {}
    for assignment in assignments:
        key, _, listed = map(str.strip, assignment.partition("="))
        values = options.chosen_settings([f"value=[{listed}]"])["value"]
        if not isinstance(values, list):
            values = [options.chosen_settings([f"value={text}"])["value"] for text in listed.split(",") if text.strip()]
        if not (key and values):
            raise InputError(f"--vary takes KEY=A,B,…, not {assignment!r}.")
        for value in values:
            if value not in varied.setdefault(key, []):
                varied[key].append(value)
    return varied
