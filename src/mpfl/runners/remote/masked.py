"""Both ends of a run whose messages are all masked sums. Each site is one player."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from mpfl.messages.masks import WORD, MaskError, Masks, Sums, neighbours
from mpfl.messages.message import Announcement, Message, Sliced, Summed, Values
from mpfl.rounds.round import Question
from mpfl.runners.remote import wire_pb2 as wire
from mpfl.runners.remote.exchange import Downlink
from mpfl.runners.remote.players import RemotePlayers
from mpfl.runners.remote.schema import Uplink
from mpfl.runners.remote.worker import Declined, Worker
from mpfl.snapshot import StateLost

_log = logging.getLogger(__name__)


class Vouching(Protocol):
    """How players know that a masking key is a neighbour's, and not the coordinator's."""

    def vouch(self, key: bytes) -> wire.Peer: ...

    def accept(self, peers: Sequence[wire.Peer], places: Sequence[int] | None = None) -> dict[int, bytes]: ...


def _sums(messages: Mapping[str, Message]) -> Sums:
    summed = {name: message for name, message in messages.items() if isinstance(message, Summed)}
    if single := [name for name in messages if name not in summed]:
        raise MaskError(f"the message {single[0]!r:.60} is one player's own, and only sums can be masked")
    return Sums(summed)


class MaskedWorker(Worker):
    """Sends nothing that is not masked, but for a report that its player has agreed to. It takes `Worker`'s arguments.

    Its masking key is new whenever the numbering is, which is after every restart and every return to a checkpoint.
    """

    def __init__(self, peers: Vouching, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._peers, self._masks, self._agreed = peers, Masks(), False
        self._sums: tuple[Uplink | None, Sums] = None, Sums({})

    def _identify(self) -> wire.Reply:
        self._masks, self._agreed = Masks(), False
        reply = super()._identify()
        reply.peer.CopyFrom(self._peers.vouch(self._masks.public_key))
        return reply

    def _open(self, task: wire.Open) -> None:
        if task.HasField("reference") and not self._reports:
            raise Declined("a reference would show the coordinator this player's strategy")
        if not self._agreed:
            self._masks.agree(self._players.start, self._peers.accept(task.peers))
            self._agreed = True
        common = (
            int(self.site.public_seed),
            task.first_round,
            list(task.stage),
            task.handed_over,
            task.HasField("start"),
        )
        self._masks.note(repr(common).encode())
        super()._open(task)

    def _announce(self, announcement: Announcement) -> None:
        for name, entry in announcement.items():
            if isinstance(entry, np.ndarray):
                self._masks.note(repr((name, entry.dtype.name, entry.shape)).encode(), entry.tobytes())
            elif not (isinstance(entry, Sliced) and self.site.strategy.addresses_players):
                raise Declined(f"the announcement {name!r:.60} is for this player alone, and all must be told the same")
        super()._announce(announcement)

    def _restore(self, task: wire.Restore) -> wire.Reply:
        self._masks.note(b"%d %d" % (task.run, task.mark))
        return super()._restore(task)

    def _respond(self, task: wire.Ask, question: Question, checksum: int | None) -> wire.Reply:
        self._masks.note(task.SerializeToString(deterministic=True))
        return wire.Reply(payload=self._masks.cover(self._words(question, checksum)))

    def _words(self, question: Question, checksum: int | None) -> np.ndarray:
        if self._sums[0] is not self.uplink:
            self._sums = self.uplink, _sums(question.messages)
        return self._sums[1].encode(self.site.ask(question, checksum))


class MaskedPlayers(RemotePlayers):
    """Passes the players' keys on with the opening, and takes the masks off each sum."""

    overflowed = False
    """Whether some player's values were so large that they counted as infinite."""

    def _identified(self, replies: list[wire.Reply]) -> None:
        self._peers: list[wire.Peer] | None = [reply.peer for reply in replies]

    def _openings(self, tasks: list[wire.Open]) -> list[wire.Open]:
        if peers := self._peers:
            for player, task in enumerate(tasks):
                task.peers.extend(peers[each] for each in neighbours(player, len(tasks)))
        self._peers = None
        return tasks

    def _layout(self, messages: Mapping[str, Message]) -> Uplink:
        self._sums = _sums(messages)
        return super()._layout(messages)

    def _collect(self, requests: list[wire.Request], uplink: Uplink, question: Question) -> Values:
        lengths = [self._sums.words * WORD.itemsize] * len(requests)
        replies = self._exchanges.ask(requests, lengths, None, uplink.counted_bytes if question.counted else 0)
        return self._decoded(replies, sum(uplink.lengths), question)

    def _decoded(self, replies: list[wire.Reply], unmasked_bytes: int, question: Question) -> Values:
        self._exchanges.counts["mask_bytes"] += sum(len(reply.payload) for reply in replies) - unmasked_bytes
        try:
            values, overflows = self._sums.decode([reply.payload for reply in replies])
        except MaskError as fault:
            raise MaskError(f"stopped in round {question.round + 1:,}: {fault}") from None
        if overflows:
            self.overflowed = True
            _log.warning("round %d: values that overflow a masked sum count as infinite", question.round + 1)
        return values

    def _repair(self) -> Downlink:
        """Masks cancel only among players who were told the same, so one cannot be set right alone."""
        raise StateLost("a player's replica has drifted")
