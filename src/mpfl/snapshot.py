"""A run's changing state as named arrays, which is all that a checkpoint holds."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mpfl.errors import MpflError

Snapshot = dict[str, np.ndarray]


class StateLost(MpflError):
    """Some players have restarted, so the run can go on only from a snapshot."""


def nest(prefix: str, values: Mapping[str, Any]) -> Snapshot:
    """Those of the `values` that are not `None`, as arrays named `prefix.NAME`."""
    return {f"{prefix}.{name}": np.asarray(value) for name, value in values.items() if value is not None}


def part(snapshot: Snapshot, prefix: str) -> Snapshot:
    """The inverse of `nest`."""
    return {name.removeprefix(f"{prefix}."): array for name, array in snapshot.items() if name.startswith(f"{prefix}.")}
