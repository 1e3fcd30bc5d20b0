"""Anderson acceleration of the players' responses, safeguarded by optimistic steps."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from mpfl.game.observation import Sum
from mpfl.game.roster import Roster
from mpfl.local.first_order.disturbance import SIDES
from mpfl.local.first_order.history import History
from mpfl.local.first_order.work import AndersonWork, Order, Squares
from mpfl.local.hosted import Hosted
from mpfl.messages.message import Announcement, Compressed, Message, PerPlayer, Sliced, Summed, Values
from mpfl.server.accuracy import yardstick
from mpfl.server.first_order.accuracy import Accuracy
from mpfl.server.first_order.coefficients import LeastSquares
from mpfl.server.first_order.prices import Prices
from mpfl.server.first_order.state import FIRST_PATIENCE, State, fill, flatten
from mpfl.server.strategy import ServerStrategy, Setting
from mpfl.status import Status
from mpfl.validation import require_count

_EPSILON = np.finfo(np.float64).eps
_PROGRESS = 0.9
"""Acceleration moves the anchor only to a point whose residual is this fraction of the least so far."""
_MOST_IDLE_ROUNDS = 2000
_LEAST_COUPLING = 2e-4
_RUNAWAY = 1e30
_FAR = 1e10
"""Infeasibility is named if a step this many times as long as should remove the violation does not remove half."""
_MOST_RESTARTS = 10
_NO_ORDER = Order(0)


@dataclass
class Anderson(ServerStrategy):
    """The first-order server: Anderson acceleration of the method's local work.

    Attributes:
        memory: How many past rounds it combines. By default the game's size decides.
    """

    memory: int | None = None
    compressed: ClassVar[bool] = False
    honours_shared: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if self.memory is not None:
            require_count("memory", self.memory, most=2000)

    def with_compression(self) -> "Anderson":
        """For a method with a compressor. The players then send increments, and the server holds the strategies."""
        return _CompressedAnderson(self.memory)

    def work(self, hosted: Hosted) -> AndersonWork:
        return AndersonWork(hosted, self._memory(hosted.roster), self.compressed)

    def opening(self, roster: Roster) -> Mapping[str, Message]:
        width = 0 if roster.total is None else roster.total.size
        contribution: Message = Summed((width,)) if isinstance(roster.observe, Sum) else PerPlayer(width)
        if self.compressed or roster.view.complete:
            contribution = PerPlayer(roster.sizes)
        return {"contribution": contribution, "usage": Summed((Prices(roster.shared).entries,)), "size": Summed()}

    def init(self, setting: Setting) -> tuple[State, Announcement]:
        self._prices = Prices(setting.roster.shared)
        limit = _RUNAWAY * max(math.sqrt(setting.opening["size"]), 1.0)
        return self._begin(setting.opening, np.zeros(self._prices.rows), limit)

    def messages(self, state: State) -> Mapping[str, Message]:
        asked = dict(self.opening(self.setting.roster))
        if state.is_restarting:
            return asked
        del asked["size"]
        if self.compressed:
            del asked["contribution"]
            asked["increment"] = Compressed()
        if Order.MEASURE in Order(state.order):
            asked |= {
                "changed": Summed((), "uint32"),
                "metric": Summed(),
                "energy": Summed(),
                "compliance": asked["usage"],
            }
        if state.tests_feasibility:
            asked["relief"] = Summed(finite=False)
        squares, products = (len(Squares._fields),), (2, state.history.next_count)
        return asked | {"squares": Summed(squares, finite=False), "products": Summed(products, finite=False)}

    def step(self, state: State, received: Values) -> tuple[State, Announcement]:
        if state.is_restarting:
            restarted, announcement = self._begin(received, self._split(state.point)[2], state.limit)
            restarted.restarts, restarted.failed_distance = state.restarts + 1, state.failed_distance
            restarted.pushes = state.pushes
            if restarted.accuracy.size > state.limit:
                restarted.status = Status.DIVERGED
            return restarted, announcement
        state.round, state.idle, state.left = state.round + 1, state.idle + 1, state.left - 1
        if state.tests_feasibility and self._is_infeasible(state, float(received["relief"])):
            state.status = Status.INFEASIBLE
        if "changed" in received and self._adopts_metric(state, received):
            return state, self._begin_again(state) | {"energy": received["energy"] / len(self.setting.roster)}
        return state, self._advance(state, received)

    def terminate(self, state: State) -> Status | None:
        return Status(state.status) if state.status else None

    def retry(self, state: State, distance: float) -> State | None:
        """Go on from the better strategies, unless the last attempt left the players as near to these as now."""
        is_push = not distance
        if state.restarts >= _MOST_RESTARTS or state.failed_distance / 2 < distance < math.inf:
            return None
        if is_push and state.pushes > SIDES:  # one is spare, for a point that the check had overturned
            return None
        state.status, state.is_restarting, state.pushes = "", True, state.pushes + is_push
        state.failed_distance = math.inf if is_push else distance
        return state

    def closing(self, state: State) -> tuple[State, Announcement] | None:
        if state.is_restarting or not state.round:
            return None
        state.verdict = Status.STALLED
        return state, self._move(state, None, _NO_ORDER if state.is_safe else Order.RETREAT | Order.FORGET)

    def size(self, state: State) -> float:
        return yardstick(state.accuracy.size, state.accuracy.peak)

    def readings(self, state: State) -> dict[str, float]:
        residual = state.accuracy.residual
        return {
            "residual": residual / max(state.accuracy.peak, residual) if 0 < residual < math.inf else min(residual, 1.0)
        }

    def outcome(self, state: State) -> dict[str, Any]:
        roster, (contribution, _, prices) = self.setting.roster, self._split(state.point)
        if self.compressed or roster.total is None or not isinstance(roster.observe, Sum):
            return {"multipliers": prices}
        return {"multipliers": prices, "total": roster.total.unravel(contribution)}

    def explain(self, state: State, status: Status, report: Values) -> str | None:
        if status is Status.DIVERGED and np.any(undefined := report.get("undefined", False)):
            return (
                f"diverged: the loss of player {self.setting.roster.names[np.argmax(undefined)]!r} or its gradient is "
                "not finite. Start where it is finite, and give the player bounds that keep it so, such as 1e-9 in "
                "place of 0 under a logarithm"
            )
        if status is Status.INFEASIBLE:
            violation = np.abs(self._prices.violation(self._split(state.last_point)[1]))
            return (
                "the shared constraints are infeasible: no strategies in the players' own sets meet them all. "
                f"Row {violation.argmax()} is missed by {violation.max():.3g}, however high its price"
            )
        return None

    def most_bits_down(self, state: State) -> int:
        roster = self.setting.roster
        observed = roster.dimension if roster.view.complete or roster.total is None else roster.total.size
        numbers = observed + 2 * self._prices.entries + self._memory(roster) + 3
        return 64 * (len(roster) * numbers + self.compressed * roster.dimension)

    def save(self, state: State) -> Values:
        return flatten(state)

    def restore(self, saved: Values, version: int) -> State:
        state = self.init(self.setting)[0]
        fill(state, super().restore(saved, version))
        return state

    def _begin(self, opening: Values, prices: np.ndarray, limit: float) -> tuple[State, Announcement]:
        point, size = np.concatenate([opening["contribution"], opening["usage"], prices]), math.sqrt(opening["size"])
        memory = self._memory(self.setting.roster)
        history, fit = History.empty(memory, len(point), len(prices)), LeastSquares.empty(memory)
        state = State(point, point, point, history, fit, Accuracy(size, size), limit, np.ones_like(prices))
        return state, self._move(state, None, Order.RETREAT | Order.FORGET | Order.MEASURE)

    def _advance(self, state: State, received: Values) -> Announcement:
        """Take in the responses to the current point, and choose the next."""
        contribution, usage, prices = self._split(state.point)
        _, last_usage, last_prices = self._split(state.last_point)
        metric, values = state.price_metric, self._prices.values(usage)
        change = values - self._prices.values(last_usage)
        if state.is_safe:
            response = self._prices.respond(prices, values + change, state.damping * metric)
        else:
            weight = max(state.coupling, 1.0) * metric
            response = self._prices.respond(prices, self._prices.values(received["usage"]), weight)
        contribution = contribution + received["increment"] if self.compressed else received["contribution"]
        output, own = np.concatenate([contribution, received["usage"], response]), np.sqrt(metric) * (response - prices)
        products, sums = received["products"] + state.history.add(output, own), Squares(*received["squares"])
        residual, size = math.sqrt(sums.residual + own @ own), math.sqrt(sums.size)
        rounding = _EPSILON * math.sqrt(sums.extent + metric @ response**2)
        if sums.undefined or not (size < state.limit and math.isfinite(residual + sums.surprise + output.sum())):
            return self._back_off(state, at_fault=not sums.undefined)

        move, surprise = sums.move, sums.surprise
        if state.is_safe:
            move, surprise = move + metric @ (prices - last_prices) ** 2, surprise + change @ (change / metric)
        coupling = math.sqrt(surprise / move) if move > (1e4 * rounding) ** 2 else None
        # The Euclidean part sees a player whose loss is small, and the other a coordinate whose unit is large.
        accuracy, scale, slack = state.accuracy, math.sqrt(state.mean_metric), 1 + state.damping
        lengths = math.sqrt(sums.step) + residual / scale, 4 * (_EPSILON * size + rounding / scale)
        accuracy.observe(size, slack * lengths[0], slack * lengths[1], math.sqrt(sums.distance))
        if state.is_safe and products.size:
            state.jitter += 4 * products[0, state.history.newest] - residual**2

        if ending := self._ending(state):
            return ending
        if state.is_safe:
            return self._take_safe_step(state, coupling or 0.0)
        if state.history.added == 2 and coupling is not None and self._adopts_coupling(state, coupling):
            return self._begin_again(state)
        return self._accelerate(state, state.fit.solve(products, state.history.newest, residual, rounding))

    def _ending(self, state: State) -> Announcement | None:
        """A run ends on a response, at which the strategies are feasible and what the players see of them is true."""
        accuracy, tol = state.accuracy, self.setting.tol
        if state.verdict:
            state.status = state.verdict
            return self._move(state, np.zeros(0), _NO_ORDER)
        # A distant point's residual can be small beside its size, and even drown in its rounding.
        if tol is None or (accuracy.rounding > 2 * state.best and not state.is_safe):
            return None
        if accuracy.meets(tol, is_noise=state.is_safe and state.left <= 0 and state.jitter >= 0):
            state.verdict = Status.CONVERGED
        elif accuracy.is_rounding or state.idle > _MOST_IDLE_ROUNDS:
            state.verdict = Status.STALLED
        return self._move(state, np.zeros(0), Order.MARK | Order.MEASURE) if state.verdict else None

    def _accelerate(self, state: State, coefficients: np.ndarray) -> Announcement:
        residual, order = max(state.accuracy.residual, state.accuracy.rounding), _NO_ORDER
        if residual < _PROGRESS * state.best:
            order = Order.MARK
            if state.best < math.inf:  # or else this is the anchor itself
                order |= Order.MEASURE if state.round >= state.next_measure else _NO_ORDER
                state.idle, state.left = 0, state.patience
            state.best = residual
        if state.left <= 0:
            return self._begin_safe_steps(state, max(state.coupling, state.safe_coupling, self._prices.rows > 0))
        return self._move(state, coefficients, order)

    def _take_safe_step(self, state: State, coupling: float) -> Announcement:
        if coupling > state.safe_coupling:
            return self._begin_safe_steps(state, min(1.25 * coupling, 4 * state.safe_coupling))
        if state.left > 0:
            return self._move(state, np.zeros(0), Order.OPTIMISTIC)
        state.left = state.patience = 2 * state.patience
        state.safe_coupling, state.coupling_is_stale = state.safe_coupling / 2, True
        announcement = self._move(state, np.zeros(0), Order.MARK | Order.FORGET | Order.MEASURE)
        shared, usage = self.setting.roster.shared, self._split(state.point)[1]
        violation = self._prices.violation(usage)
        excess = math.sqrt(violation @ (violation / state.compliance) / state.mean_metric)
        if shared is not None and shared.is_linear and excess > 1e-6 * state.accuracy.size:
            state.tests_feasibility = True
            announcement["direction"] = self._prices.on_usage(_FAR * violation / state.compliance, usage)
        return announcement

    def _is_infeasible(self, state: State, relief: float) -> bool:
        violation = self._prices.violation(self._split(state.point)[1])
        return bool(relief < _FAR * violation @ (violation / state.compliance) / 2)

    def _back_off(self, state: State, at_fault: bool) -> Announcement:
        """A loss was not finite, or else the responses ran away."""
        at_anchor = state.history.added == 1 and Order.RETREAT in Order(state.order)
        if (state.is_safe and at_fault) or (at_anchor and not at_fault) or state.idle > _MOST_IDLE_ROUNDS:
            state.status = Status.DIVERGED
        if state.verdict:
            state.status = Status.STALLED
        if state.is_safe or state.left <= 0 or at_anchor:
            return self._begin_safe_steps(
                state, max((4 if state.is_safe else 1) * state.safe_coupling, state.coupling, 1.0)
            )
        if state.history.added <= 2:  # even a plain step went too far
            state.coupling, state.coupling_is_stale = max(4 * state.coupling, 1.0), False
            return self._begin_again(state)
        return self._move(state, None, Order.RETREAT | Order.FORGET)

    def _adopts_metric(self, state: State, received: Values) -> bool:
        state.next_measure = state.round + state.round // 4
        if received["changed"] or state.round == 1:
            state.mean_metric = float(received["metric"]) / self.setting.roster.dimension
            state.compliance = self._prices.compliance(received["compliance"], self._split(state.anchor)[1])
            state.coupling_is_stale, state.safe_coupling = True, 0.0
            if not state.verdict:
                state.accuracy.condition = 1.0
            state.left = state.patience = max(FIRST_PATIENCE, state.patience // 2)
        return bool(received["changed"]) or state.round == 1

    def _adopts_coupling(self, state: State, coupling: float) -> bool:
        """A plain step shows the coupling. A later one may miss its strongest direction, and so only raises it."""
        coupling = max(coupling, 1.0 if self._prices.rows else _LEAST_COUPLING)
        is_off = coupling > 4 * state.coupling or (state.coupling_is_stale and coupling < state.coupling / 2)
        state.coupling_is_stale = False
        if is_off:
            state.coupling = min(coupling, 16 * state.coupling)
        return is_off

    def _begin_again(self, state: State) -> Announcement:
        """The map has changed, so neither its history nor its residuals count."""
        state.best, state.accuracy.anchor_residual, state.verdict = math.inf, math.inf, ""
        return self._move(state, None, Order.RETREAT | Order.FORGET)

    def _begin_safe_steps(self, state: State, coupling: float) -> Announcement:
        state.safe_coupling, state.left, state.jitter = coupling, state.patience, 0.0
        return self._move(state, None, Order.RETREAT | Order.FORGET | Order.OPTIMISTIC)

    def _move(self, state: State, coefficients: np.ndarray | None, order: Order) -> Announcement:
        """Do as the players will."""
        state.order, state.last_point, state.tests_feasibility = int(order), state.point, False
        if Order.MARK in order:
            state.anchor, state.accuracy.anchor_residual = state.point, state.accuracy.residual
        if Order.RETREAT in order:
            state.point = state.last_point = state.anchor
        if coefficients is not None:
            state.point = state.history.extrapolate(coefficients)
        if Order.FORGET in order:
            state.history.clear()

        roster, (contribution, usage, prices) = self.setting.roster, self._split(state.point)
        observation: Any = contribution
        if self.compressed or roster.view.personal:
            observation = roster.view.table(contribution).ravel()
        told = {
            "order": np.uint8(order),
            "damping": np.float64(state.damping),
            "observation": Sliced(observation, len(observation) // len(roster))
            if roster.view.personal
            else observation,
            "prices": self._prices.on_usage(prices, usage),
        }
        told |= {} if coefficients is None else {"coefficients": coefficients}
        return told | ({"x": Sliced(contribution, roster.sizes)} if self.compressed else {})

    def _split(self, point: np.ndarray) -> list[np.ndarray]:
        rows, entries = self._prices.rows, self._prices.entries
        return np.split(point, [len(point) - rows - entries, len(point) - rows])

    def _memory(self, roster: Roster) -> int:
        """With more rounds in memory than there are variables, an affine game is solved exactly."""
        variables = roster.dimension + Prices(roster.shared).rows
        return self.memory or min(variables + 1 + variables // 4, 300, max(10, 2**22 // variables))


class _CompressedAnderson(Anderson):
    compressed = True
