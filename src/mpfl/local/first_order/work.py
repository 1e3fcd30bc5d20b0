"""The players' rounds under Anderson acceleration. They keep their own history, and send sums."""

from collections.abc import Iterator
from enum import IntFlag, auto
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from mpfl.errors import InputError
from mpfl.game.partition import Partition
from mpfl.local.check import Check, allowed_distance
from mpfl.local.first_order.disturbance import Rest
from mpfl.local.first_order.history import History
from mpfl.local.first_order.metric import Metric
from mpfl.local.first_order.responses import ProximalResponse
from mpfl.local.hosted import Hosted, Work
from mpfl.local.newton.descent import project
from mpfl.local.work import Situation
from mpfl.messages.message import Values

_TOLERATED_ENERGY_RATIO = 100.0


class Order(IntFlag):
    """What an announcement tells the players to do, in this order."""

    MARK = auto()
    """Make the point that was just evaluated the anchor."""
    RETREAT = auto()
    """Go back to the anchor, and not on to the combination that `coefficients` gives."""
    FORGET = auto()
    MEASURE = auto()
    """Measure the metric at the anchor before the next response."""
    OPTIMISTIC = auto()
    """In the next response, expect the last change in the gradient that the others caused to be repeated."""


class Squares(NamedTuple):
    """Squared norms, which add up over the players. y is the response at x, and D the metric."""

    residual: Any
    """Σ w·D·(y − x)², where w lifts a player whose loss is in far smaller units than the others'."""
    step: Any
    """Σ (y − x)², with what the local solves left undone."""
    extent: Any
    """Σ w·D·y²"""
    size: Any
    """Σ y²"""
    distance: Any
    """Σ (x − anchor)²"""
    move: Any
    """Σ w·D·(x − last x)²"""
    surprise: Any
    """Σ w·e²/D, where e is the change in the gradient that the last change in what the player sees has caused."""
    undefined: Any
    """The number of coordinates of y that are not finite."""


class _Point(NamedTuple):
    """Where the players stand, and what they are told there."""

    x: np.ndarray
    seen: np.ndarray
    """Their part of an observed total, if that is not linear in x. It is extrapolated, as the total is."""
    observation: np.ndarray
    prices: np.ndarray
    """For each entry of the usage of the shared constraints."""


