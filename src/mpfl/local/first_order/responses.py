"""Proximal responses: from what the players see to where each of them would move."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from mpfl import randomness
from mpfl.arrays import Array
from mpfl.game.constraints import Box
from mpfl.local.first_order.metric import Metric, remeasure
from mpfl.local.sketch import Sketch
from mpfl.local.spg import minimise
from mpfl.local.work import LocalWork, Proposal, Situation
from mpfl.oracles.jax.group import Group
from mpfl.oracles.jax.kernels import kernel
from mpfl.validation import require_count

_MOST_EVALUATIONS = 200
_MOST_PASSES = 6
"""Of the equilibration, each of which halves the logarithm of the metric's error."""


@dataclass
class Responses:
    """A group's responses. Arrays have a row per member, and `calls` counts per-sample gradients."""

    sketch: Sketch
    intersection: Callable[[np.ndarray, np.ndarray], np.ndarray] | None = None
    """The projection, if the members have constraints beyond the group's one set."""
    calls: int = 0

    def gradient(self, x: np.ndarray, others: np.ndarray) -> np.ndarray:
        self.calls += len(x) * self.sketch.part_samples
        return self.sketch.part.evaluate(x, others)[1]

    def project(self, x: np.ndarray, metric: np.ndarray) -> np.ndarray:
        constraint = self.sketch.part.constraint
        if self.intersection is not None:
            return self.intersection(x, metric)
        if isinstance(constraint, Box):
            return np.clip(x, np.asarray(constraint.lower), np.asarray(constraint.upper))
        return x if constraint is None else np.asarray(_project(self.sketch.part, x, metric))

    def measure(self, x: np.ndarray, others: np.ndarray, prices: np.ndarray, metric: Metric) -> tuple[Metric, int]:
        """The metric at `x`, and for how many members it changed."""
        streams = randomness.derive(0, randomness.Purpose.PROBES, self.sketch.index)
        signs = np.where(randomness.uniform(streams, x.shape[1:]) < 0.5, -1.0, 1.0)
        constraint, first = self.sketch.part.constraint, metric.diagonal
        uniform = constraint is not None and not constraint.takes_metric
        x, changed = self.project(x, first), np.zeros(len(x), bool)
        for _ in range(_MOST_PASSES):
            metric, again = remeasure(
                lambda y: self.gradient(y, others), self.project, x, prices, metric, signs, uniform
            )
            changed |= again
            if not again.any():
                break
        return metric, int(changed.sum())

    def respond(
        self, x: np.ndarray, others: np.ndarray, linear: np.ndarray, metric: np.ndarray, damping: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """y = argmin loss(y; others) + linear·y + ½·damping·Σ metric·(y − x)² over each member's set.

        Returns:
            y, which is NaN where a loss or gradient is not finite, and the projected gradient step that remains there.
            That step does not vanish at a kink.
        """
        inside, stiffness = self.project(x, metric), (1 + damping) * metric
        correction, calls = self.sketch.correction(inside, others)
        found = minimise(
            lambda y: self.sketch.part.evaluate(y, others),
            self.project,
            inside,
            stiffness,
            linear=linear + correction,
            weight=damping * metric,
            center=x,
            max_evaluations=_MOST_EVALUATIONS,
        )
        self.calls += calls + int(found.evaluations.sum()) * self.sketch.part_samples
        remaining = self.project(found.y - found.gradient / stiffness, metric) - found.y
        return np.where(np.isnan(found.value)[:, None], np.nan, found.y), remaining


@kernel
def _project(group: Group, x: Array, metric: Array) -> Array:
    return group.map(Group.project, x, metric)


class ProximalResponse(LocalWork):
    """Move to argmin fᵢ(y) + prices·y + ½ρ Σ Dⱼ(yⱼ − xⱼ)² over the player's set.

    Dⱼ is the curvature that the player measures along coordinate j, so the response does not depend on the units of
    the loss. `Anderson` sets the damping ρ. Under the relay it is 1, and D is measured once.

    Attributes:
        samples: How many samples a player with a sampler draws, once, to stand for its distribution.
    """

    samples: int = 65_536
    traceable: ClassVar[bool] = False

    def __check_init__(self) -> None:
        require_count("samples", self.samples)

    def prepare(self, group: Group, seed: np.uint64) -> Responses:
        return Responses(Sketch.of(group, seed, randomness.Purpose.TABLE, self.samples))

    def start(self, x: np.ndarray, others: np.ndarray) -> Metric:
        return Metric.unit(*x.shape)

    def propose(self, prepared: Responses, situation: Situation, memory: Metric) -> Proposal:
        x, others, free, before = situation.x, situation.others, np.zeros_like(situation.x), prepared.calls
        if (memory.reach < 0).any():
            memory, _ = prepared.measure(x, others, free, memory)
        y, _ = prepared.respond(x, others, free, memory.diagonal, 1.0)
        return Proposal(y, memory, prepared.calls - before)
