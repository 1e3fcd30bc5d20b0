"""The learners' half of `train`."""

import json
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from mpfl import hashing
from mpfl.errors import InputError
from mpfl.game.learner import Learner, Spent, Steps
from mpfl.local.exchange import DIGEST_BYTES, EVERYONE, NAME_BYTES, TURN, Exchange
from mpfl.local.hosted import Hosted, Work
from mpfl.local.learner import LocalLearner, LocalTraining
from mpfl.messages.message import Values
from mpfl.snapshot import part


class Training(Work):
    """The learners of one site."""

    def __init__(self, hosted: Hosted, settings: LocalTraining, exchange: Exchange) -> None:
        self._hosted, self._exchange, compiled = hosted, exchange, dict[Hashable, Any]()
        self._members = {
            index: LocalLearner(hosted, index, player, settings, exchange, compiled)
            for index, player in zip(hosted.indices.tolist(), hosted.players, strict=True)
        }
        self._names: list[str] = []
        self._introducing = False
        """Whether the first round is to send the first weights whole, since the learners' differ."""

    @property
    def x(self) -> np.ndarray:  # type: ignore[override]
        return np.concatenate([member.shared() for member in self._members.values()], dtype=np.float64)

    def opening(self) -> Values:
        """Sums of bytes and of their squares, from which the server can tell whether everyone's bytes are the same."""
        starts, names = np.zeros((2, DIGEST_BYTES), np.int64), np.zeros((2, NAME_BYTES + 1), np.int64)
        for member in self._members.values():
            starts += _moments(hashing.digest(member.shared())[:DIGEST_BYTES])
            if (own := member.metric_names()) is not None:
                if len(text := json.dumps(sorted(own)).encode()) > NAME_BYTES:
                    raise InputError(f"player {member.name!r}: its metrics' names exceed {NAME_BYTES} characters")
                names += _moments(b"\1" + text.ljust(NAME_BYTES))
        return {"starts": starts, "names": names}

    def commit(self, announcement: Values) -> None:
        exchange, members = self._exchange, self._members
        if "plan" in announcement:
            rounds, same_start = announcement["plan"].tolist()
            self._names, self._introducing = json.loads(announcement["names"].tobytes()), not same_start
            for member in members.values():
                member.begin(rounds, bool(same_start))
        missed = announcement.get("missed", np.zeros(0)).tolist()
        for index, member in members.items():
            member.settle(heard="turn" in announcement and index not in missed)
        if "view" in announcement:
            views, place = announcement["view"], 0
            for index, member in members.items():
                size = exchange.count * exchange.view_widths[index]
                member.replace_view(views[place : place + size].reshape(exchange.count, -1))
                place += size * exchange.personal
            if self._introducing:
                self._introducing = False
                with _undone_on_failure(everyone := list(members.values())):
                    _train(everyone, 0)
        words = announcement.get("increment", np.zeros(0))
        for player, number, round, spacing, next_spacing in announcement.get("turn", np.zeros(0)).reshape(-1, TURN):
            taking_part = list(members.values()) if player == EVERYONE else [members[int(player)]]
            width, change = int(exchange.view_widths[taking_part[0].index]), None
            if len(words):
                own, words = np.split(words, [exchange.down.words(width)])
                change = exchange.down.decode(own, width, np.float32(spacing), int(round))
            for member in taking_part:
                member.take_turn(int(number), change, np.float32(next_spacing))

    def propose(self, round: int) -> Values:
        exchange, scores = self._exchange, np.zeros(3 + len(self._names))
        if self._introducing:
            copies = [member.introduce() for member in self._members.values()]
            return {"copy": np.sum(copies, 0) if exchange.summed else np.concatenate(copies, axis=None)}
        increments, spacings, mean_square = [], [], 0.0
        members = [member for member in self._members.values() if member.has_turn]
        with _undone_on_failure(members):
            losses = _train(members, round)
            scores[:2] = len(losses), sum(losses)
            for member in members:
                if member.validation is not None:
                    sums = member.validate(round)
                    scores[2:] += member.validation.count, *(sums[name] for name in self._names)
        for member in members:
            words, spacing, own_square = member.increment(int(round))
            increments.append(words)
            spacings.append(spacing)
            mean_square += own_square
        self.oracle_calls = sum(member.take_calls() for member in self._members.values())
        if exchange.masked:
            words = sum(increments, np.zeros(exchange.up.words(exchange.widths[0]), np.uint64))
        else:
            words = np.concatenate([np.zeros(0, np.uint64), *increments])
        return {"increment": words, "spacing": np.array(spacings), "mean_square": mean_square, "scores": scores}

    def report(self) -> Values:
        """`model` and `privacy` hold, for each learner, a length and then that many numbers."""
        members = self._members.values()
        models = [member.trainer.flat(member.trainer.weights.changing, np.float64) for member in members]
        return {"x": self.x, "model": _with_lengths(models), "privacy": _with_lengths([m.spent() for m in members])}

    def replica(self) -> Values:
        views = [member.view for member in self._members.values()]
        return {"view": np.concatenate(views if self._exchange.personal else views[:1], axis=None)}

    def common(self) -> Values:
        """A server that gave all but one no turn, or a spacing of zero, would have that one's increment."""
        turns = np.array([(self._introducing, each.has_turn, each.spacing) for each in self._members.values()])
        return {"turns": turns} | ({} if self._exchange.personal else self.replica())

    def snapshot(self) -> Values:
        saved = {f"{index}.{name}": each for index, m in self._members.items() for name, each in m.snapshot().items()}
        return saved | {"introducing": np.array(self._introducing)}

    def restore(self, snapshot: Values) -> None:
        self._introducing = bool(snapshot["introducing"])
        for index, member in self._members.items():
            member.restore(part(snapshot, str(index)))


def _train(members: list[LocalLearner], round: int) -> list[float]:
    """All are started before any is waited for, since JAX computes in the background. Returns the public losses."""
    pending = [member.train(round) for member in members]
    losses = [member.finish(round, each) for member, each in zip(members, pending, strict=True)]
    return [loss for loss in losses if loss is not None]


@contextmanager
def _undone_on_failure(members: list[LocalLearner]) -> Iterator[None]:
    undoings = [member.trainer.keep() for member in members]
    try:
        yield
    except BaseException:
        for undo in undoings:
            undo()
        raise


def _moments(octets: bytes) -> np.ndarray:
    values = np.frombuffer(octets, np.uint8).astype(np.int64)
    return np.stack([values, values**2])


def _with_lengths(vectors: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([piece for vector in vectors for piece in ([len(vector)], vector)])


def _without_lengths(joined: np.ndarray) -> Iterator[np.ndarray]:
    """Each learner's part of an entry of the report."""
    while len(joined):
        own, joined = np.split(joined[1:], [int(joined[0])])
        yield own


def reported(learners: Sequence[Learner], names: Sequence[str], report: Values) -> dict[str, Any]:
    """The fields of a result that follow from these learners' report."""
    models = [
        each.weights().rebuild(own) for each, own in zip(learners, _without_lengths(report["model"]), strict=True)
    ]
    accounts = zip(names, _without_lengths(report["privacy"]), strict=True)
    privacy = {name: Spent(own.item(0), own.item(1), Steps.listed(own[2:])) for name, own in accounts if len(own)}
    return {"x": models, "privacy": privacy}
