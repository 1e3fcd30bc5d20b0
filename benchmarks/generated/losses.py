"""The terms that constructed games add to an affine loss, and their slopes in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import expit

from benchmarks.known import affine_loss


def smooth_loss(own, others, sample, own_block, cross, linear, own_features, other_features, shift, weights):
    features = own_features @ own + other_features @ others + shift
    potential = weights[0] * jnp.logaddexp(0.0, features).sum() + weights[1] * (features**4).sum() / 4
    return affine_loss(own, others, sample, own_block, cross, linear) + potential


def smooth_slopes(features, weights):
    return weights[0] * expit(features) + weights[1] * features**3


def _huber(r):
    inner = jnp.clip(r, -1.0, 0.0)
    return inner * (r - inner / 2)


KINKS = {
    # Convex functions with a kink at 0, and their derivatives everywhere else.
    "abs": (jnp.abs, np.sign),
    "relu": (jax.nn.relu, lambda r: 1.0 * (r > 0)),
    "maximum": (lambda r: jnp.maximum(0.3 * r, -0.7 * r), lambda r: np.where(r > 0, 0.3, -0.7)),
    "minimum": (lambda r: -jnp.minimum(r, 0.0), lambda r: -1.0 * (r < 0)),
    "dead band": (lambda r: jnp.abs(r - jnp.clip(r, -1.0, 0.0)), lambda r: 1.0 * (r > 0) - (r < -1)),
    "huber": (_huber, lambda r: np.clip(r, -1.0, 0.0)),
}


def _kinked_loss(kink):
    def loss(own, others, sample, own_block, cross, linear, weight, rows=None, offsets=None):
        rows, offsets = (rows, offsets) if sample is None else sample
        residuals = (rows * own if sample is None and rows.ndim == 1 else rows @ own) - offsets
        return affine_loss(own, others, None, own_block, cross, linear) + weight * kink(residuals).sum()

    return loss


KINKED_LOSSES = {name: _kinked_loss(kink) for name, (kink, _) in KINKS.items()}
