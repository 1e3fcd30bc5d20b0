"""Add a server strategy: heavy-ball momentum on the players' increments."""

from dataclasses import dataclass

import numpy as np

import mpfl


@dataclass
class Momentum(mpfl.ServerStrategy):
    beta: float = 0.7

    def init(self, setting):
        x = setting.opening["x"]
        return {"x": x, "velocity": np.zeros_like(x), "residual": 1.0}, self.point(x)

    def messages(self, state):
        return {"increment": mpfl.Compressed()}

    def step(self, state, received):
        velocity = self.beta * state["velocity"] + received["increment"]
        x = state["x"] + velocity
        return {"x": x, "velocity": velocity, "residual": np.linalg.norm(velocity) / np.linalg.norm(x)}, self.point(x)

    def terminate(self, state):
        if not np.isfinite(state["residual"]):
            return mpfl.Status.DIVERGED
        return mpfl.Status.CONVERGED if state["residual"] < (self.setting.tol or 0) / 10 else None

    def readings(self, state):
        return {"residual": state["residual"]}


if __name__ == "__main__":
    game, plain = mpfl.games.spectrum(), mpfl.pearl_sgd(step_size=1e-3, local_steps=20)
    for method in (plain, mpfl.Method(plain.local, server=Momentum(), name="momentum")):
        print(method.name, mpfl.solve(game, method, tol=1e-6))
