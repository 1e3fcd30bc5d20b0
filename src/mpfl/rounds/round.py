"""One round, written once: players propose, the server combines, players commit.

These are pure functions of a fixed setup and a state. A runner only decides where they run, and whether inside a
compiled loop.
"""

from typing import NamedTuple

import equinox as eqx

from mpfl.arrays import Array, Part, PyTree, namespace
from mpfl.game.partition import Partition
from mpfl.game.shape import Shape
from mpfl.local.work import Control, LocalWork, Mode, Situation
from mpfl.rounds.links import Links, Parts
from mpfl.server.pilot import Pilot


class SiteSetup(Part):
    """What the players hosted in one process hold throughout a run."""

    links: Links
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
    public_seed: Array
    private_seed: Array

    def others(self, x: Array, table: Array) -> list[Array]:
        """Each group's `others`, read from the site's replica of the table."""
        view, players = self.links.view, self.links.increments.players
        groups = zip(self.grouping.split(x), self.shapes, self.grouping.places, strict=True)
        several = view.personal and len(self.shapes) > 1
        return [
            view.others(table[places] if several else table, own, shape, players[places])
            for own, shape, places in groups
        ]


class SiteState(NamedTuple):
    """Vectors hold the hosted players' coordinates, joined in player order."""

    x: Array
    table: Array
    tolls: Array | None
    unsent: Array | None
    scales: tuple[Array, Array] | None
    memories: tuple[PyTree, ...]


class ServerSetup(Part):
    links: Links
    shares_strategy: bool = eqx.field(static=True)
    public_seed: Array


class ServerState(NamedTuple):
    x: Array
    table: Array
    """The table as the players have it, which trails the true one by the last message's rounding."""
    tolls: Array | None


def propose(
    setup: SiteSetup, state: SiteState, control: Control | None, round: Array
) -> tuple[SiteState, Parts, Array]:
    """Do the local work and encode its result. Also returns the oracle calls made."""
    split, count = setup.grouping.split, len(setup.groups)
    own = split(state.x if state.unsent is None else state.x + state.unsent)
    tolls = [None] * count if state.tolls is None else split(state.tolls)
    scales = (
        [None] * count
        if state.scales is None
        else list(zip(split(state.scales[0]), setup.others(*state.scales), strict=True))
    )
    known = zip(own, setup.others(state.x, state.table), tolls, scales, strict=True)
    proposals = [
        setup.local.propose(group, Situation(*seen, control, setup.private_seed, round), memory)
        for group, seen, memory in zip(setup.groups, known, state.memories, strict=True)
    ]
    state = state._replace(memories=tuple(proposal.memory for proposal in proposals))

    uplink = {}
    for name, channel in setup.links.up(control).items():
        if name == "notes":
            notes = setup.grouping.join_rows([proposal.note for proposal in proposals])
            uplink[name] = channel.encode(notes, setup.public_seed, round)
            continue
        target = setup.grouping.join([proposal.target for proposal in proposals])
        vector = target if setup.shares_strategy else target - state.x
        uplink[name] = channel.encode(
            vector if setup.shrinkage is None else vector * setup.shrinkage, setup.public_seed, round
        )
        if state.unsent is not None:
            sent = channel.decode(uplink[name], setup.public_seed, round)
            state = state._replace(unsent=setup.feedback * (vector - sent))
    return state, uplink, sum(proposal.oracle_calls for proposal in proposals)


def combine(
    setup: ServerSetup, state: ServerState, uplink: Parts, round: Array, pilot: Pilot | None = None
) -> tuple[ServerState, Parts, Array | None]:
    """Decode the uplink, decide on a step and encode the downlink. Also returns the increments asked for.

    Without a `pilot`, the step is the players' own messages, relayed. With one, `pilot.control` moves on.
    """
    links, seed = setup.links, setup.public_seed
    control = None if pilot is None else pilot.control
    received = {name: channel.decode(uplink[name], seed, round) for name, channel in links.up(control).items()}
    increments = received.get("increments")
    if pilot is not None:
        step = pilot.decide(state.x, increments, received.get("notes"))
        control = pilot.control
    elif setup.shares_strategy:
        increments = increments - state.x

    routes, downlink = links.down(control), {}

    def send(name: str, vector: Array) -> Array:
        """Encode a part, and return what the players will decode."""
        downlink[name] = routes[name].channel.encode(vector.reshape(-1), seed, round)
        return routes[name].channel.decode(downlink[name], seed, round).reshape(vector.shape)

    x, table, tolls = state
    if pilot is None:
        downlink["steps"] = uplink["increments"]
        x = _moved(x, received["increments"], setup.shares_strategy)
    elif "steps" in routes:
        x = _moved(x, send("steps", step), False)
    if "table" in routes:
        announced = links.view.table(x) if pilot is None else pilot.table(x)
        table = _moved(table, send("table", announced - table), False)
    if pilot is not None and "tolls" in routes:
        tolls = tolls + send("tolls", pilot.tolls() - tolls)
    if pilot is not None and "scale" in routes:
        scale = send("scale", pilot.scale)
        if "table_scale" in routes:
            send("table_scale", links.view.absolute().table(scale))
    return ServerState(x, table, tolls), downlink, increments


def commit(setup: SiteSetup, state: SiteState, control: Control | None, downlink: Parts, round: Array) -> SiteState:
    """Decode the downlink and add it. A plain add of decoded values gives the same bits on every machine."""
    routes = setup.links.down(control)
    received = {name: route.channel.decode(downlink[name], setup.public_seed, round) for name, route in routes.items()}
    complete = setup.links.view.complete

    def hosted(vector: Array) -> Array:
        return vector[setup.coordinates] if complete and setup.coordinates is not None else vector

    x, table, tolls, scales = state.x, state.table, state.tolls, None
    if "steps" in received:
        x = _moved(x, hosted(received["steps"]), setup.shares_strategy)
        change = received["steps" if complete else "table"].reshape(table.shape)
        table = _moved(table, change, complete and setup.shares_strategy)
    if "tolls" in received:
        tolls = tolls + received["tolls"]
    if control is not None and control.mode is Mode.CALIBRATE:
        scales = hosted(received["scale"]), received["scale" if complete else "table_scale"].reshape(table.shape)
    return state._replace(x=x, table=table, tolls=tolls, scales=scales)


def _moved(old: Array, decoded: Array, replaces: bool) -> Array:
    """The new value of a replica, which stays finite even in the round that diverges."""
    xp = namespace(old, decoded)
    return xp.where(xp.isfinite(decoded), decoded if replaces else old + decoded, old)
