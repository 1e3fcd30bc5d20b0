"""The default solver's local work."""

from typing import ClassVar, NamedTuple

import numpy as np

from mpfl import randomness
from mpfl.local.minimiser import evaluate
from mpfl.local.responder import Responder
from mpfl.local.survey import Response, Survey
from mpfl.local.work import Control, LocalWork, Mode, Proposal, Situation
from mpfl.oracles.jax.group import Group
from mpfl.validation import require_count


class Memory(NamedTuple):
    stiffness: np.ndarray
    """As last reported to the server."""
    survey: Survey
    last_others: np.ndarray
    """What the player saw in the last optimistic round."""
    last_tolls: np.ndarray


class ProximalResponse(LocalWork):
    """Move to argmin f_i(y) + tolls·y + ½ Σ λ_j (y_j − x_j)² over the player's set.

    λ_j is the server's damping (1 if it sends none) times the stiffness that the player measures in coordinate j, so
    the response does not depend on the units of the loss.

    Attributes:
        samples: How many samples a player with a sampler draws, once, to stand for its distribution.
    """

    samples: int = 65_536
    traceable: ClassVar[bool] = False
    steerable: ClassVar[bool] = True

    def __check_init__(self) -> None:
        require_count("samples", self.samples)

    def prepare(self, group: Group, seed: np.uint64) -> Responder:
        return Responder.of(group, seed, randomness.Purpose.TABLE, self.samples)

    def start(self, x: np.ndarray, others: np.ndarray) -> Memory:
        return Memory(np.zeros_like(x), Survey.blank(x, others), np.zeros_like(others), np.zeros_like(x))

    def propose(self, prepared: Responder, situation: Situation, memory: Memory) -> Proposal:
        x, others, control = situation.x, situation.others, situation.control or Control()
        calls = 0
        if control.mode is Mode.CALIBRATE or situation.round == 0:
            scales = situation.scales or (np.ones_like(x), np.ones_like(others))
            found, costs = prepared.measure(x, others, scales)
            calls = int(costs.sum())
            memory = memory._replace(stiffness=found.stiffness, survey=memory.survey.calibrated(x, found, scales))
            if control.mode is Mode.CALIBRATE:
                return Proposal(None, np.concatenate([found.stiffness, found.influence], axis=1), memory, calls)

        tolls = np.zeros_like(x) if situation.prices is None else situation.prices
        linear, correction_calls = prepared.correction(x, others)
        note = None
        if control.mode is Mode.OPTIMISTIC:
            now, before = (np.asarray(evaluate(prepared.whole, x, seen)[1]) for seen in (others, memory.last_others))
            surprise = now - before + tolls - memory.last_tolls
            linear += surprise
            note = np.linalg.norm(surprise / np.sqrt(memory.stiffness), axis=1, keepdims=True)
            calls += 2 * len(x) * prepared.samples
        if control.mode in (Mode.OPTIMISTIC_START, Mode.OPTIMISTIC):
            memory = memory._replace(last_others=others, last_tolls=tolls)

        response = Response(prepared, x, others, linear + tolls, control.damping)
        if control.mode is Mode.RESPOND and situation.prices is None:
            y, survey = response.solve_and_survey(memory.survey, int(situation.round))
            memory = memory._replace(survey=survey)
        else:  # the prices' steps and the fallback's proof need fixed weights that the server knows
            y = response.solve(memory.survey._replace(hold=memory.stiffness), x)
        return Proposal(y, note, memory, calls + correction_calls + response.oracle_calls)
