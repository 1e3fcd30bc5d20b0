"""Best responses and sensitivities for a group of players, at a cost that large tables do not multiply."""

import math
from dataclasses import dataclass, replace

import jax
import numpy as np

from mpfl import randomness
from mpfl.arrays import Array, to_numpy
from mpfl.game.constraints import Box
from mpfl.local import approach, sensitivity
from mpfl.local.minimiser import Problem, Solution, evaluate, minimise
from mpfl.local.sensitivity import Sensitivity
from mpfl.oracles.jax.derivatives import SAMPLE
from mpfl.oracles.jax.group import Group
from mpfl.oracles.jax.program import Shared

_SKETCH_ROWS = 4096
_MOST_DRAWN_VALUES = 2**25


@dataclass(frozen=True)
class Responder:
    """A group on a table, with a fixed random `sketch` of that table if it is large.

    The local solver then runs on the sketch, corrected to have the whole table's gradient at the anchor. This is SVRG's
    estimate with one fixed batch: a solve costs one pass over the table, and the fixed points are exact.
    """

    whole: Group
    sketch: Group
    index: np.ndarray
    samples: int

    @staticmethod
    def of(group: Group, seed: np.uint64, purpose: randomness.Purpose, draws: int) -> "Responder":
        group, index = on_a_table(group, seed, purpose, draws), np.asarray(group.index)
        if group.mean_sample is not None or not group.table:
            # Without the table, players who differ only in its length share their compiled code.
            whole = replace(group, table=(), samples=1)
            return Responder(whole, whole, index, group.samples)
        rows = max(_SKETCH_ROWS, 16 * group.shape.size)
        if group.samples > 4 * rows:
            chosen = randomness.integers(randomness.derive(seed, purpose, index, 2), (rows,), group.samples)
            return Responder(group, _with_rows(group, chosen), index, group.samples)
        # So do those whose tables are padded to the same power of two, with rows of no weight.
        places = np.arange(1 << (group.samples - 1).bit_length())
        weights = Shared(jax.device_put((places < group.samples) / group.samples))
        whole = replace(_with_rows(group, places % group.samples), row_weights=weights)
        return Responder(whole, whole, index, group.samples)

    @property
    def is_exact(self) -> bool:
        """Whether the sketch is the whole table."""
        return self.sketch is self.whole

    @property
    def _sketch_samples(self) -> int:
        return self.samples if self.is_exact else self.sketch.samples

    def correction(self, x: np.ndarray, others: np.ndarray) -> tuple[np.ndarray, int]:
        """The linear term that gives the sketch the whole table's gradient at `x`, and its cost in oracle calls."""
        if self.is_exact:
            return np.zeros_like(x), 0
        whole, sketched = (np.asarray(evaluate(group, x, others)[1]) for group in (self.whole, self.sketch))
        return whole - sketched, len(x) * (self.samples + self.sketch.samples)

    def minimise(self, problem: Problem) -> tuple[Solution, np.ndarray]:
        """The solution on the sketch, and each member's oracle calls."""
        solution = to_numpy(minimise(self.sketch, problem))
        return solution, solution.evaluations * self._sketch_samples

    def approach(self, problem: Problem) -> tuple[np.ndarray, np.ndarray]:
        """A rough solution that depends little on the metric, and each member's oracle calls."""
        if not isinstance(self.sketch.constraint, Box | None):
            solution, calls = self.minimise(problem)
            return solution.y, calls
        calls = np.full(len(self.index), approach.STEPS * self._sketch_samples)
        return np.asarray(approach.approach(self.sketch, problem)), calls

    def measure(
        self, x: np.ndarray, others: np.ndarray, scales: tuple[np.ndarray, np.ndarray] | None
    ) -> tuple[Sensitivity, np.ndarray]:
        """The sensitivities at `x`, and each member's oracle calls."""
        scale, others_scale = scales or (np.ones_like(x), np.ones_like(others))
        streams = randomness.derive(0, randomness.Purpose.PROBES, self.index)
        found = to_numpy(sensitivity.measure(self.sketch, x, others, scale, others_scale, streams))
        products = 3 * sensitivity.probe_count(x.shape[1] + others.shape[1])
        return sensitivity.fill_gaps(found, x, scale), np.full(len(x), (1 + products) * self._sketch_samples)


def on_a_table(group: Group, seed: np.uint64, purpose: randomness.Purpose, draws: int) -> Group:
    """Replace a sampler by a table of `draws` samples, or of as many as fit in 256 MB a group."""
    if group.sampler is None:
        return group
    values = sum(math.prod(form.shape) for form in group.loss.program.arguments[SAMPLE:])
    draws = max(min(draws, 256), min(draws, _MOST_DRAWN_VALUES // max(1, values * len(group))))
    streams = randomness.words(randomness.derive(seed, purpose, np.asarray(group.index)), (draws,))
    return group.with_table(tuple(_draw(group, streams)), draws)


def _with_rows(group: Group, rows: np.ndarray) -> Group:
    """The group on these rows of its table: the same for all members, or a list for each."""

    def take(leaf: Array) -> Array:
        if not isinstance(leaf, Shared):
            return np.asarray(leaf)[np.arange(len(group))[:, None], rows]
        taken = np.asarray(leaf.array)[rows]
        return Shared(taken) if rows.ndim == 1 else taken

    return replace(group, table=jax.device_put(tuple(map(take, group.table))), samples=rows.shape[-1])


@jax.jit
def _draw(group: Group, streams: Array) -> list[Array]:
    return group.map(lambda member, keys: member.draw(keys), randomness.as_key(streams))
