import numpy as np
import mpfl


def loss(own, others, sample, cost):
    price = sample["demand"] - (own.sum() + others.sum())
    return (cost - price) * own.sum()


demand = np.random.default_rng(0).normal(100, 5, size=(3, 365))
firms = [
    mpfl.Player(loss, np.zeros(1), data={"demand": days}, params={"cost": cost}, constraint=mpfl.Box(0.0, 50.0))
    for days, cost in zip(demand, [10.0, 14.0, 22.0])
]
result = mpfl.solve(mpfl.Game(firms))  # nothing to tune
print(result.x, result.message)
