"""The pilot as a server strategy, with its players' half."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from mpfl.game.roster import Roster
from mpfl.local.check import Check
from mpfl.local.hosted import Hosted
from mpfl.local.increments import Increments, moved, point
from mpfl.local.work import Control, Mode, Situation
from mpfl.messages.channel import Channel
from mpfl.messages.compressors import Compressor, Uncompressed
from mpfl.messages.layout import Layout
from mpfl.messages.message import Announcement, Compressed, Message, PerPlayer, Sliced, Values
from mpfl.messages.minifloat import Minifloat
from mpfl.server.accuracy import yardstick
from mpfl.server.anderson import Anderson
from mpfl.server.lookout import Trouble
from mpfl.server.pilot import Pilot
from mpfl.server.strategy import ServerStrategy, Setting
from mpfl.server.termination import Gauge
from mpfl.status import Status

_COARSE = Uncompressed("bfloat16")


class _Routes:
    """The parts of an announcement behind a control, for some players: each one's layout, and whether all get it."""

    def __init__(self, roster: Roster, players: np.ndarray) -> None:
        self._roster, view, everyone = roster, roster.view, np.arange(len(roster))
        rows, seen = players if view.personal else everyone[:1], everyone if view.complete else players
        self._observation = Channel.of(rows, np.full(len(rows), view.others_shape(roster.shapes[0]).size), _COARSE)
        self._steps, self._own = (Channel.of(each, roster.sizes[each], _COARSE) for each in (seen, players))
        self.behind = cache(self._behind)

    def _behind(self, bits: int, calibrating: bool) -> dict[str, tuple[Layout, bool]]:
        view, routes = self._roster.view, {}

        def add(name: str, channel: Channel, compressor: Compressor, broadcast: bool) -> None:
            if not (view.complete and channel is self._observation):
                routes[name] = Layout(channel.using(compressor)), broadcast

        if bits:
            # An error in a step only moves the point, but one in what players observe falsifies their answers.
            fine = Minifloat(min(32, bits + 10))
            add("steps", self._steps, Minifloat(bits), view.complete)
            add("change", self._observation, fine, not view.personal)
            if self._roster.shared is not None:
                add("prices", self._own, fine, False)
        if calibrating:
            add("scale", self._steps, _COARSE, view.complete)
            add("others_scale", self._observation, _COARSE, not view.personal)
        return routes


@dataclass
class _State:
    pilot: Pilot
    x: np.ndarray
    observation: np.ndarray
    prices: np.ndarray
    gauge: Gauge
    failed_distance: float = np.inf


class Piloted(ServerStrategy):
    def __init__(self, settings: Anderson, steerable: bool) -> None:
        self._settings, self._steerable = settings, steerable
        self.honours_shared = steerable  # type: ignore[misc]

    def work(self, hosted: Hosted) -> Increments:
        return _Steered(hosted)

    def init(self, setting: Setting) -> tuple[_State, Announcement]:
        roster, x = setting.roster, setting.opening["x"]
        self._routes = _Routes(roster, np.arange(len(roster)))
        pilot = Pilot(self._settings, roster, self._steerable, setting.tol, x)
        state = _State(pilot, x, roster.view.table(x), np.zeros_like(x), Gauge.first(float(np.linalg.norm(x))))
        return state, point(roster, x, state.observation) | _spelt(pilot.control)

    def messages(self, state: _State) -> dict[str, Message]:
        roster, mode = self.setting.roster, state.pilot.control.mode
        if mode is Mode.CALIBRATE:
            view = roster.view
            seen = roster.dimension - roster.sizes if view.complete else view.others_shape(roster.shapes[0]).size
            return {"notes": PerPlayer(2 * roster.sizes + seen, "bfloat16", finite=False)}
        notes = {"notes": PerPlayer(1, "bfloat16", finite=False)} if mode is Mode.OPTIMISTIC else {}
        return {"increment": Compressed(), **notes}

    def step(self, state: _State, received: Values) -> tuple[_State, Announcement]:
        pilot, increments = state.pilot, received.get("increment")
        step = pilot.decide(state.x, increments, received.get("notes"))
        routes = self._routes.behind(pilot.control.step_bits, pilot.control.mode is Mode.CALIBRATE)
        announcement = _spelt(pilot.control)

        def send(name: str, vector: np.ndarray) -> np.ndarray:
            layout, broadcast = routes[name]
            encoded = layout.channel.encode(vector.reshape(-1), 0, 0)
            octets = np.frombuffer(layout.pack(encoded), np.uint8)
            announcement[name] = octets if broadcast else Sliced(octets, np.diff(layout.offsets))
            return np.asarray(layout.channel.decode(encoded, 0, 0)).reshape(vector.shape)

        if "steps" in routes:
            assert step is not None
            state.x = moved(state.x, send("steps", step))
        if "change" in routes:
            state.observation = moved(state.observation, send("change", pilot.table(state.x) - state.observation))
        if "prices" in routes:
            state.prices = state.prices + send("prices", pilot.tolls() - state.prices)
        if "scale" in routes:
            scale = send("scale", pilot.scale)
            if "others_scale" in routes:
                send("others_scale", self.setting.roster.view.absolute().table(scale))
        gauge = state.gauge.after(np.linalg.norm(0.0 if increments is None else increments), np.linalg.norm(state.x))
        state.gauge = gauge._replace(residual=state.gauge.residual) if increments is None else gauge
        return state, announcement

    def terminate(self, state: _State) -> Status | None:
        trouble = state.pilot.trouble
        if trouble in (Trouble.DIVERGED, Trouble.INFEASIBLE):
            return Status[trouble.name]
        if self.setting.tol is None:
            return None
        return Status.CONVERGED if state.pilot.settled else Status.STALLED if trouble else None

    def retry(self, state: _State, distance: float) -> _State | None:
        if not state.pilot.has_forecast:
            if distance == np.inf or distance > state.failed_distance / 2:
                return None
            state.failed_distance = distance
        state.pilot.try_again()
        return state

    def readings(self, state: _State) -> dict[str, float]:
        return {"residual": float(state.gauge.residual)}

    def outcome(self, state: _State) -> Values:
        return {"multipliers": state.pilot.multipliers()}

    def strategies(self, state: _State) -> np.ndarray:
        return state.x

    def size(self, state: _State) -> float:
        return yardstick(float(state.gauge.size), float(state.gauge.peak))

    def most_bits_down(self, state: _State) -> int:
        players, routes = len(self.setting.roster), self._routes.behind(32, True).values()
        return 8 * (2 * players + sum(layout.offsets[-1] * (players if to_all else 1) for layout, to_all in routes))

    def explain(self, state: _State, status: Status, report: Values) -> str | None:
        roster, undefined = self.setting.roster, state.pilot.undefined_at
        if status is Status.DIVERGED and undefined is not None:
            return (
                f"diverged: the loss of player {roster.owner(undefined)!r} or its gradient is not finite. Start where "
                "it is finite, and give the player bounds that keep it so, such as 1e-9 in place of 0 under a logarithm"
            )
        if status is Status.INFEASIBLE and roster.shared is not None:
            violation = np.abs(roster.shared.violation(roster.shared.on_joint @ report["x"]))
            return (
                "the shared constraints are infeasible: no strategies in the players' own sets meet them all. "
                f"Row {violation.argmax()} is missed by {violation.max():.3g}, however high its price"
            )
        return None

    def save(self, state: _State) -> Values:
        pilot = {f"pilot.{name}": value for name, value in state.pilot.snapshot().items()}
        own = {name: getattr(state, name) for name in ("x", "observation", "prices", "failed_distance")}
        return own | state.gauge._asdict() | pilot

    def restore(self, saved: Values, version: int) -> _State:
        pilot = Pilot(self._settings, self.setting.roster, self._steerable, self.setting.tol, saved["x"])
        pilot.restore({name.removeprefix("pilot."): value for name, value in saved.items()})
        gauge = Gauge(*(saved[name] for name in Gauge._fields))
        return _State(pilot, saved["x"], saved["observation"], saved["prices"], gauge, float(saved["failed_distance"]))


