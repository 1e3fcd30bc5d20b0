"""The players hosted in one process: all of them locally, one in a federation, a share of them on a cluster."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from mpfl import hashing
from mpfl.errors import InputError, MpflError
from mpfl.game.player import Player
from mpfl.game.population import entries_of, joint_start
from mpfl.game.roster import Roster
from mpfl.local.hosted import Hosted, Work
from mpfl.messages.channel import Channel
from mpfl.messages.codec import Codec, channel_of
from mpfl.messages.message import (
    Announcement,
    Compressed,
    Message,
    PerPlayer,
    Relayed,
    Sliced,
    Summed,
    Values,
    added,
    is_float,
    offsets,
    widened,
)
from mpfl.oracles.black_box import BlackBox
from mpfl.oracles.jax.group import Group
from mpfl.rounds.fingerprint import fingerprints
from mpfl.rounds.method import Method
from mpfl.rounds.round import Opening, Question, Task
from mpfl.snapshot import Snapshot, nest


class Drifted(MpflError):
    """The site's replica differs from the server's."""


class Site:
    """Runs the players' half of each round, and alone writes their state. Use it with float64 enabled, in every thread.

    Every value that leaves it has passed through the method's transforms. Lengths in messages and announcements are
    those of the hosted players.

    Args:
        roster: The whole game's public description.
        method: The method, which all sites and the server must agree on.
        indices: The places in the roster of the players hosted here, which follow each other.
        players: Those players.
        public_seed: The seed of the compressors, which everyone shares.
        private_seed: The seed of these players' sampling and transforms, which nobody else needs.
        masked: Whether the server is to learn only sums.
        folder: As in `Hosted`.
    """

    def __init__(
        self,
        roster: Roster,
        method: Method,
        indices: Sequence[int],
        players: Sequence[Player],
        *,
        public_seed: int,
        private_seed: int,
        masked: bool = False,
        folder: Path | None = None,
    ) -> None:
        self.roster, self.method, self.indices = roster, method, np.asarray(indices)
        self._sizes = roster.sizes[self.indices]
        self._x0 = joint_start(roster.shapes, indices[0], players)
        if not np.isfinite(self._x0).all():
            owner = roster.owner(roster.starts[indices[0]] + np.isfinite(self._x0).argmin())
            raise InputError(f"player {owner!r}: x0 is not finite")
        seeds = np.uint64(public_seed), np.uint64(private_seed)
        whole = Hosted(roster, self.indices, players, method.local, method.compressors_for(roster), *seeds, self._x0)
        whole.transforms, whole.folder, whole.masked = method.transforms, folder, masked
        self._parts = [whole]
        """A transform acts on one player's value, so under transforms each player works alone."""
        if method.transforms:
            self._parts = [replace(whole, indices=self.indices[[i]], players=[each]) for i, each in enumerate(players)]
        self._works: list[Work] = []
        self._answers: list[Values] = []
        self._round = 0

    def reseeded(self, method: Method, seed: int) -> Self:
        """A site for a run that differs only in the numbers of its local work, and in its seed. It shares the data."""
        assert all(each.groups for each in self._parts)
        site = copy(self)
        site.method, site._parts = method, list(map(copy, self._parts))
        for hosted in site._parts:
            hosted.local, hosted.public_seed, hosted.private_seed = method.local, np.uint64(seed), np.uint64(seed)
        return site

    @property
    def parts(self) -> Sequence[Hosted]:
        return self._parts

    @property
    def works(self) -> Sequence[Work]:
        return self._works

    @property
    def public_seed(self) -> np.uint64:
        return self._parts[0].public_seed

    @cached_property
    def channels(self) -> tuple[Channel, Channel]:
        """For the `Compressed` messages of these players, and of all."""
        roster, compressors = self.roster, self._parts[0].compressors
        own = channel_of(roster, compressors, self.indices)
        return own, own if len(self.indices) == len(roster) else channel_of(roster, compressors, np.arange(len(roster)))

    @property
    def codec(self) -> Codec:
        return Codec(*self.channels, self.public_seed, np.int64(self._parts[0].first_round))

    def fingerprints(self) -> np.ndarray:
        """A number for each hosted player that changes when its private knowledge does."""
        found = []
        for hosted, x0 in zip(self._parts, self._split(self._x0, self._sizes), strict=True):
            found.append(fingerprints(hosted, x0))
        return np.concatenate(found)

    def open(self, opening: Opening) -> None:
        """Begin under the strategy that `opening` names."""
        start = self._x0 if opening.start is None else opening.start
        starts = [work.x for work in self._works] if opening.handed_over else self._split(start, self._sizes)
        for hosted, own in zip(self._parts, starts, strict=True):
            hosted.start, hosted.first_round = own, opening.first_round
        strategy = self.strategy = self.method.strategy(self.roster, opening.stage, self._parts[0].masked)
        self._works, self._answers = [strategy.work(hosted) for hosted in self._parts], []
        self._references = self._split(
            np.zeros(len(self._x0)) if opening.reference is None else opening.reference, self._sizes
        )

    def announce(self, announcement: Announcement, counted: bool = False) -> None:
        """Have the players commit an announcement."""
        entries = {name: self._delivered(entry) for name, entry in announcement.items()}
        for place, work in enumerate(self._works):
            work.commit({name: pieces[place] for name, pieces in entries.items()})

    def ask(self, question: Question, checksum: int | None = None) -> Values:
        """The players' messages, added up or joined. Raises `Drifted` unless their replica has this `checksum`."""
        self.require_replica(checksum)
        if question.task is Task.PROPOSE:
            self._round, self._answers = question.round, []
        elif question.task is Task.CHECK:
            self._answers = [work.check(question.size, question.tol) for work in self._works]
        offers = [self._offer(place, question) for place in range(len(self._works))]
        self._raise_failure()
        uplink = {}
        for name, message in question.messages.items():
            if name not in offers[0]:
                raise InputError(f"the server asks for the message {name!r}, and the players offer {list(offers[0])}")
            values = [
                hosted.transformed(name, offer[name], question.round, question.task)
                for hosted, offer in zip(self._parts, offers, strict=True)
            ]
            uplink[name] = self._sent(name, message, values, question.round)
        return uplink

    def report(self) -> Values:
        """What the result holds of the hosted players, with their answers to the last check."""
        reports = [work.report() for work in self._works]
        reports = [own | answers for own, answers in zip(reports, self._answers or [{}] * len(reports), strict=True)]
        return {
            name: np.concatenate(
                [
                    hosted.transformed(name, report[name], self._round, len(Task)).reshape(-1)
                    for hosted, report in zip(self._parts, reports, strict=True)
                ]
            )
            for name in reports[0]
        }

    def require_replica(self, checksum: int | None) -> None:
        """Raise `Drifted` unless what the players hold of the server's state has this checksum."""
        if checksum is None:
            return
        # Only an actor of our own has several that work alone, and so nothing to drift by.
        if len(self._works) == 1 and hashing.checksum(self._works[0].replica().values()) != checksum:
            raise Drifted

    def common(self) -> bytes:
        """A digest of what the players must hold alike with the others in a round."""
        return hashing.digest(*(array for work in self._works for array in work.common().values()))

    def are_all_present(self) -> bool:
        return True

    def snapshot(self) -> Snapshot:
        """The state between two rounds."""
        works = enumerate(self._works)
        return {name: array for place, work in works for name, array in nest(f"work{place}", work.snapshot()).items()}

    def restore(self, snapshot: Snapshot) -> None:
        """The inverse of `snapshot`, after the opening."""
        saved: list[Snapshot] = [{} for _ in self._works]
        for name, array in snapshot.items():
            owner, _, field = name.partition(".")
            saved[int(owner.removeprefix("work"))][field] = array
        for work, own in zip(self._works, saved, strict=True):
            work.restore(own)

    def _raise_failure(self) -> None:
        for hosted in self._parts:
            hosted.raise_failure()

    def _split(self, flat: np.ndarray, lengths: int | np.ndarray) -> list[np.ndarray]:
        return [flat] if len(self._parts) == 1 else np.split(flat, offsets(lengths, len(self._parts))[1:-1])

    def _delivered(self, entry: Any) -> list[np.ndarray]:
        """An entry of an announcement, for each part."""
        if isinstance(entry, Relayed):
            decoded = self.codec.decode(entry.encoded, self._round, entry.to_everyone)
            entry = decoded if entry.to_everyone else Sliced(decoded, self._sizes)
        if isinstance(entry, Sliced):
            return self._split(np.asarray(entry.values), entry.lengths)
        return [np.asarray(entry)] * len(self._parts)

    def _offer(self, place: int, question: Question) -> Values:
        work = self._works[place]
        match question.task:
            case Task.OPEN:
                entries = entries_of(self._parts[place].players)
                return work.opening() | {"black_boxes": any(isinstance(each.loss, BlackBox) for _, each in entries)}
            case Task.PROPOSE:
                return work.propose(question.round) | {"oracle_calls": work.oracle_calls}
            case Task.MEASURE if "squared_resolution" in question.messages:
                hosted, x = self._parts[place], work.x
                squares = map(Group.squared_resolution, hosted.groups, hosted.grouping.split(hosted.feasible(x)))
                return {"squared_size": x @ x, "squared_resolution": sum(squares)}
            case Task.MEASURE:
                error = work.x - self._references[place]
                return {"squared_size": work.x @ work.x, "squared_distance": error @ error}
            case Task.CHECK:
                answers = self._answers[place]
                discontent = ~answers["content"]
                counts = [discontent.sum(), (discontent & ~answers.get("sampled", np.False_)).sum()]
                counts.append(np.sum(answers.get("in_doubt", 0)))
                return {"discontent": counts, "squared_regret": (answers["distances"][discontent] ** 2).sum()}

    def _sent(self, name: str, message: Message, values: list[np.ndarray], round: int) -> Any:
        """The parts' values as one, in the precision in which it travels."""
        if isinstance(message, Summed):
            shape, value = tuple(message.shape), added([each.astype(message.dtype, copy=False) for each in values])
        else:
            lengths = message.lengths if isinstance(message, PerPlayer) else self._sizes
            shape = (int(np.broadcast_to(lengths, len(self._sizes)).sum()),)
            value = values[0].reshape(-1) if len(values) == 1 else np.concatenate(values, axis=None)
        if value.shape != shape:
            raise InputError(f"the message {name!r} is declared with shape {shape}, but has shape {value.shape}")
        if isinstance(message, Compressed):
            return self.codec.encode(widened(value), round)
        value = widened(value.astype(message.dtype, copy=False))
        if message.finite and is_float(message.dtype) and not np.isfinite(value).all():
            raise MpflError(f"the message {name!r} of round {round + 1} is not finite")
        return value
