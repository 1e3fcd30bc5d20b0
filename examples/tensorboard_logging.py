"""Log each round of training for `tensorboard --logdir runs`. It needs `pip install tensorboardX`."""

import equinox as eqx
import jax
import numpy as np
from tensorboardX import SummaryWriter

import mpfl


def squared_error(model, batch):
    return ((jax.vmap(model)(batch[0]) - batch[1]) ** 2).mean()


def loss(model, others, batch):
    return squared_error(model, batch) + 0.01 * mpfl.distance(model, others)


def samples(seed):
    x = np.random.default_rng(seed).uniform(-3, 3, (200, 1))
    return x, np.sin(x)


model = eqx.nn.MLP(1, 1, 32, 2, key=jax.random.key(0))
learners = [
    mpfl.Learner(loss, model, samples(seed), validation=samples(10 + seed), metrics={"mse": squared_error})
    for seed in range(3)
]

with SummaryWriter("runs") as writer:

    def log(progress):
        for name, value in progress.metrics.items():
            writer.add_scalar(name, value, progress.round)

    print(mpfl.solve(mpfl.Game(learners, mpfl.Mean()), callback=log).message)
