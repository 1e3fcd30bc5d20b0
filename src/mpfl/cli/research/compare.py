"""`mpfl compare`."""

import inspect
import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mpfl.cli import options
from mpfl.cli.research import common
from mpfl.errors import InputError
from mpfl.text import printable
from mpfl.validation import MOST_RUNS

if TYPE_CHECKING:
    from mpfl.game.game import Game
    from mpfl.research.sweep import Sweep
    from mpfl.rounds.method import Method

_METHODS = ",".join(("auto", *common.PAPER_METHODS))
_STEP_SIZES = "1,1e-1,1e-2,1e-3,1e-4,1e-5"
_ROUNDS = 1000
_COMPRESSED = "c-", "naive-"
_FILES = ("runs.csv", "best.csv", "curves.csv", "comparison.png", "comparison.pdf", "step-sizes.png", "step-sizes.pdf")


def _several(name: str, metavar: str, help: str, default: object) -> Any:
    return typer.Option(name, metavar=f"{metavar},…", help=help, show_default=str(default), rich_help_panel="Method")


def compare(
    game: options.GameSpec,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", file_okay=False, help="Save tables, plots and finished runs here.")
    ] = None,
    as_json: options.AsJson = False,
    settings: options.Settings = None,
    seeds: Annotated[
        int, typer.Option(min=1, max=MOST_RUNS, metavar="N", help="Runs of each setting, with seeds from 0.")
    ] = 3,
    reference: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Measure errors from this result, saved by `solve --out`.")
    ] = None,
    bound: Annotated[bool, typer.Option("--bound", help="Draw Theorem 4.3's bound where it applies.")] = False,
    methods: Annotated[list[str] | None, _several("--method", "NAME", "The methods.", "auto and the paper's")] = None,
    step_sizes: Annotated[list[str] | None, _several("--step-size", "G", "Numbers, or `theory`.", _STEP_SIZES)] = None,
    local_steps: Annotated[list[str] | None, _several("--local-steps", "T", "Values of τ.", common.LOCAL_STEPS)] = None,
    compressors: Annotated[
        list[str] | None, _several("--compressor", "NAME", "For the compressed methods.", "randk with half")
    ] = None,
    batch_size: options.BatchSize = None,
    downlink: options.Downlink = None,
    proximal: options.Proximal = None,
    max_rounds: options.MaxRounds = None,
    max_bits: options.MaxBits = None,
    runner: common.Runner = common.Place.LOCAL,
    ray_address: common.RayAddress = None,
    workers: common.Workers = 1,
) -> None:
    """Run methods × step sizes × τ × seeds under one budget (1,000 rounds if none is given), and show the best."""
    budget = options.chosen_budget(None, max_rounds, max_bits) or {"max_rounds": _ROUNDS}
    replaced = options.chosen_settings(settings)
    grid: dict[str, Any] = {
        "step_sizes": [_number("--step-size", each, float) for each in _split(step_sizes or [_STEP_SIZES])],
        "local_steps": [
            _number("--local-steps", each, int) for each in _split(local_steps or [str(common.LOCAL_STEPS)])
        ],
    }
    if bound and not out:
        raise InputError("--bound needs --out, where the plots go.")
    names = list(dict.fromkeys(name.lower().replace("_", "-") for name in _split(methods or [_METHODS])))
    constant = {"batch_size": batch_size, "downlink": downlink, "proximal": proximal}
    given = {"step_size": step_sizes, "local_steps": local_steps} | constant
    _refuse_idle_options(names, [option for option, value in given.items() if value is not None], bool(compressors))

    from mpfl.cli import output
    from mpfl.games.catalog import load
    from mpfl.research.sweep import sweep
    from mpfl.research.sweep.outcome import OUTPUT
    from mpfl.storage.folder import Destination
    from mpfl.storage.results import load_result, to_json

    kept = out and out / "runs"
    with output.stdout_kept_clean(as_json), common.resumable(kept):
        loaded = load(game, **replaced)
        output.print_notes(loaded.notes)
        chosen = _methods(loaded.game, names, _split(compressors or []), constant)
        destination = out and Destination(out, OUTPUT, loaded.inputs)
        if destination:
            destination.prepare(_FILES)
        placement: dict[str, Any] = {"runner": runner.value, "ray_address": ray_address, "workers": workers}
        known = load_result(reference, like=loaded.game) if reference else None
        runs = sweep(loaded.game, chosen, seeds=seeds, reference=known, checkpoint=kept, **grid, **budget, **placement)
        notes = _notes(runs)
        if destination:
            with destination.saving() as draft:
                runs.write(draft)
            with destination.saving(same_run=True) as draft:
                notes += _draw(runs, draft, loaded.game if bound else None)

    if as_json:
        tables = {"best": runs.best, "runs": runs.table}
        rows = {name: each.astype(object).where(each.notna(), None).to_dict("records") for name, each in tables.items()}
        typer.echo(json.dumps(to_json(rows | {"resumed": runs.resumed, "notes": notes}), allow_nan=False))
        return
    typer.echo(printable(loaded.description))
    _print_best(runs)
    for note in [*notes, *([f"Saved in {out}."] if out else [])]:
        typer.echo(printable(note))


