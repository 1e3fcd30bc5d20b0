import numpy as np

import mpfl


def loss(own, others, sample, cost):
    price = sample["demand"] - (own.sum() + others.sum())
    return (cost - price) * own.sum()

rng = np.random.default_rng(0)
costs = {"alder": 10.0, "birch": 14.0, "cedar": 22.0}
players = [
    mpfl.Player(
        loss,
        x0=np.zeros(1),
        data={"demand": rng.normal(100, 5, size=365)},
        params={"cost": cost},
        constraint=mpfl.Box(0.0, 50.0),
        name=name,
    )
    for name, cost in costs.items()
]

result = mpfl.solve(mpfl.Game(players))
print(result.message, dict(zip(result.names, result.x)))

assert result.converged and result.check.gains.max() < 1e-9

check = mpfl.check_equilibrium(mpfl.Game(players), [[20.0], [20.0], [20.0]])
print(check.discontent, check.gains)

game = mpfl.Game(players, observe=mpfl.Sum())
assert np.allclose(mpfl.solve(game).x, result.x)

from scipy.optimize import LinearConstraint

capped = mpfl.solve(mpfl.Game(players, mpfl.Sum(), shared=LinearConstraint([[1, 1, 1]], ub=50)))
assert np.isclose(np.sum(capped.x), 50)
print("price of the cap:", capped.multipliers[0])

method = mpfl.c_pearl_svrg(step_size=1e-2, local_steps=10, batch_size=10, compressor=mpfl.Quantize(4))
paper = mpfl.solve(game, method, reference=result.x)
print(paper.rounds, "rounds against", result.rounds, "and a final error of", paper.history["error"][-1])

rehearsal = mpfl.solve(game, runner="grpc")
assert np.allclose(rehearsal.x, result.x)
