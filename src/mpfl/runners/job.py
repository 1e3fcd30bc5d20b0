"""What a runner is asked to do, and the part of doing it that all runners share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from mpfl.errors import InputError
from mpfl.methods.method import Method
from mpfl.model.game import Game
from mpfl.model.roster import Roster
from mpfl.rounds.engine import Engine
from mpfl.rounds.result import Result
from mpfl.rounds.run import Limits, Run
from mpfl.rounds.server import Server
from mpfl.runners.watch import watching


@dataclass(frozen=True)
class Job:
    """Everything about a solve except the players' private parts."""

    roster: Roster
    method: Method
    limits: Limits
    seed: int = 0
    reference: np.ndarray | None = None
    start: np.ndarray | None = None
    checkpoint: Path | None = None
    progress: bool | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.method, Method):
            raise InputError(f"the method must be one such as mpfl.auto() or mpfl.pearl_svrg(...), not {self.method!r}")
        if not isinstance(self.seed, Integral) or not 0 <= self.seed < 2**64:
            raise InputError(f"the seed must be a whole number from 0 to 2**64 - 1, not {self.seed!r}")

    def server(self) -> Server:
        return Server(self.roster, self.method, seed=self.seed, tol=self.limits.tol, reference=self.reference)

    def settings(self, runner: str) -> dict[str, Any]:
        limits = self.limits
        return {
            "method": self.method.describe(),
            "tol": None if limits.tol is None else float(limits.tol),
            "max_rounds": int(limits.max_rounds),
            "max_bits": None if limits.max_bits is None else int(limits.max_bits),
            "seed": int(self.seed),
            "runner": runner,
        }

    def drive(self, engine: Engine, runner: str) -> Result:
        """Share the start, then run to a verdict. Needs float64 enabled."""
        with watching(self.progress) as between:
            x = engine.players.opening(self.start)
            engine.players.begin(x, engine.server.begin(x))
            return Run(engine, self.limits).finish(self.settings(runner), between)


class Runner(ABC):
    """Decides where the players run."""

    @abstractmethod
    def run(self, game: Game, job: Job) -> Result:
        """Called with float64 enabled."""
