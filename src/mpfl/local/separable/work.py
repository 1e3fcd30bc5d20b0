"""The players' rounds, block by block. Every message is a sum."""

from collections.abc import Iterable
from enum import IntEnum
from functools import reduce

import numpy as np

from mpfl.blas import one_blas_thread
from mpfl.game.population import with_further_constraints
from mpfl.local.check import allowed_distance
from mpfl.local.hosted import Hosted, Work
from mpfl.local.separable.block import Block, Point
from mpfl.local.separable.quadratics import Unfit, block_width, read_quadratics
from mpfl.messages.message import Values
from mpfl.snapshot import nest, part


class Action(IntEnum):
    """What an announcement tells the players to do."""

    START = 0
    STEP = 1
    FINISH = 2
    """Take the step to a zero barrier."""
    STOP = 3
    """Move into the own set, wherever the iteration stands."""
    REST = 4
    """The total is now the true one."""
    LEAVE = 5
    """Go back to the start, from which the general method takes over."""


class SeparableWork(Work):
    """The players' half of `Separable`. If they are unfit for it, they have no blocks and stay at their start."""

    def __init__(self, hosted: Hosted, divisor: int) -> None:
        self._hosted, self._blocks = hosted, []
        self._told: Values = {}
        self._sums: Values = {}
        self._is_fit = not any(with_further_constraints(hosted.players))
        starts = hosted.start.reshape(len(hosted.indices), -1)
        self._places: list[np.ndarray] = []
        try:
            for group, places in zip(hosted.groups if self._is_fit else [], hosted.grouping.places, strict=False):
                width = block_width(group.shape.size, len(group))
                blocks = read_quadratics(group, divisor, len(hosted.roster))
                for first, losses in zip(range(0, len(group), width), blocks, strict=True):
                    self._places.append(places[first : first + width])
                    self._blocks.append(Block(losses, np.ascontiguousarray(starts[self._places[-1]].T), width))
        except Unfit:
            self._is_fit, self._blocks = False, []

    @property
    def x(self) -> np.ndarray:  # type: ignore[override]
        return self._joined(block.x for block in self._blocks) if self._is_fit else self._hosted.start

    def opening(self) -> Values:
        return {"unfit": int(not self._is_fit), "seen": self.x.reshape(len(self._hosted.indices), -1).sum(0)}

    @one_blas_thread()
    @np.errstate(all="ignore")
    def commit(self, announcement: Values) -> None:
        self._told, blocks = announcement, self._blocks
        match Action(int(announcement["action"])):
            case Action.START if blocks:
                reach, energy = map(sum, zip(*(block.centre(self._point) for block in blocks), strict=True))
                self._sums = {"reach": reach, "energy": energy}
            case Action.STEP:
                affine, (barrier, keep) = Point(*announcement["affine"]), announcement["numbers"]
                self._sums = {"progress": sum(block.step(self._point, affine, barrier, keep) for block in blocks)}
            case Action.FINISH:
                for block in blocks:
                    block.finish(self._point)
            case Action.LEAVE:
                self._is_fit, self._blocks = False, []
            case Action.STOP:
                for block in blocks:
                    block.x = block.project(np.nan_to_num(block.x))

    @one_blas_thread()
    @np.errstate(all="ignore")
    def propose(self, round: int) -> Values:
        self.oracle_calls = len(self._hosted.indices)
        if self._told["action"] > Action.STEP:
            return {"seen": sum(block.x.sum(1) for block in self._blocks), "size": self._squared_size()}
        parts = (block.linearise(self._point) for block in self._blocks)
        return self._sums | reduce(lambda sums, more: {name: sums[name] + more[name] for name in sums}, parts)

    def check(self, size: float, tol: float) -> Values:
        """Each loss is strictly convex and separable, so its best response is one projection."""
        count = len(self._hosted.indices)
        gains, distances, deviations = np.empty(count), np.empty(count), np.empty((count, len(self._point.total)))
        for block, places in zip(self._blocks, self._places, strict=True):
            best, gains[places] = block.deviations(self._point)
            distances[places] = np.linalg.norm(best - block.x, axis=0) / size
            deviations[places] = np.where(distances[places] <= allowed_distance(tol), block.x, best).T
        content, nobody = distances <= allowed_distance(tol), np.zeros(count, bool)
        answers = {"gains": gains, "distances": distances, "content": content, "searched": nobody, "sampled": nobody}
        return answers | {"deviations": deviations.ravel()}

    def report(self) -> Values:
        is_inside = self._told["action"] > Action.STEP
        x = self._joined(block.x if is_inside else block.project(block.x) for block in self._blocks)
        return {"x": x, "duals": np.zeros(0), "dual_counts": np.zeros(len(self._hosted.indices), int)}

    def snapshot(self) -> Values:
        saved = nest("told", self._told) | nest("sums", self._sums)
        return saved | {
            name: np.concatenate([getattr(each, name) for each in self._blocks], -1) for name in Block.STATE
        }

    def restore(self, snapshot: Values) -> None:
        self._told, self._sums = part(snapshot, "told"), part(snapshot, "sums")
        ends = np.cumsum(list(map(len, self._places)))[:-1]
        for name in Block.STATE:
            for block, own in zip(self._blocks, np.split(snapshot[name], ends, -1), strict=True):
                setattr(block, name, np.ascontiguousarray(own))

    @property
    def _point(self) -> Point:
        return Point(*self._told["point"])

    def _squared_size(self) -> float:
        return float(sum(np.vdot(block.x, block.x) for block in self._blocks))

    def _joined(self, columns: Iterable[np.ndarray]) -> np.ndarray:
        rows = np.empty_like(self._hosted.start).reshape(len(self._hosted.indices), -1)
        for places, own in zip(self._places, columns, strict=True):
            rows[places] = own.T
        return rows.ravel()
