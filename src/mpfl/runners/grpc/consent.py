"""What a federation shows of each player. Every party works it out from the terms that it holds itself."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mpfl.errors import InputError
from mpfl.game.observation import Sum
from mpfl.game.roster import Roster
from mpfl.rounds.method import Method
from mpfl.storage.description import describe_game, difference, named

_OWN_TERMS = "reveal", "keys", "rehearsal"
_WITHHELD = frozenset({"model", "privacy"})
"""A learner's whole model, and its count of samples."""
_EXPOSURES = {
    0: "a sum is its own value",
    1: "the other player can subtract itself from each sum",
    2: "the other two can together subtract themselves from each sum",
}
"""By the number of other players in a sum."""


@dataclass(frozen=True)
class Consent:
    """Build it with `of`."""

    roster: Roster
    method: Method
    terms: dict[str, Any]
    """The game's own, without those below."""
    reveal: bool
    """Whether the coordinator is to have the strategies."""
    keys: dict[str, str]
    """The fingerprints of players' keys that this party has pinned."""
    rehearsal: bool
    """Whether one party holds all the data, and so gets everything back."""

    @staticmethod
    def of(roster: Roster, method: Method, terms: Mapping[str, Any] | None, reveal: bool = False) -> "Consent":
        given = describe_game(roster, terms)["terms"]
        wanted, keys = given.get("reveal", False), given.get("keys", {})
        if not (isinstance(wanted, bool) and isinstance(reveal, bool)):
            raise InputError("reveal must be true or false")
        if not isinstance(keys, dict):
            raise InputError("keys must give a fingerprint for each player's name")
        if strangers := [name for name in keys if name not in set(roster.names)]:
            raise InputError(f"keys names {named(strangers)}, whom the game does not have")
        rest = {name: value for name, value in given.items() if name not in _OWN_TERMS}
        pinned = {name: _fingerprint(name, key) for name, key in keys.items()}
        return Consent(roster, method, rest, reveal or wanted, pinned, given.get("rehearsal") is True)

    @property
    def masked(self) -> bool:
        """Whether the rounds' messages are. With `reveal`, the paper's methods run as in the paper."""
        return self.method.is_maskable(self.roster) and not (self.reveal and self.method.server is None)

    @property
    def fewest(self) -> int | None:
        """The fewest players in a masked sum, if that can be fewer than all."""
        return self.method.server.fewest(self.roster) if self.masked and self.method.server else None

    @property
    def reports(self) -> bool:
        """Whether the coordinator gets each player's part of the result."""
        return self.reveal or not self.masked

    @property
    def withheld(self) -> frozenset[str]:
        """The entries of a report that are never sent."""
        return frozenset() if self.rehearsal else _WITHHELD

    def description(self) -> dict[str, Any]:
        """All on which the parties must agree, as JSON values."""
        own = {"reveal": self.reveal} | ({"rehearsal": True} if self.rehearsal else {})
        method = json.loads(json.dumps(self.method.describe()))
        return describe_game(self.roster, self.terms) | own | {"method": method}

    def statement(self) -> list[str]:
        """What will leave a player's machine, in plain words."""
        roster, others = self.roster, (self.fewest or len(self.roster)) - 1
        if not self.masked:
            return [
                f"NOT MASKED, since {self._why_unmasked()}. The coordinator will see this player's own messages in "
                "every round, its start, its final strategy and its answer to the equilibrium check. Its gradients, "
                "and perhaps single rows of its data, can be worked out from those"
            ]
        summed = f"at least {self.fewest:,}" if self.fewest else f"all {len(roster):,}"
        said = [f"every message is masked: the coordinator learns only sums over {summed} players"]
        if self.reveal:
            said.append(
                "reveal is on: at the end the coordinator also gets this player's own strategy, multipliers and answer "
                "to the equilibrium check, from which its costs or rows of its data may be worked out"
            )
        if setting := getattr(self.method.server, "sensitivity", None):
            said.append(
                f"sensitivity is on: in two more rounds the coordinator learns how the total and the prices move with "
                f"{setting}, and how the players together respond to each"
            )
        if others in _EXPOSURES:
            said.append(f"with so few players that hides little: {_EXPOSURES[others]}")
        if roster.shared is not None and roster.shared.shows_strategies:
            said.append("a nonlinear shared constraint on the joint strategy shows the coordinator every strategy")
        if others and not (self.keys or self.rehearsal):
            said.append("no keys are pinned, so a coordinator that poses as the other players could remove the masks")
        return said

    def _why_unmasked(self) -> str:
        if not isinstance(self.roster.observe, Sum):
            return "in this game players observe one another singly, and not through Sum or Mean"
        if self.method.is_maskable(self.roster):
            return f"reveal is on, with the method {self.method.name}"
        return f"the messages of this method, {self.method.name}, do not add up"


def disagreement(coordinator: dict[str, Any], player: Any) -> str | None:
    """The first difference between two parties' descriptions, with what to do about it."""
    places = "at the coordinator", "at the player"
    if not isinstance(player, dict):
        return "its greeting is malformed"
    games = ({name: each[name] for name in each if name not in ("method", "reveal")} for each in (coordinator, player))
    if differs := difference(next(games), next(games), places):
        return f"its game differs: {differs}"
    if differs := difference(coordinator["reveal"], player.get("reveal"), places, ".reveal"):
        return f"{differs}. The coordinator gets the strategies only if every party sets it"
    if differs := difference(_sensitivity(coordinator), _sensitivity(player), places, ".sensitivity"):
        return f"{differs}. The coordinator gets a derivative only if every party names it, with --sensitivity"
    if differs := difference(coordinator["method"], player.get("method"), places, ".method"):
        return (
            f"it has not agreed to the method {json.dumps(coordinator['method'])[:600]}: {differs}. A player accepts "
            "only the method that it names itself, with the options of `join` or with `method=`"
        )
    return None


def _sensitivity(description: dict[str, Any]) -> Any:
    match description:
        case {"method": {"server": {"sensitivity": setting}}}:
            return setting
    return None


def _fingerprint(name: str, given: Any) -> str:
    digits = re.sub(r"[\s:-]", "", str(given)).lower()
    if not re.fullmatch(r"[0-9a-f]{32}", digits):
        raise InputError(
            f"the key of {name!r} must be a fingerprint as `mpfl credentials request` prints it: {given!r}"
        )
    return bytes.fromhex(digits).hex("-", 2)
