"""The players' rounds under the Newton solver."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from functools import partial

import numpy as np

from mpfl import randomness
from mpfl.local.check import Check
from mpfl.local.coupling import Coupling
from mpfl.local.hosted import Hosted, Work
from mpfl.local.losses import Losses
from mpfl.local.newton.descent import begin, descend, project
from mpfl.local.newton.iterate import Iterate, Problem
from mpfl.local.newton.linearisation import REGULARISATION, Direction, Linearisation
from mpfl.local.newton.protocol import LINEARISING, TRIAL_STEPS, Action, Counts, Facts, Numbers, Orders, Report
from mpfl.local.newton.response import Responses
from mpfl.local.newton.steps import advance, corrected, is_halving, is_unsettled, limit, longest_step
from mpfl.local.objective import OwnObjective
from mpfl.local.sets import Sets
from mpfl.messages.message import Values

_OWN_DIGITS = 30
"""A coordinate is held to this many times `tol` of its own size, for as long as its steps shrink."""
_MOST_RETREATS = 8


@dataclass
class _State:
    """All that a checkpoint holds. An empty array stands for what does not exist yet."""

    x: np.ndarray
    orders: np.ndarray
    numbers: np.ndarray
    point: np.ndarray
    """The announced observation, and then the prices."""
    responds: np.ndarray
    """Whether a player has met negative curvature, and so moves to a best response before it linearises."""
    steps: np.ndarray
    affine: np.ndarray
    """The last step to a zero barrier."""
    change: np.ndarray
    is_rough: np.ndarray
    candidate: np.ndarray
    """Where that step led."""
    candidate_point: np.ndarray
    multipliers: np.ndarray
    pattern: np.ndarray
    move: np.ndarray
    halved: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint8))
    """For each pair, in how many steps in a row its slack and its dual have fallen alike."""
    iterate: Iterate | None = None
    accepted: Iterate | None = None
    direction: Direction | None = None
    answers: Values = field(default_factory=dict)
    """To the last check."""


class NewtonWork(Work):
    """The players' half of `Newton`."""

    def __init__(self, hosted: Hosted) -> None:
        samples = getattr(hosted.local, "samples", 65_536)
        self._hosted, self._sets, self._coupling = hosted, Sets(hosted), Coupling(hosted)
        self._owners = owners = self._sets.owners
        self._losses = Losses(hosted, self._coupling.others_owners, randomness.Purpose.TABLE, samples)
        self._problem = Problem(self._sets, self._losses)
        self._responses = Responses(self._coupling, owners, hosted.indices)
        self._check = Check(hosted, self._problem, self._coupling)
        self._here: Linearisation | None = None
        self._is_undefined = np.zeros(owners.players, bool)
        with np.errstate(all="ignore"):
            x = project(self._sets, hosted.start)
        nothing, nobody = np.zeros(0), np.zeros(owners.players, bool)
        multipliers = np.zeros(len(self._problem.row_owners.index))
        self._state = _State(
            x,
            *[nothing] * 3,
            nobody,
            1.0 + nobody,
            0 * x,
            np.zeros(()),
            ~nobody,
            x,
            nothing,
            multipliers,
            nothing,
            nothing,
        )

    @property
    def x(self) -> np.ndarray:  # type: ignore[override]
        return self._state.x

    def opening(self) -> Values:
        losses, problem = self._losses, self._problem
        nonlinear = ~losses.is_constant | (not self._coupling.is_linear)
        varying = nonlinear | (problem.pairs.counts > 0) | self._sets.is_curved | problem.has_projection
        first_order = 0 if losses.affords_hessians else len(varying)
        facts = Facts(first_order, nonlinear.sum(), varying.sum(), problem.has_projection.sum())
        return self._outputs(self.x, None) | {"facts": np.array(facts)}

    def commit(self, announcement: Values) -> None:
        state = self._state
        orders, numbers = Orders(*announcement["orders"].tolist()), Numbers(*announcement.get("numbers", ()))
        state.orders, state.numbers = announcement["orders"], np.array(numbers, float)
        if "pattern" in announcement:
            state.pattern = np.flatnonzero(np.unpackbits(announcement["pattern"]))
        point = announcement.get("point", state.point + announcement["move"] if "move" in announcement else state.point)
        if orders.action in (Action.STEP, Action.TRY, Action.STAY) and self._here is not None:
            state.iterate = self._here.iterate
            if orders.action != Action.STAY:
                state.responds = state.responds | (self._here.is_nonconvex & ~self._losses.is_kinked)
            if orders.accept:
                state.accepted = state.iterate

        match orders.action:
            case Action.START:
                state.iterate, state.affine = None, 0 * state.x
            case Action.STEP:
                self._step(announcement["move"], announcement.get("affine"), point, numbers)
            case Action.RETURN:
                state.iterate = state.accepted
            case Action.TRY:
                state.move, point = announcement["move"].astype(float), state.point
                state.direction = self._directions(state.move)(numbers.barrier * state.iterate.weight)
            case Action.TAKE:
                assert state.iterate
                assert state.direction
                state.iterate = advance(self._problem, state.iterate, state.direction, 0 * state.steps + numbers.step)
            case Action.MEASURE:
                best = state.accepted or state.iterate
                state.x = project(self._sets, state.x if best is None else best.x)
                if best is not None:
                    state.multipliers = self._problem.multipliers(best.dual, best.equal)
            case Action.DEVIATE:
                self._deviate(numbers)
            case Action.FINISH:
                state.x = state.candidate
        if orders.action in LINEARISING and state.iterate is not None:
            state.x = self._sets.inside(state.iterate.x)
        if orders.action not in (Action.STEP, Action.FINISH, Action.REST):
            state.is_rough, state.halved = np.ones_like(state.is_rough), state.halved[:0]
        if orders.action not in (Action.FINISH, Action.REST):
            state.answers = {}
        state.point, self._here = np.asarray(point, float), None

    def propose(self, round: int) -> Values:
        state, numbers, calls = self._state, Numbers(*self._state.numbers), self._losses.oracle_calls
        orders, uplink = Orders(*state.orders.tolist()), {}
        if orders.action in LINEARISING:
            uplink, counts = self._linearise(orders)
        elif orders.action == Action.TRY:
            uplink = self._try(numbers.barrier)
        elif orders.action != Action.REST:
            uplink, counts = self._outputs(state.x, None), Counts()
        self.oracle_calls = self._losses.oracle_calls - calls
        if orders.action == Action.CHECK:
            state.candidate, state.candidate_point = state.x, state.point
            counts = self._checked(counts, numbers)
        elif orders.action in LINEARISING:
            is_near = numbers.size > 0 and np.linalg.norm(state.affine) <= numbers.tol * numbers.size
            if is_near and not state.is_rough.any():
                state.candidate = project(self._sets, state.candidate, near=state.x)
                counts = self._checked(counts, numbers)
            else:
                counts = counts._replace(unchecked=len(state.is_rough))
            uplink["final"] = self._coupling.total(state.candidate) if self._coupling.is_summed else None
        return uplink if orders.action in (Action.TRY, Action.REST) else uplink | {"counts": np.array(counts)}

    def report(self) -> Values:
        state = self._state
        with np.errstate(all="ignore"):
            x = state.x if state.answers else project(self._sets, state.x)
        duals, counts = self._sets.duals(self._problem.by_row(state.multipliers))
        report = {"x": x, "duals": duals, "dual_counts": counts, "undefined": self._is_undefined} | state.answers
        return report | (
            {} if self._hosted.roster.contributions is None else {"contributions": self._coupling.contributions(x)}
        )

    def snapshot(self) -> Values:
        saved = {}
        for name in (each.name for each in fields(_State)):
            value = getattr(self._state, name)
            if isinstance(value, np.ndarray):
                saved[name] = value
            elif value is not None:
                saved |= {
                    f"{name}.{key}": each for key, each in (value if name == "answers" else value._asdict()).items()
                }
        return saved

    def restore(self, snapshot: Values) -> None:
        def part(name: str) -> Values:
            return {key.partition(".")[2]: value for key, value in snapshot.items() if key.startswith(f"{name}.")}

        kinds = {"iterate": Iterate, "accepted": Iterate, "direction": Direction, "answers": dict}
        nested = {name: kind(**part(name)) for name, kind in kinds.items() if part(name)}
        self._state = _State(**{name: value for name, value in snapshot.items() if "." not in name}, **nested)

    def _objective(self, point: np.ndarray, seen: np.ndarray) -> OwnObjective:
        observation, prices = self._split(point)
        return OwnObjective(
            self._owners, self._losses, self._coupling.others(observation, seen), self._coupling, prices
        )

    def _split(self, point: np.ndarray) -> list[np.ndarray]:
        """The observation and the prices, or moves of them. With `Neighbors`, each player is sent the prices."""
        usage = self._responses.layout.usage
        if not self._hosted.roster.view.personal:
            return np.split(point, [len(point) - usage])
        rows = point.reshape(self._owners.players, -1)
        return [rows[:, : rows.shape[1] - usage].ravel(), rows[0, rows.shape[1] - usage :]]

    def _outputs(self, x: np.ndarray, point: np.ndarray | None) -> Values:
        """With a `point`, a total is sent less its announced value, which keeps the digits in which the two differ."""
        coupling = self._coupling
        seen = coupling.seen(x)
        if coupling.is_summed:
            share = 0.0 if point is None else self._split(point)[0].astype(np.longdouble) / len(coupling.roster)
            seen = (seen.reshape(self._owners.players, -1) - share).sum(0).astype(float)
        return {"seen": seen, "usage": coupling.usage(x)}

    def _linearise(self, orders: Orders) -> tuple[Values, Counts]:
        state, problem, coupling = self._state, self._problem, self._coupling
        objective = self._objective(state.point, coupling.seen(state.x))
        iterate = state.iterate or self._first_iterate(objective)
        if state.iterate is not None and state.responds.any() and not orders.safeguarded:
            iterate = self._respond(objective, iterate)
        shift = None
        if coupling.is_summed:
            exact = coupling.others(
                self._split(state.point)[0].astype(np.longdouble), coupling.seen(self._sets.inside(iterate.x))
            )
            # Rounding in what a kink observes would pass for a force.
            shift = (exact - objective.others).astype(float)
            shift *= ~coupling.others_owners.spread(self._losses.is_kinked) | (np.abs(shift) > 1e-15 * np.abs(exact))
        here = self._here = Linearisation(problem, iterate, objective, coupling.is_summed, shift)
        weight = REGULARISATION * 1000.0 ** (np.maximum(orders.regularise, here.is_singular) - 1)
        weight = weight * (here.is_singular | (orders.regularise > 0))
        here.factorise(self._owners.spread(weight) * here.stiffness, halving=state.halved >= 2)

        outputs, uplink = self._responses.outputs(here.x), self._outputs(here.x, state.point)
        uplink["move"], uplink["per_barrier"] = (outputs @ move for move in here.free_moves())
        uplink["reach"], is_off_pattern = abs(outputs) @ here.length, False
        if orders.bits:
            uplink["response"], is_off_pattern = self._responses.matrix(
                here, state.pattern if len(state.pattern) else None
            )
        gap, pairs = problem.gap(here.iterate)
        energy = (here.loss_terms * here.length * ~problem.is_fixed).sum()
        squares = state.candidate @ state.candidate, state.affine @ state.affine, state.change
        uplink["report"] = np.array(
            Report(gap.sum(), pairs.sum(), state.steps.sum(), here.squared_residual(), energy, *squares)
        )
        self._is_undefined = here.is_undefined
        is_doubtful = here.is_undefined | (here.is_nonconvex & ~state.responds & ~self._losses.is_kinked)
        counts = here.is_undefined, is_doubtful, here.is_singular, state.responds
        return uplink, Counts(*map(np.sum, counts), is_off_pattern)

    def _first_iterate(self, objective: OwnObjective) -> Iterate:
        """A loss that is not quadratic says little at a start far from its minimum, so its player first goes there."""
        state, problem, owners = self._state, self._problem, self._owners
        x, length = state.x, np.zeros_like(state.x)
        if (curved := ~objective.is_quadratic | state.responds).any():
            found = descend(problem, objective, begin(problem, objective, x), curved, 1e-3)
            is_moved = curved & ~found.is_unbounded & ~found.is_undefined
            state.responds = state.responds | (found.is_nonconvex & is_moved & ~self._losses.is_kinked)
            x = np.where(owners.spread(is_moved), found.x, x)
            length = np.abs(x - state.x) * ((x == self._sets.lower) | (x == self._sets.upper))
        iterate = problem.start(objective, x, length=length)
        return self._respond(objective, iterate, x) if state.responds.any() else iterate

    def _respond(self, objective: OwnObjective, iterate: Iterate, x: np.ndarray | None = None) -> Iterate:
        """The players who are not convex leave the barrier, and go to their best responses."""
        problem, responds = self._problem, self._state.responds
        start = begin(problem, objective, self._sets.inside(iterate.x) if x is None else x)
        found = descend(problem, objective, start, responds)
        reached = found.iterate._replace(weight=0 * iterate.weight, length=iterate.length, energy=iterate.energy)
        return problem.choose(responds & ~found.is_unbounded & ~found.is_undefined, reached, iterate)

    def _directions(self, move: np.ndarray) -> Callable[[np.ndarray | None], Direction]:
        """The Newton steps, by the products aimed at, when the point makes this move."""
        assert self._here is not None
        observation, prices = self._split(move.astype(float))
        force = prices @ self._coupling.sensitivity(self._here.x).usage if len(prices) else 0.0
        return partial(self._here.direction, observed=self._coupling.others(observation, 0.0), force=force)

    def _step(self, move: np.ndarray, to_zero: np.ndarray | None, point: np.ndarray, numbers: Numbers) -> None:
        state, problem, here = self._state, self._problem, self._here
        assert here is not None
        iterate = here.iterate
        direction, steps = corrected(
            problem, iterate, self._directions(move), numbers.barrier * iterate.weight, numbers.keep
        )
        affine = direction if to_zero is None else self._directions(to_zero)(None)
        steps = np.minimum(steps, numbers.step)
        self._estimate(here, affine, state.point + (move if to_zero is None else to_zero), numbers)

        state.iterate = advance(problem, iterate, direction, steps)
        for _ in range(0 if self._losses.is_constant.all() else _MOST_RETREATS):
            x = self._sets.inside(state.iterate.x)
            if not (is_undefined := ~np.isfinite(here.objective.loss(x)[0]) & (steps > 0)).any():
                break
            steps = np.where(is_undefined, steps / 2, steps)
            state.iterate = advance(problem, iterate, direction, steps)
        halves = is_halving(iterate, affine) & problem.pairs.spread(steps > 0.9)
        state.steps, state.halved = (
            steps,
            halves * (1 + np.minimum(state.halved, 1) if len(state.halved) else np.uint8(1)),
        )

    def _estimate(self, here: Linearisation, affine: Direction, point: np.ndarray, numbers: Numbers) -> None:
        """Where the equilibrium seems to be, and how sure that is."""
        state, owners = self._state, self._owners
        state.candidate, state.multipliers = limit(here, affine)
        own_size = np.abs(here.x) + np.minimum(here.iterate.length, numbers.size) / 100
        is_short = owners.any(np.abs(affine.x) > _OWN_DIGITS * numbers.tol * own_size)
        is_shrinking = owners.norm(affine.x / own_size) < 0.75 * owners.norm(state.affine / own_size)
        state.is_rough = (is_short & is_shrinking) | is_unsettled(self._problem, here.iterate, affine)
        state.change, state.affine = np.array(((affine.x - state.affine) ** 2).sum()), affine.x
        state.candidate_point = point

    def _try(self, barrier: float) -> Values:
        """The two parts of the merit, and the outputs, at each common step. A step that is not allowed has no merit."""
        state, problem, coupling = self._state, self._problem, self._coupling
        assert state.iterate
        assert state.direction
        longest, merits, outputs = longest_step(problem, state.iterate, state.direction, 1e-3).min(), [], []
        for step in (*TRIAL_STEPS, 0.0):
            trial = advance(problem, state.iterate, state.direction, 0 * state.steps + min(step, longest))
            point, x = state.point + step * state.move, self._sets.inside(trial.x)
            there = Linearisation(problem, trial, self._objective(point, coupling.seen(x)))
            counts = ~trial.is_idle & (trial.weight > 0)
            ratios = (trial.slack * trial.dual / trial.weight)[counts] / barrier
            is_allowed = step <= longest and not there.is_undefined.any()
            merits.append([there.squared_residual() if is_allowed else np.nan, (ratios - 1 - np.log(ratios)).sum()])
            outputs.append(self._outputs(x, point))
        return {"merits": np.array(merits)} | {
            name: np.stack([each[name] for each in outputs], 1) for name in outputs[0]
        }

    def _checked(self, counts: Counts, numbers: Numbers) -> Counts:
        state = self._state
        objective = self._objective(state.candidate_point, self._coupling.seen(state.candidate))
        if len(state.affine) and state.iterate is not None and not self._losses.is_constant.all():
            # A loss may be undefined on the very bound that its minimum lies next to.
            is_undefined = self._owners.spread(~np.isfinite(objective.loss(state.candidate)[0]))
            state.candidate = np.where(is_undefined, state.x, state.candidate)
        state.answers = self._check(
            state.candidate, objective.others, objective.prices, numbers.size, numbers.tol, state.iterate
        )
        discontent = ~state.answers["content"]
        return counts._replace(discontent=discontent.sum(), certain=(discontent & ~state.answers["sampled"]).sum())

    def _deviate(self, numbers: Numbers) -> None:
        """Each discontent player goes with the chance `numbers.step`, lest two always swap places."""
        state, hosted = self._state, self._hosted
        streams = randomness.derive(hosted.public_seed, randomness.Purpose.CHECK, hosted.indices, int(numbers.barrier))
        goes = ~state.answers["content"] & (randomness.uniform(streams, ()) < numbers.step)
        goes &= ~self._owners.any(~(np.abs(state.answers["deviations"]) < 1e30))
        state.x = np.where(self._owners.spread(goes), state.answers["deviations"], state.candidate)
        state.responds = state.responds | state.answers["searched"]
        self._state = replace(state, iterate=None, accepted=None)
