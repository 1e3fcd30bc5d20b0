"""The paper's methods at full speed: many rounds in one compiled loop, or a site's part of one in a single call."""

import time
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from mpfl import hashing
from mpfl.arrays import Array, PyTree, compile_with, to_numpy
from mpfl.game.player import Player
from mpfl.game.roster import Roster
from mpfl.local.increments import Increments, Setup, State, commit, propose, sent_as
from mpfl.messages.codec import Codec
from mpfl.messages.downlink import Change, change_in
from mpfl.messages.layout import Layout
from mpfl.messages.message import Announcement, Compressed, Message, Values
from mpfl.rounds.engine import Engine, Rows
from mpfl.rounds.method import Method
from mpfl.rounds.round import Opening, Question, Task, play_round
from mpfl.rounds.server import Server, relaying
from mpfl.rounds.site import Drifted, Site
from mpfl.server.relay import Relay, Replica, combine
from mpfl.snapshot import Snapshot

_LONGEST_CHUNK = 4096
_CHUNK_SECONDS = 0.2


class _TracedSite:
    def __init__(self, setup: Setup, codec: Codec, state: State) -> None:
        self.setup, self.codec, self.state = setup, codec, state

    def ask(self, question: Question) -> Values:
        self._round = question.round
        self.state, vector, calls = propose(self.setup, self.state, question.round)
        return {sent_as(self.setup.shares_strategy): self.codec.encode(vector, question.round), "oracle_calls": calls}

    def announce(self, announcement: Announcement, counted: bool = False) -> None:
        self.state = _committed(self.setup, self.codec, self.state, _arrays(announcement), self._round)


class _TracedServer:
    def __init__(self, setup: Setup, codec: Codec, replica: Replica) -> None:
        self._public, self._codec, self.replica = (setup.view, setup.shares_strategy, setup.downlink), codec, replica

    def messages(self) -> Mapping[str, Message]:
        return {sent_as(self._public[1]): Compressed()}

    def combine(self, uplink: Values, round: Array) -> Announcement:
        [encoded] = uplink.values()
        decoded = self._codec.decode(encoded, round, everyone=True)
        self.replica, announcement = combine(*self._public, self.replica, decoded, round)
        return relaying(announcement, uplink)


def _arrays(announcement: Announcement) -> tuple[PyTree, Change]:
    """A relay's announcement as a compiled function takes it."""
    return announcement["steps"].encoded, change_in(announcement)


def _committed(setup: Setup, codec: Codec, state: State, arrays: tuple[PyTree, Change], round: Array) -> State:
    return commit(setup, state, codec.decode(arrays[0], round, setup.view.complete), setup.change(arrays[1], round))


def traced_round(
    setup: Setup, codec: Codec, state: State, replica: Replica, round: Array
) -> tuple[State, Replica, Any]:
    """A round as a pure function. Also returns the oracle calls."""
    site, server = _TracedSite(setup, codec, state), _TracedServer(setup, codec, replica)
    _, calls = play_round(server, site, round)
    return site.state, server.replica, jnp.int64(calls)


def _run_chunk(
    setup: Setup, codec: Codec, reference: Array | None, state: State, replica: Replica, first: Array, count: Array
) -> tuple[State, Replica, Array, Array, Array]:
    def run_round(carry: tuple[State, Replica, Array, Array, Array]) -> tuple[State, Replica, Array, Array, Array]:
        state, replica, _, done, readings = carry
        state, replica, calls = traced_round(setup, codec, state, replica, first + done)
        distance = 0.0 if reference is None else ((replica.x - reference) ** 2).sum()
        return state, replica, calls, done + 1, readings.at[done].set(jnp.stack([replica.gauge.residual, distance]))

    start = state, replica, jnp.int64(0), jnp.int64(0), jnp.zeros((_LONGEST_CHUNK, 2))
    return jax.lax.while_loop(lambda carry: (carry[3] < count) & ~carry[1].gauge.diverged, run_round, start)


def _fused_step(setup: Setup, codec: Codec, state: State, arrays: PyTree, clock: Array) -> tuple[State, PyTree, Array]:
    round, commits = clock
    committed = _committed(setup, codec, state, arrays, round - 1)
    state = jax.tree.map(lambda new, old: jnp.where(commits, new, old), committed, state)
    state, vector, calls = propose(setup, state, round)
    # As one array, since each fetch has its cost.
    fetched = [np.float64(0) + calls, state.observation, *([] if setup.view.complete else [state.x])]
    return state, codec.encode(vector, round), jnp.concatenate([jnp.ravel(each) for each in fetched])


