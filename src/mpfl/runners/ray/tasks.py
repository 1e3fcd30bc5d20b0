"""Independent pieces of work, such as the runs of a sweep, spread over a Ray cluster."""

import logging
from collections.abc import Callable, Generator, Iterable
from typing import Any, TypeVar

from mpfl.runners.portable import Parcel, Portable
from mpfl.runners.ray.connection import connect, losses, plain_errors
from mpfl.runners.ray.resources import hiding_gpus, most_cpus

Shared = TypeVar("Shared")
Item = TypeVar("Item")
Value = TypeVar("Value")

_RETRIES = 8  # enough for lost nodes, and an end for a task that itself kills its worker

_log = logging.getLogger(__name__)


def map_unordered(
    function: Callable[[Shared, Item], Value], shared: Shared, items: Iterable[Item], address: str | None = None
) -> Generator[tuple[int, Value], None, None]:
    """Yield `(index, function(shared, item))` as the tasks finish. Closing the generator cancels those that are left.

    `shared` enters the object store once. A task whose worker or node is killed runs again, so `function` must be pure.
    """
    ray = connect(address)
    # Ray's own retries do not count the kills by its memory monitor, so a task that fits on no node would never end.
    task = ray.remote(max_retries=0, runtime_env={"env_vars": hiding_gpus({})})(_call)
    stored = ray.put(Portable((function, shared), "the work", ray.cloudpickle))
    running: dict[Any, tuple[int, Item, int, float]] = {}

    def submit(index: int, item: Item, retries: int = 0, cpus: float = 1) -> None:
        sized = task if cpus == 1 else task.options(num_cpus=cpus)
        running[sized.remote(stored, Portable(item, "the work", ray.cloudpickle))] = index, item, retries, cpus

    try:
        with plain_errors():
            for index, item in enumerate(items):
                submit(index, item)
            while running:
                [finished], _ = ray.wait(list(running))
                index, item, retries, cpus = running.pop(finished)
                try:
                    value = ray.get(finished)
                except losses(ray) as error:
                    if retries == _RETRIES or isinstance(error, ray.exceptions.RayTaskError):
                        raise
                    _log.warning("a worker died (%s), and its task starts again", type(error).__name__)
                    if isinstance(error, ray.exceptions.OutOfMemoryError):  # fewer tasks then share its node
                        cpus *= 2
                    submit(index, item, retries + 1, max(1, min(cpus, most_cpus(ray.nodes()))))
                else:
                    yield index, value
    finally:
        for unfinished in running:
            ray.cancel(unfinished, force=True)


def _call(work: Parcel, item: Parcel) -> Any:
    function, shared = work.open()
    return function(shared, item.open())
