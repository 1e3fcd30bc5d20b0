"""The server's half of `train`: it adds up the learners' increments, and keeps their views up to date."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from mpfl.errors import InputError
from mpfl.game.observation import Mean, Sum
from mpfl.game.roster import Roster
from mpfl.local.exchange import DIGEST_BYTES, EVERYONE, NAME_BYTES, ROTATIONS, TURN, Exchange
from mpfl.local.hosted import Hosted, Work
from mpfl.local.learner import LocalTraining
from mpfl.local.training import Training
from mpfl.messages.message import Announcement, Message, PerPlayer, Sliced, Summed, Values
from mpfl.server.strategy import ServerStrategy, Setting
from mpfl.status import Status
from mpfl.validation import MOST_BATCH, MOST_LOCAL_STEPS, MOST_SECONDS, require_count, require_positive

_RESERVED = {"round", "bits", "bits_up", "bits_down", "oracle_calls", "residual", "squared_distance", "loss"}
_MOST_EXTRAPOLATION = 0.6


def is_maximised(metric: str, said: bool | None = None) -> bool:
    """Whether higher is better: as the user has `said`, or else unless the name is that of a loss."""
    return said if said is not None else not re.search("loss|err|mse|mae|nll|perplexity", metric, re.IGNORECASE)


@dataclass(frozen=True)
class Train(ServerStrategy):
    """See `mpfl.train`."""

    local: LocalTraining = field(default_factory=LocalTraining)
    compression: float | None = None
    participation: float = 1.0
    patience: int | None = 20
    monitor: str | None = None
    maximize: bool | None = None
    quorum: int | None = None
    grace: float = 30.0

    default_rounds: ClassVar[int] = 50
    completes: ClassVar[bool] = True

    def __post_init__(self) -> None:
        local, steps = self.local, self.local.local_steps
        counts = steps.values() if isinstance(steps, Mapping) else steps if isinstance(steps, list | tuple) else [steps]
        for count in [] if steps is None else counts:
            require_count("local_steps", count, MOST_LOCAL_STEPS)
        if local.batch_size is not None:
            require_count("batch_size", local.batch_size, MOST_BATCH)
        if local.horizon is not None:
            require_count("horizon", local.horizon)
        if self.patience is not None:
            require_count("patience", self.patience)
        if local.learning_rate is not None:
            require_positive("learning_rate", local.learning_rate, 1e6)
        if self.compression is not None:
            require_positive("compression", self.compression, 1e6)
        require_positive("participation", self.participation, 1)
        require_positive("grace", self.grace, MOST_SECONDS)
        if self.quorum is not None:
            require_count("quorum", self.quorum, least=2)
        if isinstance(local.optimizer, str | list):  # as another party has described it
            raise InputError(f"the optimizer must be one of Optax or of PyTorch, not {local.optimizer!r:.60}")
        if self.maximize is not None and self.monitor is None:
            raise InputError("maximize is said of one score: name it with monitor")
        for setting in ("learning_rate", "horizon"):
            if getattr(local, setting) is not None and local.optimizer is not None:
                raise InputError(f"{setting} is that of the default optimiser: give yours its own")

    @property
    def addresses_players(self) -> bool:
        return self.participation < 1

    @cached_property
    def _exchange(self) -> Exchange:
        return Exchange(self.setting.roster, self.compression, self.participation, self.setting.masked)

    @cached_property
    def _names(self) -> list[str]:
        """Of what is measured on validation data."""
        sums = self.setting.opening["names"]
        if not (learners := sums[0, 0]):
            return []
        if not _agree(sums, learners):
            raise InputError("all learners with validation data must have the same metrics")
        names = json.loads((sums[0, 1:] // learners).astype(np.uint8).tobytes())
        if taken := _RESERVED.intersection(names):
            raise InputError(f"a metric cannot be named {min(taken)!r}, which is a column of the history already")
        return list(names)

    def fewest(self, roster: Roster) -> int | None:
        active = Exchange(roster, self.compression, self.participation).active
        if self.quorum is not None and not (isinstance(roster.observe, Sum) and self.quorum <= active):
            raise InputError(
                f"a quorum needs a game that observes Sum or Mean, and can be at most the {active} in a round"
            )
        return self.quorum or (active if active < len(roster) else None)

    def needed(self, state: Values) -> int:
        return (state["introduced"] and self.quorum) or self._exchange.players

    def work(self, hosted: Hosted) -> Work:
        return Training(
            hosted, self.local, Exchange(hosted.roster, self.compression, self.participation, hosted.masked)
        )

    def opening(self, roster: Roster) -> Mapping[str, Message]:
        steps = self.local.local_steps
        if isinstance(steps, Mapping) and (unknown := set(steps).difference(roster.names)):
            raise InputError(f"local_steps names {min(unknown)!r}, who is not a player")
        if isinstance(steps, Sequence) and len(steps) != len(roster):
            raise InputError(f"local_steps has {len(steps)} entries for {len(roster)} players")
        self.fewest(roster)
        return {"starts": Summed((2, DIGEST_BYTES), "int64"), "names": Summed((2, NAME_BYTES + 1), "int64")}

    def init(self, setting: Setting) -> tuple[Values, Announcement]:
        exchange, names = self._exchange, self._names
        if self.monitor is not None and self.monitor not in names:
            raise InputError(f"monitor is {self.monitor!r}, but validation gives {', '.join(names) or 'nothing'}")
        same_start = exchange.aggregated and _agree(setting.opening["starts"], exchange.players)
        views = exchange.players if exchange.personal else 1
        state = {
            "round": np.array(0),
            "introduced": np.array(same_start),
            "copies": np.zeros((exchange.count, exchange.starts[1 if exchange.summed else -1]), np.float32),
            "trend": np.zeros((exchange.count, exchange.starts[1] if exchange.summed else 0), np.float32),
            "views": np.zeros((exchange.count, exchange.view_widths[:views].sum()), np.float32),
            "turns": np.zeros(views, np.int64),
            "spacing": np.array(0, np.float32),
            "mean_squares": np.zeros(exchange.count),
            "missed": np.zeros((0, 2), np.int64),
            "scores": np.full(1 + len(names), np.nan),
            "records": np.full(len(names), -np.inf),
            "improved": np.array(0),
        }
        plan = np.array([setting.max_rounds, same_start], np.int64)
        first = {"plan": plan, "names": np.frombuffer(json.dumps(names).encode(), np.uint8)}
        return state, first | (self._turns(state, False) if same_start else {})

    def participants(self, state: Values) -> np.ndarray:
        exchange, setting = self._exchange, self.setting
        taking_part = np.full(exchange.players, not state["introduced"])
        taking_part[exchange.participants(setting.seed, setting.first_round + int(state["round"]))] = True
        return taking_part

    def messages(self, state: Values) -> Mapping[str, Message]:
        exchange = self._exchange
        widths, scores = np.diff(exchange.starts), Summed((3 + len(self._names),), "float32", finite=False)
        if not state["introduced"]:
            whole = Summed(state["copies"].shape, "float32")
            return {"copy": whole if exchange.summed else PerPlayer(exchange.count * widths, "float32")}
        senders, words = self.participants(state).astype(int), list(map(exchange.up.words, widths.tolist()))
        increment = Summed((words[0],), "uint64") if exchange.masked else PerPlayer(senders * words, "uint64")
        if not exchange.summed:
            return {"increment": increment, "spacing": PerPlayer(senders, "float32"), "scores": scores}
        sums = {"mean_square": Summed((), "float32"), "scores": scores}
        return {"increment": increment, **sums} if state["spacing"] else sums

    def step(self, state: Values, received: Values) -> tuple[Values, Announcement]:
        """The large arrays of the state are updated in place."""
        introducing, state = not state["introduced"], dict(state)
        asked = self.participants(state)
        missed = np.flatnonzero(asked & ~received.get("heard", asked))
        if (heard := asked.sum() - len(missed)) and introducing:
            self._introduce(state, received["copy"])
        elif heard:
            self._add(state, received, heard)
        self._score(state, received.get("scores", np.zeros(3 + len(self._names))))
        state["round"] = state["round"] + 1
        state["missed"] = np.vstack([state["missed"], np.stack([missed, 0 * missed + state["round"]], axis=1)])
        announcement = {"missed": missed.astype(np.int32)} if len(missed) else {}
        if state["introduced"]:
            announcement |= self._turns(state, not introducing) | (self.replica(state) if introducing else {})
        return state, announcement

    def outcome(self, state: Values) -> dict[str, Any]:
        missed: dict[str, list[int]] = {}
        for player, round in state["missed"].tolist():
            missed.setdefault(self.setting.roster.names[player], []).append(round)
        return {"missed": missed}

    def terminate(self, state: Values) -> Status | None:
        """Completed, once no watched score has set a record for `patience` turns of each learner."""
        if self.patience is None or not np.isfinite(state["records"]).any():
            return None
        return Status.COMPLETED if state["round"] - state["improved"] >= self.patience / self.participation else None

    def readings(self, state: Values) -> dict[str, float]:
        return dict(zip(["loss", *self._names], state["scores"].tolist(), strict=True))

    def explain(self, state: Values, status: Status, report: Values) -> str | None:
        if status is not Status.COMPLETED:
            return None
        early = f", the last {self.patience} without improvement on validation data" if self.terminate(state) else ""
        scores = ", ".join(
            f"{name} {value:.4g}" for name, value in self.readings(state).items() if math.isfinite(value)
        )
        missed = [f"{name!r} missed {len(rounds)}" for name, rounds in self.outcome(state)["missed"].items()]
        absences = f" ({', '.join(missed[:5])}{', …' * (len(missed) > 5)})" if missed else ""
        return f"trained for {state['round']} rounds{absences}{early}" + (f": {scores}" if scores else "")

    def most_bits_down(self, state: Values) -> int:
        exchange = self._exchange
        if not state["introduced"]:
            return 32 * int(exchange.count * exchange.view_widths.sum() + TURN * exchange.active)
        return exchange.active * (64 * exchange.down.words(int(exchange.view_widths.max())) + 32 * TURN)

    def replica(self, state: Values) -> Announcement:
        exchange = self._exchange
        if not exchange.personal:
            return {"view": state["views"].flatten()}
        views = np.split(state["views"], np.cumsum(exchange.view_widths)[:-1], axis=1)
        return {"view": Sliced(np.concatenate(views, axis=None), exchange.count * exchange.view_widths)}

    def save(self, state: Values) -> Values:
        return {name: np.array(value) for name, value in state.items()}

    def restore(self, saved: Values, version: int) -> Values:
        return self.save(super().restore(saved, version))

    def _introduce(self, state: Values, copies: np.ndarray) -> None:
        exchange = self._exchange
        if not exchange.summed:
            blocks = np.split(copies, exchange.count * exchange.starts[1:-1])
            copies = np.hstack([block.reshape(exchange.count, -1) for block in blocks])
        state["copies"], state["introduced"] = copies.astype(np.float32), np.array(True)
        viewers = range(len(state["turns"]))
        state["views"] = np.block(
            [[self._seen(state, number, each) for each in viewers] for number in range(exchange.count)]
        )

    def _add(self, state: Values, received: Values, heard: int) -> None:
        exchange, round = self._exchange, int(state["round"])
        number, rotation = round % exchange.count, round % ROTATIONS
        copies = state["copies"][number]
        if exchange.summed:
            if state["spacing"]:
                change = exchange.up.decode(received["increment"], len(copies), state["spacing"], rotation)
                copies += change
                state["trend"][number] = change
            # The next slice lacks about as much as this one did, unless it lacked more when it was last sent.
            state["mean_squares"][number] = received["mean_square"] / heard
            expected = state["mean_squares"][[number, (number + 1) % exchange.count]].max()
            state["spacing"] = np.array(exchange.up.spacing(expected))
            return
        words = received["increment"]
        for player, spacing in zip(np.flatnonzero(self.participants(state)), received["spacing"], strict=True):
            copy = copies[exchange.starts[player] : exchange.starts[player + 1]]
            own, words = np.split(words, [exchange.up.words(len(copy))])
            copy += exchange.up.decode(own, len(copy), np.float32(spacing), rotation)

    def _score(self, state: Values, sums: np.ndarray) -> None:
        state["scores"] = np.concatenate([sums[1:2] / (sums[0] or np.nan), sums[3:] / (sums[2] or np.nan)])
        watched = [self.monitor in (None, name) for name in self._names]
        signs = [1 if is_maximised(name, self.maximize) else -1 for name in self._names]
        merits = np.where(watched, signs * state["scores"][1:], np.nan)
        if (merits > state["records"]).any():
            state["records"], state["improved"] = np.fmax(state["records"], merits), state["round"] + 1

    def _seen(self, state: Values, number: int, player: int) -> np.ndarray:
        """What a player's view of one slice should be."""
        exchange, copies = self._exchange, state["copies"][number]
        if exchange.summed:
            # A slice is old before it is next sent, so a mean is announced as it is expected to be (Nesterov).
            ahead = min(_MOST_EXTRAPOLATION, 1 - 1 / exchange.count) * isinstance(self.setting.roster.observe, Mean)
            return copies + np.float32(ahead) * state["trend"][number]
        if exchange.aggregated:
            return np.asarray(exchange.links[[player]] @ copies.reshape(exchange.players, -1))[0]
        return np.delete(copies, slice(*exchange.starts[player : player + 2]))

    def _turns(self, state: Values, with_increments: bool) -> Announcement:
        """Tell those who take part in the next round, and bring a slice of their views up to date."""
        exchange, grid = self._exchange, self._exchange.down
        chosen = self.participants(state) if exchange.personal else np.ones(1, bool)
        ends, round = np.cumsum(exchange.view_widths), int(state["round"])
        turns, increments, lengths = [], [], np.zeros(len(chosen), int)
        for player in np.flatnonzero(chosen).tolist():
            # With everyone taking part, the slice that has just come up goes down.
            number = (state["turns"][player] if exchange.active < exchange.players else round - 1) % exchange.count
            spacing = np.float32(0)
            if with_increments:
                view = state["views"][number, ends[player] - exchange.view_widths[player] : ends[player]]
                lack = self._seen(state, number, player) - view
                spacing = grid.spacing(float(lack @ lack) / max(1, len(lack)))
                words, change = grid.encode(lack, spacing, round % ROTATIONS)
                view += change
                increments.append(words)
                lengths[player] = len(words)
                state["turns"][player] += 1
            turns.append(
                [player if exchange.personal else EVERYONE, number, round % ROTATIONS, spacing, state["spacing"]]
            )
        turn, words = np.array(turns, np.float32).ravel(), np.concatenate([np.zeros(0, np.uint64), *increments])
        if exchange.personal:
            return {"turn": Sliced(turn, TURN * chosen), "increment": Sliced(words, lengths)}
        return {"turn": turn, "increment": words}


def _agree(sums: np.ndarray, senders: int) -> bool:
    """From sums of values and of their squares: whether all senders' values were the same."""
    return bool((senders * sums[1] == sums[0] ** 2).all())
