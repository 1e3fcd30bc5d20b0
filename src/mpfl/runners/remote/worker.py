"""A site in another process than the coordinator: it answers numbered requests."""

import hmac
import json
import logging
from collections.abc import Collection
from typing import Protocol

import numpy as np

from mpfl.errors import MpflError, PlayerFailed
from mpfl.messages.message import Announcement, Compressed
from mpfl.rounds.round import Opening, Question, Task
from mpfl.rounds.site import Drifted, Site
from mpfl.runners.remote import wire_pb2 as wire
from mpfl.runners.remote.schema import (
    FINGERPRINT,
    Layouts,
    ProtocolError,
    Uplink,
    from_bytes,
    read_announcement,
    read_messages,
    write_announcement,
)
from mpfl.snapshot import Snapshot
from mpfl.storage.archive import Damaged

_TASKS = tuple(Task)

_log = logging.getLogger(__name__)


class Declined(MpflError):
    """A request that goes beyond what the player has agreed to. The message is sent, so it quotes nothing private."""


class Stores(Protocol):
    """Where a site's snapshots and its report go."""

    def save(self, run: int, mark: int, snapshot: Snapshot, keep: Collection[int]) -> None:
        """Of this run's earlier snapshots, only those whose marks are in `keep` are still needed."""

    def load(self, run: int, mark: int) -> Snapshot:
        """Raises `Damaged` if it is not to be had."""

    def keep_report(self, run: int, report: Snapshot) -> None: ...


class Worker:
    """Answers for a site whose players stand next to each other in the roster. Use it with float64 enabled.

    Args:
        site: The players.
        stores: Where the site keeps its snapshots.
        secret: Keys the fingerprints, so that the coordinator cannot test guesses of the data against them.
        reports: Whether the coordinator gets the players' report.
        withheld: The entries of it that stay here even so. With any, so does the text of an exception.
    """

    def __init__(
        self,
        site: Site,
        stores: Stores,
        secret: bytes = b"",
        *,
        reports: bool = True,
        withheld: Collection[str] = (),
    ) -> None:
        self._reports, self._withheld = reports, withheld
        self.site, self._stores, self._secret = site, stores, secret
        self._players = range(int(site.indices[0]), int(site.indices[-1]) + 1)
        self._layouts = Layouts(lambda: site.channels)
        self._last: wire.Reply | None = None
        self._opening: Opening | None = None
        self._form: object = []
        """Of the last downlink."""
        self.uplink = Uplink({}, [range(len(self._players))], self._layouts)
        self._sent: dict[str, bytes] = {}
        """The last round's compressed messages, which a downlink may refer to."""

    def answer(self, request: wire.Request) -> wire.Reply:
        task, last = request.WhichOneof("task"), self._last
        if task != "identify":
            if last is not None and request.number == last.number:
                return last
            if last is None or request.number != last.number + 1:
                return wire.Reply(number=request.number, trouble=wire.Reply.STATE_LOST)
        with np.errstate(all="ignore"):
            try:
                self._last = self._do(task, request)
            except Drifted:
                _log.warning("the replica has drifted from the coordinator's")
                self._last = wire.Reply(trouble=wire.Reply.DRIFTED)
            except PlayerFailed as failure:
                _log.error("%s", failure)
                reason = failure.reason.partition(":")[0] if self._withheld else failure.reason
                player = self.site.roster.names.index(failure.player) - self._players.start
                self._last = wire.Reply(trouble=wire.Reply.FAILED, player=player, reason=reason)
        self._last.number = request.number
        return self._last

    def _do(self, task: str | None, request: wire.Request) -> wire.Reply:
        if task == "identify":
            return self._identify()
        if self._opening is None and (task != "open" or request.HasField("downlink")):
            raise ProtocolError(f"the coordinator asked to {task} before the run began")
        if request.HasField("downlink"):
            self._commit(request)
        checksum = request.checksum if request.HasField("checksum") else None
        if task == "ask":
            return self._ask(request.ask, checksum)
        self.site.require_replica(checksum)
        match task:
            case "open":
                self._open(request.open)
            case "report":
                return self._report(request.report.run)
            case "save":
                return self._save(request.save)
            case "restore":
                return self._restore(request.restore)
        return wire.Reply()

    def _identify(self) -> wire.Reply:
        self._opening = None
        plain = self.site.fingerprints().astype(FINGERPRINT)
        keyed = [hmac.digest(self._secret, each.tobytes(), "sha256")[: FINGERPRINT.itemsize] for each in plain]
        return wire.Reply(payload=b"".join(keyed))

    def _open(self, task: wire.Open) -> None:
        size = int(self.site.roster.sizes[self.site.indices].sum())
        start, reference = (
            from_bytes(getattr(task, name), size, f"the {name}") if task.HasField(name) else None
            for name in ("start", "reference")
        )
        self._opening = Opening(start, reference, task.first_round, tuple(task.stage), task.handed_over)
        self.site.open(self._opening)

    def _commit(self, request: wire.Request) -> None:
        try:
            self._form = json.loads(request.form) if request.form else self._form
            announcement = read_announcement(self._form, request.downlink, self._players, self._layouts, self._sent)
        except (ProtocolError, ValueError, RecursionError) as error:
            raise ProtocolError(f"the coordinator's announcement is refused: {error}") from None
        self._announce(announcement)

    def _announce(self, announcement: Announcement) -> None:
        self.site.announce(announcement)

    def _ask(self, task: wire.Ask, checksum: int | None) -> wire.Reply:
        if task.task >= len(_TASKS):
            raise ProtocolError("the coordinator asked an unknown question")
        if task.form:
            self.uplink = Uplink(read_messages(task.form), [range(len(self._players))], self._layouts)
        question = Question(_TASKS[task.task], self.uplink.messages, task.round, task.size, task.tol)
        return self._respond(task, question, checksum)

    def _respond(self, task: wire.Ask, question: Question, checksum: int | None) -> wire.Reply:
        assert self._opening is not None
        uplink, values = self.uplink, self.site.ask(question, checksum)
        pieces, undefined = [], False
        clock = self.site.public_seed, self._opening.first_round + task.round
        for name, message in uplink.messages.items():
            pieces.append(piece := uplink.pack(message, values[name]))
            undefined |= bool(uplink.undefined(message, values[name], [piece], *clock))
            if isinstance(message, Compressed):
                self._sent[name] = piece
        return wire.Reply(payload=b"".join(pieces), undefined=undefined)

    def _report(self, run: int) -> wire.Reply:
        report = self.site.report()
        self._stores.keep_report(run, report)
        sent = {name: entry for name, entry in report.items() if self._reports and name not in self._withheld}
        [(form, payload)] = write_announcement(sent, [self._players])
        return wire.Reply(form=json.dumps(form), payload=payload)

    def _save(self, task: wire.Save) -> wire.Reply:
        self._stores.save(task.run, task.mark, self.site.snapshot(), task.keep)
        return wire.Reply()

    def _restore(self, task: wire.Restore) -> wire.Reply:
        try:
            snapshot = self._stores.load(task.run, task.mark)
        except Damaged as fault:
            _log.warning("%s", fault)
            return wire.Reply(trouble=wire.Reply.NO_SNAPSHOT)
        self.site.restore(snapshot)
        return wire.Reply()
