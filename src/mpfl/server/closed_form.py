"""The server's half of Newton's method for players with quadratic losses, whose steps have a closed form."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from scipy import sparse

from mpfl.blas import one_blas_thread
from mpfl.game.roster import Roster
from mpfl.local.separable.work import Action
from mpfl.messages.message import Announcement, Message, Summed, Values
from mpfl.server.accuracy import yardstick
from mpfl.server.newton.barrier import aim
from mpfl.server.newton.prices import Prices, SharedRows
from mpfl.server.newton.system import System
from mpfl.server.strategy import ServerStrategy, Setting
from mpfl.status import Status

_PATIENCE = 10
"""Rounds without halving the gap or the error, after which the general method takes over."""


@dataclass(frozen=True)
class ClosedForm(ServerStrategy):
    """It has no safeguard of its own: wherever it is unfit, slow or in doubt, it hands over to `general`.

    The gradients are affine, so the point at which the players linearise does not change their step.
    """

    general: ServerStrategy
    honours_shared: ClassVar[bool] = True

    @abstractmethod
    def shapes(self, roster: Roster) -> tuple[int, tuple[int, ...]]:
        """The length of the vectors that the players send, and the shape of their responses."""

    @cached_property
    @abstractmethod
    def to_outputs(self) -> sparse.csr_array | None:
        """From such a vector to the *outputs*: the total, and then the usage of the shared rows. `None` if unknown."""

    @abstractmethod
    def response(self, sent: np.ndarray) -> sparse.csr_array:
        """Of the outputs to the *point*: the total, and then the prices of the usage."""

    @abstractmethod
    def announced(self, point: np.ndarray) -> np.ndarray:
        """As it is announced."""

    def opening(self, roster: Roster) -> Mapping[str, Message]:
        return {"unfit": Summed((), "int32"), "seen": Summed((self.shapes(roster)[0],))}

    def init(self, setting: Setting) -> tuple[Values, Announcement]:
        shared, seen = setting.roster.shared, setting.opening["seen"]
        is_lost = bool(setting.opening["unfit"]) or self.to_outputs is None or setting.tol is None
        state: Values = {"is_lost": is_lost, "idle": 0, "size": 0.0, "peak": 0.0, "is_stopped": False}
        state |= {"gap": 0.0, "least_gap": math.inf, "error": math.inf, "least_error": math.inf}
        state["multipliers"] = np.zeros(0 if shared is None else len(shared.lower))
        point = seen if self.to_outputs is None else self._with_prices(self.to_outputs @ seen, 0.0)
        return self._announce(state, Action.LEAVE if is_lost else Action.START, point)

    def messages(self, state: Values) -> Mapping[str, Message]:
        size, responses = self.shapes(self.setting.roster)
        vector = Summed((size,), finite=False)
        if state["action"] > Action.STEP:
            return {"seen": vector, "size": Summed(finite=False)}
        asked = {"seen": vector, "move": vector, "per_barrier": vector, "gap": Summed((2,), finite=False)}
        asked["responses"] = Summed(responses, finite=False)
        if state["action"] == Action.START:
            return asked | {"reach": vector, "energy": Summed(finite=False)}
        return asked | {"progress": Summed((3,), finite=False)}

    @one_blas_thread()
    def step(self, state: Values, received: Values) -> tuple[Values, Announcement]:
        state, point, to_outputs, observed = dict(state), state["point"], self.to_outputs, self._observed
        assert to_outputs is not None
        if not all(np.isfinite(each).all() for each in received.values()):
            return self._announce(state | {"is_lost": True}, Action.LEAVE, point)
        outputs, shared, steps = to_outputs @ received["seen"], self._shared, 1.0
        if state["action"] > Action.STEP:
            state["size"] = math.sqrt(received["size"])
            return self._announce(state, Action.REST, self._with_prices(outputs, point[observed:]))

        if state["action"] == Action.START:
            state["reach"], state["energy"] = abs(to_outputs) @ received["reach"], float(received["energy"]) or 1.0
            state["prices"] = np.array(shared.first(outputs[observed:], state["reach"][observed:], state["energy"]))
        else:
            state["size"], state["error"] = np.sqrt(received["progress"][1:])
            steps, state["peak"] = received["progress"][0] / len(self.setting.roster), max(state["peak"], state["size"])
        prices, rows = Prices(*state["prices"]), shared.at(outputs[observed:])
        system = System(self.response(received["responses"]), observed, rows, prices, state["reach"], state["energy"])
        free = to_outputs @ received["move"] + self._with_prices(outputs - point, 0.0)
        surplus = rows.on_usage(prices.price) - point[observed:]

        gap = (received["gap"][0] + prices.products().sum()) / max(received["gap"][1] + len(prices.products()), 1)
        barrier, _, keep = aim(gap, state["gap"], steps)
        affine = system.solve(free, surplus, 0.0)
        move = system.solve(free + barrier * (to_outputs @ received["per_barrier"]), surplus, barrier)
        price = prices.price + affine.prices.price
        state["multipliers"] = shared.by_row(np.where((prices.weight > 0) & (price < prices.price / 10), 0.0, price))
        missed = shared.violation(rows.values + rows.jacobian @ affine.usage)
        tol, scale = self.setting.tol or 0.0, rows.scale(state["reach"][observed:])
        is_negative = (price < -tol * state["energy"] / scale) & (prices.weight > 0)
        if state["error"] <= tol * self.size(state) and (missed <= tol * scale).all() and not is_negative.any():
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
            "affine": self.announced(point + affine.point),
            "numbers": np.array([barrier, keep]),
        }

    def terminate(self, state: Values) -> Status | None:
        if state["action"] != Action.REST:
            return None
        return Status.STALLED if state["is_stopped"] else Status.CONVERGED

    def most_bits_down(self, state: Values) -> int:
        return 64 * len(self.setting.roster) * (2 * self.announced(state["point"]).size + 3)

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
        shape, outcome = self.setting.roster.total, {"multipliers": state["multipliers"]}
        if shape is None or self.to_outputs is None or shape.size != self._observed:
            return outcome
        return outcome | {"total": shape.unravel(state["point"][: shape.size])}

    @cached_property
    def _shared(self) -> SharedRows:
        return SharedRows(self.setting.roster.shared)

    @cached_property
    def _observed(self) -> int:
        assert self.to_outputs is not None
        shared = self.setting.roster.shared
        return int(self.to_outputs.shape[0] - (0 if shared is None else shared.size))

    def _with_prices(self, outputs: np.ndarray, prices: np.ndarray | float) -> np.ndarray:
        return np.append(outputs[: self._observed], prices + np.zeros(len(outputs) - self._observed))

    def _announce(self, state: Values, action: Action, point: np.ndarray) -> tuple[Values, Announcement]:
        return state | {"action": int(action), "point": point}, {
            "action": np.uint8(action),
            "point": self.announced(point),
        }
