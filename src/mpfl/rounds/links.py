"""Which messages travel in a round, to whom, and what they cost."""

from typing import NamedTuple

import equinox as eqx
import numpy as np

from mpfl.arrays import Part
from mpfl.errors import InputError
from mpfl.game.observation import View
from mpfl.game.roster import Roster
from mpfl.local.work import Control, Mode
from mpfl.messages.channel import Channel, Messages
from mpfl.messages.compressors import Uncompressed
from mpfl.messages.minifloat import Minifloat
from mpfl.rounds.method import Method

Parts = dict[str, Messages]
"""The messages of one direction of a round, by the names that `Links.up` or `Links.down` gives."""

CONTROL_BYTES = len(Control().to_bytes())
_COARSE = Uncompressed("bfloat16")


class Route(NamedTuple):
    """How a part of the downlink is delivered."""

    channel: Channel
    broadcast: bool
    """Whether every player gets all of the channel's messages, and not only the one in its own place."""
    echo: bool = False
    """Whether these are the uplink's increments, of which no player needs its own back."""


class Links(Part):
    """The channels between the server and some of the players. All of it is public."""

    view: View
    increments: Channel
    steps: Channel
    """Carries the steps that these players learn: all players' if they observe everything, else their own."""
    coordinates: Channel
    table: Channel
    notes: tuple[Channel, Channel] | None
    """For calibration and for optimistic rounds."""
    priced: bool = eqx.field(static=True)

    def __init__(self, roster: Roster, method: Method, players: np.ndarray) -> None:
        if roster.shared is not None and (method.server is None or not method.local.steerable):
            raise InputError(f"method {method.name} cannot honour shared constraints: use the default method")
        everyone, compressors, view = np.arange(len(roster)), method.compressors_for(roster), roster.view
        everyones = Channel.of(everyone, roster.sizes, compressors)
        for compressor, places in zip(everyones.compressors, everyones.partition.places, strict=True):
            try:
                compressor.require_dimension(int(roster.sizes[places[0]]))
            except InputError as error:
                raise InputError(f"player {roster.names[places[0]]!r}: {error}") from None

        sizes = roster.sizes[players]
        width = view.others_shape(roster.shapes[0]).size
        rows = players if view.personal else everyone[:1]
        self.view = view
        whole = len(players) == len(roster)
        self.increments = everyones if whole else Channel.of(players, sizes, [compressors[i] for i in players])
        self.steps = everyones if view.complete else self.increments
        self.coordinates = self.increments.using(_COARSE)
        self.table = Channel.of(rows, np.full(len(rows), width), Uncompressed())
        self.priced = roster.shared is not None
        self.notes = None
        if method.server is not None and method.local.steerable:
            seen = roster.dimension - sizes if view.complete else width
            self.notes = (
                Channel.of(players, 2 * sizes + seen, _COARSE),
                Channel.of(players, np.ones_like(sizes), _COARSE),
            )

    def up(self, control: Control | None) -> dict[str, Channel]:
        """What the players send after being given `control`."""
        if control is None or self.notes is None or control.mode in (Mode.RESPOND, Mode.OPTIMISTIC_START):
            return {"increments": self.increments}
        if control.mode is Mode.CALIBRATE:
            return {"notes": self.notes[0]}
        return {"increments": self.increments, "notes": self.notes[1]}

    def down(self, control: Control | None) -> dict[str, Route]:
        """What the server sends behind `control`."""
        complete, common = self.view.complete, not self.view.personal
        routes = {}
        if control is None:
            routes["steps"] = Route(self.steps, complete, echo=True)
            routes["table"] = Route(self.table, common)
        elif control.step_bits:
            # An error in a step only moves the point, but one in what players observe falsifies their answers.
            fine = Minifloat(min(32, control.step_bits + 10))
            routes["steps"] = Route(self.steps.using(Minifloat(control.step_bits)), complete)
            routes["table"] = Route(self.table.using(fine), common)
            if self.priced:
                routes["tolls"] = Route(self.coordinates.using(fine), False)
        if control is not None and control.mode is Mode.CALIBRATE:
            routes["scale"] = Route(self.steps.using(_COARSE), complete)
            routes["table_scale"] = Route(self.table.using(_COARSE), common)
        return {name: route for name, route in routes.items() if not (complete and name.startswith("table"))}

    def bits_up(self, control: Control | None) -> int:
        return 8 * sum(channel.total_bytes for channel in self.up(control).values())

    def bits_down(self, control: Control | None) -> int:
        """The sum over players of what each one receives."""
        players = len(self.increments.players)
        total = 0 if control is None else players * CONTROL_BYTES
        for route in self.down(control).values():
            total += route.channel.total_bytes * (players if route.broadcast else 1)
            total -= self.increments.total_bytes if route.echo else 0
        return 8 * total
