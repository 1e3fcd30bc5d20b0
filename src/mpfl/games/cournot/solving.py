"""A market's game solved as smaller games: a few days at a time, and with only the lines that come near their limits.

Nothing ties one day to the next, and a line that is within its limit has no price, so the answer is the whole game's.
"""

import sys
from dataclasses import replace
from typing import Any

import numpy as np

from mpfl.games.cournot.dispatch import Dispatch
from mpfl.games.cournot.game import market_game, rows_by_owner
from mpfl.games.cournot.market import Market
from mpfl.games.cournot.parts import after, in_whole_game, joined
from mpfl.rounds.result import Result, Status
from mpfl.runners.planning import conclude
from mpfl.solving import solve
from mpfl.storage.tables.hourly import HOURS

BATCH_SIZE = 32_000
"""Variables in one game: enough to spread a solve's fixed cost, and few enough for the general Newton solver."""
_ROUGH_ROUNDS = 10
"""Enough to see which lines are near their limits."""
_NEAR_LIMIT = 0.85
_FEW_LINES = 3
_MOST_NEW_LINES = 30


def solve_in_parts(
    market: Market, *, competitive: bool = False, throw: bool = True, progress: bool | None = None, **options: Any
) -> Result:
    """A result of `market_game(market)`. Its `rounds` and `history` are those of the days that took longest."""
    from rich.console import Console
    from rich.progress import track

    batches, results = _batches(market), list[Result]()
    shown = len(batches) > 1 and (sys.stderr.isatty() if progress is None else progress)
    options |= {"throw": False, "progress": progress if len(batches) == 1 else False}
    watched, screening = _screened(market, competitive, options) if market.rules.network else ((), [])
    for days in track(batches, "Days", console=Console(stderr=True), transient=True, disable=not shown):
        if results and results[-1].status is Status.INTERRUPTED:  # the days that are left get no output and no cost
            nothing = [np.zeros_like(each) for each in results[-1].x]
            results.append(replace(results[-1], x=nothing, rounds=0, bits_up=0, bits_down=0, oracle_calls=0))
        else:
            result, watched = _solve_days(market.on(days), watched, [] if results else screening, competitive, options)
            results.append(result)
    return conclude(joined(results, market.rules), throw)


def _screened(market: Market, competitive: bool, options: dict[str, Any]) -> tuple[tuple[int, ...], list[Result]]:
    """The lines that are full after a few rounds on the day with the highest load, and those rounds."""
    peak, watched = market.on(market.rules.slope.min(axis=1).argmin(keepdims=True)), tuple[int, ...]()
    attempts: list[Result] = []
    while options.get("max_rounds") is None or options["max_rounds"] > _ROUGH_ROUNDS * (len(attempts) + 2):
        rough = options | {"callback": lambda progress: progress.round >= _ROUGH_ROUNDS}
        attempts.append(_solve(peak, watched, competitive, rough))
        if attempts[-1].status is Status.INTERRUPTED:
            raise KeyboardInterrupt
        overloaded, watched = _more_lines(peak, attempts[-1], watched)
        if overloaded <= _FEW_LINES:
            break
    return watched, attempts


def _solve_days(
    market: Market, watched: tuple[int, ...], earlier: list[Result], competitive: bool, options: dict[str, Any]
) -> tuple[Result, tuple[int, ...]]:
    """The result, with the cost of `earlier` runs, and the lines that had to be watched."""
    while True:
        settings = dict(options)
        if options.get("max_rounds") is not None:
            settings["max_rounds"] = max(options["max_rounds"] - sum(each.rounds for each in earlier), 0)
        result = _solve(market, watched, competitive, settings)
        overloaded, more = (
            _more_lines(market, result, watched) if market.rules.network and result.converged else (0, ())
        )
        if not overloaded:
            return after(earlier, result), watched
        watched, earlier = more, [*earlier, result]


def _solve(market: Market, watched: tuple[int, ...], competitive: bool, options: dict[str, Any]) -> Result:
    rules = replace(market.rules, watched=watched, states_sales=market.rules.states_sales or market.has_ramps)
    part = replace(market, rules=rules)
    return in_whole_game(solve(market_game(part, competitive=competitive), **options), part, market)


def _more_lines(market: Market, result: Result, watched: tuple[int, ...]) -> tuple[int, tuple[int, ...]]:
    """How many other lines are overloaded, and the watched lines with the fullest of the others."""
    assert market.rules.network is not None
    loading = np.abs(Dispatch.of(market, result).clearing.flows).max(axis=(0, 2)) / market.rules.network.limit
    loading[list(watched)] = 0
    fullest = np.argsort(-loading)[:_MOST_NEW_LINES]
    return int((loading > 1).sum()), tuple(sorted([*watched, *fullest[loading[fullest] > _NEAR_LIMIT].tolist()]))


def _batches(market: Market) -> list[np.ndarray]:
    """Runs of days, all of one length. The last is filled with its last day."""
    rules, size = market.rules, HOURS * sum(rows_by_owner(market).values())
    count = rules.days if rules.network else -(-rules.days // max(BATCH_SIZE // size, 1))
    length = -(-rules.days // count)
    return [np.arange(first, first + length).clip(max=rules.days - 1) for first in range(0, rules.days, length)]
