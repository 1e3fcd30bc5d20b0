"""A set that is known only by its projection Π, in a Newton step.

The optimality condition is x = Π(x − r/γ), for the gradient r and any γ > 0. With P the Jacobian of Π there, Newton's
equation for it adds γ·P⁻¹(I − P) to the Hessian, which is vast along the set's normals and zero inside it.
"""

import numpy as np
from scipy import sparse

from mpfl.blas import blas_threads_for
from mpfl.local.sets import Sets
from mpfl.oracles.sparsity import assemble

_SOFTNESS = 1e-8
"""Added to P, which is singular on the boundary."""


def through_projections(
    sets: Sets, x: np.ndarray, gradient: np.ndarray, stiffness: np.ndarray, side: np.ndarray
) -> sparse.csr_array:
    """The term to add to the Hessian. The system's right-hand `side` is changed to match, in place."""
    triplets = []
    for stacked in sets.projections:
        places = stacked.coordinates
        weight = stiffness[places].max(1, keepdims=True)
        point = x[places] - gradient[places] / weight
        nearest, jacobians = sets.projection_derivatives(stacked, point)
        identity = np.eye(places.shape[1])
        jacobians = np.where(np.isfinite(jacobians).all((1, 2), keepdims=True), jacobians, identity)
        with blas_threads_for(len(identity)):
            excess = np.linalg.solve(jacobians + _SOFTNESS * identity, identity - jacobians)
        pushed = side[places] + weight * (point - nearest)
        side[places] = pushed + (excess @ pushed[..., None])[..., 0]
        rows, columns = np.broadcast_arrays(places[:, :, None], places[:, None])
        triplets.append(((weight[..., None] * excess).ravel(), rows.ravel(), columns.ravel()))
    return assemble(triplets, (len(x), len(x)))
