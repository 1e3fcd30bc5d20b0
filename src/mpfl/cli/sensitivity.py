"""`--sensitivity`, which `solve`, `serve` and `join` take."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import typer

from mpfl.errors import NotDifferentiable
from mpfl.text import printable

if TYPE_CHECKING:
    from mpfl.games.sensitivity import Sensitivity, Setting
    from mpfl.rounds.result import Result
    from mpfl.summary import Summary


class Derivatives:
    """The derivatives that a command was asked for. Making it refuses a key that is not a number of the game."""

    def __init__(self, spec: str, keys: Sequence[str], replaced: dict[str, Any] | None = None) -> None:
        self.settings: list[Setting] = []
        self._found: dict[str, Sensitivity | None] = dict.fromkeys(keys)
        if keys:
            from mpfl.games.sensitivity import Setting as Number

            self.settings = [Number(spec, key, replaced) for key in self._found]

    @property
    def complete(self) -> bool:
        return None not in self._found.values()

    def added(self, summary: "Summary", result: "Result", take: Callable[["Setting"], "Sensitivity"]) -> "Summary":
        """Take them, and add their table to the summary. One that does not exist is said on standard error."""
        if not (self.settings and result.converged):
            return summary
        from mpfl.games.sensitivity import sheet_of

        for setting in self.settings:
            try:
                self._found[setting.key] = take(setting)
            except NotDifferentiable as fault:
                typer.echo(printable(f"Error: in {setting.key}, {fault}."), err=True)
        return summary.joined([summary, sheet_of([each for each in self._found.values() if each])])

    def as_json(self) -> dict[str, Any]:
        found = {key: each and each.derivatives for key, each in self._found.items()}
        return {"sensitivity": found} if found else {}
