"""The server's half of each round: a strategy, its state, and the decoding and counting around it."""

import math
from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from mpfl.arrays import Array, compile_with
from mpfl.errors import InputError
from mpfl.game.roster import Roster
from mpfl.messages.channel import Channel
from mpfl.messages.codec import Codec, channel_of
from mpfl.messages.message import Announcement, Compressed, Message, Relayed, Sliced, Summed, Values
from mpfl.rounds.method import Method
from mpfl.rounds.round import Opening
from mpfl.server.strategy import Setting, State
from mpfl.snapshot import Snapshot, nest, part


class Server:
    """Knows the roster and the method, and learns nothing else but messages. Use it with float64 enabled."""

    state: State

    def __init__(
        self, roster: Roster, method: Method, *, seed: int, tol: float | None, max_rounds: int = 0, masked: bool = False
    ) -> None:
        self.masked = masked
        self.roster, self.method, self.seed, self.tol = roster, method, seed, tol
        self.max_rounds = max_rounds
        self.open(Opening())
        if roster.shared is not None and not self.strategy.honours_shared:
            raise InputError(f"method {method.name} cannot honour shared constraints: use the default method")

    @cached_property
    def channel(self) -> Channel:
        """For `Compressed` messages."""
        return channel_of(self.roster, self.method.compressors_for(self.roster), np.arange(len(self.roster)))

    @property
    def codec(self) -> Codec:
        return Codec(self.channel, self.channel, np.uint64(self.seed), np.int64(self.opening.first_round))

    def open(self, opening: Opening) -> None:
        """Turn to the strategy that `opening` names."""
        self.opening, self.strategy = opening, copy(self.method.strategy(self.roster, opening.stage, self.masked))
        self._decode: Callable[..., Array] | None = None

    def begin(self, received: Values) -> Announcement:
        """Take the players' answers to the strategy's opening."""
        started = self.opening.start is not None
        setting = Setting(
            self.roster, self.tol, self.seed, started, received, self.max_rounds, self.opening.first_round, self.masked
        )
        object.__setattr__(self.strategy, "setting", setting)  # which may be a frozen dataclass
        self.state, announcement = self.strategy.init(setting)
        return announcement

    def aim_at(self, tol: float) -> None:
        """Change the accuracy that the strategy is to reach."""
        if tol == self.tol:
            return
        self.tol = tol
        object.__setattr__(self.strategy, "setting", replace(self.strategy.setting, tol=tol))

    def messages(self) -> Mapping[str, Message]:
        return self.strategy.messages(self.state)

    def decode(self, encoded: Any, round: int) -> np.ndarray:
        """The vectors that a `Compressed` message stands for."""
        if self._decode is None:
            traceable = all(each.traceable for each in self.channel.compressors)
            bind: Callable[..., Any] = compile_with if traceable else partial
            self._decode = bind(Codec.decode, self.codec)
        return np.asarray(self._decode(encoded, np.int64(round)))

    def combine(self, uplink: Values, round: int) -> Announcement:
        """Take a round's messages, and answer them."""
        received = {
            name: self.decode(uplink[name], round) if isinstance(message, Compressed) else uplink[name]
            for name, message in self.messages().items()
        }
        received |= {"heard": uplink["heard"]} if "heard" in uplink else {}
        self.state, announcement = self.strategy.step(self.state, received)
        return relaying(announcement, uplink)

    def close(self) -> Announcement | None:
        """Let the strategy begin its last check, if it has one."""
        if (closing := self.strategy.closing(self.state)) is None:
            return None
        self.state, announcement = closing
        return announcement

    def retry(self, distance: float) -> bool:
        """Tell the strategy that the check failed. Returns whether it goes on."""
        if (state := self.strategy.retry(self.state, distance)) is not None:
            self.state = state
        return state is not None

    def snapshot(self) -> Snapshot:
        """The state between two rounds."""
        return {"version": np.array(self.strategy.version), **nest("state", self.strategy.save(self.state))}

    def restore(self, snapshot: Snapshot) -> None:
        """The inverse of `snapshot`, after the opening."""
        self.state = self.strategy.restore(part(snapshot, "state"), int(snapshot["version"]))

    def bits_up(self) -> int:
        """Of the next round, over all players."""
        taking_part = self.strategy.participants(self.state)
        total, players = 0, len(self.roster) if taking_part is None else int(taking_part.sum())
        for message in self.messages().values():
            if isinstance(message, Compressed):
                total += self._compressed_bytes
            elif message.counted:
                each = math.prod(message.shape) if isinstance(message, Summed) else message.lengths
                numbers = int(each.sum() if isinstance(each, np.ndarray) else each * players)
                total += numbers * np.dtype(message.dtype).itemsize
        return 8 * total

    def bits_down(self, announcement: Announcement) -> int:
        """The sum over players of what each one receives."""
        total, players = 0, len(self.roster)
        for entry in announcement.values():
            if isinstance(entry, Relayed):
                total += self._compressed_bytes * (players - 1) * entry.to_everyone
            else:
                total += entry.values.nbytes if isinstance(entry, Sliced) else np.asarray(entry).nbytes * players
        return 8 * total

    @cached_property
    def _compressed_bytes(self) -> int:
        return self.channel.total_bytes


def relaying(announcement: Announcement, uplink: Values) -> Announcement:
    """The announcement, with the messages that it passes on filled in."""
    return {
        name: entry._replace(encoded=uplink[entry.message]) if isinstance(entry, Relayed) else entry
        for name, entry in announcement.items()
    }
