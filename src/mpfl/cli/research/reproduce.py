"""`mpfl reproduce`."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Annotated

import typer

from mpfl.cli.research import common
from mpfl.text import printable

_QUICK_SETTINGS = {
    "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
    "JAX_ENABLE_COMPILATION_CACHE": "0",  # no other command would use this unoptimised code
    "OPENBLAS_NUM_THREADS": "1",  # the matrices are tiny, and idle threads spin
}
_QUICK_COMPILER = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"


def reproduce(
    out: Annotated[Path, typer.Option(metavar="DIR", file_okay=False, help="Save the figures and their data here.")],
    figures: Annotated[
        list[str] | None,
        typer.Argument(metavar="[FIGURE]...", help="2, 3, 4, appendix-c or default-solver. By default, all of them."),
    ] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Draw on a small budget, and judge no claims.")] = False,
    runner: common.Runner = common.Place.LOCAL,
    ray_address: common.RayAddress = None,
    workers: common.Workers = 1,
) -> None:
    """Draw the paper's figures, and test its claims against the runs. In full, this takes several minutes."""
    with _short_lived() if quick else nullcontext(), common.resumable(None if quick else out / "runs"):
        from mpfl.research import paper

        claims = paper.reproduce(
            out,
            figures or None,
            quick=quick,
            announce=lambda path: typer.echo(printable(f"Drew {path}")),
            runner=runner.value,
            ray_address=ray_address,
            workers=workers,
        )
    common.print_table([heading.capitalize() for heading in claims], claims.to_numpy(), words=range(claims.shape[1]))


@contextmanager
def _short_lived() -> Iterator[None]:
    """Set up a process that ends too soon to repay optimised code, spare threads or collecting garbage."""
    gc.disable()
    try:
        for name, value in _QUICK_SETTINGS.items():
            os.environ.setdefault(name, value)
        import jax

        if jax.__version_info__ < (0, 11):  # XLA ends the process on a flag that it no longer knows
            os.environ["XLA_FLAGS"] = f"{_QUICK_COMPILER} {os.environ.get('XLA_FLAGS', '')}"
        yield
    finally:
        gc.freeze()  # or the interpreter would search it all as it exits
        gc.enable()
