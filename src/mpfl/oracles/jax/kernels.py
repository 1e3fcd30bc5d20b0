"""Compiling a group's work with as much optimisation as it can repay."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax

_Function = TypeVar("_Function", bound=Callable[..., Any])

_MOST_VALUES_OF_SMALL_WORK = 2**15
_QUICKLY: dict[str, Any] = {"xla_backend_optimization_level": 0, "xla_cpu_parallel_codegen_split_count": 1}
if jax.__version_info__ < (0, 11):  # later versions no longer have the older emitters, which start sooner
    _QUICKLY["xla_cpu_use_fusion_emitters"] = False


def kernel(function: _Function) -> _Function:
    """`jax.jit` for a function whose first argument is a group.

    A small game is solved in a tenth of the time that it takes to compile. So small work is compiled without
    optimisation, which is several times sooner ready and about half as fast.
    """
    optimised, quick = jax.jit(function), jax.jit(function, compiler_options=_QUICKLY)

    @functools.wraps(function)
    def run(group: Any, *arguments: Any) -> Any:
        values = sum(leaf.size for leaf in jax.tree.leaves((group, arguments)))
        return (quick if values <= _MOST_VALUES_OF_SMALL_WORK else optimised)(group, *arguments)

    return cast(_Function, run)
