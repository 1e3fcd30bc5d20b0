"""The gradient of a traced loss, and what its form allows to be skipped."""

import math
from functools import lru_cache

import jax

from mpfl.arrays import Array
from mpfl.oracles.jax.program import Plain, Program, Routine
from mpfl.oracles.jax.tracing import trace

OWN, OTHERS, SAMPLE = 0, 1, 2
"""The slots of a loss's arguments. The sample's leaves take those from `SAMPLE` on."""


def gradient_of(loss: Routine) -> Routine:
    """One sample's gradient in the player's own strategy, as a routine with the arguments of `loss`."""
    gradient = _traced_gradient(loss.program)
    return Routine(gradient.program, (*loss.constants, *gradient.constants[len(loss.constants) :]))


def is_poolable(loss: Routine) -> bool:
    """Whether the gradient is affine in the sample, so that its mean over samples is its value at their mean."""
    sample = range(SAMPLE, len(loss.program.arguments))
    # The loss itself must be a polynomial in the sample, to be sure that it is defined at that mean.
    return loss.program.degree_in(sample) < math.inf and _traced_gradient(loss.program).program.degree_in(sample) <= 1


def is_quadratic(loss: Routine) -> bool:
    """Whether the gradient is affine in the player's own strategy."""
    return loss.program.specialised and _traced_gradient(loss.program).program.degree_in([OWN]) <= 1


@lru_cache(maxsize=1024)
def is_twice_differentiable(loss: Program | Plain) -> bool:
    """Whether JAX can push a change of `own` and `others` forward through the gradient."""
    gradient = _traced_gradient(loss)

    def derivative(own: Array, others: Array, sample: list[Array], constants: list[Array]) -> list[Array]:
        routine = Routine(gradient.program, (*constants, *gradient.constants[len(constants) :]))
        return jax.jvp(lambda own, others: routine(own, others, *sample), (own, others), (own, others))[1]

    own, others, *sample = loss.arguments
    try:
        traced = jax.jit(derivative).trace(own, others, sample, list(loss.constant_forms))
        if not loss.specialised:  # a custom_vjp objects only now
            traced.lower()
    except Exception:  # each missing rule has an error of its own
        return False
    return True


@lru_cache(maxsize=1024)
def _traced_gradient(loss: Program | Plain) -> Routine:
    def gradient(own: Array, *rest: Array) -> list[Array]:
        count = len(loss.arguments) - 1
        routine = Routine(loss, rest[count:])
        return [jax.grad(lambda own: routine(own, *rest[:count])[0].sum())(own)]

    return trace(gradient, loss.arguments, parameters=loss.constant_forms)
