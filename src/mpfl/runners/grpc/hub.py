"""The coordinator's end of the players' streams."""

import json
import logging
import socket
import threading
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

import grpc
from cryptography import x509
from google.protobuf.message import DecodeError

from mpfl.errors import InputError, MpflError
from mpfl.runners.grpc import certificates, settings
from mpfl.runners.grpc.authority import Authority
from mpfl.runners.grpc.consent import disagreement
from mpfl.runners.remote import wire_pb2 as wire
from mpfl.storage.description import named

_NOTICE_SECONDS = 5.0
_REVIEW_SECONDS = 2.0
_SPARE_THREADS = 16  # for connections that are turned away

_log = logging.getLogger(__name__)


class PlayerMissing(MpflError):
    """Some players did not answer in time. The run cannot go on without them. `players` names them."""

    def __init__(self, message: str, players: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.players = list(players)


class _Ending(NamedTuple):
    code: grpc.StatusCode
    reason: str


class _Notice(NamedTuple):
    """A message that is not answered."""

    message: bytes


@dataclass(eq=False)
class _Line:
    """One stream of one player."""

    site: int
    certificate: x509.Certificate
    context: grpc.ServicerContext
    outbox: SimpleQueue[bytes | _Notice | _Ending] = field(default_factory=SimpleQueue)
    dismissed: bool = False
    """Whether it is the coordinator who ends it."""
    ended: bool = False


class Hub:
    """A `Transport` with a site for each player, who is known by its certificate alone.

    Each stream has a thread, which only posts events. The thread that calls `exchange` acts on them.

    Args:
        game: The public description, which a player's must equal.
        welcome: What a player is told once it is let in.
        largest: The most bytes that a sound message has, apart from a player's first.
    """

    prefix = 5

    def __init__(
        self,
        game: dict[str, Any],
        welcome: wire.Welcome,
        authority: Authority,
        listen: str,
        largest: int,
        timeout: float,
    ) -> None:
        self._game, self._authority, self.timeout = game, authority, timeout
        self._names: list[str] = game["players"]
        self._sites = {name: site for site, name in enumerate(self._names)}
        self._welcome = wire.Request(welcome=welcome).SerializeToString()
        self._events: SimpleQueue[tuple[_Line, bytes | bool] | Exception] = SimpleQueue()
        """A line with a reply, or with whether it is open, or else an error that is to end the run."""
        self._lines: dict[int, _Line] = {}
        self._posted: dict[int, bytes] = {}
        self._admitted: dict[int, _Line] = {}
        """Each player's open stream, as the streams' threads see it. `_lines` follows it through the events."""
        self._admission_lock = threading.Lock()
        self.budgets: dict[str, int] = {}
        """The most rounds that each player will answer, if it has said."""
        self._last_heard: dict[int, str] = {}
        self._review_due, self._over = 0.0, False

        # Twice the size, so that a slightly different game is refused for its difference and not for its length.
        self._limit = min(2 * max(largest, len(json.dumps(game))) + (1 << 16), settings.LARGEST_MESSAGE)
        options = [
            ("grpc.so_reuseport", 0),
            ("grpc.max_concurrent_streams", 1),
            ("grpc.max_receive_message_length", self._limit),
            *settings.KEEPALIVE,
        ]
        self._threads = ThreadPoolExecutor(len(self._names) + _SPARE_THREADS, "mpfl-stream")
        play = grpc.stream_stream_rpc_method_handler(self._play)
        handler = grpc.method_handlers_generic_handler(settings.SERVICE, {settings.METHOD: play})
        self._server = grpc.server(self._threads, [handler], options=options)
        key = certificates.read_key(authority.folder / "coordinator.key")
        own = certificates.read_certificate(authority.folder / "coordinator.crt")
        pair, root = (certificates.pem(key), certificates.pem(own)), certificates.pem(authority.certificate)
        tls = grpc.ssl_server_credentials([pair], root, require_client_auth=True)
        host, port = settings.split_address(listen)
        try:
            host = _one_address(host)
            port = self._server.add_secure_port(f"{host}:{port}", tls)
        except (RuntimeError, OSError, UnicodeError):
            raise InputError(f"cannot listen on {listen}: it is in use, or not an address of this machine") from None
        self.address = f"{host}:{port}"
        self._server.start()

    @property
    def connected(self) -> int:
        """How many players have a stream now."""
        return len(self._admitted)

    def gather(self) -> None:
        """Wait until every player has joined."""
        self._await(range(len(self._names)), self._lines, {})

    def exchange(self, requests: Mapping[int, bytes]) -> dict[int, bytes]:
        replies: dict[int, bytes] = {}
        for site, request in requests.items():
            self.post(site, request)
        self._await(requests.keys(), replies, replies)
        return replies

    def post(self, site: int, request: bytes) -> None:
        """A request is sent again on each new stream until it is answered."""
        self._posted[site] = request
        if site in self._lines:
            self._lines[site].outbox.put(request)

    def receive(self, seconds: float) -> tuple[int, bytes] | None:
        """The next reply to any request, if one is there or comes within this time."""
        deadline = time.monotonic() + seconds
        while (reply := self._next_event(deadline)) is None:
            if time.monotonic() >= deadline and self._events.empty():
                break
        return reply

    def _await(self, sites: Collection[int], done: Collection[int], replies: dict[int, bytes]) -> None:
        """Fill in `replies` until all of `sites` are in `done`."""
        began = time.monotonic()
        notice_due = began + _NOTICE_SECONDS
        while len(done) < len(sites):
            deadline = began + self.timeout
            if (now := time.monotonic()) >= min(deadline, notice_due) and self._events.empty():
                awaited = [site for site in sites if site not in done]
                if now >= deadline:
                    raise self.missing(awaited, now - began)
                self._announce(awaited, now - began)
                notice_due = now + max(_NOTICE_SECONDS, (now - began) / 2)
            if (reply := self._next_event(min(deadline, notice_due))) and reply[0] in sites:
                replies[reply[0]] = reply[1]

    def _next_event(self, deadline: float) -> tuple[int, bytes] | None:
        """Act on one event, and return it if it is a reply."""
        if time.monotonic() >= self._review_due:
            self._review()
        try:
            event = self._events.get(timeout=max(0.0, min(deadline, self._review_due) - time.monotonic()))
        except Empty:
            return None
        if isinstance(event, Exception):
            raise event
        line, news = event
        if news is True and not line.ended:
            self._lines[line.site] = line
            if line.site in self._posted:
                line.outbox.put(self._posted[line.site])
        elif self._lines.get(line.site) is line:
            if isinstance(news, bool):
                del self._lines[line.site]
            elif self._posted.pop(line.site, None) is not None:
                return line.site, news
        return None

    def refuse(self, site: int, reason: str) -> None:
        self._end(site, _Ending(grpc.StatusCode.INVALID_ARGUMENT, f"its message was refused, since {reason}"))

    def fail(self, error: Exception) -> None:
        """Have `exchange` raise this. Any thread may call it."""
        self._events.put(error)

    def expect_departures(self) -> None:
        """From now on, a stream that ends is not logged as lost."""
        self._over = True

    def close(self, reason: str) -> None:
        """Stop listening. Players who are still there are told why, and keep trying to come back."""
        self.expect_departures()
        for site in list(self._lines):
            self._end(site, _Ending(grpc.StatusCode.UNAVAILABLE, reason))
        self._server.stop(grace=1.0).wait()
        self._threads.shutdown()

    def _end(self, site: int, ending: _Ending) -> None:
        self._last_heard[site] = ending.reason
        if line := self._lines.pop(site, None):
            line.dismissed = True
            line.outbox.put(ending)

    def _review(self) -> None:
        """Drop the players who have been removed, or whose certificates have expired, since they joined."""
        began = time.monotonic()
        for site, line in list(self._lines.items()):
            if objection := self._authority.objection(line.certificate):
                _log.warning("dropped player %r: %s", self._names[site], objection)
                self._end(site, _Ending(grpc.StatusCode.PERMISSION_DENIED, objection))
        now = time.monotonic()
        self._review_due = now + max(_REVIEW_SECONDS, 50 * (now - began))

    def _announce(self, awaited: list[int], seconds: float) -> None:
        states = {
            "at work": [self._names[site] for site in awaited if site in self._lines],
            "not connected": [self._names[site] for site in awaited if site not in self._lines],
        }
        text = " and ".join(f"{named(names)} ({state})" for state, names in states.items() if names)
        _log.info("waiting for %s, for %.0f s so far", text, seconds)
        notice = _Notice(wire.Request(waiting=wire.Waiting(players=text)).SerializeToString())
        for site in self._lines.keys() - awaited:
            self._lines[site].outbox.put(notice)

    def missing(self, awaited: list[int], seconds: float) -> PlayerMissing:
        names, first = [self._names[site] for site in awaited], awaited[0]
        last = "it is connected, so may need a longer timeout" if first in self._lines else self._last_heard.get(first)
        about = f"{names[0]!r}: " if len(names) > 1 else ""
        return PlayerMissing(
            f"no answer from {named(names)} in {seconds:.0f} s ({about}{last or 'it never joined'})", names
        )

    def _play(self, incoming: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        """Serve one stream. It is read only when a reply is due, so a player cannot pile messages up here."""
        line = self._admit(context)
        try:
            self._greet(line, next(incoming), context)
            yield self._welcome
            self._events.put((line, True))
            while not isinstance(message := line.outbox.get(), _Ending):
                if isinstance(message, _Notice):
                    yield message.message
                else:
                    yield message
                    self._events.put((line, next(incoming)))
        except (StopIteration, grpc.RpcError):
            return
        context.abort(*message)

    def _admit(self, context: grpc.ServicerContext) -> _Line:
        certificate = x509.load_pem_x509_certificate(context.auth_context()["x509_pem_cert"][0])
        name = certificates.player_of(certificate)
        if name not in self._sites:
            self._reject(name, context, grpc.StatusCode.PERMISSION_DENIED, "this game has no player of that name")
        site = self._sites[name]
        if objection := self._authority.objection(certificate):
            self._reject(name, context, grpc.StatusCode.PERMISSION_DENIED, objection)
        line = _Line(site, certificate, context)
        with self._admission_lock:
            holder = self._admitted.get(site)
            if holder is None or holder.certificate != certificate:
                self._admitted[site] = line
        if holder is not None and holder.certificate == certificate:
            self._reject(name, context, grpc.StatusCode.ALREADY_EXISTS, "it is connected already")
        if holder is not None:  # with a certificate that is void now, and it may never read or answer again
            holder.dismissed = True
            holder.context.cancel()
        if not context.add_callback(lambda: self._on_stream_end(line)):
            self._on_stream_end(line)
        return line

    def _greet(self, line: _Line, first: bytes, context: grpc.ServicerContext) -> None:
        name, fault = self._names[line.site], None
        try:
            hello = wire.Reply.FromString(first).hello
            if hello.protocol != settings.PROTOCOL:
                fault = f"it speaks protocol version {hello.protocol}, and the coordinator version {settings.PROTOCOL}"
            else:
                fault = disagreement(self._game, json.loads(hello.game))
        except (DecodeError, ValueError, RecursionError):
            fault = "its greeting is malformed"
        if fault:
            line.dismissed = True
            self._reject(name, context, grpc.StatusCode.FAILED_PRECONDITION, fault)
        self.budgets.pop(name, None)
        if hello.HasField("max_rounds"):
            self.budgets[name] = hello.max_rounds
        _log.info("player %r joined from %s", name, context.peer())

    def _reject(self, name: str | None, context: grpc.ServicerContext, code: grpc.StatusCode, reason: str) -> None:
        _log.warning("refused player %r from %s: %s", name, context.peer(), reason)
        if name in self._sites:
            self._last_heard[self._sites[name]] = f"it was refused, since {reason}"
        context.abort(code, reason)

    def _on_stream_end(self, line: _Line) -> None:
        line.ended = True
        if not (line.dismissed or self._over):
            # gRPC ends a stream with too long a message just as it ends a broken one.
            gone = f"it has stopped or lost its connection, or sent more than the limit of {self._limit:,} bytes"
            self._last_heard[line.site] = gone
            _log.warning("lost player %r: %s", self._names[line.site], gone)
        line.outbox.put(_Ending(grpc.StatusCode.CANCELLED, "the stream has ended"))
        self._events.put((line, False))
        with self._admission_lock:
            if self._admitted.get(line.site) is line:
                del self._admitted[line.site]


def _one_address(host: str) -> str:
    """gRPC is content to bind any one of a name's addresses, although another server holds the rest."""
    found = socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)
    family, *_, address = min(found, key=lambda each: each[0] != socket.AF_INET)
    return str(address[0]) if family == socket.AF_INET else f"[{address[0]}]"
