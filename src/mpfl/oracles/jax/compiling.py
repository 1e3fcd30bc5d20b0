"""Compiling a user's function by what it computes, and not by which object it is.

It is traced anew in each run, so a changed closure is seen. Equal traces share their compiled code, across runs too.
"""

from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Any

import jax
import numpy as np

from mpfl.arrays import Array, PyTree
from mpfl.oracles.jax.callbacks import equations_in, keeping_64_bits
from mpfl.oracles.jax.program import Literal, Plain, Program, unwrap
from mpfl.oracles.jax.tracing import trace


class Compiled:
    """`function`, for arguments of the form of these."""

    _structure: Any
    """Of its result."""

    def __init__(self, function: Callable[..., PyTree], arguments: tuple[PyTree, ...]) -> None:
        leaves, structure = jax.tree.flatten(arguments)

        def flat(*leaves: Array) -> list[Array]:
            outputs, self._structure = jax.tree.flatten(function(*jax.tree.unflatten(structure, leaves)))
            return outputs

        forms = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves]
        self._routine = trace(flat, forms)
        constants = self._routine.constants
        self._arrays = [each for each in constants if not isinstance(each, Literal)]
        self._call, self._loop = _jitted(
            self._routine.program, tuple(each if isinstance(each, Literal) else None for each in constants)
        )

    def __call__(self, *arguments: PyTree) -> PyTree:
        return self._structure.unflatten(self._call(self._arrays, jax.tree.leaves(arguments)))

    @cached_property
    def convolves(self) -> bool:
        program = self._routine.program
        if isinstance(program, Plain):
            steps: list[Any] = list(equations_in(jax.make_jaxpr(program.function)(*program.arguments)))
        else:
            steps = [*program.steps, *equations_in(tuple(tuple(step.params.values()) for step in program.steps))]
        return any(step.primitive.name == "conv_general_dilated" for step in steps)

    def repeatedly(self, state: PyTree, fixed: PyTree, table: PyTree, rows: np.ndarray, count: int) -> PyTree:
        """For a function (state, fixed, batch) → state: the state after the table's batches `rows[:count]`."""
        leaves = map(jax.tree.leaves, (state, fixed, table))
        return self._structure.unflatten(self._loop(self._arrays, *leaves, rows, np.int32(count)))


@lru_cache(maxsize=64)
def _jitted(program: Program | Plain, literals: tuple[Literal | None, ...]) -> tuple[Any, Any]:
    """One call, and a loop of calls."""

    def run(arrays: list[Array], arguments: list[Array]) -> list[Array]:
        given = iter(arrays)
        return program.run(arguments, [next(given) if each is None else unwrap(each) for each in literals])

    def loop(
        arrays: list[Array], state: list[Array], fixed: list[Array], table: list[Array], rows: Array, count: Array
    ) -> Any:
        def step(number: Array, state: list[Array]) -> list[Array]:
            batch = [column.at[rows[number]].get(mode="promise_in_bounds") for column in table]
            return run(arrays, [*state, *fixed, *batch])

        return jax.lax.fori_loop(0, count, step, state)

    if program.calls_back:
        return jax.jit(keeping_64_bits(run)), jax.jit(keeping_64_bits(loop))
    return jax.jit(run), jax.jit(loop)
