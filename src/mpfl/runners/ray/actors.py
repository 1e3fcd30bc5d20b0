"""Ray actors as the transport between a driver and its sites."""

import logging
import os
from collections.abc import Sequence
from copy import copy
from typing import Any, Self

import jax

from mpfl.collector import collect_rarely
from mpfl.errors import InputError, MpflError
from mpfl.game.game import Game
from mpfl.game.population import unnamed
from mpfl.messages.message import Values
from mpfl.rounds.compiled import site_for
from mpfl.runners.job import Job
from mpfl.runners.portable import Parcel, Portable
from mpfl.runners.ray.connection import losses, one_line
from mpfl.runners.ray.enclosures import Enclosure
from mpfl.runners.ray.resources import hiding_gpus
from mpfl.runners.remote import wire_pb2 as wire
from mpfl.runners.remote.dispatch import compute_inline
from mpfl.runners.remote.schema import ProtocolError
from mpfl.runners.remote.worker import Worker

_MOST_REPLACEMENTS = 5

_log = logging.getLogger(__name__)


class SiteActor:
    """Builds its site at the first request, so that a fault in a player comes back as that request's error."""

    def __init__(self, names: list[str], assignment: Parcel, hiding: dict[str, str]) -> None:
        os.environ.update(hiding)  # through Ray's `runtime_env`, each worker would start Python twice
        if platform := hiding.get("JAX_PLATFORMS"):  # which JAX has read already
            jax.config.update("jax_platforms", platform)
            jax.config.update("jax_default_device", platform)  # for a worker in which an earlier task started JAX
        compute_inline()
        collect_rarely()
        self._names, self._assignment, self._enclosure = names, assignment, Enclosure()
        self._number = 0
        self._worker: Worker | None = None

    def started(self) -> None:
        """Returns once the cluster has placed this actor."""

    def answer(self, octets: bytes, enclosed: Values | None) -> tuple[bytes, Values]:
        request = wire.Request.FromString(octets)
        if request.number != self._number:  # or it has come twice, and gets the same answer
            self._number, self._enclosure.arrays = request.number, enclosed or {}
        with jax.enable_x64(True):
            if self._worker is None:
                roster, method, seed, places, players = self._assignment.open()
                roster.names = self._names
                site = site_for(roster, method, places, players, public_seed=seed, private_seed=seed)
                self._worker = Worker(site, self._enclosure, reports=False)
                del self._assignment  # a second copy of the data
            return self._worker.answer(request).SerializeToString(), self._enclosure.arrays


class Actors:
    """An `EnclosingTransport` with an actor for each site. The actors end with its `with` block.

    An actor that dies is replaced. A new one, like one that Ray has restarted in silence, does not know the requests'
    numbering and says so, which sends the run back to its last checkpoint.
    """

    prefix = 0

    def __init__(
        self, ray: Any, game: Game, job: Job, sites: Sequence[range], options: dict[str, Any], timeout: float
    ) -> None:
        self._ray, self._options, self._timeout = ray, options, timeout
        self.outgoing: dict[int, Values] = {}
        self.incoming: dict[int, Values] = {}
        # The names are stored once for all. The rest is pickled with the players, whose classes it must share.
        self._names, nameless = ray.put(job.roster.names), copy(job.roster)
        nameless.names, players = [], unnamed(game.players)
        assignments = ((nameless, job.method, job.seed, site, players[site.start : site.stop]) for site in sites)
        self._assignments = [ray.put(Portable(each, "the game", ray.cloudpickle)) for each in assignments]
        self._actors = {site: self._create(site) for site in range(len(sites))}
        self._unplaced = set(self._actors)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for actor in self._actors.values():
            self._ray.kill(actor)

    def exchange(self, requests: dict[int, bytes]) -> dict[int, bytes]:
        replies: dict[int, bytes] = {}
        outgoing, self.outgoing = self.outgoing, {}
        for _ in range(_MOST_REPLACEMENTS):
            self.await_placement()
            calls = {
                site: self._actors[site].answer.remote(each, outgoing.get(site))
                for site, each in requests.items()
                if site not in replies
            }
            for site, call in calls.items():
                try:
                    replies[site], self.incoming[site] = self._ray.get(call)
                except self._ray.exceptions.RayTaskError:
                    raise
                except losses(self._ray) as error:
                    self._replace(site, cause := error)
            if len(replies) == len(requests):
                return replies
        raise MpflError(f"a worker died {_MOST_REPLACEMENTS} times in a row: {one_line(cause)}")

    def refuse(self, site: int, reason: str) -> None:
        raise ProtocolError(f"the reply of worker {site} was refused, since {reason}")

    def _create(self, site: int, **overrides: Any) -> Any:
        try:
            options = {"scheduling_strategy": "SPREAD", **self._options, **overrides}
            return self._ray.remote(**options)(SiteActor).remote(
                self._names, self._assignments[site], hiding_gpus(options)
            )
        except (TypeError, ValueError) as error:
            raise InputError(f"Ray does not take these options for an actor: {error}") from error

    def _replace(self, site: int, error: Exception) -> None:
        _log.warning("worker %d died (%s), and is replaced", site, type(error).__name__)
        self._ray.kill(self._actors[site])
        # It reserves no CPU: the others may fill what is left of the cluster, and it would wait for ever.
        self._actors[site] = self._create(site, num_cpus=0)
        self._unplaced.add(site)

    def await_placement(self) -> None:
        """Ray would let an actor wait for resources without end."""
        if not self._unplaced:
            return
        calls = [self._actors[site].started.remote() for site in self._unplaced]
        _, waiting = self._ray.wait(calls, num_returns=len(calls), timeout=self._timeout)
        if waiting:
            raise MpflError(
                f"the cluster did not start {len(waiting)} of {len(self._actors)} workers in {self._timeout:g} s. Each "
                f"asks for {self._options}, and it has {self._ray.cluster_resources()} in all. Ask for fewer workers"
            )
        self._unplaced.clear()
