"""All players in this process."""

from dataclasses import dataclass

from mpfl.game.game import Game
from mpfl.rounds.compiled import CompiledEngine, CompiledSite, site_for
from mpfl.rounds.engine import Engine
from mpfl.rounds.result import Result
from mpfl.rounds.site import Site
from mpfl.runners.job import Job, Runner
from mpfl.storage.archive import reserved


@dataclass(frozen=True)
class LocalRunner(Runner):
    """Runs all players in this process, vectorised.

    Args:
        chunk_size: The most rounds to run in one compiled call. By default, as many as take a fifth of a second. It
            has no effect on the result.
    """

    chunk_size: int | None = None

    def run(self, game: Game, job: Job) -> Result:
        server, site = job.server(), self.site(game, job)
        engine = (
            CompiledEngine(server, site, self.chunk_size) if isinstance(site, CompiledSite) else Engine(server, site)
        )
        with reserved(job.checkpoint):
            return job.drive(engine, "local", job.checkpoints("local"))

    def site(self, game: Game, job: Job) -> Site:
        """The one that hosts everybody."""
        everyone = range(len(game.players))
        return site_for(job.roster, job.method, everyone, game.players, public_seed=job.seed, private_seed=job.seed)
