"""A player's side of the equilibrium check: could it do better alone?

It takes a proximal step from its strategy, whose length must be small. For a convex loss that is a proof. Any loss
that is not a convex quadratic is also searched widely.
"""

from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from mpfl import randomness
from mpfl.local import spg
from mpfl.local.coupling import Coupling
from mpfl.local.hosted import Hosted
from mpfl.local.losses import Losses
from mpfl.local.newton.descent import UNBOUNDED, begin, descend, project
from mpfl.local.newton.iterate import Iterate, Problem, scatter
from mpfl.local.newton.linearisation import Linearisation
from mpfl.local.objective import OwnObjective
from mpfl.local.owners import Owners
from mpfl.local.search import Best, Search
from mpfl.local.sets import Sets
from mpfl.local.soft_terms import soft_terms
from mpfl.messages.message import Values

_FIRM, _SLIGHT = 1e-2, 1e-9
"""Proximal weights, relative to the stiffness. Without one, a linear loss's least slope would lead infinitely far."""
_WORK = 4e7
"""The operations, as `Losses.work` counts them, that the search and each first-order descent may take."""
_SEARCH_ITERATIONS = 12
_MOST_SWAPS = 48


class _Local(NamedTuple):
    """What the players' objectives are like near their strategies."""

    stiffness: np.ndarray
    terms: np.ndarray
    is_nonconvex: np.ndarray
    on_concave_kink: np.ndarray
    blocks: np.ndarray
    downhill: np.ndarray


def allowed_distance(tol: float) -> float:
    """How far away a best response may lie, relative to the joint strategy."""
    return max(min(100 * tol, tol**0.5), 1e-11)


