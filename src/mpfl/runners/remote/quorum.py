"""Masked rounds in which only some players take part: those who are drawn, or those who are on time.

A round has two steps. Players prepare their messages, and answer with a new masking key. The coordinator then names
those who are present, and they `release` their messages under masks that cancel among exactly them. A player releases
each message once. If one of those named falls silent, the round is void and is not asked for again, so a message
that comes late is still masked, and no two sums differ by one player's value.
"""

import logging
import secrets
import time
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from mpfl.errors import InputError, MpflError, PlayerFailed
from mpfl.messages.masks import WORD, MaskError, Masks, neighbours
from mpfl.messages.message import Announcement, Summed, Values
from mpfl.rounds.round import Question, Task
from mpfl.rounds.server import Server
from mpfl.runners.remote import wire_pb2 as wire
from mpfl.runners.remote.exchange import Downlink, Transport
from mpfl.runners.remote.masked import MaskedPlayers, MaskedWorker
from mpfl.runners.remote.worker import Declined
from mpfl.snapshot import Snapshot

_log = logging.getLogger(__name__)


class AsyncTransport(Transport, Protocol):
    """A transport that need not wait for everyone."""

    timeout: float

    def post(self, site: int, request: bytes) -> None: ...

    def receive(self, seconds: float) -> tuple[int, bytes] | None:
        """The next reply to a request that was posted, if one comes in time."""

    def missing(self, sites: list[int], seconds: float) -> Exception: ...


