"""All players in this process."""

import time
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from mpfl.arrays import Array, compile_with, to_numpy
from mpfl.game.game import Game
from mpfl.rounds.engine import Engine, Rows
from mpfl.rounds.result import Result
from mpfl.rounds.round import ServerSetup, ServerState, SiteSetup, SiteState, commit, propose
from mpfl.rounds.server import Gauge, Server, combine_and_gauge
from mpfl.rounds.site import Site
from mpfl.runners.job import Job, Runner
from mpfl.storage.archive import reserved

_LONGEST_CHUNK = 4096
_CHUNK_SECONDS = 0.2


@dataclass(frozen=True)
class LocalRunner(Runner):
    """Runs all players in this process, vectorised.

    Args:
        chunk_size: The most rounds to run in one compiled call. By default, as many as take a fifth of a second. It
            has no effect on the result.
    """

    chunk_size: int | None = None

    def run(self, game: Game, job: Job) -> Result:
        server, everyone = job.server(), range(len(game.players))
        site = Site(job.roster, job.method, everyone, game.players, public_seed=job.seed, private_seed=job.seed)
        engine = CompiledEngine(server, site, self.chunk_size) if job.method.traceable else Engine(server, site)
        with reserved(job.checkpoint):
            return job.drive(engine, "local", job.checkpoints("local"))


class CompiledEngine(Engine):
    """Runs many rounds in one compiled loop, returning often enough for a progress bar and for Ctrl-C."""

    def __init__(self, server: Server, site: Site, chunk_size: int | None = None) -> None:
        super().__init__(server, site)
        self._site = site
        self._chunk = compile_with(_run_chunk, site.setup, server.setup, server.reference)
        self._adaptive = chunk_size is None
        self._chunk_size = min(chunk_size or 1, _LONGEST_CHUNK)

    def advance(self, round: int, most: int) -> Rows:
        site, server, began = self._site, self.server, time.perf_counter()
        states = site.state, server.state, server.gauge
        states, count, calls, readings = to_numpy(
            self._chunk(states, np.int64(round), np.int64(min(most, self._chunk_size)))
        )
        site.raise_failure()
        site.state, server.state, server.gauge = states
        if self._adaptive:
            self._chunk_size = int(np.clip(count * _CHUNK_SECONDS / (time.perf_counter() - began), 1, _LONGEST_CHUNK))
        return Rows(*(np.full(count, each) for each in (*server.bits(None, None), calls)), *readings[:count].T.copy())


States = tuple[SiteState, ServerState, Gauge]


def _run_chunk(
    site: SiteSetup, server: ServerSetup, reference: Array | None, states: States, first: Array, count: Array
) -> tuple[States, Array, Array, Array]:
    def run_round(carry: tuple[States, Array, Array, Array]) -> tuple[States, Array, Array, Array]:
        (site_state, server_state, gauge), done, _, readings = carry
        round = first + done
        site_state, uplink, calls = propose(site, site_state, None, round)
        server_state, gauge, downlink = combine_and_gauge(server, reference, server_state, gauge, uplink, round)
        site_state = commit(site, site_state, None, downlink, round)
        readings = readings.at[done].set(jnp.stack([gauge.residual, gauge.squared_distance]))
        return (site_state, server_state, gauge), done + 1, jnp.int64(calls), readings

    start = states, jnp.int64(0), jnp.int64(0), jnp.zeros((_LONGEST_CHUNK, 2))
    return jax.lax.while_loop(lambda carry: (carry[1] < count) & ~carry[0][2].diverged, run_round, start)
