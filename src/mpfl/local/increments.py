"""The players' half of the paper's round: do the local work, send the increment, add what comes back.

`propose` and `commit` are pure functions, so that whole rounds can run inside a compiled loop.
"""

from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import equinox as eqx
import jax
import numpy as np

from mpfl.arrays import Array, Part, PyTree, namespace, to_numpy
from mpfl.errors import InputError
from mpfl.game.observation import View
from mpfl.game.partition import Partition
from mpfl.game.population import with_further_constraints
from mpfl.game.roster import Roster
from mpfl.game.shape import Shape
from mpfl.local.hosted import Hosted, Work
from mpfl.local.work import LocalWork, Situation
from mpfl.messages.channel import Channel
from mpfl.messages.codec import channel_of
from mpfl.messages.compressors import Compressor
from mpfl.messages.downlink import Change, DownlinkCodec, change_in
from mpfl.messages.message import Announcement, Sliced, Values

if TYPE_CHECKING:
    from mpfl.local.check import Check


class Setup(Part):
    """What the players hold throughout a run."""

    view: View
    players: Array
    local: LocalWork
    groups: tuple[PyTree, ...]
    """Each group as `local.prepare` left it."""
    shapes: tuple[Shape, ...] = eqx.field(static=True)
    grouping: Partition
    coordinates: Array | None
    """Where these players stand in the joint strategy, or `None` if they are all of it."""
    shrinkage: Array | None
    feedback: Array | None
    """1 for the coordinates of players with a biased compressor, else 0."""
    shares_strategy: bool = eqx.field(static=True)
    downlink: DownlinkCodec | None
    private_seed: Array
    first_round: Array

    def others(self, x: Array, observation: Array) -> list[Array]:
        """Each group's `others`."""
        groups = zip(self.grouping.split(x), self.shapes, self.grouping.places, strict=True)
        several = self.view.personal and len(self.shapes) > 1
        return [
            self.view.others(observation[places] if several else observation, own, shape, self.players[places])
            for own, shape, places in groups
        ]

    def change(self, sent: Change, round: Array) -> Array | None:
        """In an aggregate, decoded."""
        return None if self.downlink is None else self.downlink.decode(sent, round)

    def own(self, vector: Array) -> Array:
        """These players' part of a vector that covers all whom they observe singly."""
        return vector[self.coordinates] if self.view.complete and self.coordinates is not None else vector


class State(NamedTuple):
    x: Array
    observation: Array
    """A row for all players, or one for each."""
    unsent: Array | None
    """What a biased compressor has yet to send."""
    memories: tuple[PyTree, ...]


def sent_as(shares_strategy: bool) -> str:
    """The name of the round's message."""
    return "strategy" if shares_strategy else "increment"


def point(roster: Roster, x: np.ndarray, observation: np.ndarray) -> Announcement:
    """Move to the joint strategy `x`, and observe this."""
    if roster.view.complete:
        return {"observation": observation}
    rows = Sliced(observation.reshape(-1), observation.shape[1]) if roster.view.personal else observation
    return {"x": Sliced(x, roster.sizes), "observation": rows}


def propose(setup: Setup, state: State, round: Array) -> tuple[State, Array, Array]:
    """Do the local work. Returns the state, the vector to send and the oracle calls made."""
    own = setup.grouping.split(state.x if state.unsent is None else state.x + state.unsent)
    known = zip(setup.groups, own, setup.others(state.x, state.observation), state.memories, strict=True)
    proposals = [
        setup.local.propose(group, Situation(x, others, setup.private_seed, round, setup.first_round), memory)
        for group, x, others, memory in known
    ]
    target = setup.grouping.join([proposal.target for proposal in proposals])
    vector = target if setup.shares_strategy else target - state.x
    state = state._replace(
        unsent=None if state.unsent is None else vector, memories=tuple(proposal.memory for proposal in proposals)
    )
    calls = sum(proposal.oracle_calls for proposal in proposals)
    return state, vector if setup.shrinkage is None else vector * setup.shrinkage, calls


def commit(setup: Setup, state: State, steps: Array, change: Array | None) -> State:
    """Add the decoded `steps` and `change` in an aggregate. A plain add gives the same bits on every machine."""
    own, shape = setup.own(steps), state.observation.shape
    if change is None:
        observation = moved(state.observation, steps.reshape(shape), setup.shares_strategy)
    else:
        observation = moved(state.observation, change)
    unsent = None if state.unsent is None else setup.feedback * (state.unsent - own)
    return State(moved(state.x, own, setup.shares_strategy), observation, unsent, state.memories)


def moved(old: Array, step: Array, replaces: bool = False) -> Array:
    """The new value of a replica, which stays finite even in the round that diverges."""
    xp = namespace(old, step)
    return xp.where(xp.isfinite(step), step if replaces else old + step, old)


