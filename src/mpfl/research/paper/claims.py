"""The paper's claims, each as a test of the measured curves.

The paper states them in words. The thresholds here are ours, and are the same for every figure.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from mpfl.research.paper.experiments import COMPRESSED, PLAIN, TAU
from mpfl.research.sweep import Curve, Sweep
from mpfl.research.sweep.trial import FLOOR

EARLY, EXACT = 1e-2, 1e-10
"""The errors that stand for "the initial phase" and for "the solution"."""
_STALLED_GAIN, _CONVERGING_GAIN = 2, 10
"""By what factor the error falls in the second half of the budget: less than the first, or at least the second."""
_UNITS = {"round": "rounds", "bits": "bits", "oracle_calls": "oracle calls"}


class Claim(NamedTuple):
    statement: str
    measured: str
    held: bool
    rests_on: str = ""
    """A choice of ours that decides the outcome, so that a failure says nothing about the paper."""

    @property
    def verdict(self) -> str:
        return "yes" if self.held else f"cannot be judged: it rests on {self.rests_on}" if self.rests_on else "no"


def of_figure_2(runs: Sweep) -> list[Claim]:
    sharing, naive = runs.curve("c-pearl-sgd"), runs.curve("naive-pearl-sgd")
    late = naive.mean()[naive.mean("round") >= naive.mean("round")[-1] / 2]
    return [
        converges("Compressing increments converges", sharing),
        Claim(
            "Compressing strategies does not approach the equilibrium",
            f"error at least {late.min():.2g} throughout the second half",
            bool(late.min() > EARLY),
        ),
    ]


def of_figure_3(runs: Sweep) -> list[Claim]:
    sgd, svrg, c_sgd, c_svrg = four = [runs.curve(name, TAU) for name in (*PLAIN, *COMPRESSED)]
    by_tau = [[curve for curve in runs.curves if curve.name == name] for name in PLAIN]
    calls = [curve.mean("oracle_calls")[1] for curve in (svrg, sgd)]
    return [
        stalls("PEARL-SGD stalls in a neighbourhood", sgd),
        converges("PEARL-SVRG converges", svrg),
        *(_falls_with_tau(curves) for curves in by_tau if len(curves) > 1),
        Claim(
            "PEARL-SVRG pays more oracle calls a round",
            f"{calls[0]:,.0f} against {calls[1]:,.0f}",
            bool(calls[0] > calls[1]),
        ),
        cheaper("C-PEARL-SGD is ahead of PEARL-SGD in bits early", c_sgd, [sgd], EARLY, "bits"),
        cheaper("C-PEARL-SVRG is ahead of PEARL-SVRG in bits early", c_svrg, [svrg], EARLY, "bits"),
        _ends("C-PEARL-SGD ends worst of the four", c_sgd, four, max),
        _ends("C-PEARL-SVRG ends best of the four", c_svrg, four, min),
    ]


def of_figure_4(runs: Sweep) -> list[Claim]:
    sgd, svrg, c_sgd, c_svrg = (runs.curve(name, TAU) for name in (*PLAIN, *COMPRESSED))
    others = [curve for curve in runs.curves if curve.name in PLAIN and curve is not svrg]
    rounds = svrg.cost_to(EXACT)
    return [
        Claim(
            "PEARL-SVRG converges within 1,000 rounds",
            f"rounds to {EXACT:.0e}: {_count(rounds)}",
            rounds < 1000,
            "our parameters of the game",
        ),
        cheaper("PEARL-SVRG gets there in the fewest rounds", svrg, others, EXACT, "round"),
        cheaper("PEARL-SVRG gets there with the fewest oracle calls", svrg, others, EXACT, "oracle_calls"),
        stalls("PEARL-SGD stalls in a neighbourhood", sgd),
        cheaper("C-PEARL-SVRG reaches the solution with fewer bits", c_svrg, [svrg], EXACT, "bits"),
        cheaper(
            "C-PEARL-SGD reaches its neighbourhood with fewer bits",
            c_sgd,
            [sgd],
            2 * max(_level(c_sgd, 1), _level(sgd, 1)),
            "bits",
        ),
    ]


def of_appendix_c(qsgd: Curve, diana: Curve, sharing: Curve) -> list[Claim]:
    return [
        stalls("QSGD stalls", qsgd),
        converges("DIANA converges", diana),
        converges("Increment sharing converges, without a memory", sharing),
    ]


def of_default_solver(game: str, default: Curve, rivals: Sequence[Curve]) -> list[Claim]:
    return [
        cheaper(f"Our default solver needs fewer {_UNITS[cost]} on the {game} game", default, rivals, EXACT, cost)
        for cost in ("round", "bits")
    ]


def stalls(statement: str, curve: Curve) -> Claim:
    half, end = _level(curve, 0.5), _level(curve, 1)
    return Claim(statement, _trend(half, end), FLOOR < end < EARLY and half / end < _STALLED_GAIN)


def converges(statement: str, curve: Curve) -> Claim:
    half, end = _level(curve, 0.5), _level(curve, 1)
    return Claim(statement, _trend(half, end), end <= FLOOR or (end < EARLY and half / end >= _CONVERGING_GAIN))


def cheaper(statement: str, curve: Curve, rivals: Sequence[Curve], error: float, cost: str) -> Claim:
    """That `curve` reaches the error at a lower cost than every rival."""
    own, best = curve.cost_to(error, cost), min((rival.cost_to(error, cost) for rival in rivals), default=math.inf)
    return Claim(statement, f"{_UNITS[cost]} to {error:.0e}: {_count(own)} against {_count(best)}", own < best)


def _falls_with_tau(curves: Sequence[Curve]) -> Claim:
    rounds = [curve.cost_to(EARLY) for curve in curves]
    each = ", ".join(f"{_count(count)} at τ = {curve.local_steps}" for curve, count in zip(curves, rounds, strict=True))
    # The values of τ in between are ours, and the paper's step sizes are too few for them.
    held = rounds[0] > rounds[-1]
    return Claim(
        f"{curves[0].name.upper()} needs fewer rounds at τ = {TAU} than at τ = 1",
        f"rounds to {EARLY:.0e}: {each}",
        held,
    )


def _ends(statement: str, curve: Curve, field: Sequence[Curve], extreme: Callable[..., float]) -> Claim:
    own, others = _level(curve, 1), extreme(_level(each, 1) for each in field if each is not curve)
    return Claim(statement, f"error at the end: {own:.1e} against {others:.1e}", extreme(others, own) != others)


def _level(curve: Curve, share: float) -> float:
    """The mean error just before this share of the run, over enough rounds to even out a neighbourhood's noise."""
    rounds = curve.mean("round")
    end = rounds[rounds <= share * rounds[-1]][-1]
    return float(curve.mean()[(rounds >= 0.95 * end) & (rounds <= end)].mean())


def _trend(half: float, end: float) -> str:
    return f"error {half:.1e} at half the budget, {end:.1e} at its end"


def _count(value: float) -> str:
    return "not reached" if math.isinf(value) else f"{value:,.0f}" if value < 1e6 else f"{value:.2e}"
