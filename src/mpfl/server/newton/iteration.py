"""One Newton step at the server, from the players' linearisations."""

import logging
import math
from collections.abc import Callable

import numpy as np

from mpfl.local.newton.protocol import WARM, Action, Counts, Numbers, Report, narrowed
from mpfl.local.newton.state import nothing
from mpfl.messages.message import Announcement, Values
from mpfl.server.newton import safeguard, verdict
from mpfl.server.newton.barrier import Aim, aim
from mpfl.server.newton.prices import Prices, Rows
from mpfl.server.newton.state import Context, State
from mpfl.server.newton.system import Move, System
from mpfl.status import Status

_COARSE_CONDITION = 1e3
"""Up to this, a constant matrix in float32 still gains four digits a round."""
_MOST_FIRST_TRIES = 3
_BLOCKED = 0.5

_log = logging.getLogger(__name__)


def iterate(context: Context, state: State, received: Values) -> Announcement:
    aggregation, observed = context.aggregation, context.observed
    report, counts = Report(*received["report"]), Counts(*received["counts"])
    surplus, state.usage = context.surplus(received["seen"], state.point), received["usage"]
    state.seen = state.point[:observed] + surplus if context.is_summed else received["seen"]
    if state.action is Action.STEP and state.idle and verdict.is_unbounded(state, report):
        return safeguard.take_over(context, state)  # the steps have diverged, which says nothing of the game
    if state.action is Action.STEP and (ending := verdict.judge(context, state, report, counts, received)):
        return ending
    is_second = state.action is Action.STEP and not Numbers(*state.numbers).size
    if is_second and not state.is_rescaled and report.steps < _BLOCKED * len(context.roster):
        # The start's lengths were too short, and the step that was blocked shows by how much.
        state.is_rescaled, state.is_warm = not state.is_warm, False
        return context.start(state, Action.START)
    if refusal := _refuse(context, state, counts, received):
        return refusal

    reach, energy, is_first = aggregation.outputs(received["reach"]), report.energy or 1.0, not len(state.units)
    if is_first:
        near = WARM if state.is_warm else 1.0
        state.units = np.append(np.where(reach > 0, reach, 1.0), energy)
        state.first_size = state.first_size or math.sqrt(report.size + reach[:observed] @ reach[:observed])
        state.prices = np.array(context.rows.first(state.usage, near * reach[observed:], near * energy))
    prices = Prices(*state.prices)
    rows = context.rows.at(state.usage, prices.price)
    if state.is_unpriced:
        state.point, state.is_unpriced = np.concatenate([state.seen, rows.on_usage(prices.price)]), False
        return context.start(state)

    entries = received.get("response", state.response)
    response = aggregation.matrix(entries, state.pattern if len(state.pattern) else None)
    system = System(response, observed, rows, prices, reach, energy)
    is_coarse = state.bits < 64 and (system.condition > _COARSE_CONDITION or counts.singular)
    if is_coarse or (system.is_singular and not state.is_singular):
        state.bits, state.is_singular, state.response = 64, not is_coarse, nothing()
        if is_coarse or not math.isfinite(system.condition) or not report.pairs:
            return context.announce(state, Action.STAY)
    elif not (state.players.varying or counts.singular or state.is_singular):
        state.response = entries

    products = prices.products()
    pairs = report.pairs + len(products)
    gap = (report.gap + products.sum()) / max(pairs, 1)
    residual = report.residual + safeguard.squared_residual(context, state, surplus, state.usage, state.point, prices)
    distance = residual / (context.roster.dimension + pairs) + gap
    steps = report.steps / len(context.roster)
    _log.debug(
        "%s: gap %.1e, distance %.1e, error %.1e, steps %.2f", state.action.name, gap, distance, state.error, steps
    )
    accept = safeguard.note_progress(state, distance)
    if verdict.is_infeasible(state, rows, report.energy):
        return verdict.end(context, state, Status.INFEASIBLE)
    if safeguard.is_out_of_patience(state):
        return safeguard.take_over(context, state)

    free = aggregation.outputs(received["move"]) + np.concatenate([surplus, 0 * state.usage])
    per_barrier = aggregation.outputs(received["per_barrier"]) if "per_barrier" in received else 0 * free

    def solve(barrier: float) -> Move:
        return system.solve(free + barrier * per_barrier, rows.on_usage(prices.price) - state.point[observed:], barrier)

    if state.is_safeguarded:
        state.barrier = max(distance, 1e-100) if state.action is Action.RETURN else state.barrier
        return safeguard.offer(context, state, solve(state.barrier), accept)
    remaining = state.error / (context.tol * state.yardstick) if state.is_settled else math.inf
    target, state.gap = aim(gap, state.gap, steps, remaining) if pairs else None, gap
    announcement = _own_steps(context, state, solve, target, rows, reach[observed:], steps, accept, is_first)
    is_coarse = aggregation.layout.is_tiled or not len(state.pattern)
    if is_first and context.is_summed and is_coarse and not len(state.response):
        announcement |= _pattern(context, state, entries)
    return announcement


