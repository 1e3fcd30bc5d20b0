from pathlib import Path

import numpy as np

import mpfl

roster = mpfl.Roster({"alder": np.zeros(1), "birch": np.zeros(1)}, observe=mpfl.Sum())


def loss(own, others, demand):
    return -((demand - own - others) * own).sum()


def player(name):
    demand = np.loadtxt(Path(__file__).parent / f"{name}.txt")
    return mpfl.Player(loss, np.zeros(1), data=demand, name=name)


def files(name):
    return [f"{name}.txt"] if name else []
