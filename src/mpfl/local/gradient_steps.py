"""The local work of the paper's Algorithm 1."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from mpfl import randomness
from mpfl.arrays import Array, PyTree, to_numpy
from mpfl.errors import InputError
from mpfl.local.estimators import Estimator
from mpfl.local.work import LocalWork, Proposal, Situation
from mpfl.oracles.jax.group import Group
from mpfl.oracles.jax.objective import Objective
from mpfl.validation import (
    MOST_BATCH,
    MOST_LOCAL_STEPS,
    MOST_NUMBERS,
    require_count,
    require_positive,
    require_room,
)

StepSize = float | Callable[[Array], Array] | str
"""A number, a schedule from the global step k to γ_k (as Optax's are), or `"theory"`."""


class GradientSteps(LocalWork):
    """`local_steps` times y ← y − γ_k·(g + proximal·(y − x)), projected onto the player's set if it has one."""

    estimator: Estimator
    step_size: Array
    local_steps: int
    batch_size: int | None
    proximal: Array | None

    def __init__(
        self,
        estimator: Estimator,
        step_size: StepSize,
        local_steps: int,
        batch_size: int | None = None,
        proximal: float | None = None,
    ) -> None:
        require_count("local_steps", local_steps, MOST_LOCAL_STEPS)
        if batch_size is not None:
            require_count("batch_size", batch_size, MOST_BATCH)
        self.estimator = estimator
        # Numbers are held as arrays, so that another value needs no new compilation.
        given = callable(step_size) or (isinstance(step_size, str) and step_size == "theory")
        self.step_size = step_size if given else _positive("step_size", step_size)
        self.local_steps = int(local_steps)
        self.batch_size = None if batch_size is None else int(batch_size)
        self.proximal = None if proximal is None or proximal == 0 else _positive("proximal", proximal)

    def prepare(self, group: Group, seed: np.uint64) -> Group:
        if group.sampler is not None and (self.estimator.needs_table or self.batch_size is None):
            raise InputError("its data is a sampler, which has no full gradient: use an SGD method with a batch_size")
        if batch_size := self._batch_size(group):
            draws, table = len(group) * batch_size, sum(column.size for column in jax.tree.leaves(group.table))
            require_room(f"drawing {self.local_steps:,} batches of {batch_size:,}", draws * self.local_steps)
            if table:
                batch = table // group.samples * batch_size
                require_room(f"a batch of {batch_size:,}", batch, max(table, MOST_NUMBERS))
        return group

    def propose(self, prepared: Group, situation: Situation, memory: None) -> Proposal:
        drawn_for = situation.first_round + situation.round
        streams = randomness.derive(situation.seed, randomness.Purpose.BATCHES, prepared.index, drawn_for)
        target = to_numpy(
            _descend(self, prepared, situation.x, situation.others, streams, np.int64(0) + situation.round)
        )
        batch_size = self._batch_size(prepared) or prepared.samples
        calls = len(prepared) * self.estimator.oracle_calls(prepared.samples, self.local_steps, batch_size)
        return Proposal(target, None, calls)

    def _batch_size(self, group: Group) -> int | None:
        return self.batch_size if group.table or group.sampler else None


@eqx.filter_jit
def _descend(work: GradientSteps, group: Group, x: Array, others: Array, streams: Array, round: Array) -> Array:
    steps = round * work.local_steps + jnp.arange(work.local_steps)
    step_sizes = jax.vmap(work.step_size)(steps) if callable(work.step_size) else None
    batch_size = work._batch_size(group)

    def descend(member: Group, x: Array, others: Array, stream: Array) -> Array:
        objective = Objective(member, others)
        anchor = member.project(x)

        def step(carry: tuple[Array, PyTree], draw: PyTree) -> tuple[tuple[Array, PyTree], None]:
            (y, memory), (batch, step_size) = carry, draw
            estimate, memory = work.estimator.estimate(objective, y, batch, memory)
            if work.proximal is not None:
                estimate = estimate + work.proximal * (y - x)
            return (member.project(y - (work.step_size if step_size is None else step_size) * estimate), memory), None

        batches = None if batch_size is None else objective.draw(stream, work.local_steps, batch_size)
        start = (anchor, work.estimator.start(objective, anchor))
        return jax.lax.scan(step, start, (batches, step_sizes), length=work.local_steps)[0][0]

    return group.map(descend, x, others, streams)


def _positive(name: str, value: object) -> np.ndarray:
    number = value.item() if isinstance(value, np.ndarray | jax.Array) and value.ndim == 0 else value
    require_positive(name, number)
    return np.array(number, dtype=np.float64)