def _refuse(context: Context, state: State, counts: Counts, received: Values) -> Announcement | None:
    """The announcement, if nothing can be made of this linearisation."""
    numbers = (received[name] for name in ("move", "per_barrier", "response") if name in received)
    is_undefined = counts.undefined or not all(np.isfinite(each).all() for each in numbers)
    was_forecast, state.is_forecast = state.is_forecast, False
    if is_undefined and state.bits < 64:
        state.bits = 64
        return context.announce(state, Action.STAY)
    if was_forecast and (is_undefined or counts.doubtful):
        return context.announce(state, Action.STAY, point=context.true_point(state))
    if is_undefined and len(state.accepted_point):
        return safeguard.take_over(context, state)
    if is_undefined and state.has_approached:
        # All best responses at once left the losses' domain. Their mean cannot, if that is convex.
        state.has_approached = False
        return context.announce(state, Action.WITHDRAW, Numbers(step=1 / len(context.roster)))
    if is_undefined:
        state.idle += 1
        if state.idle < _MOST_FIRST_TRIES:  # centring may have moved the players off a pole
            return context.announce(state, Action.STAY, point=context.true_point(state))
        state.trouble = verdict.UNDEFINED
        return verdict.end(context, state, Status.DIVERGED)
    if "tiles" in received:
        tiles = received["tiles"] != 0
        tiles[0] = True  # an empty pattern would ask for tiles again
        state.is_too_dense = not context.aggregation.affords(tiles)
        mapped = {} if state.is_too_dense else {"tiles": np.packbits(tiles)}
        state.pattern = narrowed(context.aggregation.layout, state.pattern, mapped)
        return context.announce(state, Action.STAY) | mapped
    if counts.off_pattern:
        state.pattern = nothing()
        return context.announce(state, Action.STAY) | {"pattern": np.zeros(1, np.uint8)}
    return None


def _own_steps(
    context: Context,
    state: State,
    solve: Callable[[float], Move],
    target: Aim | None,
    rows: Rows,
    reach: np.ndarray,
    steps: float,
    accept: bool,
    is_first: bool,
) -> Announcement:
    """Announce the move. Without a `target` there are no pairs, and nothing shortens a step."""
    aggregation, observed, prices = context.aggregation, context.observed, Prices(*state.prices)
    barrier, longest, keep = target or Aim(0.0, 1.0, 0.0)
    affine = solve(0.0)
    move = solve(barrier) if barrier else affine
    verdict.estimate(context, state, affine, rows, reach)
    state.prices = np.array(prices.moved(move.prices, min(longest, prices.longest_step(move.prices, keep))))

    is_narrow = state.bits < 64 and is_first and np.allclose(move.point.astype(np.float32), move.point, 1e-6, 0)
    sent = move.point.astype(np.float32 if is_narrow else np.float64)
    point, forecast = state.point + sent, None
    if target or state.players.nonlinear or context.roster.view.personal:
        # The true total is known only a round later. The players are expected to step as far as they last did.
        expected = state.seen + (steps if barrier else longest) * (point[:observed] - state.seen)
        point = forecast = np.concatenate([expected, rows.on_usage(state.prices[0])])
    numbers = Numbers(barrier, longest, keep, 0.0 if is_first else state.yardstick, context.tol)
    announcement = context.announce(state, Action.STEP, numbers, forecast, accept)
    state.point, state.is_forecast = point, bool(state.players.nonlinear)
    announcement["move"] = aggregation.announced(sent, sent.dtype)
    return announcement | ({"affine": aggregation.announced(affine.point)} if barrier else {})


def _pattern(context: Context, state: State, entries: np.ndarray) -> Announcement:
    """Where most of the summed response is zero, only the rest is sent from now on."""
    if not 0 < np.count_nonzero(entries) < len(entries) / 2:
        return {}
    announcement = {"pattern": np.packbits(entries != 0)}
    state.pattern = narrowed(context.aggregation.layout, state.pattern, announcement)
    return announcement
