"""What the Newton server knows: the game's public structure, and all that changes from round to round."""

import math
from dataclasses import dataclass, field

import numpy as np

from mpfl.local.newton.protocol import TILES, Action, Facts, Numbers, Orders
from mpfl.local.newton.state import nothing
from mpfl.messages.message import Announcement
from mpfl.server.accuracy import yardstick
from mpfl.server.newton.aggregation import Aggregation
from mpfl.server.newton.prices import SharedRows
from mpfl.server.strategy import Setting

_FINEST_TOL = 1e-12
"""Where a run without a tolerance comes to rest."""


@dataclass
class State:
    point: np.ndarray
    """What the players were last told: the observed values, and then the prices of the usage."""
    seen: np.ndarray
    """The true observed values, as last reported."""
    usage: np.ndarray
    facts: np.ndarray
    multipliers: np.ndarray
    orders: np.ndarray = field(default_factory=nothing)
    numbers: np.ndarray = field(default_factory=nothing)
    prices: np.ndarray = field(default_factory=nothing)
    """The fields of `Prices`, a row each."""
    is_forecast: bool = False
    """Whether the point holds what the observed values were expected to become, and some loss is not linear in it."""
    is_unpriced: bool = False
    """Whether a player found no best response before the shared rows had prices."""
    is_warm: bool = False
    has_approached: bool = False
    is_rescaled: bool = False

    response: np.ndarray = field(default_factory=nothing)
    """The players' matrix, if it is constant."""
    pattern: np.ndarray = field(default_factory=nothing)
    is_too_dense: bool = False
    """Whether the tiles showed the matrix to be beyond the limits."""
    bits: int = 64
    proximal: int = 1
    is_singular: bool = False
    is_in_doubt: bool = False
    """Whether soft terms may decide a direction that the system leaves free."""

    gap: float = 0.0
    """The mean of s·y/weight at the last own step."""
    error: float = math.inf
    """The length of the last step to a zero barrier."""
    is_settled: bool = False
    """Whether that step meets the shared rows, and changes the sign of no slack or price."""
    size: float = 0.0
    peak: float = 0.0
    first_size: float = 0.0

    units: np.ndarray = field(default_factory=nothing)
    """The first reach of each output, and the first energy, in which the merit is measured."""
    least_merit: float = math.inf
    least_error: float = math.inf
    idle: int = 0
    """The linearisations since one of those two was halved."""
    accepted_point: np.ndarray = field(default_factory=nothing)
    accepted_prices: np.ndarray = field(default_factory=nothing)
    is_safeguarded: bool = False
    barrier: float = 0.0
    """The safeguard's."""
    move: np.ndarray = field(default_factory=nothing)
    prices_move: np.ndarray = field(default_factory=nothing)

    restarts: int = 0
    suspicion: str = ""
    """What would explain a stall."""
    trouble: str = ""
    """The verdict, if the check that follows finds nothing to go on from."""
    status: str = ""

    @property
    def action(self) -> Action:
        """The last one announced."""
        return Action(self.orders[0])

    @property
    def players(self) -> Facts:
        return Facts(*self.facts)

    @property
    def yardstick(self) -> float:
        return yardstick(self.size, self.peak, at_rest=False) or 1.0


class Context:
    """What does not change in a run."""

    def __init__(self, setting: Setting) -> None:
        self.setting, self.roster = setting, setting.roster
        self.aggregation, self.rows = Aggregation(self.roster), SharedRows(self.roster.shared)
        self.observed, self.is_summed = self.aggregation.observed, self.aggregation.layout.is_summed

    @property
    def tol(self) -> float:
        return self.setting.tol or _FINEST_TOL

    def surplus(self, seen: np.ndarray, point: np.ndarray) -> np.ndarray:
        """What the observed values exceed the `point` by, from a message that was made at it."""
        return seen if self.is_summed else seen - point[: self.observed]

    def true_point(self, state: State) -> np.ndarray:
        return np.concatenate([state.seen, state.point[self.observed :]])

    def announce(
        self,
        state: State,
        action: Action,
        numbers: Numbers | None = None,
        point: np.ndarray | None = None,
        accept: bool = False,
    ) -> Announcement:
        """Record what the players are told."""
        is_unmapped = self.aggregation.layout.is_tiled and not len(state.pattern)
        bits = 0 if len(state.response) else TILES if is_unmapped else state.bits
        orders = Orders(
            action, accept, bits, state.proximal, state.is_singular, state.is_safeguarded, state.restarts, state.is_warm
        )
        state.orders, state.numbers = np.array(orders, np.uint8), np.array(numbers or Numbers(), float)
        announcement = {"orders": state.orders} | ({} if numbers is None else {"numbers": state.numbers})
        if point is not None:
            state.point, announcement["point"] = point, self.aggregation.announced(point)
        return announcement

    def start(self, state: State, action: Action | None = None) -> Announcement:
        """Begin an iteration anew, from where the players are."""
        state.units = state.accepted_point = nothing()
        state.error = state.least_merit = state.least_error = math.inf
        state.gap, state.idle, state.is_safeguarded, state.is_forecast = 0.0, 0, False, False
        state.trouble = state.suspicion = ""
        first = Action.APPROACH if state.players.nonlinear else Action.START
        return self.announce(state, first if action is None else action, point=self.true_point(state))
