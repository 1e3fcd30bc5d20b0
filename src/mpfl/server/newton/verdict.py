"""When the Newton solver ends, and with what."""

import math

import numpy as np

from mpfl.local.newton.protocol import PROXIMAL_WEIGHTS, Action, Counts, Numbers, Report
from mpfl.local.newton.state import nothing
from mpfl.messages.message import Announcement, Values
from mpfl.server.newton.prices import Prices, Rows
from mpfl.server.newton.state import Context, State
from mpfl.server.newton.system import Move
from mpfl.status import Status

MOST_RESTARTS = 6
UNDEFINED = "undefined"
_EPSILON = np.finfo(np.float64).eps
_UNBOUNDED = 1e60
_DRIFT = 1e3
"""In a linear game, strategies that have grown by this factor, by steps that repeat or grow, are diverging."""
_FAR, _OUT_OF_REACH = 1e2, 1e8
"""In lengths: how far off the prices must show any feasible point to be, after a stall and without one."""


def is_unbounded(state: State, report: Report) -> bool:
    return math.sqrt(report.size) > _UNBOUNDED * max(state.first_size, 1.0)


def judge(context: Context, state: State, report: Report, counts: Counts, received: Values) -> Announcement | None:
    """Take in how the last step to a zero barrier went. Returns the announcement if that ends the iteration."""
    step, last, change = math.sqrt(report.error), state.error, math.sqrt(report.change)
    state.error, state.size = step, math.sqrt(report.size)
    size = state.yardstick
    if is_unbounded(state, report):
        return end(context, state, Status.DIVERGED)
    # Steps that shrink slowly add up to more than the last one (Aitken).
    slowness = max(1.0, last / change if change else math.inf) if step > 1e-15 * size else 1.0
    is_damped = counts.soft and state.gap > _EPSILON  # the barrier may outweigh soft terms, and shorten their step
    if step * slowness <= context.tol * size and state.is_settled and not (counts.unchecked or is_damped):
        state.seen = received.get("final", state.seen)
        return checked(context, state, counts)

    is_stuck = last / 2 < step and state.idle > 0
    if (
        is_stuck
        and not state.players.nonlinear
        and state.size > _DRIFT * state.first_size
        and step > 1e-3 * state.size
        and change < step
    ):
        state.suspicion = state.suspicion or Status.DIVERGED
    if last / 2 < step and (counts.singular or state.is_singular):
        # Along a flat direction, the proximal weight alone sets the step: too short if it repeats, and else noise.
        is_slow, is_noise = change < step / 4, is_stuck and change > step / 1.5 and step < 1e-3 * size
        if is_slow or is_noise:
            state.proximal = int(np.clip(state.proximal + is_noise - is_slow, 0, len(PROXIMAL_WEIGHTS) - 1))
            state.is_singular, state.response = state.is_singular or is_noise, nothing()
    return None


def estimate(context: Context, state: State, affine: Move, rows: Rows, reach: np.ndarray) -> None:
    """The prices at a zero barrier, and whether the shared rows are met there."""
    prices, change = Prices(*state.prices), affine.prices
    is_paired = prices.weight > 0
    price_left, slack_left = 1 + change.price / prices.price, 1 + change.slack / prices.slack
    state.multipliers = context.rows.by_row(np.where(is_paired & (price_left < 0.1), 0.0, prices.price + change.price))
    missed = context.rows.violation(rows.values + rows.jacobian @ affine.usage)
    is_met = missed <= context.tol * rows.scale(reach)
    state.is_settled = bool(is_met.all() and (np.abs(slack_left - 0.5) < 0.75)[is_paired].all())


def is_infeasible(state: State, rows: Rows, energy: float) -> bool:
    """Players who pay these prices and still miss the rows could meet them only price·missed/energy lengths away."""
    lengths = Prices(*state.prices).price @ rows.values / energy if energy > 0 and state.idle > 2 else 0.0
    if lengths > _FAR:
        state.suspicion = Status.INFEASIBLE
    return lengths > _OUT_OF_REACH


def checked(context: Context, state: State, counts: Counts) -> Announcement:
    """Go on from a better strategy, or once from the same point, or else end."""
    if counts.certain and state.restarts < (MOST_RESTARTS if counts.deviating else 1):
        state.restarts, state.is_warm = state.restarts + 1, False
        chance = 1.0 if state.restarts == 1 or counts.deviating == 1 else 0.5
        return context.announce(state, Action.DEVIATE, Numbers(step=chance))
    failure = Status.NOT_BEST_RESPONSE if counts.certain else Status.SAMPLING_NOISE
    state.status = state.trouble or (failure if counts.discontent else Status.CONVERGED)
    if counts.soft and state.is_singular and state.status == Status.CONVERGED:
        state.status, state.is_in_doubt = Status.STALLED, True
    return context.announce(state, Action.FINISH)


def stall(context: Context, state: State) -> Announcement:
    if state.suspicion:
        return end(context, state, Status(state.suspicion))
    return give_up(context, state, Status.STALLED)


def give_up(context: Context, state: State, trouble: Status) -> Announcement:
    """Have the last accepted point checked, at the true observation."""
    state.trouble, state.status = trouble, ""
    if len(state.accepted_point):
        state.point, state.multipliers = state.accepted_point, context.rows.by_row(state.accepted_prices[0])
    return context.announce(state, Action.MEASURE)


def end(context: Context, state: State, status: Status) -> Announcement:
    state.status = status
    return context.announce(state, Action.REST)