def _split(values: list[str]) -> list[str]:
    """An option may be repeated, or list its values with commas."""
    return list(dict.fromkeys(part.strip() for value in values for part in value.split(",") if part.strip()))


def _number(option: str, text: str, kind: type) -> Any:
    try:
        return text if (kind, text) == (float, "theory") else kind(text)
    except ValueError:
        wanted = "numbers or `theory`" if kind is float else "whole numbers"
        raise InputError(f"{option} takes {wanted}, not {text!r}.") from None


def _refuse_idle_options(names: list[str], given: list[str], compressors: bool) -> None:
    from mpfl.cli.names import METHODS

    if set(names) - set(METHODS):  # which is refused with the choices, when the method is made
        return
    if idle := [option for option in given if not any(option in _takes(name) for name in names)]:
        raise InputError(f"None of the methods takes --{idle[0].replace('_', '-')}.")
    if compressors and not any(name.startswith(_COMPRESSED) for name in names):
        raise InputError("None of the methods takes --compressor here, which is for those named c-… or naive-….")


def _takes(name: str) -> list[str]:
    from mpfl.cli.names import METHODS

    return list(inspect.signature(METHODS[name]).parameters) if name in METHODS else []


def _methods(game: "Game", names: list[str], compressors: list[str], settings: dict[str, Any]) -> list["Method"]:
    """Each method with those of the settings that it takes, and each compressed one with every compressor."""
    from mpfl.cli.names import parse_method

    given: dict[str, Any] = {"step_size": 1.0, "local_steps": 1, **settings}
    return [
        parse_method(name, compressor=compressor, **{key: given[key] for key in _takes(name) if key in given})
        for name in names
        for compressor in ((compressors or [common.half_rand_k(game)]) if name.startswith(_COMPRESSED) else [None])
    ]


def _notes(runs: "Sweep") -> list[str]:
    notes = [f"{runs.resumed:,} of {len(runs.table):,} runs were already finished."] if runs.resumed else []
    for (name, tau), table in runs.table.groupby(["method", "local_steps"], sort=False):
        best, steps = table[table["best"]], table["step_size"]
        chosen = best["step_size"].iloc[0]
        if (best["status"] == "diverged").any():
            notes.append(f"{name}, τ = {tau}: every step size diverged. Try smaller ones.")
        elif steps.nunique() > 1 and chosen in (steps.min(), steps.max()):
            end = "smallest" if chosen == steps.min() else "largest"
            notes.append(f"{name}, τ = {tau}: the best step size is the {end} one tried.")
    return notes


def _draw(runs: "Sweep", out: Path, bounded: "Game | None") -> list[str]:
    from mpfl.research import plots

    bounds = bounded and runs.guarantees(bounded)
    comparison, axes = plots.canvas(3, extra_width=1.8)
    plots.panels(runs, axes=axes, bounds=bounds, log_x=True)
    drawings = {"comparison": comparison}
    if any(curve.step_size for curve in runs.curves):
        drawings["step-sizes"], (ax,) = plots.canvas(extra_width=1.4)
        plots.step_sizes(runs, ax=ax)
    for name, figure in drawings.items():
        for suffix in ("png", "pdf"):
            plots.save(figure, out / f"{name}.{suffix}")
    return ["No bound is drawn: the theorem covers none of the best settings."] if bounded and not bounds else []


def _print_best(runs: "Sweep") -> None:
    from mpfl.research.sweep.trial import FLOOR

    formats = {
        "method": ("Method", ""),
        "local_steps": ("τ", "d"),
        "step_size": ("Best γ", ".3g"),
        "error": ("Error", ".1e"),
        "error_std": ("±", ".0e"),
        "rounds": ("Rounds", ",.0f"),
        "bits": ("Bits", ".2e"),
        "oracle_calls": ("Gradients", ".2e"),
    }
    best = runs.best
    best = best.assign(error_std=best["error_std"].where(best["seeds"] > 1))[list(formats)]
    headings, specs = zip(*formats.values(), strict=True)
    rows = [
        [format(value, spec) if known else "" for value, known, spec in zip(*row, specs, strict=True)]
        for row in zip(best.to_numpy(), best.notna().to_numpy(), strict=True)
    ]
    for row, error in zip(rows, best["error"], strict=True):
        if error <= FLOOR:
            row[3:5] = f"< {FLOOR:.0e}", ""
    common.print_table(headings, rows)
