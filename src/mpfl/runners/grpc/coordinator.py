"""The coordinator of a federation, which has the game's public description and nothing else."""

import json
import logging
import math
import os
import sys
import time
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
from mpfl.rounds.result import Progress, Result, Status
from mpfl.rounds.run import Limits
from mpfl.rounds.server import Server
from mpfl.runners.grpc import settings
from mpfl.runners.grpc.authority import Authority
from mpfl.runners.grpc.consent import Consent
from mpfl.runners.grpc.farewell import public_part
from mpfl.runners.grpc.hub import Hub, PlayerMissing
from mpfl.runners.job import Job
from mpfl.runners.planning import conclude, plan
from mpfl.runners.remote import wire_pb2 as wire
from mpfl.runners.remote.masked import MaskedPlayers
from mpfl.runners.remote.players import RemotePlayers
from mpfl.runners.remote.quorum import QuorumPlayers
from mpfl.runners.remote.schema import VALUE
from mpfl.storage.checkpoints import DEFAULT_SECONDS

_FAREWELL_SECONDS = 30.0
_CLOSING_ROUNDS = 10  # more than a last check takes
_SPARE_FILES = 256

_log = logging.getLogger(__name__)


def serve(
    roster: Roster,
    method: Method | None = None,
    *,
    credentials: str | os.PathLike[str],
    listen: str = settings.DEFAULT_ADDRESS,
    terms: Mapping[str, Any] | None = None,
    reveal: bool = False,
    metrics: str | None = None,
    timeout: float = settings.DEFAULT_TIMEOUT,
    checkpoint_seconds: float = DEFAULT_SECONDS,
    throw: bool = True,
    **solve_settings: Any,
) -> Result:
    """Coordinate a federation: wait for each player of `roster` to `join`, and find the equilibrium.

    If the game observes `Sum` or `Mean`, the players mask all that they send. The result then has the `total`, the
    `multipliers` and the verdict, and its `x` and `check` are `None`.

    Args:
        roster: The game's public description.
        method: As in `solve`. Each player must name the same one.
        credentials: The folder of the federation's `Authority`.
        listen: `HOST:PORT`. By default only this machine can connect.
        terms: Further settings, as JSON values, that each player's must equal.
        reveal: Get the strategies even so. Every player must set it too. A `reveal` in the terms does the same.
        metrics: `HOST:PORT` on which to answer `/metrics`, for Prometheus, and `/health`.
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
    with Coordinator(
        job, Authority(credentials), listen, terms, timeout, reveal=reveal, metrics=metrics
    ) as coordinator:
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
        *,
        reveal: bool = False,
        metrics: str | None = None,
    ) -> None:
        roster = job.roster
        _require_federable(roster)
        settings.require_timeout(timeout)
        self._job = job
        self.consent = consent = Consent.of(roster, job.method, terms, reveal)
        if job.reference is not None and not consent.reports:
            raise InputError("a distance from a reference could show one player's strategy, so it needs reveal")
        authority.require_right_clock()
        _allow_open_files(len(roster))
        self._latest: dict[str, float] = {}
        self._players: RemotePlayers | None = None
        self._result: Result | None = None
        self.everyone_told = False
        """Whether each player has had the verdict."""
        with ExitStack() as stack, jax.enable_x64(True):
            self._checkpoints = stack.enter_context(job.recovery("grpc", consent.terms, scratch))
            self._server = job.server(consent.masked)
            largest = _largest_reply(self._server)
            description = consent.description()
            welcome = wire.Welcome(game=json.dumps(description), public_seed=job.seed)
            self.metrics_address = None
            if metrics is not None:
                from mpfl.runners.grpc.monitor import monitoring  # only then is Prometheus's client needed

                self.metrics_address = stack.enter_context(monitoring(metrics, self._readings))
            self.hub = Hub(description, welcome, authority, listen, largest, timeout)
            self._cleanup = stack.pop_all()
        _log.info(
            "listening on %s for %d players of federation %s", self.hub.address, len(roster), authority.fingerprint
        )
        _log.info("the players' messages are %s", "masked" if consent.masked else "not masked")

    def run(self) -> Result:
        sites = [range(player, player + 1) for player in range(len(self._job.roster))]
        kind: Any = QuorumPlayers if self.consent.fewest else MaskedPlayers if self.consent.masked else RemotePlayers
        players = self._players = kind(self._server, sites, self.hub, self.consent.reports)
        try:
            self.hub.gather()  # before the run begins, so that one Ctrl-C still ends the wait
            job = replace(self._job, limits=self._agreed_limits())
            self._server.max_rounds = int(job.limits.max_rounds)
            with jax.enable_x64(True):
                result = job.drive(Engine(self._server, players), "grpc", self._checkpoints)
        except PlayerMissing as missing:
            if self._job.checkpoint is None:
                raise
            resumable = f"{missing}. Start again to resume from {self._job.checkpoint}"
            raise PlayerMissing(resumable, missing.players) from None
        message = result.message
        if result.status is Status.BUDGET_SPENT and job.limits.max_rounds < self._job.limits.max_rounds:
            strictest = min(self.hub.budgets, key=self.hub.budgets.__getitem__)
            message += f". Player {strictest!r} allows no more than {job.limits.max_rounds:,} rounds"
        if isinstance(players, MaskedPlayers) and players.overflowed and not result.converged:
            message += ". Some values overflowed a masked sum, and counted as infinite"
        self._result = replace(result, message=message, transport=players.counts())
        return self._result

    def _agreed_limits(self) -> Limits:
        """The run's own, within every player's budget, and watched for the metrics."""
        limits, budget = self._job.limits, min(self.hub.budgets.values(), default=math.inf)

        def watch(progress: Progress) -> Any:
            seen = {"rounds": progress.round, "bits": progress.bits, "residual": progress.residual}
            self._latest = seen | {"last_round_timestamp_seconds": time.time()}
            return limits.callback and limits.callback(progress)

        return replace(
            limits,
            max_rounds=int(min(limits.max_rounds, budget)),
            closing_rounds=limits.max_rounds + _CLOSING_ROUNDS <= budget,
            callback=limits.callback if self.metrics_address is None else watch,
        )

    def _readings(self) -> dict[str, float]:
        connected = self.hub.connected if hasattr(self, "hub") else 0
        counts = self._players.counts() if self._players else {}
        return {"players": len(self._job.roster), "players_connected": connected, "rounds": 0, **counts, **self._latest}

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
        assert self._players is not None
        finish = public_part(self._job.roster, result, self._players.run)
        farewell = wire.Request(finish=finish).SerializeToString()
        requests = dict.fromkeys(self._players.told, farewell)
        self.hub.expect_departures()
        self.hub.timeout = min(self.hub.timeout, _FAREWELL_SECONDS)
        try:
            self.hub.exchange(requests)
            self.everyone_told = len(requests) == len(self._job.roster)
        except MpflError as missing:
            _log.warning("the run is over, but not everyone could be told: %s", missing)


def _allow_open_files(players: int) -> None:
    """Each player's stream is an open file, and one who reconnects may hold two for a while."""
    if sys.platform == "win32":
        return
    import resource

    soft, hard = (
        math.inf if each == resource.RLIM_INFINITY else each for each in resource.getrlimit(resource.RLIMIT_NOFILE)
    )
    if hard < (needed := players + _SPARE_FILES):
        raise InputError(
            f"{players:,} players need {needed:,} open files, and this process may have {hard:,}. Raise the hard "
            "limit: `ulimit -Hn`, LimitNOFILE under systemd, or --ulimit nofile under Docker"
        )
    if soft < (wanted := int(min(hard, needed + players))):
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
        _log.info("raised the limit on open files from %d to %d", soft, wanted)


def _largest_reply(server: Server) -> int:
    """A relay's messages and reports are about as long as a strategy. Any other server decides as it goes."""
    if server.method.server is not None or server.masked:
        return settings.LARGEST_MESSAGE
    return max(*server.channel.lengths, 4 * int(server.roster.sizes.max()) * VALUE.itemsize)


def _require_federable(roster: Roster) -> None:
    if len(roster) > settings.MOST_PLAYERS:
        raise InputError(f"a federation has at most {settings.MOST_PLAYERS:,} players, not {len(roster):,}")
    seen = roster.dimension if roster.view.complete else roster.view.others_shape(roster.shapes[0]).size
    if (2 * int(roster.sizes.max()) + seen) * VALUE.itemsize > settings.LARGEST_MESSAGE:
        raise InputError("a player's strategy and what it observes do not fit in one message, of 2 GiB at most")