class Check:
    """For the hosted players. A solver that has their `problem` and `coupling` already can lend them."""

    def __init__(self, hosted: Hosted, problem: Problem | None = None, coupling: Coupling | None = None) -> None:
        self._hosted, self._lent, self.coupling = hosted, problem, coupling or Coupling(hosted)
        self.sets = Sets(hosted) if problem is None else problem.sets
        self._owners = self.sets.owners
        self._sampled = hosted.grouping.by_player(
            [np.full(len(each), each.sampler is not None) for each in hosted.groups]
        )

    def __call__(
        self,
        x: np.ndarray,
        others: np.ndarray,
        prices: np.ndarray,
        size: float,
        tol: float,
        iterate: Iterate | None = None,
    ) -> Values:
        """The fields of `EquilibriumCheck`, and whether each player drew fresh samples.

        Args:
            x: The strategies. One outside its set is that far from a best response.
            others: What each player observes, joined.
            prices: For each entry of the usage of the shared constraints.
            size: The length that distances are relative to.
            tol: As in `solve`. A best response can magnify an error, so it may lie 100·tol away. Fresh samples get no
                such allowance, since they are the only measure of the sampling error.
            iterate: Of the lent problem, if it has converged to `x`.
        """
        with np.errstate(all="ignore"):
            owners, given, x = self._owners, x, project(self.sets, x)
            objective = OwnObjective(owners, self._losses, others, self.coupling, prices)
            allowed = allowed_distance(tol)
            largest = owners.max(np.abs(x))
            length = owners.spread(np.where(largest > 1e-6 * size, largest, size))
            length = np.minimum(length, np.where(self._problem.is_fixed, np.inf, self.sets.upper - self.sets.lower))
            iterate = iterate if self._problem is self._lent else None
            local, (value, gradient) = self._measure(objective, x, length, iterate), objective.evaluate(x)

            self._soft_terms = partial(soft_terms, self._losses, x, others, owners.sum(local.terms * length))

            firm = replace(objective, weight=_FIRM * local.stiffness, center=x)
            nearest = self._minimise(firm, x, local, np.isfinite(value), max(tol, 1e-12), iterate)
            distances = (owners.norm(nearest - x) + owners.norm(given - x)) / size
            is_far = ~(distances <= np.where(self._sampled, tol, allowed))
            best = Best(objective, x, value, allowed * local.terms)
            best.offer(nearest)
            if is_far.any():
                slight = replace(objective, weight=_SLIGHT * local.stiffness, center=x)
                best.offer(self._minimise(slight, nearest, local, is_far & np.isfinite(value)))

            is_searched, is_beaten = local.is_nonconvex & ~self._losses.is_kinked, ~np.isfinite(value)
            is_proved = objective.is_quadratic & ~local.is_nonconvex & self._has_hessians
            if self._hosted.searches and not is_proved.all():
                search = self._search(objective, x, length, local, best, ~is_proved)
                is_searched = is_searched | (search.is_nonconvex & ~is_proved)
                # An error in the point leaves a gain of its size times the slope, or of its square where there is none.
                error = np.minimum(10 * tol * size / owners.max(length), 0.1)
                linear = np.fmin(search.spread, owners.sum(np.abs(gradient) * length))
                of_error = linear * error + search.spread * error**2
                is_excused = best.unexcused <= of_error + 1e-13 * (np.abs(value) + owners.sum(local.terms * np.abs(x)))
                is_beaten |= ~is_proved & ~is_excused & (is_searched | ~is_far)
                is_beaten |= self._losses.is_analytic & owners.any(search.is_flat)  # its slope has only underflowed
            gains = np.where(
                np.isfinite(value) & ~owners.any(np.abs(best.x) > UNBOUNDED / 100 * length), value - best.value, np.inf
            )
            is_beaten |= np.isinf(gains)
            content = ~is_far & ~is_beaten
            return {
                "gains": gains,
                "distances": np.where(is_beaten | np.isnan(distances), np.inf, distances),
                "content": content,
                "searched": is_searched,
                "sampled": self._sampled & ~is_beaten,
                "deviations": np.where(owners.spread(content), x, best.x),
            }

    def soft_terms(self) -> np.ndarray:
        """What a stiff pull hides of each player's loss, at the point that was last checked. Most players have zero."""
        with np.errstate(all="ignore"):
            return self._soft_terms()

    @cached_property
    def _problem(self) -> Problem:
        if self._lent is not None and not self._sampled.any():
            return self._lent
        losses = Losses(self._hosted, self.coupling.others_owners, randomness.Purpose.CHECK, None)
        return Problem(self.sets, losses)

    @property
    def _losses(self) -> Losses:
        assert self._problem.losses is not None
        return self._problem.losses

    @property
    def _has_hessians(self) -> bool:
        return self._losses.affords_hessians

    def _measure(self, objective: OwnObjective, x: np.ndarray, length: np.ndarray, iterate: Iterate | None) -> _Local:
        problem, owners = self._problem, self._owners
        if self._has_hessians:
            at = (iterate or begin(problem, objective, x))._replace(x=x)
            here = Linearisation(problem, at, objective)
            if here.is_nonconvex.any():
                here.factorise(_SLIGHT * here.stiffness, convexify=True)
            downhill = here.descent if here.is_nonconvex.any() else 0 * x
            return _Local(
                here.stiffness, here.terms, here.is_nonconvex, here.on_concave_kink, here.curvature.block, downhill
            )

        # Without second derivatives, a small move of the own strategy and one of the others' show the sizes.
        gradient = objective.evaluate(x)[1]
        moved = self.sets.project_simple(x + 1e-4 * length * np.sign(scatter(len(x))))
        own = np.abs(objective.evaluate(moved)[1] - gradient)
        others = replace(objective, others=objective.others * (1 + 1e-4 * scatter(len(objective.others))))
        terms = np.nan_to_num(np.abs(gradient) + 1e4 * (own + np.abs(others.evaluate(x)[1] - gradient)), posinf=0.0)
        terms = terms + np.abs(objective.force(x))
        stiffness = np.where(owners.spread(self.sets.has_projection), 0.0, terms / length)
        stiffness = stiffness + owners.spread(owners.mean(terms / length) * np.where(self.sets.has_projection, 1, 1e-3))
        nobody = np.zeros(owners.players, bool)
        return _Local(np.where(stiffness > 0, stiffness, 1.0), terms, nobody, nobody.copy(), owners.index, 0 * x)

    def _minimise(
        self,
        objective: OwnObjective,
        start: np.ndarray,
        local: _Local,
        players: np.ndarray,
        tol: float = 1e-6,
        iterate: Iterate | None = None,
        most: int = 200,
    ) -> np.ndarray:
        """A local minimum for each of the marked players."""
        problem, sets, owners = self._problem, self.sets, self._owners
        if self._has_hessians:
            if iterate is None or (iterate.weight[~iterate.is_idle] == 0).any():
                iterate = begin(problem, objective, start)
            found = descend(problem, objective, iterate, players, tol, most)
            return np.where(owners.spread(players & ~found.is_undefined), project(sets, found.x, fallback=start), start)
        minimum = spg.minimise(
            objective.evaluate,
            lambda x, metric: project(sets, x, metric, start),
            start,
            local.stiffness,
            sizes=owners.counts,
            max_evaluations=int(np.clip(_WORK / self._losses.work, 10, 1000)),
        )
        return np.where(owners.spread(players), minimum.y, start)

    def _search(
        self,
        objective: OwnObjective,
        x: np.ndarray,
        length: np.ndarray,
        local: _Local,
        best: Best,
        players: np.ndarray,
    ) -> Search:
        """Offer `best` what a wide search finds, with a descent from each of its starts where a loss is not convex."""
        hosted, sets, owners = self._hosted, self.sets, self._owners
        places = owners.places()

        def streams(number: int) -> np.ndarray:
            own = randomness.derive(hosted.private_seed, randomness.Purpose.CHECK, hosted.indices, number + 3)
            return randomness.uniform(owners.spread(own) + places.astype(np.uint64) * np.uint64(0x632BE59BD9B4E019), ())

        evaluations = _WORK / self._losses.work
        search = Search(
            best,
            sets,
            lambda y: project(sets, y, fallback=x),
            x,
            length,
            streams,
            evaluations,
            ~self._losses.is_analytic,
            *local[-2:],
        )
        # A point on a concave kink can look stationary from one side, so it is tried from both.
        if (on_kink := players & local.on_concave_kink).any():
            for side in (1e-3, -1e-3):
                start = project(sets, x + side * length * scatter(len(x)), fallback=x)
                best.offer(self._minimise(objective, start, local, on_kink))
        players = players & (search.is_nonconvex | (local.is_nonconvex & ~self._losses.is_kinked))
        affordable = len(search.starts) + 1 if self._has_hessians else int(evaluations // 100)
        for start in [best.x, *search.starts][:affordable]:
            if (moving := players & owners.any(start != x)).any():
                start = project(sets, np.where(owners.spread(moving), start, x), fallback=x)
                found = self._minimise(objective, start, local, moving, 1e-3, most=_SEARCH_ITERATIONS)
                best.offer(found)
                self._swap_blocks(best, found, x, length, local.blocks)
        return search

    def _swap_blocks(
        self, best: Best, found: np.ndarray, x: np.ndarray, length: np.ndarray, blocks: np.ndarray
    ) -> None:
        """Offer each block of `found` on its own, since a gain in one may hide behind a loss in another."""
        owners, by_block = self._owners, Owners(blocks, blocks.max() + 1)
        differs = by_block.spread(by_block.any(np.abs(found - best.x) > 1e-3 * length))
        for _ in range(_MOST_SWAPS if by_block.players > owners.players else 0):
            if not differs.any():
                break
            swapped = blocks + 1 == owners.spread(owners.max(np.where(differs, blocks + 1, 0)))
            best.offer(project(self.sets, np.where(swapped, found, best.x), fallback=x))
            differs &= ~swapped
