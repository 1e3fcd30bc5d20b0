"""From the results of a market's smaller games to a result of its whole game."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mpfl.games.cournot.dispatch import Schedule, shared_prices
from mpfl.games.cournot.game import rows_by_owner
from mpfl.games.cournot.market import Market, Rules
from mpfl.rounds.result import Result, Status
from mpfl.storage.tables.hourly import HOURS


def in_whole_game(result: Result, part: Market, market: Market) -> Result:
    """From a result for `part`, which states `market` with fewer lines, and perhaps with a row for the sales."""
    rules, rows = market.rules, rows_by_owner(market)

    def trimmed(strategies: list[np.ndarray]) -> list[np.ndarray]:
        return [each[..., : rows.get(name), :] for name, each in zip(result.names, strategies, strict=True)]

    x, check, duals, multipliers = trimmed(result.x), result.check, result.duals, result.multipliers
    if check and check.deviations:
        check = replace(check, deviations=trimmed(check.deviations))
    if duals and part.rules.states_sales and not rules.states_sales:
        duals = [each.reshape(rules.days, -1)[:, :-HOURS].ravel() for each in duals]
    schedule = Schedule.of(market, x)
    total = schedule.sold[:, None] if rules.states_sales else schedule.sold
    if rules.network:
        carbon_price, prices = shared_prices(part.rules, result)
        every = np.zeros((rules.days, len(rules.limits), HOURS))
        islands = len(rules.network.references)
        every[:, np.append(np.arange(islands), islands + np.searchsorted(rules.lines, part.rules.lines))] = prices
        multipliers = np.append(carbon_price, every)
        total = np.concatenate([total, rules.measure(schedule.fed(market, x[-1]))], axis=1)
    return replace(result, x=x, check=check, duals=duals, multipliers=multipliers, total=rules.shaped(total))


def after(earlier: list[Result], result: Result) -> Result:
    """`result`, with the rounds, history and costs of the `earlier` runs added."""
    if not earlier:
        return result
    runs, before = [*earlier, result], sum(each.rounds for each in earlier)
    history = {
        name: np.concatenate([column[:1], *(run.history[name][1:] for run in runs)])
        for name, column in result.history.items()
    }
    for name in ("round", "bits", "oracle_calls"):
        history[name] = np.cumsum(np.concatenate([[0], *(np.diff(run.history[name]) for run in runs)]))
    message = f"{result.message}, after {before} rounds to find the lines that matter"
    return replace(result, message=message, rounds=before + result.rounds, history=history, **_costs(runs))


def joined(results: list[Result], rules: Rules) -> Result:
    """One result from those for equal runs of days, with the verdict of the first that failed, if any did."""
    if len(results) == 1:
        return results[0]
    length = len(results[0].x[0])

    def by_day(parts: Sequence[np.ndarray]) -> np.ndarray:
        """Days are the first axis of everything. The last run may repeat its last day."""
        whole = np.concatenate(parts)
        return whole[: rules.days * len(whole) // (length * len(parts))]

    def by_player(lists: list[Any]) -> Any:
        return None if any(each is None for each in lists) else [by_day(own) for own in zip(*lists, strict=True)]

    longest = max(results, key=lambda result: result.rounds)
    verdict = replace(longest, message=f"the slowest of {rules.days:,} days: {longest.message}")
    for number, result in reversed(list(enumerate(results))):
        if result.status not in (Status.CONVERGED, Status.COMPLETED):
            days = f"{number * length + 1} to {min((number + 1) * length, rules.days)}"
            verdict = replace(result, message=f"on days {days}: {result.message}")

    check, checks = None, [result.check for result in results if result.check]
    if len(checks) == len(results):
        gains, distances = np.sum([each.gains for each in checks], 0), np.max([each.distances for each in checks], 0)
        content, deviations = (
            np.all([each.content for each in checks], 0),
            by_player([each.deviations for each in checks]),
        )
        check = replace(checks[0], gains=gains, distances=distances, content=content, deviations=deviations)
    caps = length * (rules.emissions_cap is not None)
    multipliers = [by_day([each.multipliers[part] for each in results]) for part in (slice(caps), slice(caps, None))]
    return replace(
        verdict,
        x=by_player([result.x for result in results]),
        duals=by_player([result.duals for result in results]),
        total=by_day([result.total for result in results]),
        multipliers=np.concatenate(multipliers),
        rounds=longest.rounds,
        history=longest.history,
        check=check,
        **_costs(results),
    )


def _costs(results: list[Result]) -> dict[str, Any]:
    transport = {name: sum(result.transport.get(name, 0) for result in results) for name in results[0].transport}
    counts = {
        name: sum(getattr(result, name) for result in results) for name in ("bits_up", "bits_down", "oracle_calls")
    }
    return counts | {"transport": transport}
