"""How strongly a player's gradient answers to each variable, measured on the player's own side."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mpfl import randomness
from mpfl.arrays import Array
from mpfl.oracles.jax.group import Group
from mpfl.oracles.jax.kernels import kernel
from mpfl.oracles.jax.objective import Objective

_MOST_PROBES = 32


class Sensitivity(NamedTuple):
    """Norms of the player's rows J of the game's Jacobian, when each variable is measured in a given scale."""

    stiffness: Array
    """For each own coordinate: the norm of its row, per unit of that coordinate."""
    curvature: Array
    """The same over the player's own columns only."""
    influence: Array
    """For each variable, own ones first: the norm of its column once the rows are normalised."""
    gradient: Array


def probe_count(variables: int) -> int:
    return min(_MOST_PROBES, 1 << (variables - 1).bit_length())


@kernel
def measure(group: Group, x: Array, others: Array, scale: Array, others_scale: Array, streams: Array) -> Sensitivity:
    """Estimate the norms from products with J and its transpose. They are exact for up to 32 variables."""
    return group.map(_measure, x, others, scale, others_scale, streams)


def _measure(member: Group, x: Array, others: Array, scale: Array, others_scale: Array, stream: Array) -> Sensitivity:
    size = len(x)
    scales = jnp.concatenate([scale, others_scale])
    signs = jnp.where(randomness.uniform(stream, scales.shape) < 0.5, -1.0, 1.0)
    count = probe_count(len(scales))

    def probe(number: Array) -> Array:
        # Rows of a Hadamard matrix: orthogonal, which random signs alone are not.
        return jnp.where(jax.lax.population_count(jnp.arange(len(scales)) & number) & 1, -signs, signs)

    gradient, forward = jax.linearize(
        lambda point: Objective(member, point[size:]).gradient(point[:size]),
        jnp.concatenate([member.project(x), others]),
    )
    backward = jax.linear_transpose(forward, scales)

    def root_mean_square(product: Array, shape: tuple[int, ...]) -> Array:
        total = jax.lax.fori_loop(0, count, lambda number, total: total + product(probe(number)) ** 2, jnp.zeros(shape))
        return jnp.nan_to_num(jnp.sqrt(total / count), posinf=0.0)

    own = jnp.arange(len(scales)) < size
    parts = jnp.stack([jnp.where(own, scales, 0.0), jnp.where(own, 0.0, scales)])
    curvature, coupling = root_mean_square(lambda signs: jax.vmap(forward)(parts * signs[None]), (2, size))
    norms = jnp.hypot(curvature, coupling)
    inverse = jnp.where(norms > 0, 1 / norms, 0.0)
    influence = root_mean_square(lambda signs: backward(signs[:size] * inverse)[0] * scales, scales.shape)
    return Sensitivity(norms / scale, curvature / scale, influence, gradient)


def fill_gaps(found: Sensitivity, x: np.ndarray, scale: np.ndarray) -> Sensitivity:
    """Give a stiffness to coordinates in which the loss is linear, from the player's others or else from its slope."""
    weighted = found.stiffness * scale**2
    known = weighted > 0
    counts = known.sum(1, keepdims=True)
    typical = np.exp(np.log(np.where(known, weighted, 1.0)).sum(1, keepdims=True) / np.maximum(counts, 1))
    slope = np.linalg.norm(np.nan_to_num(found.gradient, posinf=0.0, neginf=0.0) * scale, axis=1, keepdims=True)
    reach = np.maximum(np.linalg.norm(x / scale, axis=1, keepdims=True), 1.0)
    guess = np.where(counts > 0, typical, np.where(slope > 0, slope / reach, 1.0))
    return found._replace(stiffness=np.where(known, found.stiffness, guess / scale**2))
