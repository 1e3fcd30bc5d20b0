"""A method: local work, a compressor for its result, and what the server does with that."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import equinox as eqx
import numpy as np

from mpfl.arrays import Part
from mpfl.errors import InputError
from mpfl.game.roster import Roster
from mpfl.local.work import LocalWork
from mpfl.messages.compressors import Compressor, Uncompressed
from mpfl.server.anderson import Anderson

Compressors = Compressor | Sequence[Compressor] | Mapping[str, Compressor]
"""One compressor for all, one per player in player order, or one per player by name."""


class Method(Part):
    """The recipe for a round. The named methods, such as `pearl_svrg` and `auto`, each return one.

    Attributes:
        local: What each player does between messages.
        compressor: How it encodes the result.
        server: `Anderson()` to accelerate, or `None` to relay the messages as the paper does.
        shares_strategy: Send the new strategy itself, and not the increment.
        name: What results and plots call it.
    """

    local: LocalWork
    compressor: Compressors = dataclasses.field(default_factory=Uncompressed)
    server: Anderson | None = None
    shares_strategy: bool = False
    name: str = eqx.field(default="custom", static=True)

    def __check_init__(self) -> None:
        for compressor in self._compressors():
            if not isinstance(compressor, Compressor):
                raise InputError(f"a compressor must be a Compressor such as RandK(k), not {compressor!r}")
        if self.server is not None and self.shares_strategy:
            raise InputError("a method that sends strategies, and not increments, cannot be accelerated")

    @property
    def traceable(self) -> bool:
        """Whether whole rounds can run inside a compiled loop."""
        return self.server is None and self.local.traceable and all(each.traceable for each in self._compressors())

    @property
    def wants_theory_step(self) -> bool:
        """Whether the step size is still to be worked out from the game."""
        return isinstance(getattr(self.local, "step_size", None), str)

    def compressors_for(self, roster: Roster) -> list[Compressor]:
        """Each player's compressor, in player order."""
        if isinstance(self.compressor, Compressor):
            return [self.compressor] * len(roster)
        if isinstance(self.compressor, Mapping):
            if odd := set(roster.names).symmetric_difference(self.compressor):
                raise InputError(f"the compressors and the players differ in the name {min(odd)!r}")
            return [self.compressor[name] for name in roster.names]
        if len(self.compressor) != len(roster):
            raise InputError(f"there are {len(self.compressor)} compressors for {len(roster)} players")
        return list(self.compressor)

    def describe(self) -> dict[str, Any]:
        """The name and every setting, as JSON values."""
        return {key: value for key, value in _describe(self).items() if key != "kind"}

    def _compressors(self) -> list[Any]:
        if isinstance(self.compressor, Mapping):
            return list(self.compressor.values())
        return list(self.compressor) if isinstance(self.compressor, list | tuple) else [self.compressor]


def _describe(part: Any) -> Any:
    if isinstance(part, eqx.Module):
        settings = {field.name: _describe(getattr(part, field.name)) for field in dataclasses.fields(part)}
        return {"kind": type(part).__name__} | settings
    if isinstance(part, Mapping):
        return {name: _describe(value) for name, value in part.items()}
    if isinstance(part, list | tuple):
        return list(map(_describe, part))
    if eqx.is_array(part):
        return np.asarray(part).tolist()
    return part if isinstance(part, str | int | float | None) else getattr(part, "__qualname__", type(part).__name__)