class CompiledSite(Site):
    """A site for a `traceable` method.

    On a small game, calls cost more than the work, so it puts off a commit until it can fuse it with the next proposal.
    A proposal with nothing to commit runs the same compiled code. Other code could differ in the last bit, and the
    result would then depend on when checkpoints were taken.
    """

    _due: Announcement | None = None

    def open(self, opening: Opening) -> None:
        self._due, self._compiled = None, cast(dict[Any, Any], {})
        super().open(opening)
        self._work = cast(Increments, self._works[0])

    def run_rounds(
        self, replica: Replica, reference: Array | None, first: int, most: int
    ) -> tuple[Replica, int, Array]:
        """Play both halves, if it hosts everyone. Returns the replica, a round's oracle calls, and the readings."""
        run = self._compile(_run_chunk, reference)
        self._work.state, replica, calls, count, readings = to_numpy(
            run(self._work.state, replica, np.int64(first), np.int64(most))
        )
        self._answers = []
        self._raise_failure()
        return replica, calls, readings[:count].T.copy()

    def inputs(self) -> tuple[Setup, Codec, State]:
        """What `traced_round` takes of the players."""
        return self._work.setup, self.codec, self._work.state

    def announce(self, announcement: Announcement, counted: bool = False) -> None:
        self._catch_up()
        if "steps" in announcement:
            self._due = announcement
        else:
            super().announce(announcement)

    def ask(self, question: Question, checksum: int | None = None) -> Values:
        name, work = sent_as(self.method.shares_strategy), self._work
        if question.task is not Task.PROPOSE or question.messages.get(name) != Compressed():
            return super().ask(question, checksum)
        if question.round != self._round + 1:
            self._catch_up()
        arrays = self._blank if self._due is None else _arrays(self._due)
        clock = np.array([question.round, self._due is not None], dtype=np.int64)
        state, encoded, fetched = self._compile(_fused_step)(work.state, arrays, clock)
        fetched, end = np.asarray(fetched), 1 + state.observation.size
        self._raise_failure()
        if checksum is not None and hashing.checksum([fetched[1:end], fetched[end:]]) != checksum:
            raise Drifted
        work.state, self._due, self._answers = state, None, []
        work.round = self._round = question.round
        return {name: jax.tree.map(np.asarray, encoded), "oracle_calls": np.int64(fetched[0])}

    def require_replica(self, checksum: int | None) -> None:
        self._catch_up()
        super().require_replica(checksum)

    def report(self) -> Values:
        self._catch_up()
        return super().report()

    def snapshot(self) -> Snapshot:
        self._catch_up()
        return super().snapshot()

    def _catch_up(self) -> None:
        if (due := self._due) is not None:
            self._due = None
            super().announce(due)

    def _compile(self, function: Any, *fixed: PyTree) -> Any:
        if function not in self._compiled:
            self._compiled[function] = compile_with(function, self._work.setup, self.codec, *fixed)
        return self._compiled[function]

    @cached_property
    def _blank(self) -> tuple[PyTree, Change]:
        channel, downlink = self.channels[self.roster.view.complete], self._work.setup.downlink
        return Layout(channel).unpack(bytes(channel.total_bytes)), () if downlink is None else downlink.blank()


class CompiledEngine(Engine):
    """Runs many rounds in one compiled loop, returning often enough for a progress bar and for Ctrl-C.

    Without a `chunk_size` it finds one as it runs, beginning with `first_chunk`.
    """

    def __init__(self, server: Server, site: CompiledSite, chunk_size: int | None = None, first_chunk: int = 1) -> None:
        super().__init__(server, site)
        self._site = site
        self._adaptive = chunk_size is None
        self.chunk_size = min(chunk_size or first_chunk, _LONGEST_CHUNK)

    def advance(self, round: int, most: int) -> Rows:
        server, relay, began = self.server, cast(Relay, self.server.strategy), time.perf_counter()
        most, reference = int(min(most, self.chunk_size, relay.horizon(server.state))), server.opening.reference
        replica, calls, (residual, distance) = self._site.run_rounds(server.state.replica, reference, round, most)
        count = len(residual)
        server.state = relay.advanced(server.state, replica, count)
        if self._adaptive:
            self.chunk_size = int(np.clip(count * _CHUNK_SECONDS / (time.perf_counter() - began), 1, _LONGEST_CHUNK))
        each = zip(("bits_up", "bits_down", "oracle_calls"), (*relay.bits(server.roster), calls), strict=True)
        rows = {name: np.full(count, value) for name, value in each} | {"residual": residual}
        return rows if reference is None else rows | {"squared_distance": distance}


def site_for(roster: Roster, method: Method, indices: Sequence[int], players: Sequence[Player], **options: Any) -> Site:
    """A `Site`, compiled if the method allows."""
    kind = CompiledSite if method.traceable and not options.get("masked") else Site
    return kind(roster, method, indices, players, **options)
