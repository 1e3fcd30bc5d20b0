"""Newton's method for a large population of separable quadratic losses, where a round has a closed form."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from scipy import sparse

from mpfl.game.observation import Sum
from mpfl.game.roster import Roster
from mpfl.local.hosted import Hosted, Work
from mpfl.local.separable.work import Action, SeparableWork
from mpfl.messages.message import Announcement, Message, Summed, Values
from mpfl.server.accuracy import yardstick
from mpfl.server.newton.barrier import aim
from mpfl.server.newton.prices import Prices, SharedRows
from mpfl.server.newton.system import System
from mpfl.server.strategy import ServerStrategy, Setting
from mpfl.status import Status

_FEWEST_PLAYERS = 2000
_LONGEST_TOTAL = 512
_PATIENCE = 10
"""Rounds without halving the gap or the error, after which the general method takes over."""


@dataclass(frozen=True)
class Separable(ServerStrategy):
    """It has no safeguard of its own: wherever it is unfit, slow or in doubt, it hands over to `general`.

    The gradients are affine, so the point at which the players linearise does not change their step.
    """

    general: ServerStrategy
    honours_shared: ClassVar[bool] = True

    @staticmethod
    def suits(roster: Roster) -> bool:
        """As far as the public description tells. The players then say whether their losses and sets do."""
        return (
            isinstance(roster.observe, Sum)
            and len(roster) >= _FEWEST_PLAYERS
            and roster.contributions is None
            and roster.axis is None
            and roster.sizes[0] <= _LONGEST_TOTAL
            and (roster.shared is None or (roster.shared.is_linear and roster.shared.size <= _LONGEST_TOTAL))
        )

    def work(self, hosted: Hosted) -> Work:
        assert isinstance(hosted.roster.observe, Sum)
        return SeparableWork(hosted, hosted.roster.observe.divisor(len(hosted.roster)))

    def opening(self, roster: Roster) -> Mapping[str, Message]:
        assert roster.total is not None
        return {"unfit": Summed((), "int32"), "seen": Summed((roster.total.size,))}

    def init(self, setting: Setting) -> tuple[Values, Announcement]:
        total, shared = setting.opening["seen"], setting.roster.shared
        usage = np.zeros((0, len(total))) if shared is None else shared.of_total()
        is_lost = bool(setting.opening["unfit"]) or usage is None or setting.tol is None
        state: Values = {"usage": np.zeros((0, len(total))) if usage is None else usage, "is_lost": is_lost, "idle": 0}
        state |= {"gap": 0.0, "least_gap": math.inf, "error": math.inf, "least_error": math.inf, "is_stopped": False}
        state |= {"size": 0.0, "peak": 0.0, "multipliers": np.zeros(0 if shared is None else len(shared.lower))}
        point = np.append(total, np.zeros(len(state["usage"])))
        return self._announce(state, Action.LEAVE if is_lost else Action.START, point)

    def messages(self, state: Values) -> Mapping[str, Message]:
        size = state["usage"].shape[1]
        vector = Summed((size,), finite=False)
        if state["action"] > Action.STEP:
            return {"seen": vector, "size": Summed(finite=False)}
        asked = {"seen": vector, "move": vector, "per_barrier": vector, "gap": Summed((2,), finite=False)}
        asked["responses"] = Summed(self._response_shape(size), finite=False)
        if state["action"] == Action.START:
            return asked | {"reach": vector, "energy": Summed(finite=False)}
        return asked | {"progress": Summed((3,), finite=False)}

    def step(self, state: Values, received: Values) -> tuple[Values, Announcement]:
        state, point, seen = dict(state), state["point"], received["seen"]
        if not all(np.isfinite(each).all() for each in received.values()):
            return self._announce(state | {"is_lost": True}, Action.LEAVE, point)
        if state["action"] > Action.STEP:
            state["size"] = math.sqrt(received["size"])
            return self._announce(state, Action.REST, np.append(seen, point[len(seen) :]))

        shared, on_usage = SharedRows(self.setting.roster.shared), state["usage"]
        steps = 1.0

        def outputs(total: np.ndarray, usage: np.ndarray = on_usage) -> np.ndarray:
            return np.append(total, usage @ total)

        if state["action"] == Action.START:
            state["reach"] = outputs(received["reach"], np.abs(on_usage))
            state["energy"] = float(received["energy"]) or 1.0
            state["prices"] = np.array(shared.first(on_usage @ seen, state["reach"][len(seen) :], state["energy"]))
        else:
            state["size"], state["error"] = np.sqrt(received["progress"][1:])
            steps, state["peak"] = received["progress"][0] / len(self.setting.roster), max(state["peak"], state["size"])
        prices, rows = Prices(*state["prices"]), shared.at(on_usage @ seen)
        response = self._response(state, received["responses"])
        system = System(response, len(seen), rows, prices, state["reach"], state["energy"])
        free = outputs(received["move"]) + np.append(seen - point[: len(seen)], np.zeros(len(on_usage)))
        surplus = prices.price @ rows.jacobian - point[len(seen) :]

        gap = (received["gap"][0] + prices.products().sum()) / max(received["gap"][1] + len(prices.products()), 1)
        barrier, _, keep = aim(gap, state["gap"], steps)
        affine = system.solve(free, surplus, 0.0)
        move = system.solve(free + barrier * outputs(received["per_barrier"]), surplus, barrier)
        price = prices.price + affine.prices.price
        state["multipliers"] = shared.by_row(np.where((prices.weight > 0) & (price < prices.price / 10), 0.0, price))
        missed = shared.violation(rows.values + rows.jacobian @ affine.usage)
        tol, scale = self.setting.tol or 0.0, abs(rows.jacobian) @ state["reach"][len(seen) :]
        is_settled = (missed <= tol * scale).all() and (price >= -tol * state["energy"] / scale)[
            prices.weight > 0
        ].all()
        if state["error"] <= tol * self.size(state) and is_settled:
            return self._announce(state, Action.FINISH, point + affine.point)

        state["idle"], state["gap"] = state["idle"] + 1, gap
        if (gap < state["least_gap"] / 2 and gap > 1e-30) or state["error"] < state["least_error"] / 2:
            state["idle"], state["least_gap"] = 0, min(gap, state["least_gap"])
            state["least_error"] = min(state["error"], state["least_error"])
        if state["idle"] > _PATIENCE:
            return self._announce(state | {"is_lost": True}, Action.LEAVE, point)
        state["prices"] = np.array(prices.moved(move.prices, prices.longest_step(move.prices, keep)))
        state, announcement = self._announce(state, Action.STEP, point + move.point)
        return state, announcement | {
            "affine": self._spelt(state, point + affine.point),
            "numbers": np.array([barrier, keep]),
        }

    def terminate(self, state: Values) -> Status | None:
        if state["action"] != Action.REST:
            return None
        return Status.STALLED if state["is_stopped"] else Status.CONVERGED

    def most_bits_down(self, state: Values) -> int:
        return 64 * len(self.setting.roster) * (2 * self._spelt(state, state["point"]).size + 3)

    def closing(self, state: Values) -> tuple[Values, Announcement]:
        return self._announce(state | {"is_stopped": state["action"] != Action.FINISH}, Action.STOP, state["point"])

    def retry(self, state: Values, distance: float) -> Values:
        return state | {"is_lost": True}

    def successors(self) -> Mapping[str, ServerStrategy]:
        return {"newton": self.general}

    def hand_over(self, state: Values) -> str | None:
        return "newton" if state["is_lost"] else None

    def size(self, state: Values) -> float:
        return yardstick(float(state["size"]), float(state["peak"]), at_rest=False) or 1.0

    def readings(self, state: Values) -> dict[str, float]:
        return {"residual": min(1.0, float(state["error"]) / self.size(state))}

    def outcome(self, state: Values) -> dict[str, Any]:
        return {"multipliers": state["multipliers"]}

    def _response_shape(self, size: int) -> tuple[int, ...]:
        return 2, size, size

    def _response(self, state: Values, responses: np.ndarray) -> sparse.csr_array:
        """From the total and the prices of the usage, to the total and the usage."""
        on_total = np.hstack([responses[0], responses[1] @ state["usage"].T])
        return sparse.csr_array(np.vstack([on_total, state["usage"] @ on_total]))

    def _announce(self, state: Values, action: Action, point: np.ndarray) -> tuple[Values, Announcement]:
        return state | {"action": int(action), "point": point}, {
            "action": np.uint8(action),
            "point": self._spelt(state, point),
        }

    @staticmethod
    def _spelt(state: Values, point: np.ndarray) -> np.ndarray:
        """The total and the price of each coordinate, from the total and those of the usage."""
        total, prices = np.split(point, [state["usage"].shape[1]])
        return np.stack([total, prices @ state["usage"]]) if len(prices) else total[None]
