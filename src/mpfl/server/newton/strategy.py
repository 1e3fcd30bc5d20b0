"""The Newton solver as a server strategy."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from mpfl.errors import InputError
from mpfl.game.roster import Roster
from mpfl.local.hosted import Hosted, Work
from mpfl.local.newton.protocol import LINEARISING, TILES, TRIAL_STEPS, Action, Counts, Facts, Numbers, Orders, Report
from mpfl.local.newton.work import NewtonWork
from mpfl.messages.message import Announcement, Message, Sliced, Summed, Values
from mpfl.server.newton import safeguard, verdict
from mpfl.server.newton.aggregation import Aggregation
from mpfl.server.newton.iteration import iterate
from mpfl.server.newton.state import Context, State
from mpfl.server.strategy import ServerStrategy, Setting
from mpfl.status import Status


@dataclass(frozen=True)
class Newton(ServerStrategy):
    """A primal-dual interior-point method whose linear solve is split between the players and the server.

    Attributes:
        fallback: The strategy that takes over where a matrix is too dear or second derivatives are missing.
    """

    fallback: ServerStrategy | None = None
    honours_shared: ClassVar[bool] = True
    checks_itself: ClassVar[bool] = True

    def work(self, hosted: Hosted) -> Work:
        return NewtonWork(hosted)

    def opening(self, roster: Roster) -> Mapping[str, Message]:
        return _outputs(Aggregation(roster)) | {"facts": Summed((len(Facts._fields),), "int32")}

    def init(self, setting: Setting) -> tuple[State, Announcement]:
        seen, usage, facts = (np.asarray(setting.opening[name]) for name in ("seen", "usage", "facts"))
        shared = setting.roster.shared
        multipliers = np.zeros(0 if shared is None else len(shared.lower))
        state = State(np.concatenate([seen, 0 * usage]), seen, usage, facts, multipliers)
        state.is_warm = setting.started
        state.bits = 64 if state.players.varying or shared else 32
        self._require_a_way(state)
        return state, self._context.start(state)

    def messages(self, state: State) -> Mapping[str, Message]:
        aggregation, counts = self._context.aggregation, {"counts": Summed((len(Counts._fields),), "int32")}
        if state.action in (Action.REST, Action.FINISH):
            return {}
        if state.action is Action.TRY:
            return _outputs(aggregation, len(TRIAL_STEPS)) | {"merits": Summed((len(TRIAL_STEPS), 2), finite=False)}
        messages, layout = _outputs(aggregation) | counts, aggregation.layout
        if state.action in LINEARISING:
            messages["report"] = Summed((len(Report._fields),), finite=False)
            messages["move"] = aggregation.message(layout.rows)
            messages["reach"] = aggregation.message(layout.rows, f"float{state.bits}")
            if state.players.varying:
                messages["per_barrier"] = messages["move"]
            if (bits := Orders(*state.orders).bits) == TILES:
                messages["tiles"] = Summed((layout.tiles**2,), layout.count_type.name)
            elif bits:
                entries = np.array([len(state.pattern)]) if len(state.pattern) else layout.entries
                messages["response"] = aggregation.message(entries, f"float{bits}")
            if layout.is_summed and Numbers(*state.numbers).size:
                messages["final"] = messages["seen"]
        return messages

    def step(self, state: State, received: Values) -> tuple[State, Announcement]:
        state, context = replace(state), self._context
        context.setting = self.setting  # the noise of black boxes may have changed the tolerance
        if state.action in LINEARISING:
            announcement = iterate(context, state, received)
            self._require_a_way(state)
            return state, announcement
        if state.action is Action.TRY:
            return state, safeguard.choose_step(context, state, received)
        if state.action in (Action.REST, Action.FINISH):
            return state, context.announce(state, Action.REST)

        state.seen, state.usage, counts = received["seen"], received["usage"], Counts(*received["counts"])
        if state.action is Action.CHECK:
            return state, verdict.checked(context, state, counts)
        if state.action is Action.MEASURE:
            numbers = Numbers(size=state.yardstick, tol=context.tol)
            return state, context.announce(state, Action.CHECK, numbers, context.true_point(state))
        state.has_approached = state.action is Action.APPROACH
        state.is_unpriced = bool(counts.unbounded and len(state.usage) and not len(state.prices))
        return state, context.start(state, Action.START)

    def terminate(self, state: State) -> Status | None:
        """Without a tolerance, a run that has nothing left to do rests until its budget is spent."""
        status = Status(state.status) if state.status else None
        return status if self.setting.tol is not None or status in (Status.DIVERGED, Status.INFEASIBLE) else None

    def most_bits_down(self, state: State) -> int:
        """A point and two moves, the orders and numbers, and a bit for each entry of a matrix just received."""
        players, point = len(self.setting.roster), self._context.aggregation.announced(state.point)
        vectors = 3 * (point.values.size if isinstance(point, Sliced) else players * point.size)
        matrices = [each for name, each in self.messages(state).items() if name in ("response", "tiles")]
        pattern = sum(math.prod(each.shape) + 8 for each in matrices if isinstance(each, Summed))
        return 64 * vectors + players * (64 * len(Numbers._fields) + 8 * len(Orders._fields) + pattern)

    def closing(self, state: State) -> tuple[State, Announcement]:
        state = replace(state, restarts=verdict.MOST_RESTARTS)
        return state, verdict.give_up(self._context, state, Status.BUDGET_SPENT)

    def successors(self) -> Mapping[str, ServerStrategy]:
        return {} if self.fallback is None else {"first-order": self.fallback}

    def hand_over(self, state: State) -> str | None:
        # The derivative of a projection jumps, and no barrier smooths that.
        is_stuck = state.players.projected and state.status == Status.STALLED
        return "first-order" if self.fallback and (is_stuck or state.is_in_doubt or self._is_unfit(state)) else None

    def readings(self, state: State) -> dict[str, float]:
        return {"residual": min(1.0, state.error / state.yardstick)}

    def outcome(self, state: State) -> dict[str, Any]:
        total = self.setting.roster.total
        known = {"total": total.unravel(state.seen)} if total and self._context.is_summed else {}
        return {"multipliers": state.multipliers} | known

    def explain(self, state: State, status: Status, report: Values) -> str | None:
        roster = self.setting.roster
        if status is Status.DIVERGED and state.trouble == verdict.UNDEFINED:
            names = [f"player {roster.names[place]!r}" for place in np.flatnonzero(report.get("undefined", ()))]
            return (
                f"diverged at the start: the loss of {names[0] if names else 'a player'} or its gradient is not "
                "finite. Start where it is finite, and give the player bounds that keep it so"
            )
        if status is Status.INFEASIBLE and roster.shared is not None:
            violation = np.abs(roster.shared.violation(state.usage))
            return (
                "the shared constraints are infeasible: no strategies in the players' own sets meet them all. "
                f"Row {violation.argmax()} is missed by {violation.max():.3g}, however high its price"
            )
        return None

    def save(self, state: State) -> Values:
        return {each.name: np.asarray(getattr(state, each.name)) for each in fields(state)}

    def restore(self, saved: Values, version: int) -> State:
        saved = super().restore(saved, version)
        return State(**{name: value if value.ndim else value.item() for name, value in saved.items()})

    @cached_property
    def _context(self) -> Context:
        return Context(self.setting)

    @cached_property
    def _is_affordable(self) -> bool:
        return self._context.aggregation.is_affordable()

    def _require_a_way(self, state: State) -> None:
        if self.fallback is None and self._is_unfit(state):
            raise InputError("the game needs a first-order strategy, and this Newton has no fallback: use auto()")

    def _is_unfit(self, state: State) -> bool:
        return bool(state.players.first_order) or state.is_too_dense or not self._is_affordable


def _outputs(aggregation: Aggregation, copies: int | None = None) -> dict[str, Message]:
    usage = aggregation.layout.usage
    return {
        "seen": aggregation.message(aggregation.layout.seen, copies=copies),
        "usage": Summed((usage,) if copies is None else (usage, copies), finite=False),
    }
