"""Sparing a sweep's runs the preparation that they have in common."""

from copy import copy
from dataclasses import replace

import equinox as eqx
import numpy as np

from mpfl.game.game import Game
from mpfl.local.gradient_steps import GradientSteps
from mpfl.research.theory.coverage import with_steps
from mpfl.rounds.method import Method
from mpfl.rounds.result import Result
from mpfl.rounds.server import Server
from mpfl.rounds.site import Site
from mpfl.runners.job import Job, Runner
from mpfl.runners.local import CompiledEngine, LocalRunner


class Rerunner(Runner):
    """The local runner, for many runs of one game with one reference.

    Successive runs that differ only in step size and seed check, trace and stack the players once, and threads share
    that one copy of the data.
    """

    _prepared: tuple[Method, Server, Site] | None = None

    def run(self, game: Game, job: Job) -> Result:
        method, seed, prepared = job.method, np.uint64(job.seed), self._prepared
        if not (method.traceable and type(method.local) is GradientSteps):  # other work is prepared for its seed
            return LocalRunner().run(game, job)
        form = with_steps(method, step_size=1.0)
        if prepared is None or not eqx.tree_equal(prepared[0], form):
            site = Site(job.roster, method, range(len(game.players)), game.players, public_seed=0, private_seed=0)
            prepared = self._prepared = form, job.server(), site
        server, site = copy(prepared[1]), copy(prepared[2])
        server.setup = replace(server.setup, public_seed=seed)
        site.setup = replace(site.setup, local=method.local, public_seed=seed, private_seed=seed)
        return job.drive(CompiledEngine(server, site), "local")
