"""A learner's data, read a batch at a time."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from mpfl import hashing
from mpfl.arrays import PyTree
from mpfl.errors import InputError
from mpfl.game.player import Loader
from mpfl.game.shape import by_column, flatten
from mpfl.game.weights import name_of, to_host

_ROWS_IN_A_CHECKSUM = 256


class Samples:
    """Arrays, which may be mapped from files, or a PyTorch `Dataset`. Neither is ever copied whole."""

    def __init__(self, data: Any, what: str) -> None:
        if isinstance(data, Loader):
            data = data.load()
        utilities = sys.modules.get("torch.utils.data")
        self._dataset = None
        if utilities and isinstance(data, utilities.DataLoader | utilities.IterableDataset):
            raise InputError(f"its {what} must be a Dataset with a length, and not a {type(data).__name__}")
        if utilities and type(data) is utilities.TensorDataset:
            data = data.tensors
        if utilities and isinstance(data, utilities.Dataset):
            self._dataset, self._collate, self.count = data, utilities.default_collate, len(data)
        else:
            self._read_columns(by_column(data), what)
        if not self.count:
            raise InputError(f"its {what} holds no samples")

    def take(self, rows: np.ndarray) -> PyTree:
        """The batch of these rows."""
        if self._dataset is None:
            return self._structure.unflatten([column[rows] for column in self._columns])
        return self._collate([self._dataset[row] for row in rows.tolist()])

    @property
    def are_arrays(self) -> bool:
        """If so, a row is the same whenever it is read. A `Dataset` may draw its samples at random."""
        return self._dataset is None

    def take_into(self, rows: np.ndarray, allocate: Callable[[tuple[int, ...], Any], np.ndarray]) -> PyTree:
        """These rows, at the start of the NumPy arrays that `allocate(a sample's shape, dtype)` makes."""

        def gather(column: Any, rows: np.ndarray) -> np.ndarray:
            column = column if isinstance(column, np.ndarray) else to_host(column)
            table = allocate(column.shape[1:], column.dtype)
            if table.dtype == column.dtype and column.flags.c_contiguous:  # else `take` would copy the column
                column.take(rows, 0, table[: len(rows)], "clip")
            else:
                table[: len(rows)] = column[rows]
            return table

        if self.are_arrays and all(isinstance(column, np.ndarray) for column in self._columns):
            return self._structure.unflatten([gather(column, rows) for column in self._columns])
        return jax.tree.map(partial(gather, rows=np.arange(len(rows))), self.take(rows))

    def checksum(self) -> int:
        """Of the length and, for arrays, of rows spread over it."""
        rows = np.arange(0, self.count, -(-self.count // _ROWS_IN_A_CHECKSUM))
        columns = jax.tree.leaves(self.take(rows)) if self.are_arrays else []
        return hashing.crc(str(self.count), *map(to_host, columns))

    def _read_columns(self, data: PyTree, what: str) -> None:
        leaves, self._structure = flatten(data)
        names = [name_of(path) for path, _ in jax.tree.leaves_with_path(self._structure.unflatten(range(len(leaves))))]
        self._columns = [leaf if hasattr(leaf, "detach") else np.asarray(leaf) for leaf in leaves]
        for name, column in zip(names, self._columns, strict=True):
            where = f"{what}[{name}]" if name else what
            if column.ndim == 0 or (isinstance(column, np.ndarray) and column.dtype.kind in "OSUM"):
                raise InputError(f"{where} must be an array of numbers with samples along axis 0, or a Dataset")
            if len(column) != len(self._columns[0]):
                first = f"{what}[{names[0]}] has {len(self._columns[0])}"
                raise InputError(f"{where} has {len(column)} samples, but {first}")
        self.count = len(self._columns[0]) if leaves else 0
