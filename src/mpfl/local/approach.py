"""A rough local solver for a loss whose curvature changes by orders of magnitude: Riedmiller and Braun's Rprop.

It goes by the sign of each partial derivative alone. So a coordinate that adds almost nothing to the loss, such as the
price of a product that nobody buys, is placed as carefully as any other. A line search would not notice it.
"""

import jax
import jax.numpy as jnp

from mpfl.arrays import Array
from mpfl.local.minimiser import Problem
from mpfl.oracles.jax.group import Group
from mpfl.oracles.jax.kernels import kernel
from mpfl.oracles.jax.objective import Objective

STEPS = 100
_GROW, _SHRINK = 1.3, 0.5


@kernel
def approach(group: Group, problems: Problem) -> Array:
    """A point near each member's solution. The sets must be boxes, in which coordinates move independently."""
    return group.map(_approach, problems)


def _approach(member: Group, problem: Problem) -> Array:
    objective = Objective(member, problem.others)

    def iterate(count: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        before, heading, stride = carry
        y = member.project(before + heading * stride)
        gradient = objective.gradient(y) + problem.linear + problem.weight * (y - problem.center)
        defined = jnp.isfinite(gradient).all()
        overshot, onward = gradient * heading > 0, (gradient * heading < 0) & (y != before)
        stride *= jnp.where(overshot | ~defined, _SHRINK, jnp.where(onward, _GROW, 1.0))
        return (
            jnp.where(defined, y, before),
            jnp.where(defined, jnp.where(overshot, 0.0, -jnp.sign(gradient)), heading),
            jnp.where(count == 0, jnp.abs(gradient) / problem.metric / 100, stride),
        )

    still = jnp.zeros_like(problem.start)
    return jax.lax.fori_loop(0, STEPS, iterate, (problem.start, still, still))[0]
