"""Numbered requests to every site, until each has given a reply that can be accepted."""

import json
import logging
from collections import Counter, deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from google.protobuf.message import DecodeError

from mpfl.errors import MpflError, PlayerFailed
from mpfl.runners.remote import wire_pb2 as wire
from mpfl.runners.remote.schema import ProtocolError
from mpfl.snapshot import StateLost
from mpfl.storage.description import named
from mpfl.text import printable

_MOST_REFUSALS = 3
_MOST_DRIFTS, _DRIFT_WINDOW = 5, 100  # so many within so many requests are no accident
TRAFFIC = ("payload_bytes_up", "payload_bytes_down", "other_bytes", "framing_bytes", "mask_bytes")
INCIDENTS = ("restarts", "refusals", "resynchronisations")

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


class Downlink(NamedTuple):
    """An announcement, as a form and a payload for each site."""

    parts: list[tuple[list[Any], bytes]]
    counted: bool


class Exchanges:
    """Replies are checked before anything is made of them, so one that is refused leaves the server's state untouched.

    Args:
        names: Those of each site's players.
        transport: The way to the sites.
        replica: Gives the announcement that mends a site which has drifted.
    """

    def __init__(self, names: Sequence[Sequence[str]], transport: Transport, replica: Callable[[], Downlink]) -> None:
        self._names, self._transport, self._replica = names, transport, replica
        self._numbers = [0] * len(names)
        self.counts: Counter[str] = Counter()
        self._refusals: Counter[int] = Counter()
        self._drifts: list[deque[int]] = [deque(maxlen=_MOST_DRIFTS) for _ in names]
        """The numbers of the last requests at which each site had drifted."""
        self.reset()

    def reset(self) -> None:
        """Begin anew with sites that may have forgotten everything."""
        self.downlink: Downlink | None = None
        """The announcement that travels with the next requests."""
        self._forms: list[Any] = [None] * len(self._names)
        for name in TRAFFIC:
            self.counts[name] = 0

    def ask(
        self,
        requests: list[wire.Request],
        lengths: list[int] | None = None,
        audit: Audit | None = None,
        counted_bytes: int = 0,
    ) -> list[wire.Reply]:
        """Every site's accepted reply. So many `counted_bytes` of the replies' payloads are among the result's bits."""
        downlink, self.downlink = self.downlink, None
        pending = {site: self.address(site, request, downlink) for site, request in enumerate(requests)}
        self.count_uplink(counted_bytes)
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
                    self._count(pending[site], reply)
                    requests[site] = again[site] = self._resynchronising(site, pending[site])
            for site, reply in enumerate(replies):
                self._raise_stop(site, reply)
            if lost := [site for site, reply in enumerate(replies) if reply.trouble == wire.Reply.STATE_LOST]:
                self.counts["restarts"] += len(lost)
                raise StateLost(f"{self.who(lost)} restarted")
            if audit is not None and not faults and not again:
                faults = audit(replies)
            for site, reason in faults.items():
                self._refuse(site, reason)
            pending = again | {site: requests[site] for site in faults}
        for request, reply in zip(requests, replies, strict=True):
            self._count(request, reply)
        return replies

    def who(self, sites: Sequence[int]) -> str:
        return named([name for site in sites for name in self._names[site]])

    def accept(self, site: int, request: wire.Request, octets: bytes) -> wire.Reply:
        """The reply to a request that was sent by itself, as `address` made it."""
        try:
            reply = _read(octets, request, None)
        except ProtocolError as fault:
            raise ProtocolError(f"refused a message from {self.who([site])}: {fault}") from None
        self._count(request, reply)
        self._raise_stop(site, reply)
        return reply

    def forget(self, site: int) -> None:
        """Begin anew with one site that has restarted."""
        self.counts["restarts"] += 1
        self._forms[site] = None

    def count_uplink(self, count: int) -> None:
        """So many bytes of the replies' payloads are among the result's bits."""
        self._reclass("payload_bytes_up", count)

    def address(self, site: int, request: wire.Request, downlink: Downlink | None) -> wire.Request:
        """Give a request its number, and the site's part of a downlink."""
        self._numbers[site] = request.number = self._numbers[site] + 1
        if downlink is not None:
            form, request.downlink = downlink.parts[site]
            request.form = "" if form == self._forms[site] else json.dumps(form)
            self._forms[site] = form
            if downlink.counted:
                self._reclass("payload_bytes_down", len(request.downlink))
        return request

    def _raise_stop(self, site: int, reply: wire.Reply) -> None:
        if reply.trouble == wire.Reply.DECLINED:
            raise MpflError(f"{self.who([site])} has stopped the run: {printable(reply.reason[:400])}")
        if reply.trouble == wire.Reply.FAILED:
            names = self._names[site]
            raise PlayerFailed(names[min(reply.player, len(names) - 1)], printable(reply.reason[:400]))

    def _refuse(self, site: int, reason: str) -> None:
        self._refusals[site] += 1
        self.counts["refusals"] += 1
        _log.warning("refused a message from %s: %s", self.who([site]), reason)
        self._transport.refuse(site, reason)
        if self._refusals[site] == _MOST_REFUSALS:
            raise ProtocolError(f"refused {_MOST_REFUSALS} messages from {self.who([site])}: {reason}")

    def _count(self, request: wire.Request, reply: wire.Reply) -> None:
        content = len(reply.payload) + len(request.downlink)
        if request.HasField("open"):
            content += len(request.open.start) + len(request.open.reference)
        self.counts["other_bytes"] += content
        self.counts["framing_bytes"] += request.ByteSize() + reply.ByteSize() + 2 * self._transport.prefix - content

    def _reclass(self, name: str, count: int) -> None:
        self.counts[name] += count
        self.counts["other_bytes"] -= count

    def _resynchronising(self, site: int, request: wire.Request) -> wire.Request:
        drifts = self._drifts[site]
        drifts.append(request.number)
        if len(drifts) == _MOST_DRIFTS and drifts[-1] - drifts[0] < _DRIFT_WINDOW:
            raise MpflError(
                f"the replica of {self.who([site])} keeps drifting from the coordinator's: {_MOST_DRIFTS} times in "
                f"{drifts[-1] - drifts[0] + 1} requests. Check that it runs the same versions of mpfl and JAX, and "
                "that any compressor of your own decodes to the same bits there"
            )
        _log.warning("the replica of %s has drifted: sending it the coordinator's", self.who([site]))
        self.counts["resynchronisations"] += 1
        again = wire.Request()
        again.CopyFrom(request)
        return self.address(site, again, self._replica())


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
            wire.Reply.DRIFTED: request.HasField("checksum"),
            wire.Reply.DECLINED: True,
            wire.Reply.FAILED: True,
            wire.Reply.NO_SNAPSHOT: task == "restore",
        }
        if not possible.get(reply.trouble):
            raise ProtocolError(f"it reports a trouble that a request to {task} cannot meet")
    elif length is not None and len(reply.payload) != length:
        raise ProtocolError(f"its payload has {len(reply.payload):,} bytes, and not {length:,}")
    return reply
