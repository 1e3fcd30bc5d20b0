"""A method: local work, a compressor for its result, and what the server does with that."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import equinox as eqx
import numpy as np

from mpfl.arrays import Part
from mpfl.errors import InputError
from mpfl.game.observation import Sum
from mpfl.game.roster import Roster
from mpfl.messages.codec import channel_of
from mpfl.messages.compressors import Compressor, RandK, Uncompressed
from mpfl.messages.downlink import DownlinkCodec
from mpfl.messages.message import Summed
from mpfl.messages.transform import Transform
from mpfl.server.relay import Relay
from mpfl.server.strategy import ServerStrategy
from mpfl.server.summed_relay import SummedRelay

Compressors = Compressor | Sequence[Compressor] | Mapping[str, Compressor]
"""One compressor for all, one per player in player order, or one per player by name."""


class Method(Part):
    """The recipe for a round. The named methods, such as `pearl_svrg` and `auto`, each return one.

    Attributes:
        local: What each player does between messages.
        compressor: How it encodes the result.
        server: A `ServerStrategy` such as `Anderson()`, or `None` to relay the messages as the paper does.
        shares_strategy: Send the new strategy itself, and not the increment.
        name: What results and plots call it.
        transforms: What happens, in this order, to every value before it leaves its player.
        downlink: How a server that only relays encodes the change in an aggregate. By default it is float32.
    """

    local: Any
    compressor: Compressors = dataclasses.field(default_factory=Uncompressed)
    server: ServerStrategy | None = None
    shares_strategy: bool = False
    name: str = eqx.field(default="custom", static=True)
    transforms: Sequence[Transform] = ()
    downlink: Compressor | None = None

    def __check_init__(self) -> None:
        for compressor in self._compressors():
            if not isinstance(compressor, Compressor):
                raise InputError(f"a compressor must be a Compressor such as RandK(k), not {compressor!r}")
        if not isinstance(self.server, ServerStrategy | None):
            raise InputError(f"the server must be None or a ServerStrategy such as Anderson(), not {self.server!r}")
        if not isinstance(self.transforms, Sequence) or not all(isinstance(t, Transform) for t in self.transforms):
            raise InputError(f"transforms must be a list of Transforms, not {self.transforms!r}")
        if self.downlink is not None and not (isinstance(self.downlink, Compressor) and self.server is None):
            raise InputError("downlink takes a Compressor such as Quantize(4), and is for the paper's methods alone")
        if self.server is not None and self.shares_strategy:
            raise InputError("a method that sends strategies, and not increments, cannot be accelerated")

    @property
    def traceable(self) -> bool:
        """Whether whole rounds can run inside a compiled loop."""
        parts = self.local, *self._compressors(), self.downlink or Uncompressed()
        return self.server is None and not self.transforms and all(each.traceable for each in parts)

    @property
    def wants_theory_step(self) -> bool:
        """Whether the step size is still to be worked out from the game."""
        return isinstance(getattr(self.local, "step_size", None), str)

    def strategy(self, roster: Roster, stage: Sequence[str] = (), masked: bool = False) -> ServerStrategy:
        """The server strategy, or the one that these successors lead to. Under masks it must do with sums."""
        strategy = self.server
        if strategy is None:
            channel = channel_of(roster, self.compressors_for(roster), np.arange(len(roster)))
            DownlinkCodec.of(roster, channel.players, self.downlink)  # refuses one that does not fit
            strategy = (SummedRelay if masked else Relay)(channel, self.shares_strategy, self.downlink)
        else:
            strategy = self._fitted(strategy, roster)
        for name in stage:
            if name not in strategy.successors():
                raise InputError(f"{type(strategy).__name__} has no successor {name!r}")
            strategy = strategy.successors()[name]
        return strategy

    def is_maskable(self, roster: Roster) -> bool:
        """Whether it can run on this game with sums alone. A strategy is judged by its opening."""
        if not isinstance(roster.observe, Sum):
            return False
        if self.server is not None:
            return _opens_with_sums(self.strategy(roster), roster)
        first, *_ = compressors = self._compressors()
        return all(each.dense for each in compressors) or (
            type(first) is RandK and all(eqx.tree_equal(each, first) for each in compressors)
        )

    def compressors_for(self, roster: Roster) -> Compressor | list[Compressor]:
        """The one compressor of all players, or each one's in player order."""
        if isinstance(self.compressor, Compressor):
            return self.compressor
        if isinstance(self.compressor, Mapping):
            if odd := set(roster.names).symmetric_difference(self.compressor):
                raise InputError(f"the compressors and the players differ in the name {min(odd)!r}")
            return [self.compressor[name] for name in roster.names]
        if len(self.compressor) != len(roster):
            raise InputError(f"there are {len(self.compressor)} compressors for {len(roster)} players")
        return list(self.compressor)

    def describe(self) -> dict[str, Any]:
        """The name and every setting, as JSON values."""
        unsaid = ["kind", *(name for name in ("transforms", "downlink") if not getattr(self, name))]
        return {key: value for key, value in _describe(self).items() if key not in unsaid}

    def _fitted(self, strategy: ServerStrategy, roster: Roster) -> ServerStrategy:
        from mpfl.server.first_order.anderson import Anderson  # these import SciPy, which a relay can do without
        from mpfl.server.newton.strategy import Newton
        from mpfl.server.separable import Separable

        if isinstance(strategy, Anderson) and any(each != Uncompressed() for each in self._compressors()):
            return strategy.with_compression()
        if not isinstance(strategy, Newton):
            return strategy
        if roster.closed_form is not None and not self.transforms:
            return roster.closed_form(strategy)
        return Separable(strategy) if Separable.suits(roster) else strategy

    def _compressors(self) -> list[Any]:
        if isinstance(self.compressor, Mapping):
            return list(self.compressor.values())
        return list(self.compressor) if isinstance(self.compressor, list | tuple) else [self.compressor]


def _opens_with_sums(strategy: ServerStrategy, roster: Roster) -> bool:
    summed = all(isinstance(message, Summed) for message in strategy.opening(roster).values())
    return summed and all(_opens_with_sums(each, roster) for each in strategy.successors().values())


def _describe(part: Any) -> Any:
    if dataclasses.is_dataclass(part) or isinstance(part, ServerStrategy | Transform):
        names = [field.name for field in dataclasses.fields(part)] if dataclasses.is_dataclass(part) else vars(part)
        return {"kind": type(part).__name__} | {name: _describe(getattr(part, name)) for name in names}
    if isinstance(part, Mapping):
        return {name: _describe(value) for name, value in part.items()}
    if isinstance(part, list | tuple):
        return list(map(_describe, part))
    if eqx.is_array(part):
        return np.asarray(part).tolist()
    return part if isinstance(part, str | int | float | None) else getattr(part, "__qualname__", type(part).__name__)
