"""Choosing a game's parameters so that its equilibrium minimises an objective."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mpfl.arrays import Array, PyTree, to_numpy
from mpfl.checking import check_equilibrium
from mpfl.derivatives.bounds import read_bounds
from mpfl.derivatives.implicit import Derivative
from mpfl.derivatives.linearised import CONTINUUM
from mpfl.derivatives.parameters import Family
from mpfl.derivatives.solved import Solved
from mpfl.derivatives.tracing import detached
from mpfl.errors import InputError, MpflError, NotDifferentiable
from mpfl.game.blame import blaming
from mpfl.game.game import Game
from mpfl.game.roster import Roster
from mpfl.oracles.jax.kernels import kernel
from mpfl.oracles.jax.program import Routine
from mpfl.oracles.jax.tracing import trace
from mpfl.research.reference import unless_interrupted
from mpfl.rounds.result import NotConverged, Result
from mpfl.validation import require_count

_MOST_DENSE = 200
"""Parameters. SLSQP's work grows with their cube, so beyond this L-BFGS-B takes over."""
_SETTLED = 1e-8
"""A step below this, relative to the parameters' ranges, is not worth a solve."""
_GAIN = 0.3
"""A Gauss-Newton step that leaves less than this share of the slope is followed by another."""


@dataclass(frozen=True)
class Design:
    """The best parameters found."""

    parameters: PyTree
    """Shaped like `theta`, in NumPy float64."""
    value: float
    """The objective there."""
    result: Result
    """The equilibrium there."""
    solves: int
    """How many games were solved, failures included."""
    converged: bool
    """`False` if `max_solves` ran out first."""


def design(
    build: Callable[[PyTree], Game],
    objective: Callable[[list[PyTree], PyTree], Array],
    theta: PyTree,
    bounds: Any = None,
    *,
    max_solves: int = 300,
    **settings: Any,
) -> Design:
    """Find a local minimum of `objective(x, theta)`, where `x` is the equilibrium of `build(theta)`.

    Each solve starts from the best equilibrium so far. Where one fails, the search takes a shorter step.

    Args:
        build: As in `equilibrium_of`.
        objective: A JAX function of a list like `result.x` and of the parameters. It returns a scalar.
        theta: Where to start: any pytree of numbers.
        bounds: `(lower, upper)` or `Box(lower, upper)`, each a number, `None` or a pytree like `theta`. Also, as in
            SciPy, a pair for each parameter, or a dict of pairs if `theta` is a dict.
        max_solves: The most games to solve.
        settings: For `solve`, such as `tol` or `seed`. `max_rounds` is 300 unless it is given.

    Raises:
        NotConverged: If the game at the start is not solved.
        NotDifferentiable: If the objective there depends on which of a continuum of equilibria is played.
    """
    require_count("max_solves", max_solves)
    theta = jax.tree.map(lambda leaf: np.asarray(leaf, np.float64) if _is_number(leaf) else leaf, theta)
    family = Family(build, theta)
    if not (family.size and np.isfinite(start := family.ravel(family.leaves)).all()):
        raise InputError("theta must hold at least one number, and only finite ones")
    with jax.enable_x64(True):
        search = _Search(family, objective, read_bounds(bounds, family, theta), max_solves, settings)
        converged, best = search.run(start), search.best
    return Design(family.assemble(family.split(best.theta)), best.value, best.solved.result, search.solves, converged)


def _is_number(leaf: Any) -> bool:
    return np.asarray(leaf).dtype.kind in "iuf"


class _Point(NamedTuple):
    theta: np.ndarray
    value: float
    gradient: np.ndarray
    solved: Solved
    derivative: Derivative


class _Stop(Exception):
    """Ends a run of the optimiser."""