def _spelt(control: Control) -> Announcement:
    return {"control": np.frombuffer(control.to_bytes(), np.uint8)}


class _Steered(Increments):
    def __init__(self, hosted: Hosted) -> None:
        super().__init__(hosted)
        self._routes = _Routes(hosted.roster, hosted.indices)
        self._held: Values = {} if hosted.roster.shared is None else {"prices": np.zeros_like(self.x)}

    def commit(self, announcement: Values) -> None:
        held = self._held = {name: value for name, value in self._held.items() if "scale" not in name}
        held["control"] = announcement["control"]
        if "observation" in announcement:
            return super().commit(announcement)
        control = Control.from_bytes(bytes(held["control"]))
        received = {
            name: np.asarray(layout.channel.decode(layout.unpack(bytes(announcement[name])), 0, 0))
            for name, (layout, _) in self._routes.behind(control.step_bits, control.mode is Mode.CALIBRATE).items()
        }
        if "prices" in received:
            held["prices"] = held["prices"] + received["prices"]
        if "scale" in received:
            held["scale"] = self.setup.own(received["scale"])
            held["others_scale"] = received.get("others_scale", received["scale"]).reshape(self.state.observation.shape)
        return super().commit(received)

    def propose(self, round: int) -> Values:
        setup, state, held, split = self.setup, self.state, self._held, self.setup.grouping.split
        nothing, control = [None] * len(setup.groups), Control.from_bytes(bytes(held["control"]))
        prices = split(held["prices"]) if "prices" in held else nothing
        scales: list = nothing
        if "scale" in held:
            scales = list(zip(split(held["scale"]), setup.others(held["scale"], held["others_scale"]), strict=True))
        known = zip(split(state.x), setup.others(state.x, state.observation), prices, scales, strict=True)
        clock = setup.private_seed, np.int64(round), setup.first_round
        proposals = [
            setup.local.propose(group, Situation(x, others, *clock, price, scale, control), memory)
            for group, (x, others, price, scale), memory in zip(setup.groups, known, state.memories, strict=True)
        ]
        self.state = state._replace(memories=tuple(proposal.memory for proposal in proposals))
        self.oracle_calls = int(sum(proposal.oracle_calls for proposal in proposals))
        values = {}
        if proposals[0].note is not None:
            values["notes"] = setup.grouping.join_rows([proposal.note for proposal in proposals])
        if proposals[0].target is not None:
            values["increment"] = setup.grouping.join([proposal.target for proposal in proposals]) - state.x
        return values

    def check(self, size: float, tol: float) -> Values:
        others = self.setup.others(self.x, self.state.observation)
        return Check(self.hosted)(self.x, self.hosted.grouping.join_rows(others), np.zeros(0), size, tol)

    def snapshot(self) -> Values:
        return super().snapshot() | self._held

    def restore(self, snapshot: Values) -> None:
        super().restore(snapshot)
        self._held = {key: snapshot[key] for key in ("control", "prices", "scale", "others_scale") if key in snapshot}
