"""What a runner is asked to do, and the part of doing it that all runners share."""

import logging
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from mpfl.errors import MpflError
from mpfl.game.game import Game
from mpfl.game.roster import Roster
from mpfl.messages.message import Values
from mpfl.rounds.engine import Engine
from mpfl.rounds.method import Method
from mpfl.rounds.result import Result
from mpfl.rounds.round import Opening
from mpfl.rounds.run import Limits, Run
from mpfl.rounds.server import Server
from mpfl.runners.watch import watching
from mpfl.snapshot import StateLost
from mpfl.storage.archive import reserved
from mpfl.storage.checkpoints import DEFAULT_SECONDS, Checkpoints
from mpfl.storage.description import describe_game, digest
from mpfl.validation import MOST_SEED, require_count, require_number

PROGRESS_SECONDS = 5.0
_MOST_ROLLBACKS = 10
_SAVING_SECONDS_PER_VARIABLE = 2.5e-7  # six float64 of state, at 200 MB a second

_log = logging.getLogger(__name__)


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
    checkpoint_seconds: float = DEFAULT_SECONDS
    first_round: int = 0
    """The rounds of the runs that this one continues, whose random numbers it does not draw again."""
    own_fields: Callable[[Values], dict[str, Any]] | None = None
    """As in `Run`."""

    def __post_init__(self) -> None:
        require_count("the seed", self.seed, MOST_SEED, least=0)
        require_number("checkpoint_seconds", self.checkpoint_seconds)

    def server(self, masked: bool = False) -> Server:
        tol, rounds = self.limits.tol, int(self.limits.max_rounds)
        return Server(self.roster, self.method, seed=self.seed, tol=tol, max_rounds=rounds, masked=masked)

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

    def checkpoints(self, runner: str) -> Checkpoints | None:
        """The checkpoints that `checkpoint` asks for, in a folder that the caller has `reserved`.

        `runner` says how the players are spread over processes.
        """
        return None if self.checkpoint is None else self._checkpoints(self.checkpoint, runner, None)

    @contextmanager
    def recovery(
        self, runner: str, terms: Mapping[str, Any] | None = None, scratch: Path | None = None
    ) -> Iterator[Checkpoints]:
        """Checkpoints in a reserved folder, for players who can crash alone. Without `checkpoint` they are temporary.

        `terms` are as in `describe_game`.
        """
        with reserved(self.checkpoint), ExitStack() as stack:
            folder = self.checkpoint or Path(stack.enter_context(TemporaryDirectory(prefix="mpfl-", dir=scratch)))
            checkpoints = self._checkpoints(folder, runner, terms)
            checkpoints.require_same_run()
            yield checkpoints

    def drive(self, engine: Engine, runner: str, checkpoints: Checkpoints | None = None) -> Result:
        """Run to a verdict, from the newest checkpoint if there is one. Needs float64 enabled.

        When players lose their state, everyone goes back to a checkpoint. Rounds are a function of the state and their
        number alone, so the result is that of an undisturbed run.
        """
        rollbacks: Counter[int] = Counter()
        beginning = engine, self.limits, Opening(self.start, self.reference, self.first_round)
        with watching(self.progress) as watch:
            between = _logging_progress(watch)
            while True:
                try:
                    run = (checkpoints and checkpoints.resume(*beginning)) or Run.begin(*beginning)
                    run.own_fields = self.own_fields or run.own_fields
                    return run.finish(self.settings(runner), between, checkpoints.keep if checkpoints else None)
                except StateLost as lost:
                    if checkpoints is None:
                        raise
                    rollbacks[checkpoints.number] += 1
                    if rollbacks[checkpoints.number] >= _MOST_ROLLBACKS:
                        raise MpflError(f"{lost}, {_MOST_ROLLBACKS} times with no checkpoint in between") from lost
                    _log.warning("%s: going back to the last checkpoint", lost)

    def _checkpoints(self, folder: Path, runner: str, terms: Mapping[str, Any] | None) -> Checkpoints:
        if self.checkpoint is None:  # no other run can find them, so there is none to tell this one from
            expected = self.roster.dimension * _SAVING_SECONDS_PER_VARIABLE
            return Checkpoints(folder, {}, self.checkpoint_seconds, lasting=False, expected_seconds=expected)
        settings, points = self.settings(runner), {"start": self.start, "reference": self.reference}
        identity = {
            "game": describe_game(self.roster, terms),
            **{name: settings[name] for name in ("method", "seed", "tol", "runner")},
            **{name: None if point is None else digest(point) for name, point in points.items()},
        }
        return Checkpoints(folder, identity, self.checkpoint_seconds, lasting=True)


def _logging_progress(between: Callable[[Run], bool]) -> Callable[[Run], bool]:
    due = 0.0

    def logged(run: Run) -> bool:
        nonlocal due
        if (now := time.monotonic()) >= due:
            due = now + PROGRESS_SECONDS
            _log.info("round %d, %s", run.rounds, run.headline)
        return between(run)

    return logged


class Runner(ABC):
    """Decides where the players run."""

    @abstractmethod
    def run(self, game: Game, job: Job) -> Result:
        """Called with float64 enabled."""
