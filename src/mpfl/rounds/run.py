"""A whole solve: budgets, the history, the verdict."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass
from numbers import Real
from typing import Any

import numpy as np

from mpfl.errors import InputError
from mpfl.local.work import Control, Mode
from mpfl.rounds.engine import Engine, Rows
from mpfl.rounds.explain import explain
from mpfl.rounds.links import CONTROL_BYTES
from mpfl.rounds.result import EquilibriumCheck, Result, Status
from mpfl.rounds.snapshot import Snapshot, nest, part
from mpfl.rounds.stopping import Windows, judge
from mpfl.server.accuracy import yardstick
from mpfl.server.lookout import Trouble

CHECK_BYTES = 9
"""A player's answer to the equilibrium check: its gain and distance as float32, and a flag."""


@dataclass(frozen=True)
class Limits:
    """When to stop."""

    tol: float | None
    max_rounds: int
    max_bits: float | None

    def __post_init__(self) -> None:
        if self.tol is not None and not (isinstance(self.tol, Real) and 0 < self.tol < 1):
            raise InputError(f"tol must be None or a number between 0 and 1, not {self.tol!r}")
        if not (isinstance(self.max_rounds, Real) and self.max_rounds >= 0 and self.max_rounds % 1 == 0):
            raise InputError(f"max_rounds must be a whole number, not {self.max_rounds!r}")
        if self.max_bits is not None and not (isinstance(self.max_bits, Real) and 0 <= self.max_bits < math.inf):
            raise InputError(f"max_bits must be None or a number of bits, not {self.max_bits!r}")


