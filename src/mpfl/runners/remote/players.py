"""The players as the coordinator reaches them through a transport."""

import json
import logging
import secrets
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from mpfl.messages.message import Announcement, Message, Values
from mpfl.rounds.round import Opening, Question, Task
from mpfl.rounds.server import Server
from mpfl.runners.remote import wire_pb2 as wire
from mpfl.runners.remote.exchange import INCIDENTS, TRAFFIC, Downlink, Exchanges, Transport
from mpfl.runners.remote.schema import (
    FINGERPRINT,
    Layouts,
    ProtocolError,
    Uplink,
    checksums,
    read_announcement,
    to_bytes,
    write_announcement,
)
from mpfl.snapshot import Snapshot, nest, part
from mpfl.storage.checkpoints import GENERATIONS, CheckpointLacking

_MOST_ORACLE_CALLS = 2**48

_log = logging.getLogger(__name__)


class RemotePlayers:
    """Implements `Players` for sites that each host a range of the roster. A round takes one exchange.

    Without `reports`, the players keep their parts of the result.
    """

    def __init__(self, server: Server, sites: Sequence[range], transport: Transport, reports: bool = True) -> None:
        self._reports = reports
        self._server, self._sites, roster = server, sites, server.roster
        self._layouts = Layouts(lambda: (server.channel, server.channel))
        names = [roster.names[site.start : site.stop] for site in sites]
        self._exchanges = Exchanges(names, transport, self._repair)
        bounds = [*roster.starts.tolist(), roster.dimension]
        self._spans = [slice(bounds[site.start], bounds[site.stop]) for site in sites]
        self.run = secrets.randbits(63)
        self.told = list(range(len(sites)))
        """The sites that are asked for their reports, and so can be given the result."""
        self._marks: list[int] = []
        self._uplink: Uplink | None = None
        """The messages that the sites were last asked for."""

    def counts(self) -> dict[str, int]:
        """The traffic of the rounds that make up the result, and the incidents that this process has seen."""
        return {name: self._exchanges.counts[name] for name in (*TRAFFIC, *INCIDENTS)}

    def fingerprints(self) -> np.ndarray:
        self._exchanges.reset()
        self._marks, self._uplink = [], None
        lengths = [len(site) * FINGERPRINT.itemsize for site in self._sites]
        replies = self._exchanges.ask(self._to_all(identify=wire.Identify()), lengths)
        self._identified(replies)
        return np.frombuffer(b"".join(reply.payload for reply in replies), FINGERPRINT)

    def open(self, opening: Opening) -> None:
        points = {"start": None if opening.handed_over else opening.start, "reference": opening.reference}
        common = {"first_round": opening.first_round, "stage": opening.stage, "handed_over": opening.handed_over}
        own = [{name: to_bytes(x[span]) for name, x in points.items() if x is not None} for span in self._spans]
        tasks = [wire.Open(**common, **each) for each in own]  # type: ignore[arg-type]
        self._tell([wire.Request(open=task) for task in self._openings(tasks)])

    def announce(self, announcement: Announcement, counted: bool = False) -> None:
        if self._exchanges.downlink is not None:
            self._tell(self._to_all())
        self._exchanges.downlink = self._downlink(announcement, counted)

    def ask(self, question: Question) -> Values:
        previous = self._uplink
        if self._uplink is None or not _same(self._uplink.messages, question.messages):
            self._uplink = self._layout(question.messages)
        uplink = self._uplink
        asked = {"task": question.task, "round": question.round, "size": question.size, "tol": question.tol}
        forms = [""] * len(self._sites) if uplink is previous else uplink.forms
        requests = [wire.Request(ask=wire.Ask(form=form, **asked)) for form in forms]
        return self._collect(requests if question.task is Task.OPEN else self._checked(requests), uplink, question)

    def report(self) -> Values:
        reports: dict[int, Values] = {}

        def audit(replies: list[wire.Reply]) -> dict[int, str]:
            faults = {}
            for site, reply in enumerate(replies):
                try:
                    reports[site] = self._read_report(site, reply)
                except ProtocolError as fault:
                    faults[site] = str(fault)
            odd = [] if faults else [site for site, each in reports.items() if each.keys() != reports[0].keys()]
            return faults | dict.fromkeys(odd, "its report has other entries than the first player's")

        requests = self._checked(self._to_all(report=wire.Report(run=self.run)))
        if not self._reports:
            self._tell(requests)
            return {}
        self._exchanges.ask(requests, None, audit)
        return {name: np.concatenate([reports[site][name] for site in sorted(reports)]) for name in reports[0]}

    def are_all_present(self) -> bool:
        return True

    def snapshot(self) -> Snapshot:
        """Sites know their snapshots by random marks, so that none of another run is ever taken for one of this."""
        mark, kept = secrets.randbits(63), self._marks[-GENERATIONS:]
        self._tell(self._checked(self._to_all(save=wire.Save(run=self.run, mark=mark, keep=kept))))
        self._marks = [*kept, mark]
        return {
            "run": np.array(self.run),
            "marks": np.array(self._marks),
            **nest("traffic", {name: self._exchanges.counts[name] for name in TRAFFIC}),
        }

    def restore(self, snapshot: Snapshot) -> None:
        run, marks = int(snapshot["run"]), snapshot["marks"].tolist()
        replies = self._tell(self._to_all(restore=wire.Restore(run=run, mark=marks[-1])))
        if lacking := [site for site, reply in enumerate(replies) if reply.trouble == wire.Reply.NO_SNAPSHOT]:
            raise CheckpointLacking(f"the part of {self._exchanges.who(lacking)} is missing or damaged")
        self.run, self._marks = run, marks
        for name, count in part(snapshot, "traffic").items():
            self._exchanges.counts[name] = int(count)

    def _identified(self, replies: list[wire.Reply]) -> None:
        """Take in whatever else the sites said of themselves."""

    def _openings(self, tasks: list[wire.Open]) -> list[wire.Open]:
        return tasks

    def _collect(self, requests: list[wire.Request], uplink: Uplink, question: Question) -> Values:
        values: Values = {}
        audit = partial(self._read, uplink, question.round, values)
        self._exchanges.ask(requests, uplink.lengths, audit, uplink.counted_bytes if question.counted else 0)
        return values

    def _repair(self) -> Downlink:
        """What sets a site right whose replica has drifted."""
        return self._downlink(self._replica(), False)

    def _layout(self, messages: Mapping[str, Message]) -> Uplink:
        return Uplink(messages, self._sites, self._layouts)

    def _read(self, uplink: Uplink, round: int, values: Values, replies: list[wire.Reply]) -> dict[int, str]:
        """Fill in `values`, and return what is wrong with whose reply."""
        faults, clock = {}, (self._server.seed, self._server.opening.first_round + round)
        for name, pieces in uplink.pieces([reply.payload for reply in replies]).items():
            message = uplink.messages[name]
            values[name] = uplink.unpack(message, pieces)
            for site in uplink.undefined(message, values[name], pieces, *clock):
                if replies[site].undefined and not getattr(message, "finite", False):
                    _log.info("round %d: the work of %s is not finite here", round, self._exchanges.who([site]))
                else:
                    faults[site] = "its values are not finite"
            if name == "oracle_calls":
                absurd = (
                    site for site, each in enumerate(pieces) if int.from_bytes(each, "little") > _MOST_ORACLE_CALLS
                )
                faults |= dict.fromkeys(absurd, "it claims an impossible number of oracle calls")
        return faults

    def _read_report(self, site: int, reply: wire.Reply) -> Values:
        players, span = self._sites[site], self._spans[site]
        try:
            report = read_announcement(json.loads(reply.form), reply.payload, players)
        except (ValueError, RecursionError):
            raise ProtocolError("it is malformed") from None
        lengths = {"x": span.stop - span.start}
        lengths |= dict.fromkeys(("gains", "distances", "content") * ("content" in report), len(players))
        if any(getattr(entry, "ndim", None) != 1 for entry in report.values()) or any(
            len(report.get(name, ())) != length for name, length in lengths.items()
        ):
            raise ProtocolError("its report is malformed")
        if not np.isfinite(report["x"]).all():
            raise ProtocolError("its strategy is not finite")
        if "content" in report and not ((report["gains"] >= 0) & (report["distances"] >= 0)).all():
            raise ProtocolError("its answer to the check is negative or NaN")
        return report

    def _tell(self, requests: list[wire.Request]) -> list[wire.Reply]:
        return self._exchanges.ask(requests, [0] * len(requests))

    def _to_all(self, **task: Any) -> list[wire.Request]:
        return [wire.Request(**task) for _ in self._sites]

    def _downlink(self, announcement: Announcement, counted: bool) -> Downlink:
        return Downlink(write_announcement(announcement, self._sites, self._layouts), counted)

    def _replica(self) -> Announcement:
        return self._server.strategy.replica(self._server.state)

    def _checked(self, requests: list[wire.Request]) -> list[wire.Request]:
        """Add the checksums that the sites' replicas must have, if the strategy keeps any."""
        if replica := self._replica():
            for request, checksum in zip(requests, checksums(replica, self._sites), strict=True):
                request.checksum = checksum
        return requests


def _same(first: Mapping[str, Message], second: Mapping[str, Message]) -> bool:
    return list(first.items()) == list(second.items())
