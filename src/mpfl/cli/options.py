"""Arguments and options that several commands take. One that was not given is `None`, and the library decides."""

import math
import tomllib
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mpfl.errors import InputError

if TYPE_CHECKING:
    from mpfl.methods.method import Method


def _method(*names: str, **settings: Any) -> Any:
    return typer.Option(*names, rich_help_panel="Method", **settings)


def _budget(*names: str, **settings: Any) -> Any:
    return typer.Option(*names, rich_help_panel="When to stop", **settings)


GameSpec = Annotated[
    str,
    typer.Argument(metavar="GAME", help="A .toml game file, file.py or file.py:NAME, `quadratic` or `spectrum`."),
]
Settings = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Replace a key of the game file for this run. May be repeated."),
]
Seed = Annotated[int, typer.Option(min=0, max=2**32 - 1, metavar="N", help="The seed of every random choice.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object, and nothing else, on standard output.")]
Out = Annotated[
    Path | None, typer.Option(metavar="DIR", file_okay=False, help="Save the result, its tables and a report here.")
]

MethodName = Annotated[
    str,
    _method("--method", metavar="NAME", help="auto needs no tuning. The paper's: pearl-sgd, c-pearl-svrg, and so on."),
]
StepSize = Annotated[str | None, _method(metavar="G", help="A number, or `theory` for the guaranteed one.")]
LocalSteps = Annotated[int | None, _method(min=1, metavar="T", help="Gradient steps of each player in a round.")]
BatchSize = Annotated[int | None, _method(min=1, metavar="B", help="Samples in a step. All of them if not given.")]
CompressorName = Annotated[
    str | None, _method("--compressor", metavar="NAME", help="How increments are compressed, such as randk:200.")
]
Proximal = Annotated[float | None, _method(metavar="L", help="The weight of a proximal term against drift.")]

Tol = Annotated[str | None, _budget(metavar="EPS", help="The tolerance, or `none` to run the whole budget.")]
MaxRounds = Annotated[int | None, _budget(min=0, metavar="N", help="Stop after this many rounds.")]
MaxBits = Annotated[
    float | None, _budget(min=0, metavar="N", help="Stop after this many bits, both ways, such as 1e8.")
]


def chosen_method(
    name: str,
    step_size: str | None,
    local_steps: int | None,
    batch_size: int | None,
    compressor: str | None,
    proximal: float | None,
) -> "Method":
    """The method that the options describe."""
    from mpfl.methods.names import parse_method

    step: Any = step_size if step_size in (None, "theory") else _positive("--step-size", step_size, "theory")
    return parse_method(
        name, step_size=step, local_steps=local_steps, batch_size=batch_size, compressor=compressor, proximal=proximal
    )


def chosen_budget(tol: str | None, max_rounds: int | None, max_bits: float | None) -> dict[str, Any]:
    """Keyword arguments for `solve`, with only those that were given."""
    budget: dict[str, Any] = {}
    if tol is not None:
        budget["tol"] = None if tol.lower() == "none" else _positive("--tol", tol, "none")
    if max_rounds is not None:
        budget["max_rounds"] = max_rounds
    if max_bits is not None:
        budget["max_bits"] = int(_positive("--max-bits", max_bits))
    return budget


def chosen_settings(assignments: list[str] | None) -> dict[str, Any]:
    """The values of `--set`. One that is not TOML is text, so a path needs no quotes."""
    settings = {}
    for assignment in assignments or []:
        key, equals, value = map(str.strip, assignment.partition("="))
        if not (key and equals):
            raise InputError(f"--set takes KEY=VALUE, not {assignment!r}.")
        try:
            settings[key] = tomllib.loads(f"value = {value}")["value"]
        except (tomllib.TOMLDecodeError, RecursionError):
            settings[key] = value
    return settings


def _positive(option: str, given: Any, word: str | None = None) -> float:
    try:
        if 0 < (number := float(given)) < math.inf:
            return number
    except ValueError:
        pass
    raise InputError(f"{option} takes a positive number{f' or {word!r}' if word else ''}, not {given!r}.")