class _Search:
    """Runs of SciPy's optimiser, each in coordinates in which the objective's Gauss-Newton Hessian is the identity.

    That Hessian takes no solve. In a fit it is nearly the true one, so each run is one Gauss-Newton step.
    """

    def __init__(
        self, family: Family, objective: Callable[..., Array], bounds: np.ndarray, most: int, settings: dict[str, Any]
    ) -> None:
        self._family, self._bounds, self._most, self._settings = family, bounds, most, settings
        self.solves = 0
        self._function = objective
        self._objective: Routine | None = None
        self.best: _Point

    def run(self, start: np.ndarray) -> bool:
        """Returns whether the search came to rest within its solves.

        The wide search of a loss that is not proved convex would be most of the time, so it waits for the last point.
        """
        start, self._searches = np.clip(start, *self._bounds), self._most == 1
        first = self.best = self._evaluate(start, None)
        width = np.diff(self._bounds, axis=0)[0]
        usual = np.abs(start).mean() or 1.0
        self._range = np.where((width > 0) & (width < 1e3 * usual), width, np.abs(start) + usual)
        check, losses = first.solved.result.check, first.derivative.linearised.players.conditions.model.losses
        self._searches |= bool(losses.is_quadratic.all()) and check is not None and not np.any(check.searched)
        if self._searches:
            return self._iterate()

        self._most -= 1
        is_at_rest = self._iterate()
        if self._confirm():
            return is_at_rest
        # A player can do better far away, so the search begins again with the whole check at every step.
        self._most, self._searches = self._most + 1, True
        self.best = self._evaluate(start, None)
        return self._iterate()

    def _confirm(self) -> bool:
        """Whether the best point passes the whole check, which its result then holds."""
        game, result, _ = solved = self.best.solved
        tol = result.settings.get("attainable_tol", result.settings["tol"])
        with suppress(InputError):  # the multipliers are too rough for it
            check = check_equilibrium(game, result, tol=tol, seed=result.settings["seed"])
            self.best = self.best._replace(solved=solved._replace(result=replace(result, check=check)))
            return check.passed
        return False

    def _iterate(self) -> bool:
        reach = 1.0
        while self.solves < self._most:
            before, self._has_failed = self.best, False
            with suppress(_Stop):
                self._descend(reach)
            moved = np.abs((self.best.theta - before.theta) / self._range).max()
            if moved < 100 * _SETTLED and not (self._has_failed and reach > _SETTLED):
                return self.solves < self._most
            reach = min(1.0, 10 * moved) if moved else reach / 100
        return False

    def _descend(self, reach: float) -> None:
        from scipy.optimize import Bounds, LinearConstraint, minimize

        origin, (lower, upper) = self.best, self._bounds - self.best.theta
        slope = self._free_slope(origin) * self._range
        if not slope.any():
            return
        is_dense = len(slope) <= _MOST_DENSE
        basis = self._basis(slope, reach) if is_dense else self._range * np.sqrt(reach / np.abs(slope).max())
        # The fall that a first step promises becomes 1.
        fall = np.sum((slope / self._range @ basis if is_dense else slope / self._range * basis) ** 2)
        basis = basis * np.sqrt(fall)
        known = {origin.theta.tobytes(): (origin.value, origin.gradient)}

        def function(point: np.ndarray) -> tuple[float, np.ndarray]:
            found = self._try(
                np.clip(origin.theta + (basis @ point if is_dense else basis * point), *self._bounds), known
            )
            if found is None:  # worse than the start, so that the line search steps back
                return 1.0, np.zeros(len(point))
            value, gradient = found
            is_first = is_dense and len(known) == 2 and value < origin.value
            if is_first and np.sum((self._free_slope(self.best) @ basis) ** 2) < _GAIN**2 * fall**2:
                raise _Stop  # the Hessian has served well, and a fresh one will serve better than an update
            return (value - origin.value) / fall, (gradient @ basis if is_dense else gradient * basis) / fall

        options: dict[str, Any] = {"ftol": 1e-15, "maxiter": self._most}
        if is_dense:
            bounded = np.isfinite(lower) | np.isfinite(upper)
            scaled = (basis / self._range[:, None])[bounded], *(each[bounded] for each in (lower, upper) / self._range)
            limits = {"method": "SLSQP", "constraints": [LinearConstraint(*scaled)] if bounded.any() else []}
        else:
            limits, options["gtol"] = {"method": "L-BFGS-B", "bounds": Bounds(lower / basis, upper / basis)}, 0.0
        minimize(function, np.zeros(len(slope)), jac=True, options=options, **limits)

    def _free_slope(self, point: _Point) -> np.ndarray:
        """The gradient, less what presses on a bound."""
        is_low, is_high = np.abs(self._bounds - point.theta) <= _SETTLED * self._range
        return np.where((is_low & (point.gradient > 0)) | (is_high & (point.gradient < 0)), 0.0, point.gradient)

    def _basis(self, slope: np.ndarray, reach: float) -> np.ndarray:
        """Columns along which the curvature is 1, or less if the step would go further than `reach` ranges."""
        assert self._objective is not None
        best, count = self.best, len(slope)
        moves = best.derivative.forward(np.eye(count))
        hessian = _curvature(self._objective, best.derivative.linearised.x, best.theta, moves)
        curvatures, axes = np.linalg.eigh(np.nan_to_num(np.array(hessian)) * self._range * self._range[:, None])
        curvatures = np.maximum(np.abs(curvatures), np.abs(slope @ axes) / reach)
        is_flat = curvatures < 1e-10 * curvatures.max()
        return self._range[:, None] * axes / np.sqrt(np.where(is_flat, curvatures.max(), curvatures))

    def _try(self, theta: np.ndarray, known: dict[bytes, Any]) -> tuple[float, np.ndarray] | None:
        """The objective and its gradient, or `None` where there is no equilibrium."""
        if theta.tobytes() not in known:
            if self.solves >= self._most or not np.abs((theta - self.best.theta) / self._range).max() > _SETTLED:
                raise _Stop
            try:
                found = self._evaluate(theta, self.best)
                known[theta.tobytes()] = found.value, found.gradient
                self.best = min(self.best, found, key=lambda point: point.value)
            except (MpflError, ValueError, ArithmeticError):  # no equilibrium there, or `build` refuses the parameters
                known[theta.tobytes()], self._has_failed = None, True
        return known[theta.tobytes()]

    def _evaluate(self, theta: np.ndarray, near: _Point | None) -> _Point:
        self.solves += 1
        game = self._family.game(theta)
        settings = {"max_rounds": 300} | self._settings | {"throw": False}
        solved = Solved.of(game, settings | ({"start": near.solved.result.x} if near else {}), self._searches)
        if not unless_interrupted(solved.result).converged:
            raise NotConverged(solved.result)
        # Where a constraint is on the point of binding, the slope on its free side serves.
        derivative = Derivative(self._family, theta, solved, near.derivative if near else None)
        linearised = derivative.linearised
        with blaming("the objective failed when called as objective(x, theta), to return a scalar"):
            self._objective = self._objective or self._trace(game.roster, linearised.x, theta)
            value, (in_x, in_theta) = to_numpy(_value_and_gradient(self._objective, linearised.x, theta))
        if not linearised.determines(in_x):
            raise NotDifferentiable(f"{CONTINUUM}, and the objective depends on which is played")
        gradient = in_theta + derivative.reverse(in_x)
        if not (np.isfinite(value) and np.isfinite(gradient).all()):
            raise InputError("the objective or its gradient is not finite")
        return _Point(theta, float(value), gradient, solved, derivative)

    def _trace(self, roster: Roster, x: np.ndarray, theta: np.ndarray) -> Routine:
        def flat(x: Array, theta: Array) -> list[Array]:
            value = self._function(roster.unravel(x), self._family.assemble(self._family.split(theta)))
            return [jnp.asarray(value, np.float64).reshape(())]

        return detached(trace(flat, [x, theta]))


@kernel
def _value_and_gradient(objective: Routine, x: Array, theta: Array) -> tuple[Array, tuple[Array, Array]]:
    return jax.value_and_grad(lambda x, theta: objective(x, theta)[0], (0, 1))(x, theta)


@kernel
def _curvature(objective: Routine, x: Array, theta: Array, moves: Array) -> Array:
    """The objective's Hessian in θ, if x followed θ in a straight line."""
    return jax.hessian(lambda step: objective(x + moves @ step, theta + step)[0])(0 * theta)
