"""Arguments and options that several commands take. One that was not given is `None`, and the library decides."""

import functools
import inspect
import math
import tomllib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mpfl.errors import InputError
from mpfl.validation import MOST_BATCH, MOST_BUDGET, MOST_LOCAL_STEPS

if TYPE_CHECKING:
    from mpfl.rounds.method import Method
    from mpfl.rounds.result import Result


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
    Path | None,
    typer.Option(metavar="DIR", file_okay=False, help="Save the result here, as tables. `solve` adds a report."),
]

MethodName = Annotated[
    str,
    _method("--method", metavar="NAME", help="auto needs no tuning. The paper's: pearl-sgd, c-pearl-svrg, and so on."),
]
StepSize = Annotated[str | None, _method(metavar="G", help="A number, or `theory` for the guaranteed one.")]
LocalSteps = Annotated[
    int | None, _method(min=1, max=MOST_LOCAL_STEPS, metavar="T", help="Gradient steps of each player in a round.")
]
BatchSize = Annotated[
    int | None, _method(min=1, max=MOST_BATCH, metavar="B", help="Samples in a step. All of them if not given.")
]
CompressorName = Annotated[
    str | None, _method("--compressor", metavar="NAME", help="How increments are compressed, such as randk:200.")
]
Downlink = Annotated[
    str | None, _method(metavar="NAME", help="How the aggregate is compressed on its way down, such as quantize:4.")
]
Proximal = Annotated[
    float | None, _method(min=0, max=1e300, metavar="L", help="The weight of a proximal term against drift.")
]

Tol = Annotated[str | None, _budget(metavar="EPS", help="The tolerance, or `none` to run the whole budget.")]
MaxRounds = Annotated[int | None, _budget(min=0, max=MOST_BUDGET, metavar="N", help="Stop after this many rounds.")]
MaxBits = Annotated[
    float | None,
    _budget(min=0, max=MOST_BUDGET, metavar="N", help="Stop after this many bits, both ways, such as 1e8."),
]


@dataclass(frozen=True)
class Solving:
    """The options that `solve` and `serve` have in common."""

    out: Out = None
    as_json: AsJson = False
    start: Annotated[Path | None, typer.Option(metavar="DIR", help="Start from a result saved with --out.")] = None
    seed: Seed = 0
    method: MethodName = "auto"
    step_size: StepSize = None
    local_steps: LocalSteps = None
    batch_size: BatchSize = None
    compressor: CompressorName = None
    downlink: Downlink = None
    proximal: Proximal = None
    tol: Tol = None
    max_rounds: MaxRounds = None
    max_bits: MaxBits = None

    def recipe(self) -> "Method":
        return chosen_method(
            self.method,
            self.step_size,
            self.local_steps,
            self.batch_size,
            self.compressor,
            self.proximal,
            self.downlink,
        )

    def budget(self) -> dict[str, Any]:
        return chosen_budget(self.tol, self.max_rounds, self.max_bits)

    def destination(self, result: "Result", checkpoint: Path | None) -> Path | None:
        """Where to save. A paused run does not replace its own start, without which it could not be resumed."""
        from mpfl.rounds.result import Status

        paused = checkpoint is not None and result.status in (Status.INTERRUPTED, Status.BUDGET_SPENT)
        start = self.start.parent if self.start and self.start.is_file() else self.start
        if paused and self.out and start and self.out.resolve() == start.resolve():
            typer.echo("Note: --out is left as it was, since resuming this run needs it as --start.", err=True)
            return None
        return self.out


def solving(command: Callable[..., None]) -> Callable[..., None]:
    """Typer has no groups of options, so show it the fields of `Solving` in place of the command's first parameter."""
    _, *own = inspect.signature(command).parameters.values()
    common = inspect.signature(Solving).parameters
    parameters = [each.replace(kind=each.KEYWORD_ONLY) for each in (*own, *common.values())]

    @functools.wraps(command)
    def spread(**given: Any) -> None:
        command(Solving(**{name: given.pop(name) for name in common}), **given)

    spread.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    spread.__annotations__ = {each.name: each.annotation for each in parameters}
    return spread


def chosen_method(
    name: str,
    step_size: str | None,
    local_steps: int | None,
    batch_size: int | None,
    compressor: str | None,
    proximal: float | None,
    downlink: str | None = None,
) -> "Method":
    """The method that the options describe."""
    from mpfl.cli.names import parse_method

    step: Any = step_size if step_size in (None, "theory") else _positive("--step-size", step_size, "theory")
    steps = {"step_size": step, "local_steps": local_steps, "batch_size": batch_size, "proximal": proximal}
    return parse_method(name, compressor=compressor, downlink=downlink, **steps)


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
        except (ValueError, RecursionError):
            settings[key] = value
    return settings


def _positive(option: str, given: Any, word: str | None = None) -> float:
    try:
        if 0 < (number := float(given)) < math.inf:
            return number
    except ValueError:
        pass
    raise InputError(f"{option} takes a positive number{f' or {word!r}' if word else ''}, not {given!r}.")
