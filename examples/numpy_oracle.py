"""Firms whose losses are written in NumPy, with derivatives by hand."""

import numpy as np

import mpfl


class Firm(mpfl.Oracle):
    """Sells `own` in each hour at the price demand − own − others, and pays cost·own²/2 to produce it."""

    def value_and_gradient(self, own, others, batch, cost):
        price = batch.mean(0) - own - others  # the batch holds some days of demand
        return cost * own @ own / 2 - price @ own, (cost + 1) * own - price

    def second_derivatives(self, own, others, batch, cost):  # optional
        return (cost + 2) * np.eye(len(own)), np.eye(len(own))


def market(costs=(1.0, 2.0, 4.0)):
    demand = np.random.default_rng(0).uniform(8, 12, size=(50, 4))
    firms = [mpfl.Player(Firm(), np.zeros(4), demand, {"cost": cost}, mpfl.Box(0, np.inf)) for cost in costs]
    return mpfl.Game(firms, observe=mpfl.Sum())


if __name__ == "__main__":
    print(mpfl.solve(market()).x)
    print(mpfl.solve(market(), mpfl.pearl_svrg(0.02, local_steps=5, batch_size=4), runner="grpc").x)
