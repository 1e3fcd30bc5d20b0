"""Independent pieces of work, such as the runs of a sweep, spread over a Ray cluster."""

from collections.abc import Callable, Generator, Iterable
from typing import Any, TypeVar

from mpfl.runners.portable import Parcel, Portable
from mpfl.runners.ray.connection import connect, plain_errors
from mpfl.runners.ray.resources import with_own_gpus_only

Shared = TypeVar("Shared")
Item = TypeVar("Item")
Value = TypeVar("Value")

_RETRIES = 8  # enough for lost nodes, and an end for a task that itself kills its worker


def map_unordered(
    function: Callable[[Shared, Item], Value], shared: Shared, items: Iterable[Item], address: str | None = None
) -> Generator[tuple[int, Value], None, None]:
    """Yield `(index, function(shared, item))` as the tasks finish. Closing the generator cancels those that are left.

    `shared` enters the object store once. A task whose worker or node is killed runs again, so `function` must be pure.
    """
    ray = connect(address)
    task = ray.remote(**with_own_gpus_only({"max_retries": _RETRIES}))(_call)
    stored = ray.put(Portable((function, shared), "the work", ray.cloudpickle))
    indices: dict[Any, int] = {}
    try:
        with plain_errors():
            for index, item in enumerate(items):
                indices[task.remote(stored, Portable(item, "the work", ray.cloudpickle))] = index
            while indices:
                [finished], _ = ray.wait(list(indices))
                yield indices.pop(finished), ray.get(finished)
    finally:
        for unfinished in indices:
            ray.cancel(unfinished, force=True)


def _call(work: Parcel, item: Parcel) -> Any:
    function, shared = work.open()
    return function(shared, item.open())
