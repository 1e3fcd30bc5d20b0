"""A site's commit and its next proposal in one compiled call. On a small game, the calls cost more than the work."""

import jax
import jax.numpy as jnp
import numpy as np

from mpfl.arrays import Array, compile_with
from mpfl.rounds.links import Parts
from mpfl.rounds.round import SiteSetup, SiteState, commit, propose
from mpfl.rounds.site import Site
from mpfl.runners.remote.schema import Schema, checksum


class Turn:
    """For a site whose method is traceable.

    A proposal with nothing to commit runs the same compiled code. Other code could differ in the last bit, and the
    result would then depend on when checkpoints were taken.
    """

    def __init__(self, site: Site, schema: Schema) -> None:
        self._site, self._take = site, compile_with(_take, site.setup)
        self._blank = {
            name: layout.unpack(bytes(layout.offsets[-1])) for name, (layout, _) in schema.down(None).items()
        }

    def __call__(self, round: int, downlink: Parts | None) -> tuple[Parts, int, int]:
        """Commit the last round's `downlink`, if due. Returns the uplink, oracle calls and the replica's checksum."""
        clock = np.array([round, downlink is not None], dtype=np.int64)
        self._site.state, uplink, replica = self._take(self._site.state, downlink or self._blank, clock)
        replica = np.asarray(replica)
        return jax.tree.map(np.asarray, uplink), int(replica[0]), checksum(replica[1:])


def _take(setup: SiteSetup, state: SiteState, downlink: Parts, clock: Array) -> tuple[SiteState, Parts, Array]:
    round, commits = clock
    committed = commit(setup, state, None, downlink, round - 1)
    state = jax.tree.map(lambda new, old: jnp.where(commits, new, old), committed, state)
    state, uplink, calls = propose(setup, state, None, round)
    wanted = (np.float64(0) + calls, state.table, state.x, state.tolls)  # as one array, since each fetch has its cost
    return state, uplink, jnp.concatenate([jnp.ravel(each) for each in wanted if each is not None])
