"""Small strategies that between them use the whole protocol."""

from dataclasses import dataclass

import numpy as np

import mpfl
from mpfl.local.check import Check


class Descent(mpfl.Work):
    """Projected gradient steps against the announced total."""

    def __init__(self, hosted):
        self.hosted, self.x, self.held = hosted, hosted.feasible(hosted.start), {}

    def rows(self):
        return self.x.reshape(len(self.hosted.indices), -1)

    def others(self):
        return self.hosted.grouping.split((self.held["total"] - self.rows()).ravel())

    def opening(self):
        return {"total": self.rows().sum(0)}

    def commit(self, announcement):
        self.held = dict(announcement)

    def propose(self, round):
        hosted = self.hosted
        if "check" in self.held:
            self.held |= Check(hosted)(self.x, hosted.grouping.join(self.others()), np.zeros(0), *self.held["check"])
            return {"discontent": (~self.held["content"]).sum()}
        known = zip(hosted.groups, hosted.grouping.split(self.x), self.others(), strict=True)
        gradient = hosted.grouping.join([group.evaluate(x, others)[1] for group, x, others in known])
        before, self.x = self.x, hosted.feasible(self.x - self.held["step"] * gradient)
        self.oracle_calls = sum(len(group) * group.samples for group in hosted.groups)
        return {"total": self.rows().sum(0), "squares": [((self.x - before) ** 2).sum(), self.x @ self.x]}

    def report(self):
        return {"x": self.x} | {
            name: self.held[name] for name in ("gains", "distances", "content") if name in self.held
        }

    def snapshot(self):
        return self.held | {"x": self.x}

    def restore(self, snapshot):
        self.held = dict(snapshot)
        self.x = self.held.pop("x")


class KeepingAnswers(Descent):
    def commit(self, announcement):
        if announcement:
            super().commit(announcement)


@dataclass
class OnSums(mpfl.ServerStrategy):
    """Sees only sums, checks in a round of its own, and may hand over to longer steps after three rounds."""

    step_size: float = 0.2
    then: float | None = None
    checks_itself = True

    def work(self, hosted):
        return KeepingAnswers(hosted)

    def opening(self, roster):
        return {"total": mpfl.Summed((int(roster.sizes[0]),))}

    def init(self, setting):
        total = setting.opening["total"]
        state = {"total": total, "squares": np.ones(2), "rounds": 0, "checking": False, "discontent": -1}
        return state, {"total": total, "step": np.array(self.step_size)}

    def messages(self, state):
        if state["checking"]:
            return {"discontent": mpfl.Summed((), "int32")}
        return {"total": mpfl.Summed(state["total"].shape), "squares": mpfl.Summed((2,), finite=False)}

    def step(self, state, received):
        state = state | received | {"rounds": state["rounds"] + 1}
        if state["checking"]:
            return state, {}
        if self.readings(state)["residual"] < (self.setting.tol or 0) / 100:
            return self.closing(state)
        return state, {"total": state["total"], "step": np.array(self.step_size)}

    def closing(self, state):
        check = np.array([np.sqrt(state["squares"][1]), self.setting.tol])
        return state | {"checking": True}, {"total": state["total"], "check": check}

    def most_bits_down(self, state):
        return 64 * (state["total"].size + 2) * len(self.setting.roster)

    def terminate(self, state):
        if state["discontent"] < 0:
            return None
        return mpfl.Status.STALLED if state["discontent"] else mpfl.Status.CONVERGED

    def readings(self, state):
        return {"residual": np.sqrt(state["squares"][0] / state["squares"][1]), "step_size": self.step_size}

    def successors(self):
        return {} if self.then is None else {"longer": OnSums(self.then)}

    def hand_over(self, state):
        return "longer" if self.then is not None and state["rounds"] == 3 else None


def on_sums(**settings):
    return mpfl.Method(mpfl.pearl_sgd(1.0, 1).local, server=OnSums(**settings), name="on-sums")