class AndersonWork(Work):
    """The players' half of `Anderson`, for proximal responses or any other local work."""

    def __init__(self, hosted: Hosted, memory: int, compressed: bool) -> None:
        self._hosted, self._compressed, roster = hosted, compressed, hosted.roster
        self._split, self._join = hosted.grouping.split, hosted.grouping.join
        self._check = Check(hosted)
        self._coupling, self._sets = self._check.coupling, self._check.sets
        self._others = Partition(self._coupling.others_owners.counts, hosted.grouping.places)
        self._proximal = isinstance(hosted.local, ProximalResponse)
        if not self._proximal and (roster.shared is not None or self._sets.is_general.any()):
            kind = "shared constraints" if roster.shared is not None else "a player's rows or list of sets"
            raise InputError(f"this local work cannot honour {kind}: use the default method")
        if compressed and roster.contributions is not None:
            raise InputError("a compressor sends strategies, and so cannot serve players with a contribution")
        self._prepared = hosted.prepare()
        for prepared, places, coordinates in zip(
            self._prepared, hosted.grouping.places, self._split(np.arange(len(hosted.start))), strict=True
        ):
            if self._sets.is_general[places].any():
                prepared.intersection = partial(self._project_rows, coordinates)

        x = self._feasible = project(self._sets, hosted.start)
        self._point = self._last = self._anchor = _Point(x, self._seen(x), np.zeros(0), np.zeros(0))
        self._history = History.empty(memory, len(x) + len(self._point.seen), len(x))
        self._metrics = [Metric.unit(*rows.shape) for rows in self._split(x)]
        self._lifts, self._mean_energy = np.ones(len(hosted.indices)), 0.0
        self._memories: list[Any] | None = None
        self._told: Values = {}
        self._deviations = np.zeros(0)
        """The better strategies that the check has just found."""
        self._rest = self._last_rest = Rest.none(self._sets.owners)
        self._undefined = np.zeros(len(hosted.indices), bool)

    @property
    def x(self) -> np.ndarray:  # type: ignore[override]
        return self._point.x

    def opening(self) -> Values:
        return self._outputs(self.x) | {"size": self.x @ self.x}

    def commit(self, announcement: Values) -> None:
        order, self._last, self._deviations = Order(int(announcement["order"])), self._point, np.zeros(0)
        if Order.MARK in order:
            self._anchor = self._point
        x, seen = (self._anchor if Order.RETREAT in order else self._point)[:2]
        if "coefficients" in announcement:
            x, seen = np.split(self._history.extrapolate(announcement["coefficients"]), [len(x)])
        self._point = _Point(announcement.get("x", x), seen, announcement["observation"], announcement["prices"])
        if Order.RETREAT in order:
            self._last = self._anchor = self._point
        if Order.FORGET in order:
            self._history.clear()
        self._told = {name: announcement.get(name, np.zeros(0)) for name in ("order", "damping", "direction")}
        if "energy" in announcement:
            self._mean_energy = float(announcement["energy"])
            self._lifts = self._wanted_lifts()
        if self._memories is None:
            self._memories = (
                [] if self._proximal else [self._hosted.local.start(*at[:2]) for at in self._at(self._point)]
            )

    def propose(self, round: int) -> Values:
        if len(self._deviations):  # a round follows the check only if it has failed
            x, self._last_rest = self._deviations, self._rest
            self._anchor = self._point._replace(x=x, seen=self._seen(x))
            return self._outputs(x) | {"size": x @ x}
        uplink = self._measure() if Order.MEASURE in Order(int(self._told["order"])) else {}
        x, metric = self.x, self._join([each.diagonal for each in self._metrics])
        if len(self._told["direction"]):
            uplink["relief"] = self._relief(metric)
        y, remaining, surprise = self._respond() if self._proximal else self._follow_method(round)
        undefined = ~np.isfinite(y + remaining + surprise)
        if undefined.any():
            y, remaining, surprise = np.where(undefined, x, y), np.zeros_like(x), np.zeros_like(x)
        self._undefined = self._sets.owners.any(undefined)

        root = np.sqrt(metric)
        lifted = root * self._sets.owners.spread(np.sqrt(self._lifts))
        residual, step = lifted * (y - x), np.abs(y - x) + np.abs(remaining)
        coupled = root if Order.OPTIMISTIC in Order(int(self._told["order"])) else lifted  # the proof needs w = 1
        changes = coupled * (x - self._last.x), coupled * surprise / metric
        vectors = residual, step, lifted * y, y, x - self._anchor.x, *changes
        uplink["squares"] = np.array([*(each @ each for each in vectors), undefined.sum()])
        uplink["products"] = self._history.add(np.concatenate([y, self._seen(y)]), residual)
        return uplink | self._outputs(y) | ({"increment": y - x} if self._compressed else {})

    def check(self, size: float, tol: float) -> Values:
        found = self._check(self.x, self._flat_others(self._point), self._point.prices, size, tol)
        owners, soft = self._sets.owners, self._check.soft_terms() * found["content"]
        rest = self._rest = self._last_rest.followed_by(owners, self.x, soft, size, allowed_distance(tol))
        self._deviations = found["deviations"]
        if rest.in_doubt.any():
            pushed = np.where(owners.spread(rest.in_doubt), rest.pushed(self._hosted, owners, size), self._deviations)
            self._deviations = project(self._sets, pushed, fallback=self._deviations)
        return found | {"in_doubt": rest.in_doubt}

    def report(self) -> Values:
        x, roster = project(self._sets, self.x), self._hosted.roster
        report = {"x": x, "undefined": self._undefined}
        if roster.contributions is not None and roster.total is not None:
            report["contributions"] = self._coupling.contributions(x)
        return report

    def snapshot(self) -> Values:
        leaves = {f"leaf{place}": np.asarray(leaf) for place, leaf in enumerate(jax.tree.leaves(self._state))}
        return leaves | self._history.save()

    def restore(self, snapshot: Values) -> None:
        structure: Any = jax.tree.structure(self._state)
        state = structure.unflatten(snapshot[f"leaf{place}"] for place in range(structure.num_leaves))
        for name, value in state.items():
            setattr(self, name, value)
        self._history.restore(snapshot)

    @property
    def _state(self) -> dict[str, Any]:
        names = "point last anchor told metrics lifts mean_energy memories deviations rest last_rest undefined"
        return {f"_{name}": getattr(self, f"_{name}") for name in names.split()}

    def _seen(self, x: np.ndarray) -> np.ndarray:
        return self._coupling.seen(x) if self._coupling.is_summed and not self._coupling.is_linear else np.zeros(0)

    def _outputs(self, y: np.ndarray) -> Values:
        coupling = self._coupling
        contribution = y if self._compressed else coupling.total(y) if coupling.is_summed else coupling.seen(y)
        return {"contribution": contribution, "usage": coupling.usage(y)}

    def _flat_others(self, point: _Point) -> np.ndarray:
        seen = point.seen if len(point.seen) else self._coupling.seen(point.x) if self._coupling.is_summed else 0.0
        return self._coupling.others(point.observation, seen)

    def _on_coordinates(self, prices: np.ndarray, x: np.ndarray) -> np.ndarray:
        return prices @ self._coupling.sensitivity(x).usage if len(prices) else np.zeros_like(x)

    def _at(self, point: _Point) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Each group's strategies, `others` and coordinate prices."""
        prices = self._split(self._on_coordinates(point.prices, point.x))
        return zip(self._split(point.x), self._others.split(self._flat_others(point)), prices, strict=True)

    def _measure(self) -> Values:
        changed = 0
        if self._proximal:
            groups = zip(self._prepared, self._at(self._anchor), self._metrics, strict=True)
            found = [responses.measure(*at, metric) for responses, at, metric in groups]
            self._metrics, changed = [metric for metric, _ in found], sum(count for _, count in found)
        metric, compliance = self._join([each.diagonal for each in self._metrics]), np.zeros(0)
        if self._hosted.roster.shared is not None:
            compliance = self._coupling.sensitivity(self._anchor.x).usage.power(2) @ (1 / metric)
        changed += int((self._lifts > _TOLERATED_ENERGY_RATIO * self._wanted_lifts()).sum())
        energy = sum(each.energy.sum() for each in self._metrics)
        return {"changed": changed, "metric": metric.sum(), "energy": energy, "compliance": compliance}

    def _wanted_lifts(self) -> np.ndarray:
        energy = self._hosted.grouping.by_player([each.energy[:, 0] for each in self._metrics])
        return np.maximum(self._mean_energy / np.where(energy > 0, _TOLERATED_ENERGY_RATIO * energy, np.inf), 1.0)

    def _respond(self) -> Iterator[np.ndarray]:
        """The responses, what their solves left undone, and the surprises."""
        optimistic, found = Order.OPTIMISTIC in Order(int(self._told["order"])), []
        groups = zip(self._prepared, self._metrics, self._at(self._point), self._at(self._last), strict=True)
        for responses, (metric, *_), (x, others, prices), (_, last_others, last_prices) in groups:
            surprise = np.zeros_like(x)
            if self._history.added == 1 or (optimistic and self._history.added):
                inside = responses.project(x, metric)
                surprise = responses.gradient(inside, others) - responses.gradient(inside, last_others)
            if optimistic:
                surprise = surprise + prices - last_prices
                prices = prices + surprise
            found.append((*responses.respond(x, others, prices, metric, float(self._told["damping"])), surprise))
        self.oracle_calls = sum(responses.calls for responses in self._prepared)
        for responses in self._prepared:
            responses.calls = 0
        return map(self._join, zip(*found, strict=True))

    def _follow_method(self, round: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        hosted, nothing = self._hosted, np.zeros_like(self.x)
        rounds = np.int64(round), np.int64(hosted.first_round)
        groups = zip(self._prepared, self._at(self._point), self._memories or [], strict=True)
        proposals = [
            hosted.local.propose(prepared, Situation(x, others, hosted.private_seed, *rounds), memory)
            for prepared, (x, others, _), memory in groups
        ]
        self._memories = [proposal.memory for proposal in proposals]
        self.oracle_calls = sum(int(proposal.oracle_calls) for proposal in proposals)
        return self._join([proposal.target for proposal in proposals]), nothing, nothing

    def _relief(self, metric: np.ndarray) -> float:
        """By how much a projected step lowers `direction`·usage. Only for linear usage does that bound what can."""
        x = self.x
        slope = self._on_coordinates(self._told["direction"], x)
        moved = project(self._sets, x - slope / metric, metric, fallback=self._feasible)
        return float(slope @ (x - moved)) if self._coupling.is_linear else np.inf

    def _project_rows(self, coordinates: np.ndarray, rows: np.ndarray, metric: np.ndarray) -> np.ndarray:
        x, flat_metric = self._feasible.copy(), np.ones_like(self.x)
        x[coordinates], flat_metric[coordinates] = rows, metric
        return project(self._sets, x, flat_metric, fallback=self._feasible)[coordinates]
