"""The server's half of a method: what it asks for, what it answers, and when it is done."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from mpfl.errors import InputError
from mpfl.game.roster import Roster
from mpfl.local.hosted import Hosted, Work
from mpfl.local.increments import Increments, point
from mpfl.messages.message import Announcement, Message, PerPlayer, Values
from mpfl.status import Status

State = Any
"""Arrays by name, or any object that `save` turns into those."""


@dataclass(frozen=True)
class Setting:
    """All that a server knows when a run begins."""

    roster: Roster
    tol: float | None
    seed: int
    started: bool
    """Whether the players begin from `start=`, and not from their `x0`."""
    opening: Values
    """The players' answers to the strategy's `opening`."""
    max_rounds: int = 0
    first_round: int = 0
    """The rounds of the runs that this one continues."""
    masked: bool = False
    """Whether only `Summed` messages can be sent."""


class ServerStrategy(ABC):
    """Subclass this, as a dataclass of its settings with `init`, `messages`, `step` and `terminate`, to add a server.

    A run works on a shallow copy, whose `setting` is set before `init`. All that changes from round to round belongs
    in the state, which is what a checkpoint holds. A resumed run calls `init` too, and then `restore`.
    """

    setting: Setting
    version: ClassVar[int] = 1
    """Of the saved state, the players' included. Raise it when that changes, and read older ones in `restore`."""
    honours_shared: ClassVar[bool] = False
    """Whether it prices shared constraints. If not, a game that has some is refused."""
    checks_itself: ClassVar[bool] = False
    """Whether it runs the equilibrium check in a round of its own. If not, the check follows its `CONVERGED`."""
    completes: ClassVar[bool] = False
    """Whether a spent budget is its ordinary end, whatever `tol` is."""
    grace: float = 30.0
    default_rounds: ClassVar[int] = 10_000

    @property
    def addresses_players(self) -> bool:
        """Whether it announces `Sliced` entries even under masks, where players otherwise refuse them."""
        return False

    @abstractmethod
    def init(self, setting: Setting) -> tuple[State, Announcement]:
        """The first state, and the first announcement, which is not counted and may be empty."""

    @abstractmethod
    def messages(self, state: State) -> Mapping[str, Message]:
        """What the players are to send in the next round."""

    @abstractmethod
    def step(self, state: State, received: Values) -> tuple[State, Announcement]:
        """Take in a round's messages and answer them. The players commit the answer even if the run then ends."""

    @abstractmethod
    def terminate(self, state: State) -> Status | None:
        """Why the run ends here, or `None` to go on. Budgets are not its concern."""

    def work(self, hosted: Hosted) -> Work:
        """The players' half. It is called at each site, where there is no `setting`.

        By default the players do the method's local work, offer its result as `increment`, and follow a `point`.
        """
        return Increments(hosted)

    def point(self, x: np.ndarray) -> Announcement:
        """The announcement that moves the players of the default `work` to the joint strategy `x`."""
        return point(self.setting.roster, x, self.setting.roster.view.table(x))

    def opening(self, roster: Roster) -> Mapping[str, Message]:
        """What the players send before `init`, which is not counted. By default their strategies, as `x`."""
        return {"x": PerPlayer(roster.sizes)}

    def participants(self, state: State) -> np.ndarray | None:
        """Whether each player takes part in the next round, if not all do. The rest add zeros, and are not charged."""
        return None

    def fewest(self, roster: Roster) -> int | None:
        """The fewest players that a masked round may be of, if not all. It must follow from the settings.

        A federation then asks only the `participants`, and `step` receives whom it has `heard`: perhaps nobody.
        """
        return None

    def needed(self, state: State) -> int:
        """How many of the next round's participants must answer. The rest are given `grace` seconds more."""
        return len(self.setting.roster)

    def readings(self, state: State) -> dict[str, float]:
        """This round's entries in the history, such as `residual`."""
        return {}

    def outcome(self, state: State) -> dict[str, Any]:
        """Further fields of the `Result`, such as `multipliers`."""
        return {}

    def explain(self, state: State, status: Status, report: Values) -> str | None:
        """The result's message, if the usual one for this status will not do. The players' report may be empty."""
        return None

    def most_bits_down(self, state: State) -> int:
        """A bound on the next announcement's bits over all players, for `max_bits`. With 0, the most so far."""
        return 0

    def closing(self, state: State) -> tuple[State, Announcement] | None:
        """The budget is spent. If this returns, rounds follow that are not counted, until `terminate` gives a status.

        They are for a last check, and no checkpoint holds them.
        """
        return None

    def successors(self) -> Mapping[str, "ServerStrategy"]:
        """The strategies that may take over, by name. They must follow from the settings, since players build them."""
        return {}

    def hand_over(self, state: State) -> str | None:
        """The successor that is to begin now, from the players' current strategies."""
        return None

    def strategies(self, state: State) -> np.ndarray | None:
        """The joint strategy, if the server holds it. That spares asking the players for norms."""
        return None

    def size(self, state: State) -> float | None:
        """The length that the check's distances are relative to. By default, that of the joint strategy."""
        return None

    def retry(self, state: State, distance: float) -> State | None:
        """The check failed, by this relative distance. Returns the state to go on from, or `None` to give up.

        The distance is zero if the players' `check` has only marked some as `in_doubt`.
        """
        return None

    def replica(self, state: State) -> Announcement:
        """What the players must hold bit for bit. A site whose `Work.replica` differs is made to commit it."""
        return {}

    def save(self, state: State) -> Values:
        """The state as arrays by name."""
        return dict(state)

    def restore(self, saved: Values, version: int) -> State:
        """The inverse of `save`, for the state of this `version`."""
        if version != self.version:
            raise InputError(f"the checkpoint holds version {version} of {type(self).__name__}, not {self.version}")
        return saved
