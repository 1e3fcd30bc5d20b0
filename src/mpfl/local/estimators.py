"""Gradient estimators: the g of a local step."""

from abc import abstractmethod
from typing import ClassVar

import equinox as eqx

from mpfl.arrays import Array, PyTree
from mpfl.oracles.jax.objective import Batch, Objective


class Estimator(eqx.Module):
    """Subclass this, with `estimate` and perhaps `start` and `oracle_calls`, to add an estimator."""

    needs_table: ClassVar[bool] = False
    """Whether it takes full gradients, which a sampler cannot give."""

    def start(self, objective: Objective, anchor: Array) -> PyTree:
        """The memory with which a round's local steps begin at `anchor`."""
        return None

    @abstractmethod
    def estimate(self, objective: Objective, y: Array, batch: Batch | None, memory: PyTree) -> tuple[Array, PyTree]:
        """The estimate at `y`, and the memory for the next step."""

    def oracle_calls(self, samples: int, steps: int, batch_size: int) -> int:
        """The per-sample gradients that a player's round takes by definition."""
        return steps * batch_size


class SGD(Estimator):
    """The mini-batch gradient."""

    def estimate(self, objective: Objective, y: Array, batch: Batch | None, memory: None) -> tuple[Array, None]:
        return objective.batch_gradient(y, batch), None


class SVRG(Estimator):
    """The batch's gradient at y, less the same batch's at the round's start, plus the full gradient there."""

    needs_table: ClassVar[bool] = True

    def start(self, objective: Objective, anchor: Array) -> tuple[Array, Array]:
        return anchor, objective.gradient(anchor)

    def estimate(self, objective: Objective, y: Array, batch: Batch | None, memory: PyTree) -> tuple[Array, PyTree]:
        anchor, full_gradient = memory
        return objective.batch_difference(y, anchor, batch) + full_gradient, memory

    def oracle_calls(self, samples: int, steps: int, batch_size: int) -> int:
        return samples + 2 * steps * batch_size
