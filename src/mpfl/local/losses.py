"""The hosted players' losses and their derivatives, on flat vectors."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from mpfl.local.hosted import Hosted
from mpfl.local.owners import Owners
from mpfl.local.sketch import on_whole_tables
from mpfl.oracles.jax.kinks import Smoothing
from mpfl.oracles.jax.second_order import SecondOrder, Smoothed, rows_read
from mpfl.oracles.sparsity import assemble
from mpfl.randomness import Purpose

_DRAWS = 65_536


class _Placed(NamedTuple):
    """A group, and where its members' things stand in flat vectors, with a row for each."""

    oracle: SecondOrder
    samples: int
    """Of all members together."""
    players: np.ndarray
    own: np.ndarray
    others: np.ndarray
    pieces: np.ndarray

    def smoothing(self, flat: Smoothing | None) -> Smoothing | None:
        return Smoothing(*(each[self.pieces] for each in flat)) if flat and self.pieces.size else None


class Losses:
    """A sampler stands as a table of `draws` samples, drawn for this `purpose`.

    `others` holds what each player observes, joined in player order as `others_owners` says.
    """

    def __init__(self, hosted: Hosted, others_owners: Owners, purpose: Purpose, draws: int | None) -> None:
        self.owners, self.others_owners = Owners.of(hosted.roster.sizes[hosted.indices]), others_owners
        self.oracle_calls = 0
        """Per-sample gradients so far. A product with a Hessian counts as one, unless that is constant."""
        self._groups: list[_Placed] = []
        first, starts, others_starts = 0, self.owners.starts, others_owners.starts
        for group, parts, samples in on_whole_tables(hosted.groups, hosted.private_seed, purpose, draws or _DRAWS):
            players = np.concatenate([hosted.grouping.places[part] for part in parts])
            oracle = SecondOrder(group, int(others_owners.counts[players[0]]))
            own = starts[players, None] + np.arange(group.shape.size)
            others = others_starts[players, None] + np.arange(others_owners.counts[players[0]])
            pieces = first + np.arange(len(group) * oracle.kink_sizes.sum()).reshape(len(group), -1)
            self._groups.append(_Placed(oracle, samples, players, own, others, pieces))
            first += pieces.size
        placed = self._groups
        self.kinks = Owners.of(np.concatenate([np.tile(each.oracle.kink_sizes, len(each.players)) for each in placed]))
        """Which kink each piece belongs to."""
        self.piece_owners = np.concatenate([np.repeat(each.players, each.pieces.shape[1]) for each in placed])
        self.is_quadratic = self._by_player(lambda oracle: oracle.is_quadratic)
        self.is_constant = self._by_player(lambda oracle: oracle.is_constant)
        self.is_analytic = self._by_player(lambda oracle: oracle.is_analytic)
        self.is_kinked = self._by_player(lambda oracle: len(oracle.kink_sizes) > 0)
        self.work = sum(each.own.size * rows_read(each.oracle.group) for each in placed)
        """About the operations that one gradient of all the players takes."""
        self._hessians: tuple[sparse.csr_array, sparse.csr_array] | None = None

    @cached_property
    def affords_hessians(self) -> bool:
        """Whether every loss has second derivatives, and they are cheap enough to take in each round."""
        return all(each.oracle.is_affordable() for each in self._groups)

    def evaluate(self, x: np.ndarray, others: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each player's loss, up to terms without its own strategy, and the gradients."""
        values, gradient = np.empty(self.owners.players), np.empty(len(x))
        for each in self._groups:
            values[each.players], gradient[each.own] = each.oracle.evaluate(x[each.own], others[each.others])
            self._count(each, 1)
        return values, gradient

    def hessians(
        self, x: np.ndarray, others: np.ndarray, smoothing: Smoothing | None
    ) -> tuple[sparse.csr_array, sparse.csr_array]:
        """The gradients' Jacobians in `x` and in `others`. While they are constant, they are the same objects."""
        if self._hessians is None or not self.is_constant.all():
            own, cross = [], []
            for each in self._groups:
                found = each.oracle.hessians(x[each.own], others[each.others], each.smoothing(smoothing))
                own.append(found[0].placed(each.own[:, 0], each.own[:, 0]))
                cross.append(found[1].placed(each.own[:, 0], self.others_owners.starts[each.players]))
                self._count(each, 0 if each.oracle.is_constant else each.own.shape[1] + each.others.shape[1])
            self._hessians = assemble(own, (len(x), len(x))), assemble(cross, (len(x), len(others)))
        return self._hessians

    def smoothed(
        self, x: np.ndarray, others: np.ndarray, smoothing: Smoothing, change: Sequence[np.ndarray]
    ) -> Smoothed:
        """As `SecondOrder.smoothed`. The gradients of players without kinks are zero here."""
        count = len(self.piece_owners)
        flat = Smoothed(*map(np.zeros, (len(x), count, count, len(x), count)))
        for each in self._groups:
            if (own := each.smoothing(smoothing)) is not None:
                moves = change[0][each.own], change[1][each.others], change[2][each.pieces], change[3][each.pieces]
                found = each.oracle.smoothed(x[each.own], others[each.others], own, moves)
                places = each.own, each.pieces, each.pieces, each.own, each.pieces
                for whole, where, part in zip(flat, places, found, strict=True):
                    whole[where] = part
                self._count(each, 2)
        return flat

    def _count(self, placed: _Placed, passes: int) -> None:
        placed.oracle.group.raise_failure()
        self.oracle_calls += passes * placed.samples

    def _by_player(self, trait: Callable[[SecondOrder], bool]) -> np.ndarray:
        marks = np.zeros(self.owners.players, bool)
        for each in self._groups:
            marks[each.players] = trait(each.oracle)
        return marks
