"""The coordinator of a federation, which has the game's public description and nothing else."""

import json
import logging
import os
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import jax

from mpfl.errors import InputError, MpflError
from mpfl.game.roster import Roster
from mpfl.rounds.engine import Engine
from mpfl.rounds.method import Method
from mpfl.rounds.result import Result, Status
from mpfl.rounds.server import Server
from mpfl.runners.grpc import settings
from mpfl.runners.grpc.authority import Authority
from mpfl.runners.grpc.hub import Hub, PlayerMissing
from mpfl.runners.job import Job
from mpfl.runners.planning import conclude, plan
from mpfl.runners.remote import wire_pb2 as wire
from mpfl.runners.remote.players import RemotePlayers
from mpfl.runners.remote.schema import VALUE
from mpfl.storage.checkpoints import DEFAULT_SECONDS
from mpfl.storage.description import describe_game

_FAREWELL_SECONDS = 30.0

_log = logging.getLogger(__name__)


def serve(
    roster: Roster,
    method: Method | None = None,
    *,
    credentials: str | os.PathLike[str],
    listen: str = settings.DEFAULT_ADDRESS,
    terms: Mapping[str, Any] | None = None,
    timeout: float = settings.DEFAULT_TIMEOUT,
    checkpoint_seconds: float = DEFAULT_SECONDS,
    throw: bool = True,
    **solve_settings: Any,
) -> Result:
    """Coordinate a federation: wait for each player of `roster` to `join`, and find the equilibrium.

    Args:
        roster: The game's public description.
        method: As in `solve`. Players are sent its settings, and never code.
        credentials: The folder of the federation's `Authority`.
        listen: `HOST:PORT`. By default only this machine can connect.
        terms: Further settings, as JSON values, that each player's must equal.
        timeout: The most seconds to wait for a player: to join, to come back, or to do one round's work.
        checkpoint_seconds: The least time between two checkpoints.
        throw: As in `solve`.
        **solve_settings: `tol`, `max_rounds`, `max_bits`, `seed`, `reference`, `start`, `checkpoint` and `progress`, as
            in `solve`. Without `checkpoint`, the run survives its players' crashes but not the coordinator's.

    Raises:
        PlayerMissing: After the timeout. With a `checkpoint` folder, the same call resumes the run.
    """
    if not isinstance(roster, Roster):
        raise InputError(f"serve needs a Roster, such as game.roster, not a {type(roster).__name__}")
    job = replace(plan(roster, method, **solve_settings), checkpoint_seconds=checkpoint_seconds)
    with Coordinator(job, Authority(credentials), listen, terms, timeout) as coordinator:
        result = coordinator.run()
    return conclude(result, throw)


class Coordinator:
    """Listens from its making to the end of its `with` block, where the players are told the verdict and let go."""

    def __init__(
        self,
        job: Job,
        authority: Authority,
        listen: str = settings.DEFAULT_ADDRESS,
        terms: Mapping[str, Any] | None = None,
        timeout: float = settings.DEFAULT_TIMEOUT,
        scratch: Path | None = None,
    ) -> None:
        roster = job.roster
        _require_federable(roster)
        settings.require_timeout(timeout)
        self._job = job
        self._result: Result | None = None
        self.everyone_told = False
        """Whether each player has had the verdict."""
        with ExitStack() as stack, jax.enable_x64(True):
            self._checkpoints = stack.enter_context(job.recovery("grpc", terms, scratch))
            self._server = job.server()
            largest = _largest_reply(self._server)
            welcome = wire.Welcome(method=json.dumps(job.method.describe()), public_seed=job.seed)
            self.hub = Hub(describe_game(roster, terms), welcome, authority, listen, largest, timeout)
            self._cleanup = stack.pop_all()
        _log.info(
            "listening on %s for %d players of federation %s", self.hub.address, len(roster), authority.fingerprint
        )

    def run(self) -> Result:
        sites = [range(player, player + 1) for player in range(len(self._job.roster))]
        players = self._players = RemotePlayers(self._server, sites, self.hub)
        try:
            self.hub.gather()  # before the run begins, so that one Ctrl-C still ends the wait
            with jax.enable_x64(True):
                result = self._job.drive(Engine(self._server, players), "grpc", self._checkpoints)
        except PlayerMissing as missing:
            if self._job.checkpoint is None:
                raise
            resumable = f"{missing}. Start again to resume from {self._job.checkpoint}"
            raise PlayerMissing(resumable, missing.players) from None
        self._result = replace(result, transport=players.counts())
        return self._result

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        """Unless there is a verdict, the players stay, so that the coordinator alone has to be started again."""
        with self._cleanup:
            try:
                if error is None and self._result is not None and self._result.status is not Status.INTERRUPTED:
                    self._dismiss(self._result)
            finally:
                missing = (
                    f", without {', '.join(map(repr, error.players[:5]))}" if isinstance(error, PlayerMissing) else ""
                )
                self.hub.close(f"the coordinator has stopped{missing}")

    def _dismiss(self, result: Result) -> None:
        """Each player learns the status. The message may speak of others, so it is not sent."""
        finish = wire.Finish(status=result.status, rounds=result.rounds, run=self._players.run)
        farewell = wire.Request(finish=finish).SerializeToString()
        requests = dict.fromkeys(range(len(self._job.roster)), farewell)
        self.hub.expect_departures()
        self.hub.timeout = min(self.hub.timeout, _FAREWELL_SECONDS)
        try:
            self.hub.exchange(requests)
            self.everyone_told = True
        except MpflError as missing:
            _log.warning("the run is over, but not everyone could be told: %s", missing)


def _largest_reply(server: Server) -> int:
    """A relay's messages and reports are about as long as a strategy. Any other server decides as it goes."""
    if server.method.server is not None:
        return settings.LARGEST_MESSAGE
    return max(*server.channel.lengths, 4 * int(server.roster.sizes.max()) * VALUE.itemsize)


def _require_federable(roster: Roster) -> None:
    if len(roster) > settings.MOST_PLAYERS:
        raise InputError(f"a federation has at most {settings.MOST_PLAYERS:,} players, not {len(roster):,}")
    seen = roster.dimension if roster.view.complete else roster.view.others_shape(roster.shapes[0]).size
    if (2 * int(roster.sizes.max()) + seen) * VALUE.itemsize > settings.LARGEST_MESSAGE:
        raise InputError("a player's strategy and what it observes do not fit in one message, of 2 GiB at most")
