"""Small learning games. Each client sees few samples of two classes in four, so none does well alone."""

import equinox as eqx
import jax
import numpy as np
import optax

import mpfl

CENTERS = 0.7 * np.random.default_rng(0).standard_normal((4, 12))


def samples(seed, count, classes=range(4)):
    random = np.random.default_rng(seed)
    labels = random.choice(list(classes), count)
    return (CENTERS[labels] + 0.6 * random.standard_normal((count, 12))).astype(np.float32), labels


def client(number):
    return samples(number, 40 + 17 * number, {number % 4, (number + 1) % 4})


def network(seed=0):
    return eqx.nn.MLP(12, 4, 32, 1, key=jax.random.key(seed))


def loss(model, others, batch, pull=0.1):
    fit = optax.softmax_cross_entropy_with_integer_labels(jax.vmap(model)(batch[0]), batch[1]).mean()
    return fit + pull * mpfl.distance(model, others)


def accuracy(model, batch):
    return (jax.vmap(model)(batch[0]).argmax(1) == batch[1]).mean()


def learner(number, loss=loss, model=None, **options):
    options = {"validation": samples(100 + number, 73), "metrics": {"accuracy": accuracy}} | options
    return mpfl.Learner(loss, network() if model is None else model, client(number), **options)


def game(count=4, **options):
    return mpfl.Game([learner(number, **options) for number in range(count)], mpfl.Mean())


def weights(models):
    return np.concatenate(jax.tree.leaves(eqx.filter(models, eqx.is_array)), axis=None)
