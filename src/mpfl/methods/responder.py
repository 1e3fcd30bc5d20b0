"""Best responses and sensitivities for a group of players, at a cost that large tables do not multiply."""

import math
from dataclasses import dataclass, replace

import jax
import numpy as np

from mpfl.arrays import Array, to_numpy
from mpfl.methods import sensitivity
from mpfl.methods.minimiser import Problem, Solution, evaluate, minimise
from mpfl.methods.sensitivity import Sensitivity
from mpfl.model import randomness
from mpfl.model.group import Group
from mpfl.model.program import Shared

_SKETCH_ROWS = 4096
_MOST_DRAWN_VALUES = 2**25


@dataclass(frozen=True)
class Responder:
    """A group on a table, with a fixed random `sketch` of that table if it is large.

    The local solver then runs on the sketch, corrected to have the whole table's gradient at the anchor. This is SVRG's
    estimate with one fixed batch: a solve costs one pass over the table, and the fixed points are exact.
    """

    group: Group
    sketch: Group
    index: np.ndarray

    @staticmethod
    def of(group: Group, seed: np.uint64, purpose: randomness.Purpose, draws: int) -> "Responder":
        """A sampler is replaced by a table of `draws` samples, or of as many as fit in 256 MB a group."""
        index = np.asarray(group.index)
        streams = randomness.derive(seed, purpose, index)
        if group.sampler is not None:
            values = sum(math.prod(form.shape) for form in group.loss.program.arguments[2:])
            draws = max(min(draws, 256), min(draws, _MOST_DRAWN_VALUES // max(1, values * len(group))))
            group = group.with_table(tuple(_draw(group, randomness.words(streams, (draws,)))), draws)
        rows = max(_SKETCH_ROWS, 16 * group.shape.size)
        if group.mean_sample is not None or group.samples <= 4 * rows:
            return Responder(group, group, index)
        chosen = randomness.integers(streams, (rows,), group.samples)
        table = tuple(
            np.asarray(leaf.array)[chosen]
            if isinstance(leaf, Shared)
            else np.asarray(leaf)[np.arange(len(group))[:, None], chosen]
            for leaf in group.table
        )
        return Responder(group, replace(group, table=jax.device_put(table), samples=rows), index)

    def correction(self, x: np.ndarray, others: np.ndarray) -> tuple[np.ndarray, int]:
        """The linear term that gives the sketch the whole table's gradient at `x`, and its cost in oracle calls."""
        if self.sketch is self.group:
            return np.zeros_like(x), 0
        whole, sketched = (np.asarray(evaluate(group, x, others)[1]) for group in (self.group, self.sketch))
        return whole - sketched, len(self.group) * (self.group.samples + self.sketch.samples)

    def minimise(self, problem: Problem) -> tuple[Solution, int]:
        """The solution on the sketch, and its cost in oracle calls."""
        solution = to_numpy(minimise(self.sketch, problem))
        return solution, int(solution.evaluations.sum()) * self.sketch.samples

    def measure(
        self, x: np.ndarray, others: np.ndarray, scales: tuple[np.ndarray, np.ndarray] | None
    ) -> tuple[Sensitivity, int]:
        """The sensitivities at `x`, and their cost in oracle calls."""
        scale, others_scale = scales or (np.ones_like(x), np.ones_like(others))
        streams = randomness.derive(0, randomness.Purpose.PROBES, self.index)
        found = to_numpy(sensitivity.measure(self.sketch, x, others, scale, others_scale, streams))
        products = 3 * sensitivity.probe_count(x.shape[1] + others.shape[1])
        return sensitivity.fill_gaps(found, x, scale), len(x) * (1 + products) * self.sketch.samples


@jax.jit
def _draw(group: Group, streams: Array) -> list[Array]:
    return group.map(lambda member, keys: jax.vmap(member.sampler)(keys), randomness.as_key(streams))
