"""Saving a run as it goes, and resuming it, for every runner."""

import json
import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from mpfl.errors import InputError, MpflError
from mpfl.rounds.engine import Engine
from mpfl.rounds.history import History
from mpfl.rounds.round import Opening
from mpfl.rounds.run import Limits, Run
from mpfl.snapshot import Snapshot, nest, part
from mpfl.storage.archive import CannotSave, CheckpointStore, Damaged, prepare
from mpfl.storage.description import difference, named

GENERATIONS = 3
DEFAULT_SECONDS = 5.0
_WORK_PER_SAVE = 20  # so that saving takes a twentieth of the time at most

_log = logging.getLogger(__name__)


class CheckpointLacking(MpflError):
    """Some players do not hold their part of a checkpoint."""


class Checkpoints:
    """The last few snapshots of one run.

    Args:
        folder: Where they are kept.
        identity: All that a run must have in common with a checkpoint to resume it, as JSON values.
        seconds: The least time between two snapshots.
        lasting: Whether the folder outlives the run, so that the run's end is worth saving.
        expected_seconds: How long a save is thought to take, which sets the pause before the first.
    """

    def __init__(
        self, folder: Path, identity: dict[str, Any], seconds: float, *, lasting: bool, expected_seconds: float = 0.0
    ) -> None:
        prepare(folder)
        self._store, self._seconds, self._lasting = CheckpointStore(folder), seconds, lasting
        self._store.require_own("identity")
        self._identity = json.dumps(identity)
        self._fingerprints: np.ndarray | None = None
        self.number = 0
        """That of the snapshot last saved or resumed. The start of the run counts as 0."""
        self._due, self._first_pause = 0.0, self._pause(expected_seconds)

    def require_same_run(self) -> None:
        """Refuse the checkpoints of another run now, and not once all the players have come."""
        for number in self._store.numbers():
            with suppress(Damaged):
                self._read(number)
                return

    def resume(self, engine: Engine, limits: Limits, opening: Opening) -> Run | None:
        """The run at the newest checkpoint that everyone still holds, or `None` if it is to start anew."""
        names, current = engine.server.roster.names, engine.players.fingerprints()
        self._require_same_data(names, current, current if self._fingerprints is None else self._fingerprints)
        self._fingerprints, faults = current, []
        numbers = self._store.numbers()
        for self.number in numbers:
            try:
                snapshot = self._read(self.number)
                if str(snapshot.get("release")) == _release():
                    self._require_same_data(names, current, snapshot["fingerprints"])
                else:  # fingerprints follow the traced program, which another release of either may lay out anew
                    _log.warning("checkpoint %d is from another release: changed data would go unnoticed", self.number)
                run = Run(engine, limits, _reopen(engine, opening, snapshot))
            except (Damaged, CheckpointLacking) as fault:
                _log.warning("skipping checkpoint %d: %s", self.number, fault)
                faults.append(fault)
                continue
            _log.info("resuming at round %d, from checkpoint %d", run.rounds, self.number)
            self._due = time.monotonic() + self._first_pause
            return run
        if numbers and numbers[0] >= GENERATIONS:  # too much work to give up unasked
            raise MpflError(
                f"no checkpoint in {self._store.folder} can be resumed: {faults[0]}. Put the files back, or delete "
                "the checkpoints there to start again"
            )
        self.number, self._due = 0, time.monotonic() + self._first_pause
        return None

    def keep(self, run: Run) -> None:
        """Save if it is time, or the run's end. The players save first, so a checkpoint here is one that they have."""
        began = time.monotonic()
        if not (began >= self._due if run.status is None else self._lasting):
            return
        if not run.engine.players.are_all_present():
            return
        assert self._fingerprints is not None
        snapshot = {
            "identity": np.frombuffer(self._identity.encode(), np.uint8),
            "release": np.array(_release()),
            "fingerprints": self._fingerprints,
            **nest("players", run.engine.players.snapshot()),
            **nest("server", run.server.snapshot()),
            **nest("history", run.history.rows()),
            "first_round": np.array(run.server.opening.first_round),
            "stage": np.array(run.server.opening.stage, dtype=str),
        }
        try:
            self._store.write(self.number + 1, snapshot)
        except CannotSave as fault:
            if run.status is None:
                raise
            _log.warning("the run's end is not among its checkpoints: %s", fault)  # and its result must not be lost
            return
        self.number += 1
        self._store.keep_only({self.number - age for age in range(GENERATIONS)})
        now = time.monotonic()
        self._due = now + self._pause(now - began)
        _log.info("saved checkpoint %d, at round %d", self.number, run.rounds)

    def _pause(self, saving_seconds: float) -> float:
        return max(self._seconds, _WORK_PER_SAVE * min(saving_seconds, 10 * self._seconds))

    def _read(self, number: int) -> Snapshot:
        snapshot = self._store.read(number)
        if "identity" not in snapshot:
            raise Damaged(f"checkpoint {number} in {self._store.folder} is not one of mpfl's")
        saved = json.loads(snapshot["identity"].tobytes())
        current = json.loads(self._identity)
        if "start" in snapshot:  # its solver is no more, and today's of that name takes over
            saved["method"], current["method"] = ({"name": each["method"]["name"]} for each in (saved, current))
        if differs := difference(saved, current, ("there", "now")):
            raise InputError(
                f"the checkpoints in {self._store.folder} belong to another run: {differs}. Choose another folder, "
                "or delete those checkpoints to start again"
            )
        return snapshot

    def _require_same_data(self, names: Sequence[str], current: np.ndarray, earlier: np.ndarray) -> None:
        if changed := np.flatnonzero(current != earlier).tolist():
            raise InputError(
                f"the data, parameters, loss, constraint or start of {named([names[i] for i in changed])} changed "
                "after this run began (in a federation, a new private seed counts too). Undo that to resume it, or "
                f"delete the checkpoints in {self._store.folder} to start again"
            )


def _reopen(engine: Engine, opening: Opening, snapshot: Snapshot) -> History:
    """Put the server and the players back, or start them from the strategies that an earlier solver had reached."""
    history = History(part(snapshot, "history"))
    opening = opening._replace(first_round=int(snapshot["first_round"]), stage=tuple(snapshot["stage"].tolist()))
    if "start" in snapshot:
        engine.open(opening._replace(start=snapshot["start"]), history.rounds)
        return history
    engine.open(opening)
    engine.players.restore(part(snapshot, "players"))
    engine.server.restore(part(snapshot, "server"))
    return history


def _release() -> str:
    return f"{version('mpfl')} with JAX {version('jax')}"
