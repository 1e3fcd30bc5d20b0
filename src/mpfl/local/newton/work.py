"""The players' rounds under the Newton solver."""

from collections.abc import Callable
from functools import partial

import numpy as np

from mpfl import randomness
from mpfl.local.check import Check
from mpfl.local.coupling import Coupling
from mpfl.local.hosted import Hosted, Work
from mpfl.local.losses import Losses
from mpfl.local.newton.descent import begin, descend, project
from mpfl.local.newton.iterate import Iterate, Problem
from mpfl.local.newton.linearisation import Direction, Linearisation
from mpfl.local.newton.protocol import (
    LINEARISING,
    PROXIMAL_WEIGHTS,
    TILES,
    TRIAL_STEPS,
    WARM,
    Action,
    Counts,
    Facts,
    Numbers,
    Orders,
    Report,
    narrowed,
)
from mpfl.local.newton.response import Responses
from mpfl.local.newton.state import State
from mpfl.local.newton.steps import advance, corrected, is_halving, is_unsettled, limit, longest_step
from mpfl.local.objective import OwnObjective
from mpfl.local.sets import Sets
from mpfl.messages.message import Values

_OWN_DIGITS = 30
"""A coordinate is held to this many times `tol` of its own size, for as long as its steps shrink."""
_TRUST = 4
"""In lengths, the longest move of a player whose loss is not quadratic."""
_MOST_RETREATS = 8


