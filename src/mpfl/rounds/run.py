"""A whole solve: budgets, the verdict, the result."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import count
from numbers import Real
from typing import Any

import numpy as np

from mpfl.errors import InputError, PlayerFailed
from mpfl.game.observation import Sum
from mpfl.game.roster import Roster
from mpfl.messages.message import Values
from mpfl.rounds.engine import Engine
from mpfl.rounds.explain import explain
from mpfl.rounds.history import COSTS, History
from mpfl.rounds.result import Progress, Result, from_report
from mpfl.rounds.round import Opening, play_round
from mpfl.status import Status
from mpfl.validation import MOST_BUDGET, require_number


@dataclass(frozen=True)
class Limits:
    """When to stop."""

    tol: float | None
    max_rounds: int
    max_bits: float | None
    callback: Callable[[Progress], Any] | None = None
    closing_rounds: bool = True
    """Whether a last check may take rounds beyond the budget."""

    def __post_init__(self) -> None:
        if self.tol is not None and not (isinstance(self.tol, Real) and 0 < self.tol < 1):
            raise InputError(f"tol must be None or a number between 0 and 1, not {self.tol!r}")
        require_number("max_rounds", self.max_rounds, most=MOST_BUDGET)
        if self.max_rounds % 1:
            raise InputError(f"max_rounds must be a whole number, not {self.max_rounds!r}")
        if self.max_bits is not None:
            require_number("max_bits", self.max_bits, most=MOST_BUDGET)
        if not (self.callback is None or callable(self.callback)):
            raise InputError(f"callback must be a function of the progress, not {self.callback!r}")


class Run:
    """Drives an engine whose server and players have begun, until there is a verdict."""

    def __init__(self, engine: Engine, limits: Limits, history: History) -> None:
        self.engine, self.server, self.limits, self.history = engine, engine.server, limits, history
        self.status: Status | None = None
        self._checked = False
        """Whether the players have answered the check at the current point."""
        self._failure: PlayerFailed | None = None
        self.own_fields: Callable[[Values], dict[str, Any]] = lambda report: {}
        """The fields of the result that only whoever holds the players can make of their report."""

    @staticmethod
    def begin(engine: Engine, limits: Limits, opening: Opening) -> "Run":
        engine.open(opening)
        return Run(engine, limits, History.at_start(engine.error(0)))

    @property
    def rounds(self) -> int:
        return self.history.rounds

    @property
    def residual(self) -> float:
        return self.history.latest().get("residual", math.nan)

    @property
    def headline(self) -> str:
        """The one figure to show while it runs."""
        latest = self.history.latest()
        return f"loss {latest['loss']:.4g}" if "loss" in latest else f"residual {self.residual:.1e}"

    @property
    def fraction_done(self) -> float:
        """Of the budget or of the digits wanted, whichever is further along."""
        limits, residual = self.limits, self.residual
        digits = math.log(residual) / math.log(limits.tol / 100) if limits.tol and 0 < residual < 1 else 0.0
        return min(1.0, max(digits, self.rounds / limits.max_rounds, self.history.bits / (limits.max_bits or math.inf)))

    def finish(
        self, settings: dict[str, Any], between: Callable[["Run"], bool], keep: Callable[["Run"], None] | None = None
    ) -> Result:
        """Run to the end.

        `between` is called after each stretch of rounds, and returns whether to go on. `keep` is called wherever a
        snapshot may be taken: after each stretch, the last one too. A snapshot holds no verdict, since the state that
        led to one leads to it again.
        """
        with np.errstate(all="ignore"):  # non-finite values are part of how a run is judged
            self.status = self._verdict()
            while self.status is None:
                try:
                    self.status = self._step()
                except PlayerFailed as failure:  # in the middle of a round, which no snapshot may hold
                    self.status, self._failure = Status.FAILED, failure
                    break
                if self.status is None and not between(self):
                    self.status = Status.INTERRUPTED
                if keep is not None:
                    keep(self)
            if self.server.tol is not None and self.status in (Status.BUDGET_SPENT, Status.STALLED):
                self.status = self._close(self.status, self.server.tol)
            return self._result(self.status, settings)

    def _step(self) -> Status | None:
        most = self._affordable_rounds()
        if most <= 0:
            return (
                Status.COMPLETED if self.limits.tol is None or self.server.strategy.completes else Status.BUDGET_SPENT
            )
        callback = self.limits.callback
        self.history.add(self.engine.advance(self.rounds, most if callback is None else 1))
        self._checked = False
        if self.limits.tol is not None:
            self.server.aim_at(self.engine.attainable(self.rounds, self.limits.tol))
        answer = callback and callback(self._progress())
        status = self._verdict()
        return status or (Status.STOPPED if _is_true(answer) else None)

    def _progress(self) -> Progress:
        latest = {name: value for name, value in self.history.latest().items() if name not in COSTS}
        if "squared_distance" in latest:
            latest["error"] = latest.pop("squared_distance") / (self.history.first_distance or 1.0)
        return Progress(self.rounds, self.history.bits, latest)

    def _verdict(self) -> Status | None:
        """The strategy's, except that it is for the players to say whether a point is an equilibrium."""
        server, tol = self.server, self.server.tol
        while (successor := server.strategy.hand_over(server.state)) is not None:
            opening = server.opening._replace(stage=(*server.opening.stage, successor), handed_over=True)
            self.engine.open(opening, self.rounds)
        status = server.strategy.terminate(server.state)
        if status is not Status.CONVERGED or server.strategy.checks_itself:
            return status
        if tol is None:
            return None
        verdict, self._checked = self.engine.check(self.rounds, tol), True
        if verdict.in_doubt and not verdict.discontent:
            return None if server.retry(0.0) else Status.STALLED
        if not verdict.discontent:
            return Status.CONVERGED
        if verdict.only_by_sampling and server.method.server is not None:
            return Status.SAMPLING_NOISE
        return None if server.retry(verdict.distance) else Status.NOT_BEST_RESPONSE

    def _close(self, status: Status, tol: float) -> Status:
        """The last check of a run that has no other verdict."""
        server, players = self.server, self.engine.players
        allowed = self.limits.closing_rounds or not server.strategy.checks_itself
        if status is Status.BUDGET_SPENT and allowed and (announcement := server.close()) is not None:
            players.announce(announcement)
            for round in count(self.rounds):
                if server.strategy.terminate(server.state) is not None:
                    break
                play_round(server, players, round, counted=False)
            if (verdict := self._verdict()) not in (None, Status.STALLED):
                return verdict or status
        if not (server.strategy.checks_itself or self._checked):
            self.engine.check(self.rounds, tol)
        return status

    def _affordable_rounds(self) -> int:
        server, limits = self.server, self.limits
        rounds = int(limits.max_rounds) - self.rounds
        if limits.max_bits is None:
            return rounds
        down = server.strategy.most_bits_down(server.state) or self.history.most_bits_down
        return min(rounds, int((limits.max_bits - self.history.bits) // max(1, server.bits_up() + down)))

    def _result(self, status: Status, settings: dict[str, Any]) -> Result:
        server, roster, report = self.server, self.server.roster, self.engine.players.report()
        rows, history, own = self.history.rows(), self.history.columns(), from_report(roster, report, status)
        message = server.strategy.explain(server.state, status, report)
        outcome: dict[str, Any] = {"multipliers": np.zeros(0)} | server.strategy.outcome(server.state)
        if self._failure is not None:
            message = f"{self._failure}. The result is that of the {self.rounds:,} rounds before"
        message = message or explain(status, server, report.get("x"), history, own["check"])
        first_round = server.opening.first_round
        if server.method.server is not None and server.method.server.successors():
            settings = settings | {"strategy": (type(server.strategy).__name__.lower(), *server.opening.stage)[-1]}
        if server.tol != self.limits.tol:
            settings = settings | {"attainable_tol": server.tol}
            message += f" (to {server.tol:.0e}, which is all that the noise of its black boxes allows)"
        if server.opening.stage and type(server.strategy) is not type(server.method.strategy(roster)):
            message += f" (with the {server.opening.stage[-1]} strategy)"
        result = Result(
            names=roster.names,
            status=status,
            message=message,
            rounds=self.rounds,
            bits_up=int(rows["bits_up"].sum()),
            bits_down=int(rows["bits_down"].sum()),
            oracle_calls=int(history["oracle_calls"][-1]),
            history=history,
            settings=settings | ({"first_round": first_round} if first_round else {}),
            **outcome | _total(roster, report) | own,
        )
        return replace(result, **self.own_fields(report)) if report else result


def _is_true(answer: Any) -> bool:
    """`True`, of Python or of an array library. What a logging call happens to return does not end a run."""
    return answer is True or (getattr(answer, "shape", None) == () and answer.item() is True)


def _total(roster: Roster, report: Values) -> dict[str, Any]:
    """The result's `total`, if the report shows it."""
    if roster.total is not None and "contributions" in report:
        return {"total": roster.total.unravel(report["contributions"].reshape(len(roster), -1).sum(0))}
    if roster.total is not None and roster.contributions is None and "x" in report:
        view = roster.view if isinstance(roster.observe, Sum) else Sum().bind(roster.names, roster.shapes)
        return {"total": roster.total.unravel(view.table(report["x"])[0])}
    return {}
