"""The safeguard: when own steps stop making progress, all go back and take common steps that lower a merit.

For a fixed barrier τ, and p = s·y/(τ·weight) for each pair, the merit is

    M = ‖residual‖²/τ² + Σ (p − 1 − log p)

It is a sum over the players, and the Newton direction descends on it. τ falls once M is small.
"""

import math

import numpy as np

from mpfl.local.newton.protocol import TRIAL_STEPS, Action, Numbers
from mpfl.messages.message import Announcement, Values
from mpfl.server.newton import verdict
from mpfl.server.newton.prices import Prices
from mpfl.server.newton.state import Context, State
from mpfl.server.newton.system import Move

_PATIENCE = 10
"""Own steps without progress, after which the safeguard takes over."""
_MOST_COMMON_STEPS = 20
"""The safeguard's steps without progress, after which the run has stalled."""
_ARMIJO = 1e-4
_BARRIER_FALL = 5


def squared_residual(
    context: Context, state: State, surplus: np.ndarray, usage: np.ndarray, point: np.ndarray, prices: Prices
) -> float:
    """Of the server's own conditions, in the units of the start."""
    observed, rows = context.observed, context.rows.at(usage)
    reach, energy = state.units[observed:-1], state.units[-1]
    scale = rows.scale(reach) + 1e-8 * prices.slack  # a distant bound's slack has rounding of its own
    parts = (
        surplus / state.units[:observed],
        (rows.values + prices.slack) / np.where(scale > 0, scale, 1.0),
        (rows.on_usage(prices.price) - point[observed:]) * reach / energy,
    )
    return sum(each @ each for each in parts)


def note_progress(state: State, distance: float) -> bool:
    """Returns whether to accept the point, whose mean squared residual and gap add up to `distance`."""
    is_nearer, is_surer = distance <= state.least_merit / 2, state.error <= state.least_error / 2 < math.inf
    if is_nearer:
        state.least_merit, state.is_safeguarded = distance, False
    if not (is_nearer or is_surer):
        state.idle += 1
        return False
    state.idle, state.least_error = 0, min(state.least_error, state.error)
    state.accepted_point, state.accepted_prices = state.point, state.prices
    state.peak = max(state.peak, state.size)
    return True


def is_out_of_patience(state: State) -> bool:
    return state.idle >= (_MOST_COMMON_STEPS if state.is_safeguarded else _PATIENCE)


def take_over(context: Context, state: State) -> Announcement:
    state.size, state.error = min(state.size, state.peak), state.least_error  # steps that went astray are no measure
    if state.is_warm:  # and yet it was not near
        state.is_warm = False
        return context.start(state, Action.START)
    if state.is_safeguarded:
        return verdict.stall(context, state)
    state.is_safeguarded, state.idle, state.prices = True, 0, state.accepted_prices
    return context.announce(state, Action.RETURN, point=state.accepted_point)


def offer(context: Context, state: State, move: Move, accept: bool) -> Announcement:
    state.move, state.prices_move = move.point, np.array(move.prices)
    announcement = context.announce(state, Action.TRY, Numbers(state.barrier), accept=accept)
    return announcement | {"move": context.aggregation.announced(move.point)}


def choose_step(context: Context, state: State, received: Values) -> Announcement:
    """The best of the trial steps that meet Armijo's rule."""
    prices, move = Prices(*state.prices), Prices(*state.prices_move)
    merits, longest = np.full(len(TRIAL_STEPS), math.nan), prices.longest_step(move, 1e-3)
    seen = received["seen"].reshape(context.observed, -1)
    for place in np.flatnonzero(longest >= TRIAL_STEPS):
        point, trial = state.point + TRIAL_STEPS[place] * state.move, prices.moved(move, TRIAL_STEPS[place])
        (residual, deviation), ratios = received["merits"][place], trial.products() / state.barrier
        surplus = context.surplus(seen[:, place], point)
        residual += squared_residual(context, state, surplus, received["usage"][:, place], point, trial)
        merits[place] = residual / state.barrier**2 + deviation + (ratios - 1 - np.log(ratios)).sum()
    passed = np.flatnonzero(merits < merits[-1] * (1 - _ARMIJO * TRIAL_STEPS))
    if not len(passed):
        return verdict.stall(context, state)
    best = passed[merits[passed].argmin()]
    step, state.prices = TRIAL_STEPS[best], np.array(prices.moved(move, TRIAL_STEPS[best]))
    if merits[best] <= context.roster.dimension:
        state.barrier /= _BARRIER_FALL
    return context.announce(state, Action.TAKE, Numbers(step=step), state.point + step * state.move)
