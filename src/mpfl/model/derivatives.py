"""The gradient of a traced loss, and what its form allows to be skipped."""

from functools import lru_cache

import jax

from mpfl.arrays import Array
from mpfl.model.program import Program, Routine, trace

OWN, OTHERS, SAMPLE = 0, 1, 2
"""The slots of a loss's arguments. The sample's leaves take those from `SAMPLE` on."""


def gradient_of(loss: Routine) -> Routine:
    """One sample's gradient in the player's own strategy, as a routine with the arguments of `loss`."""
    gradient = _traced_gradient(loss.program)
    return Routine(gradient.program, (*loss.constants, *gradient.constants[len(loss.constants) :]))


def is_poolable(loss: Routine) -> bool:
    """Whether the gradient is affine in the sample, so that its mean over samples is its value at their mean."""
    return _traced_gradient(loss.program).program.is_affine_in(range(SAMPLE, len(loss.program.arguments)))


def is_quadratic(loss: Routine) -> bool:
    """Whether the gradient is affine in the player's own strategy."""
    return _traced_gradient(loss.program).program.is_affine_in([OWN])


@lru_cache(maxsize=1024)
def _traced_gradient(loss: Program) -> Routine:
    def gradient(own: Array, *rest: Array) -> list[Array]:
        count = len(loss.arguments) - 1
        routine = Routine(loss, rest[count:])
        return [jax.grad(lambda own: routine(own, *rest[:count])[0])(own)]

    return trace(gradient, loss.arguments, origin=loss, parameters=loss.constant_forms)
