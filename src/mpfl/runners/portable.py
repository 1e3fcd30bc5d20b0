"""Pickling a game for processes of our own: a rehearsal's children, or Ray's workers.

Cloudpickle alone breaks Equinox modules, which strategies and methods may be, in the two ways that are mended here.
Nothing from another party is ever unpickled.
"""

import dataclasses
import io
import pickle
from functools import cache
from types import ModuleType
from typing import Any

import equinox as eqx
import jax
import numpy as np

from mpfl.errors import InputError
from mpfl.game.shape import Shape

_LARGE_BYTES = 2**20


class Portable:
    """Is pickled as `content` is by `cloudpickle`, the library or Ray's copy of it, and unpickles as a `Parcel`."""

    def __init__(self, content: Any, what: str, cloudpickle: ModuleType) -> None:
        self._content, self._what, self._cloudpickle = content, what, cloudpickle

    def __reduce__(self) -> tuple[Any, ...]:
        file, large = io.BytesIO(), []

        def is_small(buffer: pickle.PickleBuffer) -> bool:
            if (octets := buffer.raw()).nbytes >= _LARGE_BYTES:
                large.append(np.frombuffer(octets, np.uint8))
            return octets.nbytes < _LARGE_BYTES

        try:
            _pickler(self._cloudpickle)(file, pickle.HIGHEST_PROTOCOL, buffer_callback=is_small).dump(self._content)
        except (pickle.PicklingError, TypeError, NotImplementedError) as error:
            raise InputError(f"{self._what} cannot be handed to another process: {error}") from error
        return Parcel, (file.getvalue(), large, self._what)


@dataclasses.dataclass(frozen=True)
class Parcel:
    """Content that has arrived. Its receiver opens it, so that a fault in it is an ordinary error."""

    pickled: bytes = dataclasses.field(repr=False)
    large: list[np.ndarray] = dataclasses.field(repr=False)
    """The bytes of its large arrays, kept apart so that the sender copies them only into Ray's object store."""
    what: str

    def open(self) -> Any:
        try:
            with jax.enable_x64(True):  # or JAX's float64 arrays would come out rounded to float32
                return pickle.loads(self.pickled, buffers=map(np.array, self.large))  # the store's are read-only
        except ImportError as error:
            raise InputError(f"{self.what} needs a module that its worker cannot import: {error}") from error


@cache
def _pickler(cloudpickle: Any) -> Any:
    class Pickler(cloudpickle.CloudPickler):
        def reducer_override(self, item: Any) -> Any:
            if type(item) is Shape and not jax.tree_util.treedef_is_leaf(item.structure):
                # A module's tree structure holds a sentinel, which a copy does not stand for.
                return Shape.of, (item.unravel(np.zeros(item.size)),)
            if type(item) is np.ndarray and item.size and 0 in item.strides and not item.flags.writeable:
                once = item[tuple(slice(None) if stride else slice(1) for stride in item.strides)]
                if once.size < item.size:  # NumPy would write out every repetition
                    return np.broadcast_to, (once, item.shape)
            reduced = super().reducer_override(item)
            if reduced is not NotImplemented and isinstance(item, type) and issubclass(item, eqx.Module):
                # Cloudpickle fills a class in after making it, but Equinox reads the fields at the making.
                fields = {field.name: dict(field.metadata) for field in dataclasses.fields(item)}
                return _module_class, (item.__name__, item.__bases__, fields), *reduced[2:]
            return reduced

    return Pickler


def _module_class(name: str, bases: tuple[type, ...], fields: dict[str, dict[str, Any]]) -> type:
    declared = {field: dataclasses.field(metadata=metadata, kw_only=True) for field, metadata in fields.items()}
    metaclass: Any = type(eqx.Module)
    return metaclass(name, bases, {"__annotations__": dict.fromkeys(fields, Any), **declared})
