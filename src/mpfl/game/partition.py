"""Viewing the flat joint strategy as a few matrices, each with a row per player."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any

import equinox as eqx
import numpy as np

from mpfl.arrays import Array, Part, namespace


def classify(labels: Iterable[Hashable]) -> dict[Hashable, list[int]]:
    """The places at which each label stands, in order of first appearance."""
    places: dict[Hashable, list[int]] = {}
    for label, start, stop in runs(labels):
        places.setdefault(label, []).extend(range(start, stop))
    return places


def runs(labels: Iterable[Any]) -> Iterator[tuple[Any, int, int]]:
    """Each stretch in which one object is repeated, with its ends. It takes no Python code for each repetition."""
    # Not by equality, since JAX's tree structures can compare equal though they are of different classes.
    listed, stop = list(labels), 0
    for _, run in groupby(listed, id):
        start, stop = stop, stop + len(list(run))
        yield listed[start], start, stop


def pieces(flat: np.ndarray, lengths: np.ndarray) -> list[np.ndarray]:
    """The vectors of these lengths that are joined in `flat`."""
    if (lengths == lengths[0]).all():
        return list(flat.reshape(len(lengths), lengths[0]))
    return np.split(flat, np.cumsum(lengths)[:-1])


class Partition(Part):
    """Players sorted into classes whose members have vectors of one length."""

    places: tuple[Array, ...]
    """For each class, where its members stand among the partitioned players."""
    widths: tuple[int, ...] = eqx.field(static=True)
    order: Array | None
    """The coordinates class by class, or `None` when they already stand so."""
    inverse: Array | None

    def __init__(self, sizes: np.ndarray, classes: Iterable[Sequence[int] | np.ndarray]) -> None:
        self.places = tuple(np.asarray(places) for places in classes)
        self.widths = tuple(int(sizes[places[0]]) for places in self.places)
        starts = np.cumsum(sizes) - sizes
        if np.array_equal(np.concatenate(self.places), np.arange(len(sizes))):
            self.order = self.inverse = None
        else:
            blocks = zip(self.places, self.widths, strict=True)
            self.order = np.concatenate([(starts[places, None] + np.arange(width)).ravel() for places, width in blocks])
            self.inverse = np.argsort(self.order)

    def split(self, flat: Array) -> list[Array]:
        """One matrix per class, from the players' vectors joined in player order."""
        if self.order is not None:
            flat = flat[self.order]
        matrices, start = [], 0
        for places, width in zip(self.places, self.widths, strict=True):
            matrices.append(flat[start : start + len(places) * width].reshape(len(places), width))
            start += len(places) * width
        return matrices

    def join(self, matrices: Sequence[Array]) -> Array:
        """The inverse of `split`."""
        vectors = [matrix.reshape(-1) for matrix in matrices]
        flat = vectors[0] if len(vectors) == 1 else namespace(*vectors).concatenate(vectors)
        return flat if self.inverse is None else flat[self.inverse]

    def by_player(self, values: Sequence[np.ndarray]) -> np.ndarray:
        """Put one value per member of each class into player order."""
        return np.concatenate(values)[np.argsort(np.concatenate(self.places))]

    def join_rows(self, matrices: Sequence[Array]) -> np.ndarray:
        """Like `join`, for matrices of any width."""
        if len(matrices) == 1:
            return matrices[0].reshape(-1)
        widths = self.by_player([np.full(len(matrix), matrix.shape[1]) for matrix in matrices])
        return Partition(widths, self.places).join(matrices)
