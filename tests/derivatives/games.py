import numpy as np

import mpfl


def firm_loss(own, others, sample, cost, demand=100.0):
    return ((cost - demand + own + others) * own).sum()


def cournot(costs, constraint=None, shared=None):
    players = [mpfl.Player(firm_loss, np.zeros(1), params={"cost": cost}, constraint=constraint) for cost in costs]
    return mpfl.Game(players, mpfl.Sum(), shared)


def cournot_jacobian(firms):
    """Of the outputs in the costs, where nothing binds."""
    return 1 / (firms + 1) - np.eye(firms)


def alone(loss, constraint=None, size=1, **arguments):
    return mpfl.Game(
        [mpfl.Player(lambda own, _, sample: loss(own).sum(), np.ones(size), constraint=constraint, **arguments)]
    )
