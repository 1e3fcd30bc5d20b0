"""One player of a federation, on its own machine."""

import json
import logging
import os
import random
import time
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral
from operator import methodcaller
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import grpc
import jax

from mpfl.arrays import PyTree
from mpfl.errors import InputError, MpflError
from mpfl.game.player import Player
from mpfl.game.roster import Roster
from mpfl.game.shape import Shape
from mpfl.rounds.compiled import site_for
from mpfl.rounds.method import Method
from mpfl.rounds.result import Status
from mpfl.runners.grpc import settings
from mpfl.runners.grpc.certificates import COORDINATOR_NAME, fingerprint, pem
from mpfl.runners.grpc.identity import Identity
from mpfl.runners.grpc.methods import agreed_method
from mpfl.runners.job import PROGRESS_SECONDS
from mpfl.runners.remote import wire_pb2 as wire
from mpfl.runners.remote.schema import ProtocolError
from mpfl.runners.remote.worker import Worker
from mpfl.storage.archive import PlayerStores
from mpfl.storage.description import describe_game

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 5.0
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
    """Its own strategy, shaped like its `x0`."""
    status: Status
    rounds: int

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
    checkpoint: str | os.PathLike[str] | None = None,
    timeout: float = settings.DEFAULT_TIMEOUT,
    private_seed: int | None = None,
) -> Outcome:
    """Play as one player of the federation that `serve` coordinates at `address`, until the run has a verdict.

    Args:
        roster: The game's public description, which must equal the coordinator's.
        player: The player whom the certificate names.
        address: The coordinator's `HOST:PORT`.
        credentials: The folder with this player's key and signed certificate.
        method: The only method to accept. It is needed if the method holds code, such as a schedule.
        terms: As in `serve`.
        checkpoint: Where to keep this player's part of each checkpoint. By default, beside its credentials.
        timeout: The most seconds to keep trying while the coordinator cannot be reached.
        private_seed: Fixes this player's sampling. By default it follows from a secret in `credentials`.
    """
    settings.require_timeout(timeout)
    identity = Identity(credentials)
    folder = identity.folder / "checkpoints" if checkpoint is None else Path(checkpoint)
    with jax.enable_x64(True):
        return Member(roster, player, identity, folder, method, terms, private_seed).play(address, timeout)


class Member:
    """Answers the coordinator, over as many connections as it takes. Use it with float64 enabled."""

    def __init__(
        self,
        roster: Roster,
        player: Player,
        identity: Identity,
        folder: Path,
        method: Method | None = None,
        terms: Mapping[str, Any] | None = None,
        private_seed: int | None = None,
    ) -> None:
        name = identity.name
        if not (isinstance(roster, Roster) and isinstance(player, Player)):
            raise InputError("join needs a Roster, such as game.roster, and one Player")
        if player.name is not None and str(player.name) != name:
            raise InputError(f"the certificate in {identity.folder} is that of {name!r}, not of {player.name!r}")
        if name not in roster.names:
            raise InputError(f"the certificate in {identity.folder} is that of {name!r}, who is not in this game")
        if private_seed is not None and not (isinstance(private_seed, Integral) and 0 <= private_seed < 2**64):
            raise InputError(f"the private seed must be a whole number from 0 to 2**64 - 1, not {private_seed!r}")
        self._index = roster.names.index(name)
        self._shape = roster.shapes[self._index]
        if (own := Shape.of(player.x0)).shapes != self._shape.shapes:
            raise InputError(f"player {name!r}: x0 has shape {own}, but the roster says {self._shape}")
        self._roster, self._player, self._identity, self._stores = roster, player, identity, PlayerStores(folder)
        self._method, self._private_seed = method, private_seed
        self._hello = wire.Hello(protocol=settings.PROTOCOL, game=json.dumps(describe_game(roster, terms)))
        self._welcome: wire.Welcome | None = None
        self._last_contact = self._last_progress = 0.0

    def play(self, address: str, timeout: float) -> Outcome:
        host, _ = settings.split_address(address)
        federation = fingerprint(self._identity.authority.public_key())
        _log.info("joining federation %s at %s as %r", federation, address, self._identity.name)
        self._last_contact, pause, reported = time.monotonic(), _FIRST_PAUSE, None
        while True:
            contact = self._last_contact
            try:
                with self._channel(address, local=host in ("localhost", "[::1]") or host.startswith("127.")) as channel:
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
                        outbox.put(self._answer(request))
        finally:
            outbox.put(None)
        return None

    def _prepare(self, welcome: wire.Welcome) -> None:
        if welcome != self._welcome:
            method, seed = agreed_method(welcome.method, self._method), self._private_seed
            seed = self._identity.private_seed(welcome.public_seed) if seed is None else seed
            hosted = [self._index], [self._player]
            site = site_for(self._roster, method, *hosted, public_seed=welcome.public_seed, private_seed=seed)
            self._worker, self._welcome = Worker(site, self._stores, int(seed).to_bytes(8)), welcome
        _log.info("joined, with the method %s", welcome.method)

    def _answer(self, request: wire.Request) -> wire.Reply:
        if self._welcome is None:
            raise ProtocolError("the coordinator sent a request before its welcome")
        if request.HasField("ask") and self._last_contact >= self._last_progress + PROGRESS_SECONDS:
            self._last_progress = self._last_contact
            _log.info("round %d", request.ask.round + 1)
        return self._worker.answer(request)

    def _outcome(self, finish: wire.Finish) -> Outcome:
        if finish.status not in list(Status):
            raise ProtocolError(f"the coordinator sent the unknown status {finish.status!r}")
        x = self._shape.unravel(self._stores.report(finish.run)["x"])
        return Outcome(self._identity.name, x, Status(finish.status), finish.rounds)


def _drain(stream: Any) -> None:
    """Wait for the coordinator to end the stream, by when it has had the last reply."""
    try:
        for _ in stream:
            pass
    except grpc.RpcError:
        pass


def _passing_reason(error: Any, address: str) -> str:
    """Why a stream ended, if trying again may help. Otherwise this raises."""
    code, details = error.code(), error.details() or ""
    if code in _REFUSALS:
        raise _REFUSALS[code](f"the coordinator refused this player: {details}") from None
    if "CERTIFICATE_VERIFY_FAILED" in details:
        raise InputError(
            f"the server at {address} is not the coordinator of the federation that signed this player's certificate"
        )
    if code is grpc.StatusCode.ALREADY_EXISTS:
        return f"this player is refused for now, since {details}"
    return details.removeprefix("failed to connect to all addresses; last error: ").removeprefix("UNKNOWN: ")
