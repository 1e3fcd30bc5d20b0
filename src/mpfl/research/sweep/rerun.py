"""Sparing a sweep's runs the preparation that they have in common."""

import equinox as eqx

from mpfl.game.game import Game
from mpfl.local.gradient_steps import GradientSteps
from mpfl.research.theory.coverage import with_steps
from mpfl.rounds.compiled import CompiledEngine, CompiledSite
from mpfl.rounds.method import Method
from mpfl.rounds.result import Result
from mpfl.runners.job import Job, Runner
from mpfl.runners.local import LocalRunner


class Rerunner(Runner):
    """The local runner, for many runs of one game with one reference.

    Successive runs that differ only in step size and seed check, trace and stack the players once, and threads share
    that one copy of the data.
    """

    _prepared: tuple[Method, CompiledSite] | None = None
    _chunk_size = 1
    """The rounds in one compiled call that the last such run settled on, and the next one starts with."""

    def run(self, game: Game, job: Job) -> Result:
        method, prepared = job.method, self._prepared
        if not (method.traceable and type(method.local) is GradientSteps):  # other work is prepared for its seed
            return LocalRunner().run(game, job)
        form = with_steps(method, step_size=1.0)
        if prepared is None or not eqx.tree_equal(prepared[0], form):
            everyone = range(len(game.players))
            site = CompiledSite(job.roster, method, everyone, game.players, public_seed=0, private_seed=0)
            prepared = self._prepared = form, site
            self._chunk_size = 1
        engine = CompiledEngine(job.server(), prepared[1].reseeded(method, job.seed), first_chunk=self._chunk_size)
        result = job.drive(engine, "local")
        if self._prepared is prepared:  # or another thread has turned to other work
            self._chunk_size = engine.chunk_size
        return result
