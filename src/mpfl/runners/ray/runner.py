"""Groups of players as long-lived actors on a Ray cluster."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

from mpfl.game.game import Game
from mpfl.rounds.engine import Engine
from mpfl.rounds.result import Result
from mpfl.runners.job import Job, Runner
from mpfl.runners.ray.actors import Actors
from mpfl.runners.ray.connection import connect, plain_errors
from mpfl.runners.ray.enclosures import EnclosingPlayers
from mpfl.runners.ray.resources import least_bytes, sized
from mpfl.validation import MOST_COUNT, MOST_SECONDS, require_count, require_number, require_positive


@dataclass(frozen=True)
class RayRunner(Runner):
    """Deals the players out, in their order, to actors. Each runs its share vectorised, as the local runner does.

    Args:
        workers: How many actors. By default as many as fit on the nodes with their share of the game's memory, and at
            most one a player.
        num_cpus: The CPUs that each actor reserves.
        num_gpus: The GPUs that each actor reserves. Without any, it computes on the CPU.
        options: Further options for each actor, as Ray takes them: `resources`, `memory`, `runtime_env` and so on.
        address: The cluster, unless Ray is initialised already. By default `RAY_ADDRESS`.
        timeout: The most seconds to wait for the cluster to start an actor.
    """

    workers: int | None = None
    num_cpus: float = 1
    num_gpus: float = 0
    options: Mapping[str, Any] = field(default_factory=dict)
    address: str | None = None
    timeout: float = 300.0

    def __post_init__(self) -> None:
        if self.workers is not None:
            require_count("workers", self.workers)
        require_number("num_cpus", self.num_cpus, most=MOST_COUNT)
        require_number("num_gpus", self.num_gpus, most=MOST_COUNT)
        require_positive("the timeout", self.timeout, MOST_SECONDS, "number of seconds")

    def run(self, game: Game, job: Job) -> Result:
        server, ray, count = job.server(), connect(self.address), len(game.players)
        options = {"num_cpus": self.num_cpus, "num_gpus": self.num_gpus, **self.options}
        workers, options = sized(ray.nodes(), options, least_bytes(game), count, self.workers)
        sites = [range(*ends) for ends in pairwise(count * place // workers for place in range(workers + 1))]
        with (
            job.recovery(f"ray with workers={workers}") as checkpoints,
            plain_errors(),
            Actors(ray, game, job, sites, options, self.timeout) as actors,
        ):
            actors.await_placement()  # before the run begins, so that one Ctrl-C still ends the wait
            players = EnclosingPlayers(server, sites, actors)
            result = job.drive(Engine(server, players), "ray", checkpoints)
        return replace(result, transport={"workers": workers, **players.counts()})
