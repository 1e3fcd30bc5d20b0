"""The players as the coordinator reaches them through a transport."""

import logging
import secrets
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import numpy as np
from google.protobuf.message import DecodeError

from mpfl.errors import MpflError
from mpfl.local.deviation import Deviations
from mpfl.local.work import Control
from mpfl.rounds.links import Parts
from mpfl.rounds.server import Server
from mpfl.rounds.snapshot import Snapshot, StateLost, nest, part
from mpfl.runners.remote import wire_pb2 as wire
from mpfl.runners.remote.schema import ANSWER, FINGERPRINT, VALUE, ProtocolError, Schema, checksum, to_bytes
from mpfl.storage.checkpoints import GENERATIONS, CheckpointLacking
from mpfl.storage.description import named

_MOST_REFUSALS = 3
_MOST_DRIFTS, _DRIFT_WINDOW = 5, 100  # so many within so many requests are no accident
_MOST_ORACLE_CALLS = 2**48
_TRAFFIC = ("payload_bytes_up", "payload_bytes_down", "other_bytes", "framing_bytes")
_INCIDENTS = ("restarts", "refusals", "resynchronisations")

_log = logging.getLogger(__name__)

Audit = Callable[[list[wire.Reply]], dict[int, str]]
"""From all sites' replies, of the right lengths, to what is wrong with each site's that is wrong."""


class Transport(Protocol):
    """Carries bytes to numbered sites and back."""

    prefix: int
    """The bytes that it puts before each message."""

    def exchange(self, requests: dict[int, bytes]) -> dict[int, bytes]:
        """A reply to every request. It may deliver a request twice, but skips none."""

    def refuse(self, site: int, reason: str) -> None:
        """The site's last reply was not accepted."""


