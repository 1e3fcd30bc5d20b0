"""A loss that can only be called: a simulator, say."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mpfl.arrays import PyTree
from mpfl.errors import InputError
from mpfl.oracles.differences import Slope, mixed_derivatives, moved, scales, slope, straddle
from mpfl.oracles.numpy import FlatOracle

_MOST_GRADIENTS, _MOST_VALUES = 10_000, 100_000
"""Calls for one Hessian. Beyond about 200 variables, the first-order strategy needs fewer values in all."""


@dataclass(frozen=True, eq=False)
class BlackBox:
    """A loss for `Player` that JAX never traces.

    Missing derivatives are taken by differences, within the bounds of the player's set and with steps that suit the
    function's noise. The game is solved and checked to `tol`, or to the accuracy that this noise allows.

    Args:
        function: `function(own, others, **params)`, the loss as a number, on NumPy arrays.
        gradient: The same for its gradient in `own`, in the form of `own`.
    """

    function: Callable[..., float]
    gradient: Callable[..., PyTree] | None = None

    def __post_init__(self) -> None:
        if not callable(self.function) or not (self.gradient is None or callable(self.gradient)):
            raise InputError("BlackBox takes a function(own, others), and perhaps another for its gradient")


@dataclass(frozen=True)
class FlatBlackBox(FlatOracle):
    """One player's black box on flat vectors."""

    _last_others: list[np.ndarray] = field(default_factory=list)

    @property
    def has_second_derivatives(self) -> bool:
        """Whether differences for them are affordable."""
        own, others = (shape.size for shape in self.shapes)
        if self.oracle.gradient is not None:
            return 2 * (own + others) <= _MOST_GRADIENTS
        return own * (own + 2 * others) <= _MOST_VALUES

    def evaluate(self, x: np.ndarray, others: np.ndarray, rows: np.ndarray | None = None) -> tuple[float, np.ndarray]:
        self._last_others[:] = [np.array(others)]
        value = self._value(x, others)
        if self.oracle.gradient is not None:
            return value, self._gradient(x, others)
        if not math.isfinite(value):
            return value, np.full(len(x), np.nan)
        return value, np.array([each.value for each in self._slopes(x, lambda y, _: self._probe(y, others) - value)])

    def second_derivatives(
        self, x: np.ndarray, others: np.ndarray, rows: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        if self.oracle.gradient is not None:
            return self._differences(self._gradient, x, others)
        value = self._value(x, others)
        slopes = self._slopes(x, lambda y, _: self._probe(y, others) - value)
        steps = np.array([each.step for each in slopes])
        shares = (steps / scales(x, *self.bounds))[steps > 0]
        ends = straddle(x, steps, *self.bounds), self._around(others, float(np.median(shares)) if len(shares) else 0.0)
        mixed = mixed_derivatives(lambda z: self._probe(z[: len(x)], z[len(x) :]), np.hstack(ends), len(x))
        own, seen = np.hsplit(mixed, [len(x)])
        return own + own.T + np.diag([each.curvature for each in slopes]), seen

    def squared_resolution(self, x: np.ndarray) -> float:
        if not self._last_others:
            return 0.0
        [others] = self._last_others
        if self.oracle.gradient is None:
            value = self._value(x, others)
            slopes = self._slopes(x, lambda y, _: self._probe(y, others) - value, thorough=True)
            pairs = [(each.error, each.curvature, each.value) for each in slopes]
        else:
            gradient = self._gradient(x, others)
            slopes = self._slopes(x, lambda y, j: self._gradient(y, others)[j] - gradient[j], thorough=True)
            pairs = [(each.noise, each.value, own) for each, own in zip(slopes, gradient, strict=True)]
        error, curvature, force = np.abs(pairs).T
        # Where a loss is linear, a bound or a price holds the strategy, and the slope's relative error is what counts.
        stiffness = np.maximum(curvature, force / scales(x, *self.bounds))
        return float(np.nansum((error / stiffness)[stiffness > 0] ** 2))

    def _slopes(self, x: np.ndarray, rise: Callable[[np.ndarray, int], float], thorough: bool = False) -> list[Slope]:
        def along(place: int, at: float, scale: float, lower: float, upper: float) -> Slope:
            def stepped(step: float) -> float:
                return rise(moved(x, place, min(max(at + step, lower), upper)), place)

            return slope(stepped, scale, (at - lower, upper - at), thorough)

        columns = (each.tolist() for each in (x, scales(x, *self.bounds), *self.bounds))
        return list(map(along, range(len(x)), *columns))

    def _value(self, x: np.ndarray, others: np.ndarray) -> float:
        with self._blaming("function"):
            return self._scalar(self._call(self.oracle.function, x, others))

    def _probe(self, x: np.ndarray, others: np.ndarray) -> float:
        """A step of ours may leave the function's domain, which is no fault of the function."""
        try:
            return self._scalar(self._call(self.oracle.function, x, others))
        except (ValueError, ArithmeticError):
            return math.nan
        except Exception:
            with self._blaming("function"):
                raise

    def _gradient(self, x: np.ndarray, others: np.ndarray) -> np.ndarray:
        with self._blaming("gradient"):
            return self.shapes[0].read(self._call(self.oracle.gradient, x, others), "the gradient")

    def _call(self, function: Callable[..., Any], x: np.ndarray, others: np.ndarray) -> Any:
        return function(*self._arguments(x, others, None)[:2], **self.params)
