"""One player of a federation, on its own machine."""

import json
import logging
import os
import random
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from operator import methodcaller
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import grpc
import jax

from mpfl.arrays import PyTree
from mpfl.errors import InputError, MpflError
from mpfl.game.learner import Learner
from mpfl.game.player import Player
from mpfl.game.roster import Roster
from mpfl.game.shape import Shape
from mpfl.local.training import reported
from mpfl.messages.masks import MaskError
from mpfl.rounds.compiled import site_for
from mpfl.rounds.method import Method
from mpfl.rounds.result import Result, Status
from mpfl.rounds.round import Task
from mpfl.runners.grpc import settings
from mpfl.runners.grpc.audit import AuditLog
from mpfl.runners.grpc.certificates import COORDINATOR_NAME, fingerprint, moment, pem
from mpfl.runners.grpc.consent import Consent, disagreement
from mpfl.runners.grpc.farewell import own_result
from mpfl.runners.grpc.identity import Identity
from mpfl.runners.grpc.peers import Peers
from mpfl.runners.job import PROGRESS_SECONDS
from mpfl.runners.planning import settled
from mpfl.runners.remote import wire_pb2 as wire
from mpfl.runners.remote.masked import MaskedWorker
from mpfl.runners.remote.quorum import QuorumWorker
from mpfl.runners.remote.schema import ProtocolError
from mpfl.runners.remote.worker import Declined, Worker
from mpfl.storage.archive import PlayerStores
from mpfl.validation import MOST_BUDGET, MOST_SEED, require_count

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 5.0
_DRAIN_SECONDS = 30.0
_PROXIES = "grpc_proxy", "https_proxy", "http_proxy"
_REFUSALS = {
    grpc.StatusCode.PERMISSION_DENIED: InputError,
    grpc.StatusCode.FAILED_PRECONDITION: InputError,
    grpc.StatusCode.INVALID_ARGUMENT: ProtocolError,
    grpc.StatusCode.RESOURCE_EXHAUSTED: ProtocolError,
}

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outcome:
    """What a player learns at the end of a federation's run."""

    name: str
    x: PyTree
    """Its own strategy, shaped like its `x0`, or its trained model."""
    status: Status
    rounds: int
    result: Result
    """The run's result with this player alone in it: its own strategy, check and duals, the total and the prices."""

    @property
    def converged(self) -> bool:
        """Whether the run found an equilibrium."""
        return self.status is Status.CONVERGED


def join(
    roster: Roster,
    player: Player,
    address: str = settings.DEFAULT_ADDRESS,
    *,
    credentials: str | os.PathLike[str],
    method: Method | None = None,
    terms: Mapping[str, Any] | None = None,
    reveal: bool = False,
    max_rounds: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    timeout: float = settings.DEFAULT_TIMEOUT,
    private_seed: int | None = None,
) -> Outcome:
    """Play as one player of the federation that `serve` coordinates at `address`, until the run has a verdict.

    What is sent follows from these arguments alone, is logged in plain words before connecting, and is recorded in
    `audit.jsonl`. If the game observes `Sum` or `Mean`, all of it is masked.

    Args:
        roster: The game's public description, which must equal the coordinator's.
        player: The player whom the certificate names.
        address: The coordinator's `HOST:PORT`.
        credentials: The folder with this player's key and signed certificate.
        method: The only method to accept. By default, the default one.
        terms: As in `serve`. Its `keys` pins the other players' keys, with a fingerprint for each name.
        reveal: Give the coordinator this player's strategy at the end. A `reveal` in the terms does the same.
        max_rounds: The most rounds to answer, those that are repeated after a crash included.
        checkpoint: Where to keep the audit log and this player's part of each checkpoint. By default, with its
            credentials.
        timeout: The most seconds to keep trying while the coordinator cannot be reached.
        private_seed: Fixes this player's sampling. By default it follows from a secret in `credentials`.
    """
    settings.require_timeout(timeout)
    identity, folder = Identity(credentials), None if checkpoint is None else Path(checkpoint)
    with jax.enable_x64(True):
        member = Member(roster, player, identity, folder, method, terms, private_seed, reveal, max_rounds)
        return member.play(address, timeout)


