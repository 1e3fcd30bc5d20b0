"""How a summary's figures move with one number of a game's description."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from numbers import Real
from typing import Any

import jax
import numpy as np

from mpfl.derivatives.from_sums import with_sensitivity
from mpfl.derivatives.linearised import Linearised, model_of
from mpfl.errors import InputError, NotDifferentiable
from mpfl.games.built_in import BuiltIn
from mpfl.games.catalog import Spec, open_source
from mpfl.games.python_file import PythonFile
from mpfl.games.source import LoadedGame, Source
from mpfl.local.implicit.linear import difference, slope
from mpfl.rounds.method import Method
from mpfl.rounds.result import Result
from mpfl.storage.results import to_json
from mpfl.summary import Sheet, Summary
from mpfl.text import some, suggest

Figures = dict[tuple[Any, ...], float]
"""Numbers, by the keys and places that lead to them."""

_STEP = 1e-4
"""The relative step of the differences. It is long, since a summary's own solves are exact only to their tolerance."""


@dataclass(frozen=True)
class Sensitivity:
    """A result's figures, and their derivatives in the same form. One that has none is `None`."""

    key: str
    figures: dict[str, Any]
    derivatives: dict[str, Any]

    def rows(self) -> Iterator[tuple[str, str, float, float]]:
        """Single numbers first."""
        slopes = _numbers(self.derivatives)
        for path, value in sorted(_numbers(self.figures).items(), key=lambda item: len(item[0])):
            yield " ".join(map(str, path)), self.key, value, slopes.get(path, np.nan)


def sheet_of(found: list[Sensitivity]) -> Summary:
    """As a part of a summary."""
    columns = list(zip(*(row for each in found for row in each.rows()), strict=True))
    header, title = ["figure", "key", "value", "derivative"], "Derivatives"
    return Summary(sheets=[Sheet("sensitivity", title, header, columns, True, True)] if columns else [])


class Setting:
    """The number `key` of the description `spec`, in which `settings` replace keys."""

    def __init__(self, spec: Spec, key: str, settings: Mapping[str, Any] | None = None) -> None:
        self.key, settings = key, dict(settings or {})
        self._source = open_source(spec, settings)
        numbers = {name: value for name, value in (_keys(self._source) | settings).items() if _is_number(value)}
        if key not in numbers:
            known = f" It has {some(list(numbers))}." if numbers else ""
            raise InputError(f"The game has no number {key!r} to differentiate in.{suggest(key, numbers) or known}")
        fields = getattr(type(self._source), "model_fields", {})
        if key in fields and fields[key].annotation is int:
            raise InputError(f"{key!r} is a whole number, so the equilibrium has no derivative in it.")
        self.value = float(numbers[key])
        self._at: Callable[[float], Source] = cache(lambda value: open_source(spec, settings | {key: float(value)}))

    def of_game(self, loaded: LoadedGame, result: Result) -> Sensitivity:
        """Of the summary's values, or else of the strategies and prices. Nothing is solved again."""
        built = cache(lambda value: self._at(value).build())
        with jax.enable_x64(True), np.errstate(all="ignore"):
            linearised = Linearised(loaded.game, result)
            change = slope(lambda value: linearised.residual(built(value).game), self.value, linearised.sizes)
            linearised.require_smooth(change)

            def figures(game: LoadedGame, move: np.ndarray) -> dict[str, Any]:
                moved = _moved(game, result, linearised, move)
                plain = {"x": dict(zip(moved.names, moved.x, strict=True)), "multipliers": moved.multipliers}
                return to_json(game.summarize(moved).values or plain)

            move, here = linearised.move(change), figures(loaded, 0 * change)
            slopes = self._slopes(here, lambda value: figures(built(value), (value - self.value) * move))
            if (free := linearised.free_move) is not None:  # a figure that changes within a continuum has no derivative
                free = free * _STEP / np.abs(linearised.strategies(free) / linearised.players.conditions.length).max()
                values, above, below = (
                    _numbers(each) for each in (here, figures(loaded, free), figures(loaded, -free))
                )
                for path, value in values.items():
                    if not abs(above.get(path, np.nan) - below.get(path, np.nan)) <= 1e-3 * _STEP * abs(value):
                        slopes[path] = np.nan
        return Sensitivity(self.key, here, _shaped(here, slopes))

    def method(self, method: Method) -> Method:
        """For a party to a federation."""
        terms = self._source.terms()
        if "game" in terms and self.key not in terms:
            raise InputError(f"{self.key} is not a public setting, so a federation cannot differentiate in it.")
        at = self._at
        return with_sensitivity(
            self.key, self.value, lambda v: at(v).build_roster(), lambda v, name: at(v).build_player(name)[0], method
        )

    def of_federation(self, result: Result) -> Sensitivity:
        """Of the total, the prices and the public summary, from a run of `method`."""
        if (found := result.sensitivity) is None:
            raise NotDifferentiable(
                "a constraint is on the point of binding, the total or the prices are not unique, or the game was too "
                "large for Newton's method"
            )

        def figures(value: float) -> dict[str, Any]:
            public = {name: getattr(result, name) for name in found}
            moved = jax.tree.map(lambda here, slope: here + (value - self.value) * slope, public, found)
            return to_json(self._at(value).public_summary(replace(result, **moved)).values | moved)

        here = figures(self.value)
        return Sensitivity(self.key, here, _shaped(here, self._slopes(here, figures)))

    def _slopes(self, here: dict[str, Any], figures: Callable[[float], dict[str, Any]]) -> Figures:
        paths = list(_numbers(here))

        def vector(value: float) -> np.ndarray:
            numbers = _numbers(figures(value))
            return np.array([numbers.get(path, np.nan) for path in paths])

        return dict(zip(paths, difference(vector, self.value, _STEP * (abs(self.value) or 1.0)).tolist(), strict=True))


def _keys(source: Source) -> dict[str, Any]:
    if isinstance(source, PythonFile | BuiltIn):
        builder = source.builder if isinstance(source, BuiltIn) else source.defined.get(source.name or "game")
        parameters = inspect.signature(builder).parameters if callable(builder) else {}
        return {name: each.default for name, each in parameters.items()}
    return dict(vars(source))


def _moved(loaded: LoadedGame, result: Result, linearised: Linearised, move: np.ndarray) -> Result:
    roster, x = loaded.game.roster, linearised.x + linearised.strategies(move)
    total, duals = result.total, result.duals
    if roster.total is not None and total is not None:
        total = roster.total.unravel(model_of(loaded.game, x, result.settings).coupling.total(x))
    if duals is not None:
        duals = list(map(np.add, duals, linearised.duals(move)))
    multipliers = result.multipliers + linearised.multipliers(move)
    return replace(result, x=roster.unravel(x), total=total, duals=duals, multipliers=multipliers)


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _items(node: Any) -> Iterator[tuple[Any, Any]]:
    return iter(node.items()) if isinstance(node, dict) else enumerate(node if isinstance(node, list) else ())


def _numbers(node: Any, path: tuple[Any, ...] = ()) -> Figures:
    if _is_number(node):
        return {path: node}
    return {inner: value for key, child in _items(node) for inner, value in _numbers(child, (*path, key)).items()}


def _shaped(node: Any, slopes: Figures, path: tuple[Any, ...] = ()) -> Any:
    """JSON values like `node`, with its numbers replaced, and its labels kept."""
    if _is_number(node):
        return slopes[path] if np.isfinite(slopes[path]) else None
    children = {key: _shaped(child, slopes, (*path, key)) for key, child in _items(node)}
    return children if isinstance(node, dict) else list(children.values()) if isinstance(node, list) else node