class NewtonWork(Work):
    """The players' half of `Newton`."""

    def __init__(self, hosted: Hosted) -> None:
        self._hosted, self._sets, self._coupling = hosted, Sets(hosted), Coupling(hosted)
        self._owners = owners = self._sets.owners
        samples = getattr(hosted.local, "samples", None)
        self._losses = Losses(hosted, self._coupling.others_owners, randomness.Purpose.TABLE, samples)
        self._problem = Problem(self._sets, self._losses)
        self._responses = Responses(self._coupling, owners, hosted.indices)
        self._check = Check(hosted, self._problem, self._coupling)
        self.functions = self._sets, self._coupling, self._losses
        """For the derivative of the equilibrium."""
        self._here: Linearisation | None = None
        self._is_undefined, self._counted_calls = np.zeros(owners.players, bool), 0
        multipliers = np.zeros(len(self._problem.row_owners.index))
        self._state = State(project(self._sets, hosted.start), np.zeros(owners.players, bool), multipliers)

    @property
    def x(self) -> np.ndarray:  # type: ignore[override]
        return self._state.x

    def opening(self) -> Values:
        losses, problem = self._losses, self._problem
        nonlinear = ~losses.is_constant | (not self._coupling.is_linear)
        varying = nonlinear | (problem.pairs.counts > 0) | self._sets.is_curved | problem.has_projection
        first_order = 0 if losses.affords_hessians else len(varying)
        facts = Facts(first_order, nonlinear.sum(), varying.sum(), problem.has_projection.sum())
        return self._outputs(self.x) | {"facts": np.array(facts)}

    def commit(self, announcement: Values) -> None:
        state, here = self._state, self._here
        orders, numbers = Orders(*announcement["orders"].tolist()), Numbers(*announcement.get("numbers", ()))
        state.orders, state.numbers = announcement["orders"], np.array(numbers, float)
        state.pattern = narrowed(self._responses.layout, state.pattern, announcement)
        if here is not None and orders.action in (Action.STEP, Action.TRY, Action.STAY):
            state.iterate = here.iterate
            state.accepted = here.iterate if orders.accept else state.accepted
            if orders.action != Action.STAY:
                state.responds = state.responds | self._is_nonconvex(here.is_nonconvex)

        match orders.action:
            case Action.APPROACH | Action.START:
                if state.iterate is not None and len(state.affine):
                    state.length = np.clip(np.abs(state.affine), state.iterate.length, 1e6 * state.iterate.length)
                state.iterate = state.accepted = None
            case Action.STEP:
                self._step(announcement["move"], announcement.get("affine"), numbers)
            case Action.WITHDRAW:
                state.x, state.length = state.candidate + numbers.step * (state.x - state.candidate), 0 * state.x
            case Action.RETURN:
                state.iterate = state.accepted
            case Action.TRY:
                assert here is not None
                state.move = announcement["move"].astype(float)
                state.direction = self._directions(state.move)(numbers.barrier * here.iterate.weight)
            case Action.TAKE:
                state.iterate = self._along_direction(numbers.step)
            case Action.MEASURE:
                self._come_to_rest()
            case Action.DEVIATE:
                self._deviate(orders.restarts, numbers.step)
            case Action.FINISH:
                state.x = state.candidate
        if orders.action in LINEARISING and state.iterate is not None:
            state.x = self._sets.inside(state.iterate.x)
        if orders.action != Action.STEP:
            state.forget_step()
        if orders.action not in (Action.FINISH, Action.REST):
            state.answers = {}
        state.point, self._here = np.asarray(announcement.get("point", state.point), float), None

    def propose(self, round: int) -> Values:
        state = self._state
        orders, numbers = Orders(*state.orders.tolist()), Numbers(*state.numbers)
        if orders.action in LINEARISING:
            uplink, counts = self._linearise(orders)
        elif orders.action == Action.TRY:
            uplink, counts = self._try(numbers.barrier), Counts()
        else:
            counts = self._approach() if orders.action == Action.APPROACH else Counts()
            uplink = self._outputs(state.x)
        self.oracle_calls = self._losses.oracle_calls - self._counted_calls

        if orders.action == Action.CHECK:
            state.candidate, state.candidate_point = state.x, state.point
            counts = self._checked(counts, numbers)
        elif orders.action == Action.STEP:
            # The check goes with the linearisation, so that it costs no round of its own.
            is_near = np.linalg.norm(state.affine) < numbers.tol * numbers.size and not state.is_rough.any()
            is_near = is_near and not (self._here and self._here.has_unsound_kink)
            counts = self._checked(counts, numbers) if is_near else counts._replace(unchecked=len(state.steps))
            uplink["final"] = self._outputs(state.candidate)["seen"]
        self._counted_calls = self._losses.oracle_calls
        return uplink | {"counts": np.array(counts)}

    def report(self) -> Values:
        state = self._state
        x = state.x if state.answers else self._feasible(state.x)
        duals, counts = self._sets.duals(self._problem.by_row(state.multipliers))
        report = {"x": x, "duals": duals, "dual_counts": counts, "undefined": self._is_undefined} | state.answers
        if self._hosted.roster.contributions is not None:
            report["contributions"] = self._coupling.contributions(x)
        return report

    def snapshot(self) -> Values:
        return self._state.save() | {"calls": np.array(self._losses.oracle_calls - self._counted_calls)}

    def restore(self, snapshot: Values) -> None:
        self._state = State.restore({name: value for name, value in snapshot.items() if name != "calls"})
        self._counted_calls = self._losses.oracle_calls - int(snapshot["calls"])

    def _objective(self, point: np.ndarray, x: np.ndarray) -> OwnObjective:
        """For players at `x`, when this point is announced."""
        coupling, (observation, prices) = self._coupling, self._split(point)
        others = coupling.others(observation, coupling.seen(x) if coupling.is_summed else 0.0)
        return OwnObjective(self._owners, self._losses, others, coupling, prices)

    def _split(self, point: np.ndarray) -> list[np.ndarray]:
        """The observation and the prices, or moves of them. With `Neighbors`, each player is sent the prices."""
        usage = self._responses.layout.usage
        if not self._hosted.roster.view.personal:
            return np.split(point, [len(point) - usage])
        rows = point.reshape(self._owners.players, -1)
        return [rows[:, : rows.shape[1] - usage].ravel(), rows[0, rows.shape[1] - usage :]]

    def _outputs(self, x: np.ndarray, point: np.ndarray | None = None) -> Values:
        """With a `point`, a total is sent less its announced value, which keeps the digits in which the two differ."""
        coupling, seen = self._coupling, self._coupling.seen(x)
        if coupling.is_summed:
            share = 0.0 if point is None else self._split(point)[0].astype(np.longdouble) / len(coupling.roster)
            seen = (seen.reshape(self._owners.players, -1) - share).sum(0).astype(float)
        return {"seen": seen, "usage": coupling.usage(x)}

    def _feasible(self, x: np.ndarray) -> np.ndarray:
        return project(self._sets, x, fallback=project(self._sets, self._hosted.start))

    def _is_nonconvex(self, curves_down: np.ndarray) -> np.ndarray:
        return curves_down & ~self._losses.is_kinked  # whose smoothing can curve down in a convex loss

    def _start(self, objective: OwnObjective, x: np.ndarray, is_projected: np.ndarray | None = None) -> Iterate:
        state = self._state
        length, near = state.length if len(state.length) else 0.0, WARM if Orders(*state.orders).warm else 1.0
        return self._problem.start(objective, x, length=length, closeness=near, barrier=near, is_projected=is_projected)

    def _approach(self) -> Counts:
        state, problem, sets = self._state, self._problem, self._sets
        objective, x = self._objective(state.point, state.x), state.x
        found = descend(problem, objective, begin(problem, objective, x), ~objective.is_quadratic, 1e-3)
        has_moved = ~objective.is_quadratic & ~found.is_unbounded & ~found.is_undefined
        state.responds = state.responds | (self._is_nonconvex(found.is_nonconvex) & has_moved)
        reached = np.where(self._owners.spread(has_moved), found.x, x)
        # A coordinate that ends at a bound has no size of its own, but for the way that it came.
        has_collapsed = np.abs(reached) < 1e-6 * np.abs(x)
        state.length = np.abs(reached - x) * (has_collapsed | (reached == sets.lower) | (reached == sets.upper))
        # Centring takes a player off its bounds, where a pole may lie, but not off its rows or a projection's edge.
        is_on_edge = self._owners.any(has_collapsed) & (sets.is_general | sets.has_projection) & ~state.responds
        reached, state.candidate = np.where(self._owners.spread(is_on_edge), (x + reached) / 2, reached), x
        state.x = sets.inside(self._start(objective, reached, state.responds).x)
        return Counts(unbounded=found.is_unbounded.sum())

    def _linearise(self, orders: Orders) -> tuple[Values, Counts]:
        state, problem = self._state, self._problem
        objective = self._objective(state.point, state.x)
        iterate = state.iterate or self._start(objective, state.x)
        if state.responds.any() and not orders.safeguarded:
            iterate = self._respond(objective, iterate)
        shift = self._shift(objective, iterate) if self._coupling.is_summed else None
        here = self._here = Linearisation(problem, iterate, objective, self._coupling.is_summed, shift)
        weights = PROXIMAL_WEIGHTS[orders.proximal] * (here.is_singular | bool(orders.singular))
        here.factorise(self._owners.spread(weights) * here.stiffness, halving=state.halved >= 2)

        outputs, uplink = self._responses.outputs(here.x), self._outputs(here.x, state.point)
        uplink["move"], uplink["per_barrier"] = (outputs @ move for move in here.free_moves())
        uplink["reach"], is_off_pattern = abs(outputs) @ here.length, False
        if orders.bits == TILES:
            uplink["tiles"] = self._responses.tiles(here)
        elif orders.bits:
            pattern = state.pattern if len(state.pattern) else None
            uplink["response"], is_off_pattern = self._responses.matrix(here, pattern)
        gap, pairs = problem.gap(iterate)
        steps, estimate = (state.steps, state.candidate) if len(state.steps) else (np.ones(len(gap)), here.x)
        energy = (here.loss_terms * here.length) @ ~problem.is_fixed
        squares = (each @ each for each in (estimate, state.affine, state.change))
        uplink["report"] = np.array(
            Report(gap.sum(), pairs.sum(), steps.sum(), here.squared_residual(), energy, *squares)
        )
        self._is_undefined = here.is_undefined
        is_doubtful = here.is_undefined | (self._is_nonconvex(here.is_nonconvex) & ~state.responds)
        return uplink, Counts(here.is_undefined.sum(), is_doubtful.sum(), here.is_singular.sum(), is_off_pattern)

    def _shift(self, objective: OwnObjective, iterate: Iterate) -> np.ndarray:
        """What an announced total leaves for `others` now, less what the loss is linearised at.

        That is a player's own move since the announcement, and rounding, which a strong coupling would magnify.
        """
        coupling, total = self._coupling, self._split(self._state.point)[0].astype(np.longdouble)
        return (coupling.others(total, coupling.seen(self._sets.inside(iterate.x))) - objective.others).astype(float)

    def _respond(self, objective: OwnObjective, iterate: Iterate) -> Iterate:
        """The players who are not convex leave the barrier, and go to their best responses."""
        problem, responds = self._problem, self._state.responds
        found = descend(problem, objective, begin(problem, objective, self._state.x), responds)
        reached = found.iterate._replace(weight=0 * iterate.weight, length=iterate.length, energy=iterate.energy)
        return problem.choose(responds & ~found.is_unbounded & ~found.is_undefined, reached, iterate)

    def _directions(self, move: np.ndarray) -> Callable[[np.ndarray | None], Direction]:
        """The Newton steps, by the products aimed at, when the point makes this move."""
        assert self._here is not None
        observation, prices = self._split(move.astype(float))
        force = prices @ self._coupling.sensitivity(self._here.x).usage if len(prices) else 0.0
        return partial(self._here.direction, observed=self._coupling.others(observation, 0.0), force=force)

    def _step(self, move: np.ndarray, to_zero: np.ndarray | None, numbers: Numbers) -> None:
        state, problem, here = self._state, self._problem, self._here
        assert here is not None
        iterate, product = here.iterate, numbers.barrier * here.iterate.weight
        direction, steps = corrected(problem, iterate, self._directions(move), product, numbers.keep)
        affine = direction if to_zero is None else self._directions(to_zero)(None)
        self._estimate(here, affine, numbers)
        state.point, state.candidate_point = state.point + move, state.point + (move if to_zero is None else to_zero)

        trusted = _TRUST / self._owners.max(np.abs(direction.x) / here.length)
        steps = np.minimum(steps, np.where(self._losses.is_quadratic, numbers.step, np.fmin(trusted, numbers.step)))
        state.iterate = advance(problem, iterate, direction, steps)
        for _ in range(0 if self._losses.is_quadratic.all() else _MOST_RETREATS):
            is_undefined = ~np.isfinite(here.objective.loss(self._sets.inside(state.iterate.x))[0])
            if not (is_undefined & (steps > 0)).any():
                break
            steps = np.where(is_undefined, steps / 2, steps)
            state.iterate = advance(problem, iterate, direction, steps)
        halves = is_halving(iterate, affine) & problem.pairs.spread(steps > 0.9)
        state.halved = (halves * (1 + (state.halved > 0 if len(state.halved) else 0))).astype(np.uint8)
        state.steps = steps

    def _estimate(self, here: Linearisation, affine: Direction, numbers: Numbers) -> None:
        """Where the equilibrium seems to be, and how sure that is."""
        state, owners = self._state, self._owners
        last = state.affine if len(state.affine) else 0 * affine.x
        state.candidate, state.multipliers = limit(here, affine)
        own_size = np.abs(here.x) + np.minimum(here.iterate.length, numbers.size) / 100
        is_short = owners.any(np.abs(affine.x) > _OWN_DIGITS * numbers.tol * own_size)
        is_shrinking = owners.norm(affine.x / own_size) < 0.75 * owners.norm(last / own_size)
        state.is_rough = (is_short & is_shrinking) | is_unsettled(self._problem, here.iterate, affine)
        state.affine, state.change = affine.x, np.atleast_1d(np.linalg.norm(affine.x - last))

    def _along_direction(self, step: float) -> Iterate:
        state = self._state
        assert state.iterate is not None
        assert state.direction is not None
        return advance(self._problem, state.iterate, state.direction, np.full(self._owners.players, step))

    def _try(self, barrier: float) -> Values:
        """The two parts of the merit, and the outputs, at each common step. A step that is not allowed has no merit."""
        state, problem, merits, outputs = self._state, self._problem, [], []
        assert state.direction is not None
        longest = longest_step(problem, self._along_direction(0.0), state.direction, 1e-3).min()
        for step in TRIAL_STEPS:
            trial, point = self._along_direction(min(step, longest)), state.point + step * state.move
            x = self._sets.inside(trial.x)
            there = Linearisation(problem, trial, self._objective(point, x))
            ratios = (trial.slack * trial.dual / trial.weight)[trial.weight > 0] / barrier
            is_allowed = step <= longest and not there.is_undefined.any()
            merits.append([there.squared_residual() if is_allowed else np.nan, (ratios - 1 - np.log(ratios)).sum()])
            outputs.append(self._outputs(x, point))
        stacked = {name: np.stack([each[name] for each in outputs], axis=1) for name in outputs[0]}
        return stacked | {"merits": np.array(merits)}

    def _come_to_rest(self) -> None:
        state = self._state
        if (best := state.accepted or state.iterate) is not None:
            state.x, state.multipliers = self._feasible(best.x), self._problem.multipliers(best.dual, best.equal)
        state.iterate = None

    def _checked(self, counts: Counts, numbers: Numbers) -> Counts:
        state = self._state
        candidate = project(self._sets, state.candidate, fallback=state.x)
        if not self._losses.is_quadratic.all():  # a loss may be undefined on the very bound that its minimum is next to
            value = self._objective(state.candidate_point, candidate).loss(candidate)[0]
            candidate = np.where(self._owners.spread(np.isfinite(value)), candidate, state.x)
        objective, state.candidate = self._objective(state.candidate_point, candidate), candidate
        found = self._check(candidate, objective.others, objective.prices, numbers.size, numbers.tol, state.iterate)
        state.answers, discontent = found, ~found["content"]
        marks = {"discontent": discontent, "certain": discontent & ~found["sampled"], "deviating": self._deviating()}
        marks["soft"] = self._check.soft_terms() != 0
        return counts._replace(**{name: each.sum() for name, each in marks.items()})

    def _deviating(self) -> np.ndarray:
        answers = self._state.answers
        is_elsewhere = np.isinf(answers["distances"]) | (answers["searched"] & ~answers["content"])
        return is_elsewhere & np.isfinite(answers["gains"]) & (answers["gains"] > 0)

    def _deviate(self, restarts: int, chance: float) -> None:
        """Each player with a better strategy goes there with this chance, lest two always swap places."""
        state, hosted = self._state, self._hosted
        streams = randomness.derive(hosted.public_seed, randomness.Purpose.CHECK, hosted.indices, restarts)
        goes = self._deviating() & (randomness.uniform(streams, ()) < chance)
        state.x = np.where(self._owners.spread(goes), state.answers["deviations"], state.candidate)
        state.responds, state.length = state.responds | state.answers["searched"], 0 * state.x
