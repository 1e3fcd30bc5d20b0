"""Keeping a player's response fit for the part of its loss that it has reached.

Curvature measured at the start can be wrong by many orders of magnitude at the answer, as with logit demand. A proximal
term that is then too firm pins the player, and a metric that is too soft throws it onto a plateau.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mpfl.local.minimiser import Problem
from mpfl.local.responder import Responder
from mpfl.local.sensitivity import Sensitivity
from mpfl.oracles.jax.derivatives import is_quadratic

_LEAST_COUPLING = 1 / 32
_TOLERATED_CHANGE = 8.0
_SLACKEST = 1e-15
"""Of the first hold. With none, a loss that falls for ever, as exp(−x) does, is followed until it rounds to flat."""
_MOST_PASSES = 8
_MOST_SURVEYS = 20
"""Between calibrations. After that the response is a fixed map, as acceleration needs."""


class Survey(NamedTuple):
    """What a group last measured, with a row per member."""

    point: np.ndarray
    hold: np.ndarray
    """The weight of the proximal term, before damping."""
    least_hold: np.ndarray
    curvature: np.ndarray
    scale: np.ndarray
    others_scale: np.ndarray
    taken: np.ndarray

    @staticmethod
    def blank(x: np.ndarray, others: np.ndarray) -> "Survey":
        own = np.zeros_like(x)
        return Survey(own, own, np.full_like(x, np.inf), own, own, np.zeros_like(others), np.zeros(len(x), int))

    def calibrated(self, x: np.ndarray, found: Sensitivity, scales: tuple[np.ndarray, np.ndarray]) -> "Survey":
        hold = _hold(found)
        least_hold = np.where(np.isinf(self.least_hold), _SLACKEST * hold, np.minimum(hold, self.least_hold))
        return Survey(x, hold, least_hold, found.curvature, *scales, np.zeros_like(self.taken))

    def is_due(self, y: np.ndarray, round: int) -> np.ndarray:
        """For each member: whether it has moved by a tenth, or the run has doubled in length."""
        sizes = np.abs(self.point / self.scale)
        moved = np.abs(y - self.point) / self.scale > 0.1 * sizes + 0.01 * sizes.max(1, keepdims=True)
        doubled = round >= 8 and round.bit_count() == 1
        return (moved.any(1) | doubled) & (self.taken < _MOST_SURVEYS) & np.isfinite(y).all(1)


@dataclass
class Response:
    """A group's proximal problem in one round. No member's answer or cost depends on who else is in the group."""

    responder: Responder
    x: np.ndarray
    others: np.ndarray
    linear: np.ndarray
    damping: float
    oracle_calls: int = 0

    def solve(self, survey: Survey, start: np.ndarray, members: np.ndarray | slice = slice(None)) -> np.ndarray:
        """The solution with the survey's weights. Only `members` are counted as working."""
        solution, calls = self.responder.minimise(self._problem(survey, start))
        self.oracle_calls += int(calls[members].sum())
        return solution.y

    def solve_and_survey(self, survey: Survey, round: int) -> tuple[np.ndarray, Survey]:
        """The solution, found again if the loss proves much steeper or flatter there than the survey says."""
        y = self.solve(survey, self.x)
        if is_quadratic(self.responder.sketch.loss) or not (due := survey.is_due(y, round)).any():
            return y, survey
        seen = self._measure(survey._replace(taken=survey.taken + due), y, due)
        change = (seen.curvature + seen.hold) / (survey.curvature + survey.hold)
        stale = (np.abs(np.log(change)) > np.log(_TOLERATED_CHANGE)).any(1)
        if stale.any():
            better, survey = self._solve_afresh(survey, stale)
            y = _merged(stale & np.isfinite(better).all(1), better, y)
        return y, survey._replace(point=_merged(due, y, survey.point), taken=seen.taken)

    def _solve_afresh(self, survey: Survey, members: np.ndarray) -> tuple[np.ndarray, Survey]:
        """Go from x in passes, measuring after each. The proximal term only slackens, so that the passes end."""
        seen, hold, going = self._measure(survey, self.x, members), survey.hold, members
        for _ in range(_MOST_PASSES):
            hold = _merged(going, np.minimum(hold, seen.hold), hold)
            point, calls = self.responder.approach(self._problem(seen._replace(hold=hold), seen.point))
            self.oracle_calls += int(calls[going].sum())
            seen = self._measure(seen, point, going)
            going = going & (seen.hold < hold / _TOLERATED_CHANGE).any(1)
            if not going.any():
                break
        return self.solve(seen._replace(hold=hold), seen.point, members), seen

    def _measure(self, survey: Survey, point: np.ndarray, members: np.ndarray) -> Survey:
        """The survey, with the rows of `members` measured at `point`."""
        found, calls = self.responder.measure(point, self.others, (survey.scale, survey.others_scale))
        self.oracle_calls += int(calls[members].sum())
        return survey._replace(
            point=_merged(members, point, survey.point),
            hold=_merged(members, np.maximum(_hold(found), survey.least_hold), survey.hold),
            curvature=_merged(members, found.curvature, survey.curvature),
        )

    def _problem(self, survey: Survey, start: np.ndarray) -> Problem:
        weight = self.damping * survey.hold
        return Problem(self.others, self.linear, self.x, weight, start, survey.curvature + weight)


def _hold(found: Sensitivity) -> np.ndarray:
    """Only the coupling needs damping. The less that own curvature adds, the sooner flat directions are solved."""
    coupling = np.sqrt(np.maximum(found.stiffness**2 - found.curvature**2, 0.0))
    return np.maximum(coupling, _LEAST_COUPLING * found.stiffness)


def _merged(members: np.ndarray, new: np.ndarray, old: np.ndarray) -> np.ndarray:
    return np.where(members[:, None], new, old)
