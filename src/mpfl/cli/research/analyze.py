"""`mpfl analyze`."""

import json
import math
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mpfl.cli import options
from mpfl.cli.research import common
from mpfl.errors import InputError
from mpfl.text import printable

if TYPE_CHECKING:
    from mpfl.research.theory import Constants, Guarantee

_CONSTANTS = {
    "mu": "μ, strong monotonicity",
    "ell": "ℓ, star-cocoercivity",
    "kappa": "κ = ℓ/μ",
    "smoothness": "L of a player's loss",
    "sample_smoothness": "L of one sample's loss",
    "distance": "‖x₀ − x*‖",
    "variance": "σ² of one sample, within ‖x₀ − x*‖ of x*",
}
_GUARANTEES = {
    "omega": "ω",
    "A": "A",
    "step_limit": "Step-size limit",
    "step_size": "Step size γ",
    "B": "B",
    "rate": "Rate per round",
    "neighbourhood": "Neighbourhood",
    "target_step_size": "γ for the target",
    "target_rounds": "Rounds to the target",
    "target_bits": "Bits to the target",
}


def analyze(
    game: options.GameSpec,
    as_json: options.AsJson = False,
    settings: options.Settings = None,
    target: Annotated[
        float,
        typer.Option(min=0, max=1, metavar="ERROR", help="The ‖x − x*‖²/‖x₀ − x*‖² to predict rounds and bits for."),
    ] = 1e-6,
    step_size: options.StepSize = "theory",
    local_steps: options.LocalSteps = common.LOCAL_STEPS,
    batch_size: options.BatchSize = None,
    compressor: options.CompressorName = None,
) -> None:
    """Print a game's constants, and what the paper guarantees for each of its four methods."""
    replaced = options.chosen_settings(settings)
    if not 0 < target < 1:
        raise InputError(f"--target takes an error between 0 and 1, not {target}.")

    from mpfl.cli import output
    from mpfl.games.catalog import load
    from mpfl.research import theory
    from mpfl.storage.results import to_json

    with output.stdout_kept_clean(as_json):
        loaded = load(game, **replaced)
        output.print_notes(loaded.notes)
        compressor = compressor or common.half_rand_k(loaded.game)
        methods = [
            options.chosen_method(
                name, step_size, local_steps, batch_size, compressor if name[:2] == "c-" else None, None
            )
            for name in common.PAPER_METHODS
        ]
        constants = theory.constants(loaded.game)
        covered = constants.strongly_monotone and loaded.game.shared is None
        sampled = any(callable(player.data) for player in loaded.game.players)
        guarantees = {
            method.name: _figures(theory.guarantee(loaded.game, method, constants), target, step_size == "theory")
            for method in methods
            if covered and not (sampled and (batch_size is None or method.name.endswith("svrg")))
        }
    notes = _notes(constants, guarantees, shared=loaded.game.shared is not None, sampled=sampled)

    if as_json:
        chosen = {"local_steps": local_steps, "batch_size": batch_size, "compressor": compressor, "target": target}
        known = asdict(constants) | {"kappa": constants.kappa, "estimated": sorted(constants.estimated)}
        content = {"strongly_monotone": constants.strongly_monotone, "constants": known, "settings": chosen}
        typer.echo(json.dumps(to_json(content | {"methods": guarantees, "notes": notes}), allow_nan=False))
        return
    typer.echo(printable(loaded.description))
    _print_constants(constants)
    if guarantees:
        batches = "full gradients" if batch_size is None else f"batches of {batch_size}"
        typer.echo(f"Theorem 4.3 with τ = {local_steps}, {batches} and {compressor}. The target error is {target:g}.")
        rows = [
            [label, *(_shown(key, each[key]) for each in guarantees.values())] for key, label in _GUARANTEES.items()
        ]
        common.print_table(["", *guarantees], rows)
    for note in notes:
        typer.echo(note)


def _figures(guarantee: "Guarantee", target: float, tune: bool) -> dict[str, Any]:
    aimed = guarantee.tuned(target) if tune else guarantee
    predicted = {
        "target_step_size": aimed.step_size,
        "target_rounds": aimed.rounds_to(target),
        "target_bits": aimed.bits_to(target),
    }
    stated = {key: getattr(guarantee, key) for key in ("applies", *_GUARANTEES) if key not in predicted}
    return stated | predicted


def _notes(constants: "Constants", guarantees: dict[str, dict[str, Any]], shared: bool, sampled: bool) -> list[str]:
    notes = {
        f"This game is not strongly monotone (μ = {constants.mu:.3g}), so there are no guarantees to show. "
        "`mpfl solve` may still find an equilibrium.": not constants.strongly_monotone,
        "The paper's methods cannot honour this game's shared constraints.": shared,
        "A player's data is a sampler, which has no full gradient. Only the SGD methods apply, with --batch-size.": (
            sampled
        ),
        "The theorem is for games without constraints. This one has some, so these figures are a guide, not a proof.": (
            constants.constrained and bool(guarantees)
        ),
        "Estimates err on the hopeful side, so figures that rest on them are a guide, not a proof.": (
            bool(constants.estimated) and constants.strongly_monotone
        ),
    }
    beyond = [name for name, figures in guarantees.items() if not figures["applies"]]
    notes[f"The step size is past the limit of {', '.join(beyond)}, where nothing is guaranteed."] = bool(beyond)
    return [note for note, holds in notes.items() if holds]


def _print_constants(constants: "Constants") -> None:
    estimated = constants.estimated | ({"kappa"} if "mu" in constants.estimated else set())
    rows = [
        [label, f"{value:.4g}", "estimate" if key in estimated else "exact"]
        for key, label in _CONSTANTS.items()
        if math.isfinite(value := getattr(constants, key))
    ]
    common.print_table(["Constant", "Value", ""], rows, words=(0, 2))


def _shown(key: str, value: float) -> str:
    if math.isinf(value):
        return "never" if key.startswith("target") else "none"
    if key == "rate":
        return f"1 − {1 - value:.2e}"
    return f"{value:,.0f}" if key == "target_rounds" and value < 1e9 else f"{value:.4g}"