class Increments(Work):
    """Follows a `point`, or relayed `steps` with the `change` in an aggregate.

    Args:
        hosted: The players.
        relayed: Whether they add their own compressed increments, and so must allow for the compressor.
        shares_strategy: Send the new strategy, and not the increment.
        downlink: As in `Method`.
    """

    state: State
    round = 0
    """Of the last proposal."""

    def __init__(
        self,
        hosted: Hosted,
        *,
        relayed: bool = False,
        shares_strategy: bool = False,
        downlink: Compressor | None = None,
    ) -> None:
        self.hosted, roster, groups, grouping = hosted, hosted.roster, hosted.groups, hosted.grouping
        if roster.contributions is not None and not roster.view.complete:
            raise InputError("this method cannot take players with a contribution: use the default method")
        for place, _ in with_further_constraints(hosted.players):
            name = roster.names[hosted.indices[place]]
            raise InputError(f"player {name!r}: this method cannot project onto its set. Use the default method")
        prepared = hosted.prepare()

        shrinkage = feedback = None
        if relayed and not shares_strategy:
            omega = self._omega(channel_of(roster, hosted.compressors, hosted.indices))
            constrained = grouping.join(
                [np.full((len(group), group.shape.size), group.constraint is not None) for group in groups]
            )
            # A coordinate at its bound is sent all the way there, so scaling it up would overshoot for ever.
            factors = np.where(constrained, 1 / (1 + np.nan_to_num(omega)), 1.0)
            shrinkage = factors if (factors < 1).any() else None
            feedback = np.isnan(omega).astype(np.float64) if np.isnan(omega).any() else None
        self.setup = Setup(
            roster.view,
            hosted.indices,
            hosted.local,
            tuple(prepared),
            tuple(group.shape for group in groups),
            grouping,
            None if len(hosted.indices) == len(roster) else roster.coordinates(hosted.indices),
            shrinkage,
            feedback,
            shares_strategy,
            DownlinkCodec.of(roster, hosted.indices, downlink, hosted.public_seed, hosted.first_round),
            hosted.private_seed,
            np.int64(hosted.first_round),
        )
        x = hosted.feasible(hosted.start)
        self.state = State(x, None, None if feedback is None else np.zeros_like(x), ())

    @property
    def x(self) -> np.ndarray:  # type: ignore[override]
        return np.asarray(self.state.x)

    def commit(self, announcement: Values) -> None:
        setup, state = self.setup, to_numpy(self.state)
        if "steps" in announcement:
            state = commit(setup, state, announcement["steps"], setup.change(change_in(announcement), self.round))
        elif "observation" in announcement:
            observation = announcement["observation"].reshape(len(setup.players) if setup.view.personal else 1, -1)
            x = setup.own(observation[0]) if setup.view.complete else announcement.get("x", state.x)
            state = state._replace(x=x, observation=observation)
        if state.observation is None:
            raise InputError("a server strategy with the default work must first announce a point")
        if not state.memories:
            groups = zip(setup.grouping.split(state.x), setup.others(state.x, state.observation), strict=True)
            state = state._replace(memories=tuple(setup.local.start(own, others) for own, others in groups))
        self.state = state

    def propose(self, round: int) -> Values:
        self.state, vector, calls = propose(self.setup, self.state, np.int64(round))
        self.oracle_calls, self.round = int(calls), round
        return {sent_as(self.setup.shares_strategy): vector}

    def check(self, size: float, tol: float) -> Values:
        others = self.hosted.grouping.join_rows(self.setup.others(self.x, np.asarray(self.state.observation)))
        return self._check(self.x, others, np.zeros(0), size, tol)

    @cached_property
    def _check(self) -> "Check":
        from mpfl.local.check import Check  # it imports SciPy, which a run without a tolerance never needs

        return Check(self.hosted)

    def report(self) -> Values:
        return {"x": self.hosted.feasible(self.x)}

    def replica(self) -> Values:
        return {"observation": self.state.observation} | ({} if self.setup.view.complete else {"x": self.state.x})

    def snapshot(self) -> Values:
        memories = {f"memories.{place}": leaf for place, leaf in enumerate(jax.tree.leaves(self.state.memories))}
        return self.state._asdict() | {"memories": None} | memories

    def restore(self, snapshot: Values) -> None:
        fresh, structure = jax.tree.leaves(self.state.memories), jax.tree.structure(self.state.memories)
        saved = [snapshot[f"memories.{place}"] for place in range(sum(key.startswith("memories.") for key in snapshot))]
        # A memory only speeds the work up, and another release may have laid it out differently.
        leaves = saved if list(map(np.shape, saved)) == list(map(np.shape, fresh)) else fresh
        memories = jax.tree.unflatten(structure, leaves)
        self.state = State(snapshot["x"], snapshot["observation"], snapshot.get("unsent"), memories)

    def _omega(self, channel: Channel) -> np.ndarray:
        """For each coordinate, its compressor's ω, or NaN if that is biased."""
        cohorts = zip(channel.compressors, channel.partition.places, channel.partition.widths, strict=True)
        return channel.partition.join(
            [np.full((len(places), width), each.omega(width), dtype=float) for each, places, width in cohorts]
        )