class RemotePlayers:
    """Implements `Players` for sites that each host a range of the roster. A round takes one exchange.

    Replies are checked before anything is made of them, so one that is refused leaves the server's state untouched.
    """

    def __init__(self, server: Server, sites: Sequence[range], transport: Transport) -> None:
        self._server, self._sites, self._transport = server, sites, transport
        self.schema = Schema(server.links)
        bounds = [*server.roster.starts.tolist(), server.roster.dimension]
        self._spans = [slice(bounds[site.start], bounds[site.stop]) for site in sites]
        self._numbers = [0] * len(sites)
        self._counts: Counter[str] = Counter()
        self._refusals: Counter[int] = Counter()
        self._drifts: list[deque[int]] = [deque(maxlen=_MOST_DRIFTS) for _ in sites]
        """The numbers of the last requests at which each site had drifted."""
        self._run = secrets.randbits(63)
        self._reset()

    def _reset(self) -> None:
        self._downlinks: list[bytes] | None = None
        """Each site's next, which travels with the next request."""
        self._control: Control | None = None
        self._marks: list[int] = []
        for name in _TRAFFIC:
            self._counts[name] = 0

    def counts(self) -> dict[str, int]:
        """The traffic of the rounds that make up the result, and the incidents that this process has seen."""
        return {name: self._counts[name] for name in (*_TRAFFIC, *_INCIDENTS)}

    def fingerprints(self) -> np.ndarray:
        self._reset()
        replies = self._ask(self._to_all(identify=wire.Identify()), self._per_player(FINGERPRINT))
        return _joined(replies, FINGERPRINT)

    def opening(self, start: np.ndarray | None) -> np.ndarray:
        starts = [None if start is None else to_bytes(start[span]) for span in self._spans]
        return self._ask_for_strategies([wire.Request(open=wire.Open(start=each)) for each in starts])

    def begin(self, x: np.ndarray, table: np.ndarray) -> None:
        self._ask([wire.Request(begin=self._replica(site)) for site in range(len(self._sites))], self._per_player(None))

    def propose(self, round: int, control: Control | None) -> tuple[Parts, int]:
        layouts, uplink = self.schema.up(control), {}
        lengths = [
            [each.offsets[site.stop] - each.offsets[site.start] for each in layouts.values()] for site in self._sites
        ]

        def audit(replies: list[wire.Reply]) -> dict[int, str]:
            faults, starts = {}, [0] * len(replies)
            for place, (name, layout) in enumerate(layouts.items()):
                pieces = []
                for site, reply in enumerate(replies):
                    pieces.append(reply.payload[starts[site] : starts[site] + lengths[site][place]])
                    starts[site] += lengths[site][place]
                uplink[name] = layout.unpack(b"".join(pieces))
                undefined = layout.not_finite(uplink[name], self._server.setup.public_seed, round)
                for site in self._hosts(undefined):
                    if replies[site].undefined:
                        _log.info("round %d: the work of %s is not finite here", round, self._who([site]))
                    else:
                        faults[site] = "its values are not finite"
            return faults

        news = control.to_bytes() if control is not None and control != self._control else b""
        requests = self._to_all(propose=wire.Propose(round=round, control=news))
        replies = self._ask(self._updating(requests), list(map(sum, lengths)), audit, counted=True)
        return uplink, sum(reply.oracle_calls for reply in replies)

    def commit(self, round: int, control: Control | None, downlink: Parts) -> None:
        pieces = [[b"" if control is None else control.to_bytes()] for _ in self._sites]
        for name, (layout, route) in self.schema.down(control).items():
            packed = layout.pack(downlink[name])
            for site, own in zip(self._sites, pieces, strict=True):
                if route.broadcast and route.echo:
                    own += packed[: layout.offsets[site.start]], packed[layout.offsets[site.stop] :]
                elif route.broadcast:
                    own.append(packed)
                elif not route.echo:
                    own.append(packed[layout.offsets[site.start] : layout.offsets[site.stop]])
        self._downlinks, self._control = [b"".join(own) for own in pieces], control

    def strategies(self) -> np.ndarray:
        return self._ask_for_strategies(self._updating(self._to_all(report=wire.Report())))

    def deviations(self, as_round: bool = False) -> Deviations:
        def audit(replies: list[wire.Reply]) -> dict[int, str]:
            answers = _joined(replies, ANSWER)
            sound = (answers["gain"] >= 0) & (answers["distance"] >= 0) & (answers["sampled"] <= 1)
            return dict.fromkeys(self._hosts(np.flatnonzero(~sound)), "its answer to the check is negative or NaN")

        control = self._server.control
        requests = self._to_all(check=wire.Check(control=control.to_bytes() if as_round and control else b""))
        answers = _joined(self._ask(self._updating(requests), self._per_player(ANSWER), audit, as_round), ANSWER)
        return Deviations(answers["gain"].astype(float), answers["distance"].astype(float), answers["sampled"] == 1)

    def snapshot(self) -> Snapshot:
        """Sites know their snapshots by random marks, so that none of another run is ever taken for one of this."""
        mark, kept = secrets.randbits(63), self._marks[-GENERATIONS:]
        replies = self._ask(self._updating(self._to_all(save=wire.Save(run=self._run, mark=mark, keep=kept))), None)
        self._marks = [*kept, mark]
        states = {
            str(site): np.frombuffer(reply.payload, np.uint8) for site, reply in enumerate(replies) if reply.payload
        }
        traffic = {name: self._counts[name] for name in _TRAFFIC}
        return {
            "run": np.array(self._run),
            "marks": np.array(self._marks),
            **nest("states", states),
            **nest("traffic", traffic),
        }

    def restore(self, snapshot: Snapshot) -> None:
        run, marks, states = int(snapshot["run"]), snapshot["marks"].tolist(), part(snapshot, "states")
        tasks = [
            wire.Restore(run=run, mark=marks[-1], state=bytes(states.get(str(site), b"")))
            for site in range(len(self._sites))
        ]
        replies = self._ask([wire.Request(restore=task) for task in tasks], self._per_player(None))
        if lacking := [site for site, reply in enumerate(replies) if reply.trouble == wire.Reply.NO_SNAPSHOT]:
            raise CheckpointLacking(f"the part of {self._who(lacking)} is missing or damaged")
        self._run, self._marks = run, marks
        for name, count in part(snapshot, "traffic").items():
            self._counts[name] = int(count)

    def _ask_for_strategies(self, requests: list[wire.Request]) -> np.ndarray:
        def audit(replies: list[wire.Reply]) -> dict[int, str]:
            finite = (np.isfinite(np.frombuffer(reply.payload, VALUE)).all() for reply in replies)
            return {site: "its strategy is not finite" for site, sound in enumerate(finite) if not sound}

        lengths = [(span.stop - span.start) * VALUE.itemsize for span in self._spans]
        return _joined(self._ask(requests, lengths, audit), VALUE).astype(np.float64)

    def _ask(
        self, requests: list[wire.Request], lengths: list[int] | None, audit: Audit | None = None, counted: bool = False
    ) -> list[wire.Reply]:
        """Every site's accepted reply. The payloads of a `counted` exchange are among the result's bits."""
        pending = {site: self._numbered(site, request) for site, request in enumerate(requests)}
        replies = [wire.Reply()] * len(requests)
        while pending:
            sent = {site: request.SerializeToString() for site, request in pending.items()}
            faults, again = {}, {}
            for site, octets in self._transport.exchange(sent).items():
                try:
                    replies[site] = reply = _read(octets, pending[site], None if lengths is None else lengths[site])
                except ProtocolError as fault:
                    faults[site] = str(fault)
                    continue
                if reply.trouble == wire.Reply.DRIFTED:
                    self._count([(pending[site], reply)], counted=False)
                    requests[site] = again[site] = self._resynchronising(site, pending[site])
            if lost := [site for site, reply in enumerate(replies) if reply.trouble == wire.Reply.STATE_LOST]:
                self._counts["restarts"] += len(lost)
                raise StateLost(f"{self._who(lost)} restarted")
            if audit is not None and not faults and not again:
                faults = audit(replies)
            for site, reason in faults.items():
                self._refuse(site, reason)
            pending = again | {site: requests[site] for site in faults}
        self._count(zip(requests, replies, strict=True), counted)
        return replies

    def _refuse(self, site: int, reason: str) -> None:
        self._refusals[site] += 1
        self._counts["refusals"] += 1
        _log.warning("refused a message from %s: %s", self._who([site]), reason)
        self._transport.refuse(site, reason)
        if self._refusals[site] == _MOST_REFUSALS:
            raise ProtocolError(f"refused {_MOST_REFUSALS} messages from {self._who([site])}: {reason}")

    def _count(self, exchanged: Iterable[tuple[wire.Request, wire.Reply]], counted: bool) -> None:
        answers = down = other = total = 0
        for request, reply in exchanged:
            answers += len(reply.payload)
            down += len(request.downlink)
            total += request.ByteSize() + reply.ByteSize() + 2 * self._transport.prefix
            if not request.HasField("propose") or request.HasField("replica"):
                down += len(request.check.control)
                vectors = [
                    vector for each in (request.begin, request.replica) for vector in (each.x, each.table, each.tolls)
                ]
                other += sum(map(len, (*vectors, request.open.start, request.restore.state)))
        up, other = (answers, other) if counted else (0, other + answers)
        for name, count in zip(_TRAFFIC, (up, down, other, total - up - down - other), strict=True):
            self._counts[name] += count

    def _numbered(self, site: int, request: wire.Request) -> wire.Request:
        self._numbers[site] = request.number = self._numbers[site] + 1
        return request

    def _to_all(self, **task: Any) -> list[wire.Request]:
        return [wire.Request(**task) for _ in self._sites]

    def _updating(self, requests: list[wire.Request]) -> list[wire.Request]:
        """Add the downlinks that are due, and the checksums that the replicas must then have."""
        x, tolls, personal = self._server.state.x, self._server.state.tolls, self._server.links.view.personal
        common = 0 if personal else checksum(self._table(0))
        for site, (request, span) in enumerate(zip(requests, self._spans, strict=True)):
            if self._downlinks is not None:
                request.downlink = self._downlinks[site]
            table = self._table(site) if personal else None
            request.checksum = checksum(table, x[span], None if tolls is None else tolls[span], start=common)
        self._downlinks = None
        return requests

    def _resynchronising(self, site: int, request: wire.Request) -> wire.Request:
        drifts = self._drifts[site]
        drifts.append(request.number)
        if len(drifts) == _MOST_DRIFTS and drifts[-1] - drifts[0] < _DRIFT_WINDOW:
            raise MpflError(
                f"the replica of {self._who([site])} keeps drifting from the coordinator's: {_MOST_DRIFTS} times in "
                f"{drifts[-1] - drifts[0] + 1} requests. Check that it runs the same versions of mpfl and JAX, and "
                "that any compressor of your own decodes to the same bits there"
            )
        _log.warning("the replica of %s has drifted: sending it the coordinator's", self._who([site]))
        self._counts["resynchronisations"] += 1
        again = wire.Request(replica=self._replica(site))
        again.MergeFrom(request)
        again.ClearField("downlink")
        return self._numbered(site, again)

    def _replica(self, site: int) -> wire.Replica:
        """All that a site may know of the server's state."""
        state, span = self._server.state, self._spans[site]
        tolls = None if state.tolls is None else state.tolls[span]
        return wire.Replica(x=to_bytes(state.x[span]), table=to_bytes(self._table(site)), tolls=to_bytes(tolls))

    def _table(self, site: int) -> np.ndarray:
        state, view, hosted = self._server.state, self._server.links.view, self._sites[site]
        if view.complete:
            return state.x
        return state.table[hosted.start : hosted.stop] if view.personal else state.table

    def _per_player(self, item: np.dtype | None) -> list[int]:
        return [0 if item is None else len(site) * item.itemsize for site in self._sites]

    def _hosts(self, players: Sequence[int] | np.ndarray) -> list[int]:
        if not len(players):
            return []
        return np.unique(np.searchsorted([site.stop for site in self._sites], players, side="right")).tolist()

    def _who(self, sites: list[int]) -> str:
        return named([self._server.roster.names[player] for site in sites for player in self._sites[site]])