class Run:
    """Drives an engine whose server and players have begun, until there is a verdict."""

    def __init__(self, engine: Engine, limits: Limits) -> None:
        self.engine, self.server, self.limits = engine, engine.server, limits
        self.rounds = self.bits = 0
        self.rows = [Rows.one(0, 0, 0, 1.0, self.server.gauge.squared_distance)]
        self.windows = Windows(self._shortest_window(), self.server.state.x)
        self.failed_distance = math.inf
        """The worst player's distance from a best response when the check last failed."""
        self.check: EquilibriumCheck | None = None
        self.status: Status | None = None

    def finish(
        self, settings: dict[str, Any], between: Callable[["Run"], bool], keep: Callable[["Run"], None] | None = None
    ) -> Result:
        """Run to the end.

        `between` is called after each stretch of rounds, and returns whether to go on. `keep` is called wherever a
        snapshot may be taken: after each stretch, the last one too.
        """
        with np.errstate(all="ignore"):  # non-finite values are part of how a run is judged
            while self.status is None:
                self.status = self._step()
                if self.status is None and not between(self):
                    self.status = Status.INTERRUPTED
                if keep is not None:
                    keep(self)
            checkable = self.server.pilot is None or not self.server.pilot.is_forecasting
            if self.status in (Status.BUDGET_SPENT, Status.STALLED) and self.limits.tol is not None and checkable:
                self._check(self.limits.tol)
        return self._result(self.status, settings)

    def snapshot(self) -> Snapshot:
        """All but the server's and the players' state. A budget's end or a Ctrl-C is no verdict, and is not kept."""
        self.rows = [self._all_rows()]
        paused = self.status in (Status.BUDGET_SPENT, Status.COMPLETED, Status.INTERRUPTED)
        check = {} if self.check is None else asdict(self.check) | {"names": None}
        return {
            **nest("rows", self.rows[0]._asdict()),
            **nest("windows", asdict(self.windows)),
            **nest("check", check),
            **nest("verdict", {"failed_distance": self.failed_distance, "status": None if paused else self.status}),
        }

    def restore(self, snapshot: Snapshot) -> None:
        """The inverse of `snapshot`."""
        self.rows, self.rounds, self.bits = [], -1, 0  # the first row is the start's
        self._record(Rows(**part(snapshot, "rows")))
        windows: dict[str, Any] = part(snapshot, "windows")
        self.windows = Windows(**{name: value if value.ndim else value.item() for name, value in windows.items()})
        check, verdict = part(snapshot, "check"), part(snapshot, "verdict")
        self.check = EquilibriumCheck(self.server.roster.names, **check) if check else None
        self.failed_distance = float(verdict["failed_distance"])
        self.status = Status(verdict["status"].item()) if "status" in verdict else None

    @property
    def fraction_done(self) -> float:
        """Of the budget or of the digits wanted, whichever is further along."""
        tol, residual = self.limits.tol, max(float(self.server.gauge.residual), 1e-300)
        digits = 0.0 if tol is None else math.log(residual) / math.log(tol / 100)
        return min(
            1.0, max(digits, self.rounds / self.limits.max_rounds, self.bits / (self.limits.max_bits or math.inf))
        )

    def _step(self) -> Status | None:
        server, pilot, tol = self.server, self.server.pilot, self.limits.tol
        most = self._affordable_rounds()
        if most <= 0:
            return Status.COMPLETED if tol is None else Status.BUDGET_SPENT
        watching = tol is not None and pilot is None
        self._record(
            self.engine.advance(self.rounds, min(most, self.windows.closes - self.rounds) if watching else most)
        )

        trouble = None if pilot is None else pilot.trouble
        if server.gauge.diverged or trouble is Trouble.DIVERGED:
            return Status.DIVERGED
        if trouble is Trouble.INFEASIBLE:
            return Status.INFEASIBLE
        if tol is None:
            return None
        if pilot is not None:
            settled = pilot.settled
        elif self.rounds == self.windows.closes or self._affordable_rounds() <= 0:
            settled = self.windows.close(self.rounds, server.state.x, server.gauge.peak) <= tol
        else:
            settled = False
        if settled:
            return self._verdict(tol)
        return Status.STALLED if trouble is Trouble.STALLED else None

    def _verdict(self, tol: float) -> Status | None:
        """The iteration has settled. Whether that is an equilibrium is for the players to say."""
        check, sampled = self._check(tol)
        if check.passed:
            return Status.CONVERGED
        pilot, worst = self.server.pilot, check.distances[~check.content].max()
        if pilot is not None and sampled[~check.content].all():
            return Status.SAMPLING_NOISE
        if pilot is None or not pilot.has_forecast:
            if worst > self.failed_distance / 2 or worst == math.inf:
                return Status.NOT_BEST_RESPONSE
            self.failed_distance = worst
        self.check = None
        if pilot is not None:
            pilot.try_again()
        return None

    def _check(self, tol: float) -> tuple[EquilibriumCheck, np.ndarray]:
        server = self.server
        # The paper counts only its own messages. For our methods the check is a round like any other.
        as_round = server.pilot is not None and 0 < self.rounds < self.limits.max_rounds
        deviations = self.engine.players.deviations(as_round)
        size = yardstick(float(np.linalg.norm(server.state.x)), float(server.gauge.peak))
        self.check = judge(server.roster.names, deviations, size, tol)
        if as_round:
            self._record(Rows.one(*self._check_bits(), 0, server.gauge.residual, server.gauge.squared_distance))
        return self.check, deviations.sampled

    def _check_bits(self) -> tuple[int, int]:
        players = len(self.server.roster)
        return 8 * CHECK_BYTES * players, 8 * CONTROL_BYTES * players

    def _affordable_rounds(self) -> int:
        server, limits = self.server, self.limits
        rounds, bits, answered = int(limits.max_rounds) - self.rounds, limits.max_bits, None
        if server.pilot is not None:
            answered = Control(Mode.CALIBRATE, step_bits=32)  # the dearest answer that the server could give
            if limits.tol is not None:
                rounds, bits = rounds - 1, None if bits is None else bits - sum(self._check_bits())
        if bits is None:
            return rounds
        return min(rounds, int((bits - self.bits) // sum(server.bits(server.control, answered))))

    def _shortest_window(self) -> int:
        """Long enough for a sparsifier to have sent most coordinates."""
        channel = self.server.links.increments
        cohorts = zip(channel.compressors, channel.partition.widths, strict=True)
        return math.ceil(8 * (1 + max(compressor.omega(width) or 0.0 for compressor, width in cohorts)))

    def _record(self, rows: Rows) -> None:
        self.rows.append(rows)
        self.rounds += len(rows.residual)
        self.bits += int(rows.bits_up.sum() + rows.bits_down.sum())

    def _all_rows(self) -> Rows:
        return Rows(*map(np.concatenate, zip(*self.rows, strict=True)))

    def _result(self, status: Status, settings: dict[str, Any]) -> Result:
        server, rows = self.server, self._all_rows()
        rows.residual[0] = rows.residual[min(1, self.rounds)]  # the first round's increments were made at the start
        history = {
            "round": np.arange(self.rounds + 1),
            "bits": np.cumsum(rows.bits_up + rows.bits_down),
            "oracle_calls": np.cumsum(rows.oracle_calls),
            "residual": rows.residual,
        }
        if server.reference is not None:
            history["error"] = rows.squared_distance / (rows.squared_distance[0] or 1.0)
        x = self.engine.players.strategies()
        return Result(
            x=server.roster.unravel(x),
            names=server.roster.names,
            status=status,
            message=explain(status, server, x, history, self.check),
            rounds=self.rounds,
            bits_up=int(rows.bits_up.sum()),
            bits_down=int(rows.bits_down.sum()),
            oracle_calls=int(history["oracle_calls"][-1]),
            multipliers=np.zeros(0) if server.pilot is None else server.pilot.multipliers(),
            history=history,
            check=self.check,
            settings=settings,
        )
