"""A player's own set, in a form that can be stacked and compiled."""

from dataclasses import dataclass
from typing import ClassVar

import jax
import numpy as np

from mpfl.arrays import Array
from mpfl.game.constraints import Constraint, Projection
from mpfl.game.shape import Shape
from mpfl.oracles.jax.program import Routine
from mpfl.oracles.jax.tracing import trace


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TracedProjection(Constraint):
    routine: Routine
    takes_metric: ClassVar[bool] = False

    @staticmethod
    def of(projection: Projection, shape: Shape) -> "TracedProjection":
        flat = projection.fit(shape).function
        return TracedProjection(trace(lambda x: [flat(x)], [np.zeros(shape.size)]))

    def fit(self, shape: Shape) -> Constraint:
        return self

    def project(self, point: Array, metric: Array) -> Array:
        return self.routine(point)[0]