def _read(octets: bytes, request: wire.Request, length: int | None) -> wire.Reply:
    """The reply, if it is one to `request` with a payload of this `length` or a trouble that can arise from it."""
    try:
        reply = wire.Reply.FromString(octets)
    except DecodeError:
        raise ProtocolError("it is malformed") from None
    if reply.number != request.number:
        kind = "repeated" if 0 < reply.number < request.number else "out of turn"
        raise ProtocolError(f"it is {kind}: it answers request {reply.number}, and not {request.number}")
    if reply.trouble:
        task = request.WhichOneof("task")
        possible = {
            wire.Reply.STATE_LOST: task != "identify",
            wire.Reply.DRIFTED: task in ("propose", "check", "report", "save") and not request.HasField("replica"),
            wire.Reply.NO_SNAPSHOT: task == "restore",
        }
        if not possible.get(reply.trouble):
            raise ProtocolError(f"it reports a trouble that a request to {task} cannot meet")
    elif length is not None and len(reply.payload) != length:
        raise ProtocolError(f"its payload has {len(reply.payload):,} bytes, and not {length:,}")
    if reply.oracle_calls > _MOST_ORACLE_CALLS:
        raise ProtocolError("it claims an impossible number of oracle calls")
    return reply


def _joined(replies: list[wire.Reply], item: np.dtype) -> np.ndarray:
    return np.frombuffer(b"".join(reply.payload for reply in replies), item)