class Member:
    """Answers the coordinator, over as many connections as it takes. Use it with float64 enabled."""

    def __init__(
        self,
        roster: Roster,
        player: Player,
        identity: Identity,
        folder: Path | None = None,
        method: Method | None = None,
        terms: Mapping[str, Any] | None = None,
        private_seed: int | None = None,
        reveal: bool = False,
        max_rounds: int | None = None,
    ) -> None:
        name = identity.name
        if not (isinstance(roster, Roster) and isinstance(player, Player)):
            raise InputError("join needs a Roster, such as game.roster, and one Player")
        if player.name is not None and str(player.name) != name:
            raise InputError(f"the certificate in {identity.folder} is that of {name!r}, not of {player.name!r}")
        if name not in roster.names:
            raise InputError(f"the certificate in {identity.folder} is that of {name!r}, who is not in this game")
        if private_seed is not None:
            require_count("the private seed", private_seed, MOST_SEED, least=0)
        if max_rounds is not None:
            require_count("max_rounds", max_rounds, MOST_BUDGET, least=0)
        self._index = roster.names.index(name)
        if (own := Shape.of(player.x0)).shapes != (shape := roster.shapes[self._index]).shapes:
            raise InputError(f"player {name!r}: x0 has shape {own}, but the roster says {shape}")
        self._roster, self._player, self._identity, self._private_seed = roster, player, identity, private_seed
        self._folder, self._audit_path = (
            folder or identity.folder / "checkpoints",
            (folder or identity.folder) / "audit.jsonl",
        )
        self._stores = PlayerStores(self._folder)
        self._consent = consent = Consent.of(roster, settled(roster, method), terms, reveal)
        self._description = consent.description()
        agreed = json.dumps(self._description, sort_keys=True)
        self._peers = Peers(identity, roster.names, consent.keys, agreed)
        self._hello = wire.Hello(protocol=settings.PROTOCOL, game=json.dumps(self._description), max_rounds=max_rounds)
        self._welcome: wire.Welcome | None = None
        self._last_reply: wire.Reply | None = None
        self._rounds = 0
        self._last_contact = self._last_progress = 0.0

    def play(self, address: str, timeout: float) -> Outcome:
        host, _ = settings.split_address(address)
        federation, consent = fingerprint(self._identity.authority.public_key()), self._consent
        _log.info("joining federation %s at %s as %r", federation, address, self._identity.name)
        for sentence in consent.statement():
            _log.log(logging.INFO if consent.masked else logging.WARNING, "%s", sentence)
        local = host in ("localhost", "[::1]") or host.startswith("127.")
        if not local and (
            unread := [name for name in _PROXIES if name.upper() in os.environ and name not in os.environ]
        ):
            _log.warning("%s is set, but gRPC reads only %s, in lower case", unread[0].upper(), unread[0])
        with AuditLog(self._audit_path, self._roster.names, consent.masked) as self._audit:
            self._audit.write(
                "terms",
                player=self._identity.name,
                federation=federation,
                address=address,
                terms=self._description,
                masked=consent.masked,
                max_rounds=self._hello.max_rounds if self._hello.HasField("max_rounds") else None,
                pinned=consent.keys,
                statement=consent.statement(),
            )
            return self._keep_playing(address, local, timeout)

    def _keep_playing(self, address: str, local: bool, timeout: float) -> Outcome:
        self._last_contact, pause, reported = time.monotonic(), _FIRST_PAUSE, None
        while True:
            contact = self._last_contact
            try:
                with self._channel(address, local=local) as channel:
                    if outcome := self._converse(channel):
                        return outcome
                reason = "it closed the stream"
            except grpc.RpcError as error:
                reason = _passing_reason(error, address)
            if self._last_contact > contact:
                self._last_contact, pause, reported = time.monotonic(), _FIRST_PAUSE, None
            left = self._last_contact + timeout - time.monotonic()
            if left <= 0:
                raise MpflError(f"gave up on the coordinator at {address} after {timeout:g} s: {reason}")
            if reason != reported:
                _log.warning(
                    "waiting for the coordinator at %s, for up to %.0f s: %s", address, left, reported := reason
                )
            time.sleep(min(left, pause * random.uniform(0.5, 1.0)))
            pause = min(1.5 * pause, _LONGEST_PAUSE)

    def _channel(self, address: str, *, local: bool) -> grpc.Channel:
        identity = self._identity
        credentials = grpc.ssl_channel_credentials(
            pem(identity.authority), pem(identity.key), pem(identity.certificate)
        )
        options = [
            ("grpc.default_authority", COORDINATOR_NAME),
            ("grpc.max_receive_message_length", settings.LARGEST_MESSAGE),
            ("grpc.enable_http_proxy", int(not local)),
            ("grpc.enable_retries", 0),
            *settings.KEEPALIVE,
        ]
        return grpc.secure_channel(address, credentials, options)

    def _converse(self, channel: grpc.Channel) -> Outcome | None:
        outbox: SimpleQueue[wire.Reply | None] = SimpleQueue()
        outbox.put(wire.Reply(hello=self._hello))
        path = f"/{settings.SERVICE}/{settings.METHOD}"
        stream = channel.stream_stream(path, methodcaller("SerializeToString"), wire.Request.FromString)(
            iter(outbox.get, None)
        )
        try:
            for request in stream:
                self._last_contact = time.monotonic()
                match request.WhichOneof("task"):
                    case "welcome":
                        self._prepare(request.welcome)
                    case "waiting":
                        _log.info("the coordinator is waiting for %s", request.waiting.players)
                    case "finish":
                        outcome = self._outcome(request.finish)
                        outbox.put(wire.Reply())
                        _drain(stream)
                        return outcome
                    case _:
                        try:
                            outbox.put(self._answer(request))
                        except (Declined, MaskError) as fault:
                            self._audit.write("declined", request=request.number, reason=str(fault))
                            outbox.put(
                                wire.Reply(number=request.number, trouble=wire.Reply.DECLINED, reason=str(fault))
                            )
                            _drain(stream)
                            raise
        finally:
            outbox.put(None)
        return None

    def _prepare(self, welcome: wire.Welcome) -> None:
        if welcome != self._welcome:
            try:
                fault = disagreement(json.loads(welcome.game), self._description)
            except (ValueError, TypeError, KeyError, RecursionError):
                fault = "the welcome is malformed"
            if fault:
                raise InputError(f"this player does not join, since {fault}")
            consent, seed = self._consent, self._private_seed
            seed = self._identity.private_seed(welcome.public_seed) if seed is None else seed
            options = {"public_seed": welcome.public_seed, "masked": consent.masked, "folder": self._folder}
            site = site_for(self._roster, consent.method, [self._index], [self._player], private_seed=seed, **options)
            kind: Any = partial(MaskedWorker, self._peers) if consent.masked else Worker
            kind = partial(QuorumWorker, consent.fewest, self._peers) if consent.fewest else kind
            secret = int(seed).to_bytes(8)
            self._worker = kind(site, self._stores, secret, reports=consent.reports, withheld=consent.withheld)
            self._welcome = welcome
        _log.info("joined, with the method %s", self._consent.method.name)

    def _answer(self, request: wire.Request) -> wire.Reply:
        if self._welcome is None:
            raise ProtocolError("the coordinator sent a request before its welcome")
        reply: wire.Reply = self._worker.answer(request)
        if reply is not self._last_reply:  # or the request has come twice
            if (ask := request.ask).task == Task.PROPOSE and not reply.trouble:
                self._spend_round(ask.round)
            self._audit.record(request, reply, self._worker.uplink.messages, self._peers.fingerprints)
        self._last_reply = reply
        return reply

    def _spend_round(self, round: int) -> None:
        self._rounds += 1
        if self._hello.HasField("max_rounds") and self._rounds > self._hello.max_rounds:
            raise Declined(f"its budget of {self._hello.max_rounds:,} rounds is spent, repeated ones included")
        if self._last_contact >= self._last_progress + PROGRESS_SECONDS:
            self._last_progress = self._last_contact
            _log.info("round %d", round + 1)

    def _outcome(self, finish: wire.Finish) -> Outcome:
        name, report = self._identity.name, self._stores.report(finish.run)
        result = own_result(self._roster, self._index, finish, report)
        if isinstance(self._player, Learner):
            result = replace(result, **reported([self._player], [name], report))
        self._audit.write("finished", status=result.status, rounds=result.rounds)
        return Outcome(name, result.x[0], result.status, result.rounds, result)


def _drain(stream: Any) -> None:
    """Wait for the coordinator to end the stream, by when it has had the last reply."""
    timer = threading.Timer(_DRAIN_SECONDS, stream.cancel)
    timer.start()
    with suppress(grpc.RpcError):
        for _ in stream:
            pass
    timer.cancel()


def _passing_reason(error: Any, address: str) -> str:
    """Why a stream ended, if trying again may help. Otherwise this raises."""
    code, details = error.code(), error.details() or ""
    if code in _REFUSALS:
        raise _REFUSALS[code](f"the coordinator refused this player: {details}") from None
    if "not yet valid" in details or "has expired" in details:
        raise InputError(f"the coordinator's certificate is not valid at {moment()}, which this machine's clock reads")
    if "CERTIFICATE_VERIFY_FAILED" in details:
        raise InputError(
            f"the server at {address} is not the coordinator of the federation that signed this player's certificate"
        )
    if code is grpc.StatusCode.ALREADY_EXISTS:
        return f"this player is refused for now, since {details}"
    return details.removeprefix("failed to connect to all addresses; last error: ").removeprefix("UNKNOWN: ")
