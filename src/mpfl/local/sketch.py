"""Large tables and samplers, made cheap enough for a local solver to go over many times."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import jax
import numpy as np

from mpfl import randomness
from mpfl.arrays import Array
from mpfl.game.partition import classify
from mpfl.oracles.jax.derivatives import SAMPLE
from mpfl.oracles.jax.group import Group
from mpfl.oracles.jax.program import Shared
from mpfl.oracles.jax.stacking import form_of, joined

_SKETCH_ROWS = 4096
_CHEAP_VALUES = 2**18
"""Going over so many rows × variables in every round costs less than compiling once."""
_MOST_DRAWN_VALUES = 2**25


@dataclass(frozen=True)
class Sketch:
    """A group on its `whole` table, and on a fixed random `part` of that table if it is large.

    A local solver runs on the part, corrected to have the whole table's gradient at its start. This is SVRG's estimate
    with one fixed batch: a solve costs one pass over the table, and the fixed points are exact.
    """

    whole: Group
    part: Group
    index: np.ndarray
    samples: int

    @staticmethod
    def of(group: Group, seed: np.uint64, purpose: randomness.Purpose, draws: int, least: int = 0) -> "Sketch":
        """A table that is not large is padded to at `least` so many rows."""
        group, index = on_a_table(group, seed, purpose, draws), np.asarray(group.index)
        if group.mean_sample is not None or not group.table:
            # Without the table, players who differ only in its length share their compiled code.
            whole = replace(group, table=(), samples=1)
            return Sketch(whole, whole, index, group.samples)
        rows = max(_SKETCH_ROWS, 16 * group.shape.size)
        if group.samples > 4 * rows:
            chosen = randomness.integers(randomness.derive(seed, purpose, index, 2), (rows,), group.samples)
            return Sketch(group, _with_rows(group, chosen), index, group.samples)
        # So do those whose tables are padded to the same power of two, with rows of no weight.
        places = np.arange(1 << (max(group.samples, least) - 1).bit_length())
        weights = jax.device_put(np.tile((places < group.samples) / group.samples, (len(group), 1)))
        whole = replace(_with_rows(group, places % group.samples), row_weights=weights)
        return Sketch(whole, whole, index, group.samples)

    @property
    def is_exact(self) -> bool:
        """Whether the part is the whole table."""
        return self.part is self.whole

    @property
    def part_samples(self) -> int:
        """The per-sample gradients in one gradient on the part."""
        return self.samples if self.is_exact else self.part.samples

    def correction(self, x: np.ndarray, others: np.ndarray) -> tuple[np.ndarray | float, int]:
        """The linear term that gives the part the whole gradient at the feasible `x`, and its cost in oracle calls."""
        if self.is_exact:
            return 0.0, 0
        whole, part = (group.evaluate(x, others)[1] for group in (self.whole, self.part))
        return whole - part, len(x) * (self.samples + self.part.samples)


def on_whole_tables(
    groups: list[Group], seed: np.uint64, purpose: randomness.Purpose, draws: int
) -> Iterator[tuple[Group, list[int], int]]:
    """Groups that differ only in the length of their tables are joined, so that one call serves them all.

    Yields each joined group, the places of its parts among `groups`, and the samples of all its members.
    """
    sketches: dict[int, Sketch] = {}
    for places in classify([each.loss.program for each in groups]).values():
        alike = [groups[place] for place in places]
        cheap = _CHEAP_VALUES // (sum(map(len, alike)) * alike[0].shape.size)
        least = min(max(each.samples for each in alike), cheap)
        sketches |= {place: Sketch.of(groups[place], seed, purpose, draws, least) for place in places}
    wholes = [sketches[place].whole for place in range(len(groups))]
    for places in classify(list(map(form_of, wholes))).values():
        samples = sum(len(groups[place]) * sketches[place].samples for place in places)
        yield joined([wholes[place] for place in places]), places, samples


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
