"""A verdict in plain words, with what to try."""

import numpy as np

from mpfl.rounds.result import EquilibriumCheck, Status
from mpfl.rounds.server import Server
from mpfl.text import counted


def explain(
    status: Status, server: Server, x: np.ndarray | None, history: dict[str, np.ndarray], check: EquilibriumCheck | None
) -> str:
    rounds, roster = int(history["round"][-1]), server.roster
    taken = counted(rounds, "round")
    tunable = hasattr(server.method.local, "step_size")
    match status:
        case Status.CONVERGED:
            return f"converged in {taken}"
        case Status.COMPLETED:
            return f"ran the whole budget: {taken}"
        case Status.STOPPED:
            return f"stopped by the callback after {taken}"
        case Status.INTERRUPTED:
            return f"interrupted after {taken}"
        case Status.DIVERGED if tunable:
            return (
                f"diverged at round {rounds:,}: the strategies grew without bound, or a loss was not finite. "
                "Try a smaller step size, fewer local steps, milder compression, or the default method"
            )
        case Status.DIVERGED:
            who = "a player" if x is None else f"player {roster.owner(int(np.abs(x).argmax()))!r}"
            return (
                f"diverged at round {rounds:,}: the strategy of {who} grows "
                "without bound. The game may have no equilibrium: look for a loss that is unbounded below, or for "
                "players who chase each other for ever, and add bounds"
            )
        case Status.INFEASIBLE:
            return "the shared constraints are infeasible: no strategies in the players' own sets meet them all"
        case Status.SAMPLING_NOISE:
            far = "more than tol" if check is None else f"{check.distances.max():.1e}"
            return (
                f"solved the game of the drawn samples, but with fresh samples a best response lies "
                f"{far} away, relative to the strategies. Accept that sampling noise with a "
                "larger tol, or draw more with auto(samples=...)"
            )
        case Status.NOT_BEST_RESPONSE:
            advice = "the step size may be too small, or " if tunable else ""
            return (
                f"the run came to rest after {taken}, but this is not a best response {_for_whom(check)}: "
                f"{advice}it may be a maximum, a saddle or a poor local minimum of that loss, or the loss may be "
                "unbounded below. Losses are minimised, and should be jnp.inf beyond a pole. Else try another start"
            )
        case Status.STALLED:
            return (
                f"stalled after {taken}{_unmet(check)}. The game may have no equilibrium, may not be "
                "monotone or smooth, or may be too ill-conditioned for this tol. Try another start or a larger tol"
            )
    residual = history["residual"]
    quarter = max(1, rounds // 4)
    if rounds >= 40 and np.median(residual[-quarter:]) > 0.9 * np.median(residual[-2 * quarter : -quarter]):
        advice = "The residual has stalled"
        advice += ": try an SVRG method, another step size, or the default method" if tunable else ""
    else:
        advice = "Raise max_rounds or max_bits to go on"
    return f"the budget is spent after {taken}{_unmet(check)}. {advice}"


def _for_whom(check: EquilibriumCheck | None) -> str:
    if check is None:
        return "for some player, whose own result says so"
    worst = int(np.where(check.content, -1.0, check.distances).argmax())
    more = len(check.discontent) - 1
    others = f", nor for {more:,} more" if more else ""
    if np.isinf(check.gains[worst]):
        return f"for player {check.names[worst]!r}, whose loss is not finite there{others}"
    return f"for player {check.names[worst]!r}, who could gain {check.gains[worst]:.3g} by moving alone{others}"


def _unmet(check: EquilibriumCheck | None) -> str:
    if check is None or check.passed:
        return ", short of the tolerance"
    return f", at a point that is not a best response {_for_whom(check)}"