class QuorumWorker(MaskedWorker):
    """Releases its messages only into a sum over at least `fewest` players. It takes `MaskedWorker`'s arguments."""

    def __init__(self, fewest: int, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._fewest = fewest
        self._held: tuple[Masks, np.ndarray] | None = None

    def _do(self, task: str | None, request: wire.Request) -> wire.Reply:
        held, self._held = self._held, None
        if task != "release":
            return super()._do(task, request)
        present, player = list(request.release.present), self._players.start
        if held is None or player not in present or present != sorted(set(present) & set(range(len(self.site.roster)))):
            raise Declined("it was asked to release a message that it does not hold")
        if len(present) < self._fewest:
            raise Declined(f"it adds its message to those of at least {self._fewest} players, not of {len(present)}")
        masks, words = held
        masks.agree(player, self._peers.accept(request.release.peers, _neighbours(player, present)))
        masks.note(repr(present).encode())
        self._save(request.release.save)
        return wire.Reply(payload=masks.cover(words))

    def _respond(self, task: wire.Ask, question: Question, checksum: int | None) -> wire.Reply:
        if not task.hold:
            if question.task is Task.PROPOSE:
                raise Declined("it gives a round's messages only to a sum over players who are named")
            return super()._respond(task, question, checksum)
        self._held = masks, _ = Masks(), self._words(question, checksum)
        masks.note(task.SerializeToString(deterministic=True), self.site.common())
        return wire.Reply(peer=self._peers.vouch(masks.public_key))


class _Queued(NamedTuple):
    request: wire.Request
    downlink: Downlink | None = None


class QuorumPlayers(MaskedPlayers):
    """Each site has its own queue of requests, so one that is away is told all that it missed when it is back.

    One that has restarted goes back to the snapshot that it took when it was last heard, and nobody else does.
    """

    def __init__(self, server: Server, sites: Sequence[range], transport: AsyncTransport, reports: bool = True) -> None:
        super().__init__(server, sites, transport, reports)
        self._transport, self._playing = transport, False
        self._queues: list[deque[_Queued]] = [deque() for _ in sites]
        self._sent: dict[int, tuple[wire.Request, int]] = {}
        """Each site's unanswered request, and the number of the wait in which it was sent."""
        self._waits = 0
        self._last_marks: list[int | None] = [None] * len(sites)
        self._since: list[list[Downlink]] = [[] for _ in sites]
        """The mark of each site's last snapshot, and what has been announced since."""

    def fingerprints(self) -> np.ndarray:
        self._playing = False
        self._fingerprints = super().fingerprints()
        return self._fingerprints

    def _openings(self, tasks: list[wire.Open]) -> list[wire.Open]:
        self._open_tasks = super()._openings(tasks)
        return self._open_tasks

    def announce(self, announcement: Announcement, counted: bool = False) -> None:
        if not self._playing:
            super().announce(announcement, counted)
            self._first = self._exchanges.downlink
            return
        downlink = self._downlink(announcement, counted)
        for site, queue in enumerate(self._queues):
            self._since[site].append(downlink)
            queue.append(_Queued(wire.Request(), downlink))

    def ask(self, question: Question) -> Values:
        if question.task is not Task.PROPOSE:
            if self._playing:
                self._wait_for_all()
            return super().ask(question)
        if not self._playing:
            self._tell(self._to_all())
            self._playing = True
            self._note_snapshot(self._marks[-1] if self._marks else None, range(len(self._sites)))
        strategy, state, uplink = self._server.strategy, self._server.state, self._layout(question.messages)
        self._uplink, drawn = None, strategy.participants(state)
        asked = [site for site in range(len(self._sites)) if drawn is None or drawn[site]]
        needed = min(strategy.needed(state), len(asked))
        tasks = [wire.Ask(task=question.task, round=question.round, form=form, hold=True) for form in uplink.forms]
        requests = self._checked([wire.Request(ask=task) for task in tasks])
        ready = self._gather({site: requests[site] for site in asked}, needed)
        present, mark = sorted(ready), secrets.randbits(63)
        releases = {site: self._release(site, present, ready, mark) for site in present}
        replies = self._gather(releases, 0)
        heard = np.zeros(len(self._sites), bool)
        if len(replies) < len(present):
            silent = self._exchanges.who([site for site in present if site not in replies])
            _log.warning("round %d is void, since %s fell silent in it", question.round + 1, silent)
            zeros = {n: np.zeros(m.shape, m.dtype) for n, m in question.messages.items() if isinstance(m, Summed)}
            return zeros | {"heard": heard}
        if late := [site for site in asked if site not in replies]:
            _log.warning("round %d goes on without %s", question.round + 1, self._exchanges.who(late))
        if any(len(reply.payload) != self._sums.words * WORD.itemsize for reply in replies.values()):
            raise MaskError(f"stopped in round {question.round + 1:,}: a message has the wrong length")
        self._note_snapshot(mark, present)
        heard[present] = True
        share = len(present) / len(self._sites)
        self._exchanges.count_uplink(round(uplink.counted_bytes * share) if question.counted else 0)
        return self._decoded(list(replies.values()), round(sum(uplink.lengths) * share), question) | {"heard": heard}

    def are_all_present(self) -> bool:
        return not self._playing or len(self._gather(dict(enumerate(self._to_all())), 0)) == len(self._sites)

    def snapshot(self) -> Snapshot:
        snapshot = super().snapshot()
        self._note_snapshot(self._marks[-1], range(len(self._sites)))
        return snapshot

    def report(self) -> Values:
        if not self._playing or self._reports:
            self._wait_for_all()
            return super().report()
        requests = self._to_all(report=wire.Report(run=self.run))
        self.told = sorted(self._gather(dict(enumerate(requests)), 0))
        return {}

    def _note_snapshot(self, mark: int | None, sites: Iterable[int]) -> None:
        """These sites hold a snapshot of this mark, or none, and have been told nothing since."""
        for site in sites:
            self._last_marks[site], self._since[site] = mark, []

    def _release(self, site: int, present: list[int], ready: dict[int, wire.Reply], mark: int) -> wire.Request:
        kept = [*self._marks, *filter(None, [self._last_marks[site]])]
        peers = [ready[each].peer for each in _neighbours(site, present)]
        save = wire.Save(run=self.run, mark=mark, keep=kept)
        return wire.Request(release=wire.Release(present=present, peers=peers, save=save))

    def _wait_for_all(self) -> None:
        self._gather(dict(enumerate(self._to_all())), len(self._sites))

    def _gather(self, requests: dict[int, wire.Request], needed: int) -> dict[int, wire.Reply]:
        """The replies of at least `needed` sites, and of all that follow within the grace.

        A site that has been silent since an earlier wait is not waited for. Requests that are left over are withdrawn.
        """
        self._waits += 1
        for site, request in requests.items():
            self._queues[site].append(_Queued(request))
        replies: dict[int, wire.Reply] = {}
        failure, began, grace = None, time.monotonic(), self._server.strategy.grace
        deadline = began + (self._transport.timeout if needed else grace)
        while True:
            self._send_next()
            awaited = [site for site in requests if site not in replies]
            unanswered = [site for site in awaited if site in self._sent]
            if len(replies) >= needed and not any(self._sent[site][1] == self._waits for site in unanswered):
                deadline = 0.0
            if not awaited or (arrival := self._transport.receive(deadline - time.monotonic())) is None:
                break
            site, octets = arrival
            request, _ = self._sent.pop(site)
            try:
                reply = self._exchanges.accept(site, request, octets)
            except PlayerFailed as error:
                failure, reply = failure or error, wire.Reply()
            if reply.trouble == wire.Reply.STATE_LOST:
                self._restart(site, requests.get(site) if site in awaited else None)
            elif reply.trouble:
                raise MpflError(
                    f"{self._exchanges.who([site])} cannot catch up: its replica or its snapshot is damaged"
                )
            elif request.HasField("identify") and reply.payload != self._fingerprints[[site]].tobytes():
                raise InputError(f"the data or the model of {self._exchanges.who([site])} changed while it was away")
            elif request is requests.get(site):
                replies[site] = reply
                if len(replies) == needed:
                    deadline = time.monotonic() + grace
        for site in awaited:
            self._queues[site] = deque(each for each in self._queues[site] if each.request is not requests[site])
        if failure is not None:
            raise failure
        if len(replies) < needed:
            raise self._transport.missing(awaited, time.monotonic() - began)
        return replies

    def _send_next(self) -> None:
        for site, queue in enumerate(self._queues):
            if queue and site not in self._sent:
                request = self._exchanges.address(site, *queue.popleft())
                self._sent[site] = request, self._waits
                self._transport.post(site, request.SerializeToString())

    def _restart(self, site: int, request: wire.Request | None) -> None:
        _log.warning("%s has restarted, and catches up", self._exchanges.who([site]))
        self._exchanges.forget(site)
        queued = [_Queued(wire.Request(identify=wire.Identify())), _Queued(wire.Request(open=self._open_tasks[site]))]
        queued.append(_Queued(wire.Request(), self._first))
        if (mark := self._last_marks[site]) is not None:
            queued.append(_Queued(wire.Request(restore=wire.Restore(run=self.run, mark=mark))))
        queued += [_Queued(wire.Request(), each._replace(counted=False)) for each in self._since[site]]
        if request is not None and not request.HasField("release"):  # whose key is gone
            queued.append(_Queued(request))
        self._queues[site] = deque(queued)


def _neighbours(player: int, present: list[int]) -> list[int]:
    return [present[place] for place in neighbours(present.index(player), len(present))]
