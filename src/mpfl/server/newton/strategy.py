"""The Newton solver's decisions: the barrier, the safeguard and the verdict."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from mpfl.game.roster import Roster
from mpfl.local.hosted import Hosted, Work
from mpfl.local.newton.protocol import LINEARISING, TRIAL_STEPS, Action, Counts, Facts, Numbers, Orders, Report
from mpfl.local.newton.work import NewtonWork
from mpfl.messages.message import Announcement, Message, Summed, Values
from mpfl.server.accuracy import yardstick
from mpfl.server.newton.aggregation import Aggregation
from mpfl.server.newton.prices import Prices, SharedRows
from mpfl.server.newton.system import Move, System
from mpfl.server.strategy import ServerStrategy, Setting
from mpfl.status import Status

_log = logging.getLogger(__name__)

_PATIENCE = 10
"""Rounds of own steps without progress, after which the safeguard takes over."""
_MOST_COMMON_STEPS = 30
"""The safeguard's steps without progress, after which the run has stalled."""
_MOST_RESTARTS = 6
_ENDING = 1000
"""Within this many times the tolerance, steps aim straight at a zero barrier."""
_FINEST_TOL = 1e-12


def _nothing() -> np.ndarray:
    return np.zeros(0)


@dataclass
class State:
    point: np.ndarray
    outputs: np.ndarray
    """The players' true ones, as last reported."""
    facts: np.ndarray
    orders: np.ndarray = field(default_factory=_nothing)
    numbers: np.ndarray = field(default_factory=_nothing)
    prices: np.ndarray = field(default_factory=lambda: np.zeros((3, 0)))
    response: np.ndarray = field(default_factory=_nothing)
    """Kept while it is constant."""
    pattern: np.ndarray = field(default_factory=_nothing)
    bits: int = 64
    regularise: int = 0
    units: np.ndarray = field(default_factory=_nothing)
    """The first reach of each output, and the first energy, in which the merit is measured."""
    gap: float = 0.0
    error: float = math.inf
    size: float = 0.0
    peak: float = 0.0
    first_size: float = 0.0
    least_merit: float = math.inf
    least_error: float = math.inf
    idle: int = 0
    is_forecast: bool = False
    accepted_point: np.ndarray = field(default_factory=_nothing)
    accepted_prices: np.ndarray = field(default_factory=_nothing)
    move: np.ndarray = field(default_factory=_nothing)
    prices_move: np.ndarray = field(default_factory=_nothing)
    barrier: float = 0.0
    """The safeguard's. It is 0 while players take their own steps."""
    multipliers: np.ndarray = field(default_factory=_nothing)
    is_settled: bool = False
    total: np.ndarray = field(default_factory=_nothing)
    restarts: int = 0
    trouble: str = ""
    """The verdict if the check that follows finds nothing to go on from."""
    status: str = ""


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
        return self._outputs(Aggregation(roster)) | {"facts": Summed((len(Facts._fields),), "int32")}

    def init(self, setting: Setting) -> tuple[State, Announcement]:
        received = setting.opening
        outputs = np.concatenate([received["seen"], received["usage"]])
        state = State(np.concatenate([received["seen"], 0 * received["usage"]]), outputs, np.asarray(received["facts"]))
        state.multipliers = self._rows.by_row(0 * self._rows.at(received["usage"]).values)
        shared = setting.roster.shared
        if not Facts(*state.facts).varying and shared is None:
            state.bits = 32
        return state, self._start(state)

    def messages(self, state: State) -> Mapping[str, Message]:
        orders, aggregation = Orders(*state.orders), self._aggregation
        layout = aggregation.layout
        if orders.action in (Action.REST, Action.FINISH):
            return {}
        if orders.action == Action.TRY:
            steps = len(TRIAL_STEPS) + 1
            return self._outputs(aggregation, steps) | {"merits": Summed((steps, 2), finite=False)}
        messages = self._outputs(aggregation) | {"counts": Summed((len(Counts._fields),), "int32")}
        if orders.action in LINEARISING:
            messages["report"] = Summed((len(Report._fields),), finite=False)
            messages["move"] = aggregation.message(layout.rows)
            messages["reach"] = aggregation.message(layout.rows, "float32" if state.bits < 64 else "float64")
            if Facts(*state.facts).varying:
                messages["per_barrier"] = messages["move"]
            if orders.bits:
                entries = np.array([len(state.pattern)]) if len(state.pattern) else layout.entries
                messages["response"] = aggregation.message(entries, f"float{orders.bits}")
            if layout.is_summed and Numbers(*state.numbers).size:
                messages["final"] = messages["seen"]
        return messages

    def step(self, state: State, received: Values) -> tuple[State, Announcement]:
        state, action = replace(state), Orders(*state.orders).action
        if action in LINEARISING:
            return state, self._linearised(state, received)
        if action == Action.TRY:
            return state, self._tried(state, received)
        if action in (Action.REST, Action.FINISH):
            return state, self._announce(state, Action.REST)
        state.outputs = np.concatenate([received["seen"], received["usage"]])
        state.point = np.concatenate([received["seen"], state.point[self._aggregation.observed :]])
        state.total = received["seen"]
        if action == Action.DEVIATE:
            return state, self._start(state)
        if action == Action.MEASURE:
            return state, self._announce(
                state, Action.CHECK, Numbers(size=self._size(state), tol=self._tol), state.point
            )
        return state, self._checked(state, Counts(*received["counts"]))

    def terminate(self, state: State) -> Status | None:
        status = Status(state.status) if state.status else None
        return (
            status
            if self.setting.tol is not None
            or status in (Status.DIVERGED, Status.INFEASIBLE)
            or state.trouble == Status.BUDGET_SPENT
            else None
        )

    def closing(self, state: State) -> tuple[State, Announcement]:
        state = replace(state, restarts=_MOST_RESTARTS)
        return state, self._give_up(state, Status.BUDGET_SPENT)

    def successors(self) -> Mapping[str, ServerStrategy]:
        return {} if self.fallback is None else {"first-order": self.fallback}

    def hand_over(self, state: State) -> str | None:
        facts = Facts(*state.facts)
        is_unfit = facts.first_order or not self._is_affordable
        # The derivative of a projection jumps, and no barrier smooths that.
        return (
            "first-order"
            if self.fallback and (is_unfit or (facts.projected and state.status == Status.STALLED))
            else None
        )

    def readings(self, state: State) -> dict[str, float]:
        return {"residual": min(1.0, state.error / self._size(state))}

    def outcome(self, state: State) -> dict[str, Any]:
        total = self.setting.roster.total
        known = (
            {"total": total.unravel(state.total)}
            if total and self._aggregation.layout.is_summed and len(state.total)
            else {}
        )
        return {"multipliers": state.multipliers} | known

    def explain(self, state: State, status: Status, report: Values) -> str | None:
        if status is Status.DIVERGED and state.trouble == "undefined":
            names = [self.setting.roster.names[place] for place in np.flatnonzero(report.get("undefined", ()))]
            return (
                f"diverged at the start: the loss of {f'player {names[0]!r}' if names else 'a player'} or its gradient "
                "is not finite. Start where it is finite, and give the player bounds that keep it so"
            )
        if status is Status.INFEASIBLE:
            assert self.setting.roster.shared is not None
            violation = np.abs(self.setting.roster.shared.violation(state.outputs[self._aggregation.observed :]))
            return (
                "the shared constraints are infeasible: no strategies in the players' own sets meet them all. "
                f"Row {violation.argmax()} is missed by {violation.max():.3g}, however high its price"
            )
        return None

    def save(self, state: State) -> Values:
        return {each.name: np.asarray(getattr(state, each.name)) for each in fields(state)}

    def restore(self, saved: Values, version: int) -> State:
        return State(
            **{name: value if value.ndim else value.item() for name, value in super().restore(saved, version).items()}
        )

    @cached_property
    def _aggregation(self) -> Aggregation:
        return Aggregation(self.setting.roster)

    @cached_property
    def _is_affordable(self) -> bool:
        return self._aggregation.is_affordable()

    @cached_property
    def _rows(self) -> SharedRows:
        return SharedRows(self.setting.roster.shared)

    @property
    def _tol(self) -> float:
        return self.setting.tol or _FINEST_TOL

    def _size(self, state: State) -> float:
        return yardstick(state.size, state.peak, at_rest=False) or 1.0

    @staticmethod
    def _outputs(aggregation: Aggregation, copies: int | None = None) -> dict[str, Message]:
        usage = aggregation.layout.usage
        return {
            "seen": aggregation.message(aggregation.layout.seen, copies=copies),
            "usage": Summed((usage,) if copies is None else (usage, copies), finite=False),
        }

    def _announce(
        self,
        state: State,
        action: Action,
        numbers: Numbers | None = None,
        point: np.ndarray | None = None,
        accept: bool = False,
    ) -> Announcement:
        bits = 0 if len(state.response) else state.bits
        state.orders = np.array(Orders(action, accept, bits, state.regularise, state.barrier > 0), np.uint8)
        state.numbers = np.array(numbers or Numbers(), float)
        announcement = {"orders": state.orders} | ({} if numbers is None else {"numbers": state.numbers})
        if point is not None:
            state.point, announcement["point"] = point, self._aggregation.announced(point)
        return announcement

    def _start(self, state: State) -> Announcement:
        state.units, state.gap, state.barrier, state.idle, state.is_forecast = _nothing(), 0.0, 0.0, 0, False
        state.error = state.least_merit = state.least_error = math.inf
        state.accepted_point, state.trouble = _nothing(), ""
        return self._announce(state, Action.START, point=state.point)

    def _linearised(self, state: State, received: Values) -> Announcement:
        aggregation, observed = self._aggregation, self._aggregation.observed
        report, counts, facts = Report(*received["report"]), Counts(*received["counts"]), Facts(*state.facts)
        surplus = received["seen"] if aggregation.layout.is_summed else received["seen"] - state.point[:observed]
        usage = received["usage"]
        seen = state.point[:observed] + surplus if aggregation.layout.is_summed else received["seen"]
        state.outputs, state.total = np.concatenate([seen, usage]), seen
        if Orders(*state.orders).action == Action.STEP and (verdict := self._judge(state, report, counts, received)):
            return verdict

        is_undefined = counts.undefined or not all(
            np.isfinite(received[name]).all() for name in ("move", "response") if name in received
        )
        true_point, was_forecast, state.is_forecast = (
            np.concatenate([seen, state.point[observed:]]),
            state.is_forecast,
            False,
        )
        if is_undefined and state.bits == 32:
            state.bits = 64
            return self._announce(state, Action.STAY)
        if (was_forecast and (is_undefined or counts.doubtful)) or (
            is_undefined and not len(state.accepted_point) and state.idle < 2
        ):
            state.idle += 1
            return self._announce(state, Action.STAY, point=true_point)
        if is_undefined and not len(state.accepted_point):
            state.status, state.trouble = Status.DIVERGED, "undefined"
            return self._announce(state, Action.REST)
        if is_undefined:
            return self._safeguard(state)
        if counts.off_pattern:
            state.pattern = _nothing()
            return self._announce(state, Action.STAY) | {"pattern": np.zeros(1, np.uint8)}

        reach, is_first = aggregation.outputs(received["reach"]), not len(state.units)
        if is_first:
            state.units = np.append(np.where(reach > 0, reach, 1.0), report.energy or 1.0)
            state.prices = np.array(self._rows.first(usage, reach[observed:], report.energy))
        prices = Prices(*state.prices)
        rows = self._rows.at(usage, prices.price)
        entries = received.get("response", state.response)
        response = aggregation.matrix(entries, state.pattern.astype(int) if len(state.pattern) else None)
        system = System(response, observed, rows, prices, reach, report.energy or 1.0)
        if state.bits == 32 and (system.condition > 1e3 or counts.singular or counts.nonconvex):
            state.bits, state.response, state.units = 64, _nothing(), _nothing()
            return self._announce(state, Action.STAY)
        if system.is_singular and not state.regularise:
            state.regularise, state.response = 1, _nothing()
        elif not facts.varying and not counts.singular and not state.regularise:
            state.response = entries

        products = prices.products()
        pairs = report.pairs + len(products)
        gap = (report.gap + products.sum()) / max(pairs, 1)
        residual = report.residual + self._residual(state, surplus, usage, state.point, prices)
        merit = residual / (self.setting.roster.dimension + pairs) + gap
        is_better = merit <= state.least_merit / 2
        if is_better or state.error <= state.least_error / 2 < math.inf:
            state.idle = 0
        state.least_error, state.idle = (
            min(state.least_error, state.error) if state.idle == 0 else state.least_error,
            state.idle + 1,
        )
        accept = is_better or state.idle == 1
        if is_better:
            state.least_merit, state.barrier = merit, 0.0
        if accept:
            state.accepted_point, state.accepted_prices = state.point, state.prices
        _log.debug(
            "%s: gap %.1e, merit %.1e, error %.1e, size %.1e, steps %.2f, condition %.0e, regularise %d",
            Action(state.orders[0]).name,
            gap,
            merit,
            state.error,
            state.size,
            report.steps / len(self.setting.roster),
            system.condition,
            state.regularise,
        )
        if self._is_infeasible(rows.values, prices, reach[observed:], rows.jacobian, report):
            state.status = Status.INFEASIBLE
            return self._announce(state, Action.REST)
        if state.idle > (_MOST_COMMON_STEPS if state.barrier else _PATIENCE):
            return self._safeguard(state)

        free = aggregation.outputs(received["move"]) + np.concatenate([surplus, 0 * usage])
        per_barrier = aggregation.outputs(received["per_barrier"]) if "per_barrier" in received else 0 * free

        def solve(barrier: float) -> Move:
            return system.solve(
                free + barrier * per_barrier, prices.price @ rows.jacobian - state.point[observed:], barrier
            )

        if state.barrier:
            state.barrier = (
                max(state.barrier, merit) if Orders(*state.orders).action == Action.RETURN else state.barrier
            )
            move = solve(state.barrier)
            state.move, state.prices_move = move.point, np.array(move.prices)
            announcement = self._announce(state, Action.TRY, Numbers(state.barrier), accept=accept)
            return announcement | {"move": aggregation.announced(move.point)}

        steps = report.steps / len(self.setting.roster)
        centring = min(0.5, max(1e-3, (gap / state.gap) ** 1.5, (1 - steps) / 2)) if state.gap else 0.2
        # Near the end, centring would only wander along a continuum of equilibria.
        is_ending = (
            pairs > 0 and state.error * gap <= _ENDING * self._tol * self._size(state) * state.gap and state.is_settled
        )
        barrier, keep, state.gap = (0.0, 1e-4, gap) if is_ending else (gap * centring, centring / 20, gap)
        affine = solve(0.0)
        move = solve(barrier) if pairs and barrier else affine
        self._estimate(state, affine, rows.jacobian, rows.values, reach[observed:])
        dtype = (
            np.float32
            if state.bits == 32
            and np.all((np.abs(move.point) < 1e30) & ((np.abs(move.point) > 1e-30) | (move.point == 0)))
            and is_first
            else np.float64
        )
        longest = 0.99 if is_ending else 1.0
        step, steps = min(longest, prices.longest_step(move.prices, keep)), longest if is_ending else steps
        state.prices = np.array(prices.moved(move.prices, step))
        point = state.point + move.point.astype(dtype)
        is_implied = not pairs and not facts.nonlinear and not self.setting.roster.view.personal
        if not is_implied:
            point = np.concatenate([seen + steps * (point[:observed] - seen), state.prices[0] @ rows.jacobian])
        state.is_forecast = bool(facts.nonlinear)
        numbers = Numbers(barrier, longest, keep, 0.0 if is_first else self._size(state), self._tol)
        announcement = self._announce(state, Action.STEP, numbers, None if is_implied else point, accept)
        state.point, announcement["move"] = point, aggregation.announced(move.point, dtype)
        if move is not affine:
            announcement["affine"] = aggregation.announced(affine.point)
        if (
            is_first
            and aggregation.layout.is_summed
            and not len(state.pattern)
            and not len(state.response)
            and 0 < np.count_nonzero(entries) < len(entries) / 2
        ):
            state.pattern, announcement["pattern"] = np.flatnonzero(entries), np.packbits(entries != 0)
        return announcement

    def _residual(
        self, state: State, surplus: np.ndarray, usage: np.ndarray, point: np.ndarray, prices: Prices
    ) -> float:
        """The squares of the server's own conditions, in the units of the start."""
        observed, rows = self._aggregation.observed, self._rows.at(usage)
        reach, energy = state.units[observed:-1], state.units[-1]
        scale = abs(rows.jacobian) @ reach + 1e-8 * prices.slack
        parts = surplus / state.units[:observed], (rows.values + prices.slack) / np.where(scale > 0, scale, 1.0)
        return sum(each @ each for each in (*parts, (prices.price @ rows.jacobian - point[observed:]) * reach / energy))

    def _estimate(self, state: State, affine: Move, jacobian: Any, values: np.ndarray, reach: np.ndarray) -> None:
        """The prices at a zero barrier, and whether the shared rows are met there."""
        prices, is_paired = Prices(*state.prices), state.prices[2] > 0
        price_left, slack_left = 1 + affine.prices.price / prices.price, 1 + affine.prices.slack / prices.slack
        state.multipliers = self._rows.by_row(
            np.where(is_paired & (price_left < 0.1), 0.0, prices.price + affine.prices.price)
        )
        missed = self._rows.violation(values + jacobian @ affine.usage) > self._tol * (
            abs(jacobian) @ reach + np.abs(values)
        )
        state.is_settled = bool((np.abs(slack_left - 0.5) < 0.75)[is_paired].all() and not missed.any())

    def _is_infeasible(
        self, values: np.ndarray, prices: Prices, reach: np.ndarray, jacobian: Any, report: Report
    ) -> bool:
        """The prices dwarf the losses, so the players do all that they can, and the priced rows are still missed."""
        charged = np.abs(prices.price) @ (abs(jacobian) @ reach)
        return bool(
            charged > 1e10 * report.energy
            and prices.price @ values > 1e-7 * charged
            and report.energy > 0
            and self._idle_enough
        )

    _idle_enough = True

    def _judge(self, state: State, report: Report, counts: Counts, received: Values) -> Announcement | None:
        """Take in how the last step to a zero barrier went. Returns the announcement if that ends the iteration."""
        step, last_step = math.sqrt(report.error), state.error
        state.size = math.sqrt(report.size)
        state.peak, state.first_size = max(state.peak, state.size), state.first_size or state.size + step
        state.error, size = step, self._size(state)
        if not state.size < 1e60:
            state.status = Status.DIVERGED
            return self._announce(state, Action.REST)
        # Steps that shrink slowly add up to more than the last one (Aitken).
        slowness = max(1.0, last_step / math.sqrt(report.change)) if step > 1e-15 * size and report.change else 1.0
        if step * slowness <= self._tol * size and state.is_settled and not counts.unchecked:
            state.total = received.get("final", state.total)
            return self._checked(state, counts)
        is_noise = last_step / 2 < step < 1e-3 * size and math.sqrt(report.change) > 0.7 * step and state.idle > 1
        if is_noise and (counts.singular or state.regularise):
            state.regularise, state.response = min(max(state.regularise, 1) + 1, 3), _nothing()
        return None

    def _checked(self, state: State, counts: Counts) -> Announcement:
        if counts.certain and state.restarts < (1 if state.trouble and not counts.nonconvex else _MOST_RESTARTS):
            state.restarts += 1
            chance = 1.0 if state.restarts == 1 or counts.certain == 1 else 0.5
            return self._announce(state, Action.DEVIATE, Numbers(state.restarts, chance))
        failure = Status.NOT_BEST_RESPONSE if counts.certain else Status.SAMPLING_NOISE
        state.status = state.trouble or (failure if counts.discontent else Status.CONVERGED)
        return self._announce(state, Action.FINISH)

    def _safeguard(self, state: State) -> Announcement:
        if state.barrier:
            return self._stall(state)
        state.barrier, state.idle, state.prices = 1e-300, 0, state.accepted_prices
        return self._announce(state, Action.RETURN, point=state.accepted_point)

    def _tried(self, state: State, received: Values) -> Announcement:
        """Armijo's rule on ‖residual‖²/τ² + Σ (p − 1 − log p), with p = slack·dual/(τ·weight)."""
        observed, steps = self._aggregation.observed, np.append(TRIAL_STEPS, 0.0)
        prices, move, merits = Prices(*state.prices), Prices(*state.prices_move), []
        outputs = received["seen"].reshape(observed, -1).T, received["usage"].T
        for step, seen, usage, (residual, deviation) in zip(steps, *outputs, received["merits"], strict=True):
            point, trial = state.point + step * state.move, prices.moved(move, step)
            surplus = seen if self._aggregation.layout.is_summed else seen - point[:observed]
            ratios = trial.products() / state.barrier
            residual += self._residual(state, surplus, usage, point, trial)
            merit = residual / state.barrier**2 + deviation + (ratios - 1 - np.log(ratios)).sum()
            merits.append(merit if step <= prices.longest_step(move, 1e-3) else math.nan)
        passed = np.flatnonzero(np.array(merits[:-1]) < merits[-1] * (1 - 1e-4 * TRIAL_STEPS))
        if not len(passed):
            return self._stall(state)
        best = passed[np.argmin(np.array(merits)[passed])]
        step = TRIAL_STEPS[best]
        if merits[best] <= self.setting.roster.dimension:
            state.barrier /= 5
        state.prices = np.array(prices.moved(move, step))
        return self._announce(state, Action.TAKE, Numbers(step=step), state.point + step * state.move)

    def _stall(self, state: State) -> Announcement:
        if state.size > 1e6 * state.first_size and state.error > 1e-3 * state.size:
            state.status = Status.DIVERGED
            return self._announce(state, Action.REST)
        return self._give_up(state, Status.STALLED)

    def _give_up(self, state: State, trouble: Status) -> Announcement:
        """Check the last accepted point, at the true observation."""
        state.trouble, state.status = trouble, ""
        if len(state.accepted_point):
            state.point, state.multipliers = state.accepted_point, self._rows.by_row(state.accepted_prices[0])
        return self._announce(state, Action.MEASURE)
